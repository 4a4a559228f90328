"""What each ATen operator is in `Tensor` methods. PyTorch decomposes the others into these."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from snell.interop.torch import custom_op
from snell.interop.torch.loops import sweeps
from snell.interop.torch.tables import (
    complex,  # noqa: A004
    factories,
    indexing,
    layers,
    linalg,
    lists,
    losses,
    norms,
    pointwise,
    polynomials,
    products,
    random,
    reductions,
    sampling,
    statistics,
    views,
    windows,
)
from snell.interop.torch.tables.registry import COMPLEX, TABLE, Entry, Memory, table

__all__ = ["Memory", "decompositions", "find"]
FAMILIES = (
    complex,
    factories,
    indexing,
    layers,
    linalg,
    losses,
    norms,
    pointwise,
    polynomials,
    products,
    random,
    reductions,
    sampling,
    statistics,
    views,
    windows,
)
table({"snell::block": custom_op.inline})
table({"snell::sweep": sweeps.as_scan, "snell::sweep_backward": sweeps.backward_as_scan})
# Beyond the core set
DECOMPOSED = """
    _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm
    batch_norm_backward native_batch_norm_backward native_group_norm_backward
    native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
    addmv dist grid_sampler_2d narrow_copy permute_copy unbind_copy view_copy as_strided_copy
    tril_indices triu_indices exponential cauchy geometric log_normal
"""


def find(target: Any, is_complex: bool = False) -> Entry | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    name, rows = target._schema.name, COMPLEX if is_complex else TABLE
    return rows.get(f"{name}.{target._overloadname}") or rows.get(name)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED.split()])
    known = {**core_aten_decompositions(), **more, **lists.decompositions()}
    return {op: x for op, x in known.items() if not find(op)}
