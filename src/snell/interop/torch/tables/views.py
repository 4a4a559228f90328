"""Operators that only move elements. The traced result already says how far each one reaches."""

from collections.abc import Sequence
from typing import Any

from snell.interop.torch.tables.registry import Memory, maps, methods, table
from snell.ir.symbolic import Expr, as_expr, maximum, minimum, product
from snell.tensor.base import at_least
from snell.tensor.tensor import Tensor, cat

methods("permute transpose.int t flip repeat diagonal diagonal_scatter select_scatter tril triu")
table(
    {
        "alias detach lift_fresh prims::view_of": lambda x: x,
        "select.int": Tensor.select,
        "unbind.int": Tensor.unbind,
        "expand": lambda x, size, implicit=False, *, like: x.expand(like.shape),
        "constant_pad_nd": lambda x, pad, value=0: _constant_pad(x, pad, value),
        "reflection_pad1d reflection_pad2d reflection_pad3d": lambda x, n: x.pad(n, "reflect"),
        "replication_pad1d replication_pad2d replication_pad3d": lambda x, n: x.pad(n, "replicate"),
    }
)


@maps("view_copy.default")
@maps("view.default _unsafe_view _reshape_alias squeeze unsqueeze prims::collapse_view")
def _reshape(x: Tensor, *_: Any, like: Tensor) -> Tensor:
    """PyTorch may know that two counts are equal where their expressions don't show it."""
    own, count = product(x.shape), product(like.shape)
    if own != count:
        problem = f"can't reshape {x.shape} to {like.shape}"
        guards = at_least(own, count, problem) + at_least(count, own, problem)
        x = x.flatten()._slice(0, as_expr(0), count, 1, guards)
    return x.reshape(like.shape)


@maps("view.dtype")
def _reinterpret(x: Tensor, dtype: Any) -> Tensor:
    return x.view(dtype)


@maps("prims::broadcast_in_dim")
def _broadcast(x: Tensor, shape: Sequence[Any], dims: Sequence[int]) -> Tensor:
    return x.reshape(
        [x.shape[dims.index(n)] if n in dims else 1 for n in range(len(shape))]
    ).expand(shape)


def _start(start: Any, size: Any) -> Expr:
    first = as_expr(start or 0)
    if first.lo < 0 <= first.hi:
        raise NotImplementedError(f"the sign of {first} isn't known")
    return maximum(first + size, 0) if first.lo < 0 else minimum(first, size)


@maps("slice.Tensor")
def _slice(
    x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1, *, like: Tensor
) -> Tensor:
    dim, count = x._dim(dim), as_expr(like.size(dim))
    first, problem = _start(start, x.size(dim)), f"a slice reaches beyond shape {x.shape}"
    guards = at_least(x.size(dim), first + (count - 1) * step + 1, problem)
    return x._slice(dim, first, count, _fixed(step), guards)


@maps("slice_scatter")
def _slice_scatter(
    x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return x._overlaid(src, x._dim(dim), _start(start, x.size(dim)), _fixed(step))


def _fixed(step: Any) -> int:
    if not isinstance(step, int):
        raise NotImplementedError("its step varies")
    return step


@maps("split.Tensor split_with_sizes")
def _split(x: Tensor, _: Any, dim: int = 0, *, like: list[Tensor]) -> list[Tensor]:
    counts = [part.size(dim) for part in like]
    return [x.narrow(dim, sum(counts[:n]), count) for n, count in enumerate(counts)]


@maps("cat")
def _cat(tensors: Sequence[Tensor], dim: int = 0, *, like: Tensor) -> Tensor:
    parts = [x.to(like.dtype) for x in tensors if x.numel() != 0]
    return cat(parts, dim) if parts else like


def _constant_pad(x: Tensor, pad: Sequence[Any], value: Any) -> Tensor:
    for n, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        x = x._placed(x.ndim - n, before, x.size(-n) + before + after, value)
    return x


@maps("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int, *, like: Tensor) -> Tensor:
    return like if like.numel() == 0 else x.unfold(dim, size, step) if x.ndim else x[None]


@maps("as_strided prims::as_strided")
def _as_strided(_: Tensor, size: Any, stride: Any, offset: Any = None, *, memory: Memory) -> Tensor:
    return memory.base.permute(memory.order).as_strided(
        size, stride, memory.offset if offset is None else offset
    )


@maps("as_strided_scatter")
def _as_strided_scatter(
    x: Tensor, src: Tensor, size: Any, stride: Any, offset: Any = None, *, memory: Memory
) -> Tensor:
    if x is not memory.base:
        raise NotImplementedError("the tensor is a view")
    ordered, places = (
        x.permute(memory.order),
        Tensor._strided_places(src._shape, stride, offset or 0),
    )
    whole = ordered.flatten()._scatter([places], src.to(x.dtype), None).reshape(ordered.shape)
    return whole.permute([memory.order.index(dim) for dim in range(x.ndim)])
