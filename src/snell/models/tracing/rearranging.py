"""The ATen operators that only move a tensor's elements, on tensors that are still in files."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from snell.models import stored
from snell.models.stored import StoredTensor


def _swapped(x: StoredTensor, first: int = 0, second: int = -1) -> StoredTensor:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return x.permuted(*order)


def _pieces(x: StoredTensor, sizes: int | Sequence[int], dim: int = 0) -> list[StoredTensor]:
    if isinstance(sizes, int):
        return [x.sliced(dim, start, start + sizes) for start in range(0, x.shape[dim], sizes)]
    starts = [sum(sizes[:n]) for n in range(len(sizes))]
    return [x.sliced(dim, start, start + size) for start, size in zip(starts, sizes, strict=True)]


def _same(x: StoredTensor, *_: Any, **__: Any) -> StoredTensor:
    return x


# Each gives the elements in their order, and the operator's own result then gives their shape.
_TABLE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy", "expand"), _same),
    **dict.fromkeys(("view", "_unsafe_view", "squeeze", "unsqueeze"), _same),
    **dict.fromkeys(("t", "transpose"), _swapped),
    **dict.fromkeys(("split", "split_with_sizes"), _pieces),
    "permute": lambda x, order: x.permuted(*(dim % len(order) for dim in order)),
    "slice": lambda x, dim=0, start=None, end=None, step=1: x.sliced(dim, start, end, step),
    "select": lambda x, dim, index: x.sliced(dim, index, index + 1 or None),
    "unbind": lambda x, dim=0: _pieces(x, 1, dim),
    "cat": lambda parts, dim=0: stored.joined(parts, dim),
    "stack": lambda parts, dim=0: stored.stacked(parts, dim),
}


def rearranges(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.overloadpacket.__name__ in _TABLE


def rearranged(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    """The stored tensor or tensors that it gives, or None if it does more than move elements.

    `result` is what it gives for tensors of the same shapes.
    """
    found = _TABLE[op.overloadpacket.__name__](*args, **kwargs)
    if isinstance(found, list):
        return [x.reshaped(*like.shape) for x, like in zip(found, result, strict=True)]
    is_float = found.dtype.kind not in "iub"
    keeps_values = result.dtype == torch.float32 if is_float else not result.is_floating_point()
    if op._overloadname == "dtype" or not keeps_values:
        return None
    return (
        found.reshaped(*result.shape) if torch.Size(found.shape).numel() == result.numel() else None
    )
