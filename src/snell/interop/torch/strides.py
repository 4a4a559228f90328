"""Gives a traced result the strides that it has in eager.

A trace takes them from meta functions and decompositions, which often lay a result out otherwise
than the kernel does. Only the kernel knows, so it is run once, on zeros.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from snell.interop.torch import symbols, tables
from snell.interop.torch.translate import memory_order

aten = torch.ops.aten
LARGEST_TRIAL = 1 << 26  # elements; a larger call is first tried on a miniature
MINIATURE = 4  # its largest size


class Form(NamedTuple):
    """A tensor without its values, at the sizes that it was traced with."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: torch.Tensor) -> "Form":
        return cls(
            tuple(map(symbols.hint, x.shape)),
            tuple(map(symbols.hint, x.stride())),
            x.dtype,
            x.device,
        )

    @property
    def order(self) -> list[int]:
        """Its dims, from the slowest."""
        return sorted(range(len(self.shape)), key=lambda n: (-self.strides[n], self.shape[n] == 1))

    @property
    def is_contiguous(self) -> bool:
        return self.strides == self.dense(self.shape, range(len(self.shape))).strides

    def dense(self, shape: Sequence[int], order: Sequence[int]) -> "Form":
        strides, step = [0] * len(shape), 1
        for dim in reversed(order):
            strides[dim], step = step, step * max(shape[dim], 1)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def miniature(self) -> "Form":
        return self.dense([min(size, MINIATURE) for size in self.shape], self.order)

    def zeros(self) -> torch.Tensor:
        x = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
        x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,)).zero_()
        return x


def as_in_eager(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    """The result itself, unless eager lays it out otherwise."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    results, result_structure = pytree.tree_flatten(result)
    if not _can_try(op, leaves, results):
        return result
    with _disable_current_modes(), no_python_dispatcher():
        given = tuple(
            Form.of(x) if isinstance(x, torch.Tensor) else symbols.hint(x) for x in leaves
        )
        traced = tuple(Form.of(x) if isinstance(x, torch.Tensor) else None for x in results)
        wanted = _eager_forms(op, structure, given, traced)
    if wanted == traced:
        return result
    pairs = zip(results, traced, wanted, strict=True)
    laid = [x if old == new else _laid_out(x, new) for x, old, new in pairs]
    return pytree.tree_unflatten(laid, result_structure)


def written_in_place(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The written tensor keeps its strides. In a trace it would take those of a new result."""
    target = kwargs.get("out", args[0] if torch.Tag.inplace in op.tags else None)
    if op is aten.copy_.default or torch.Tag.inplace_view in op.tags:
        return op(*args, **kwargs)
    if not _may_be_restrided(target, pytree.tree_leaves((args, kwargs))):
        return op(*args, **kwargs)
    if "out" in kwargs:
        return target.copy_(op(*args, **{**kwargs, "out": target.clone()}))
    return target.copy_(op(target.clone(), *args[1:], **kwargs))


def _may_be_restrided(target: Any, leaves: Sequence[Any]) -> bool:
    if not isinstance(target, FunctionalTensor) or target.ndim < 2 or not _are_known(leaves):
        return False
    forms = (Form.of(x) for x in leaves if isinstance(x, torch.Tensor))
    return 0 not in Form.of(target).shape and not all(x.is_contiguous for x in forms)


def _are_known(values: Sequence[Any]) -> bool:
    """Whether the tensors among them are plain traced ones, and no size depends on data."""
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    return (
        all(isinstance(x, FakeTensor | FunctionalTensor) for x in tensors)
        and all(x.layout == torch.strided and not x.is_nested for x in tensors)
        and all(symbols.hint(x) is not None for x in symbols.parts(values))
    )


def _can_try(op: Any, leaves: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether it makes new tensors from others, and running it has no other effect.

    One that falls back runs its own kernel anyway, and zeros may not be safe for it, as pivots.
    """
    return (
        (tables.find(op) is not None or op in tables.decompositions())
        and not op.is_view
        and (_takes_a_generator(op) or torch.Tag.nondeterministic_seeded not in op.tags)
        and any(isinstance(x, torch.Tensor) for x in leaves)
        and any(isinstance(x, torch.Tensor) and x.ndim > 1 for x in results)
        and _are_known([*leaves, *results])
    )


def _takes_a_generator(op: Any) -> bool:
    return any(x.name == "generator" and x.kwarg_only for x in op._schema.arguments)


@functools.lru_cache(maxsize=4096)
def _eager_forms(
    op: Any, structure: Any, given: tuple[Any, ...], traced: tuple[Form | None, ...]
) -> tuple[Form | None, ...]:
    forms = [x for x in (*given, *traced) if isinstance(x, Form)]
    if all(x.is_contiguous for x in forms):
        return traced
    trials = [given]
    if sum(torch.Size(x.shape).numel() for x in forms) > LARGEST_TRIAL:
        trials.insert(0, tuple(x.miniature() if isinstance(x, Form) else x for x in given))
    for trial in trials:
        with contextlib.suppress(RuntimeError, IndexError, ValueError):  # it refuses these zeros
            leaves = [x.zeros() if isinstance(x, Form) else x for x in trial]
            args, kwargs = pytree.tree_unflatten(leaves, structure)
            if _takes_a_generator(op):
                kwargs["generator"] = torch.Generator()
            real = pytree.tree_leaves(op(*args, **kwargs))
            return tuple(_corrected(*pair) for pair in zip(traced, real, strict=True))
    return traced


def _corrected(traced: Form | None, real: Any) -> Form | None:
    if traced is None or real is None or 0 in traced.shape:
        return traced
    found = Form.of(real)
    is_alike = [size > 1 for size in found.shape] == [size > 1 for size in traced.shape]
    if not is_alike or not memory_order(found.shape, found.strides)[1]:
        return traced
    if found.shape == traced.shape:
        return traced._replace(strides=found.strides)
    return traced.dense(traced.shape, found.order)


def _laid_out(x: torch.Tensor, form: Any) -> torch.Tensor:
    """A copy, which costs a compiled program nothing."""
    if symbols.free(x):
        blank = torch.empty_permuted(x.shape, form.order, dtype=x.dtype, device=x.device)
    else:
        blank = x.new_empty_strided(form.shape, form.strides)
    return blank.copy_(x)
