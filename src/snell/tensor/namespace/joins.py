"""Functions of several tensors, and those whose arguments aren't a method's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from snell.errors import ArgumentError
from snell.ir.symbolic import total
from snell.tensor.base import fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.views import broadcast_shapes
from snell.tensor.surface.boundary import exposed
from snell.tensor.tensor import Tensor, cat, stack

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "block_diag",
    "broadcast_tensors",
    "cartesian_prod",
    "column_stack",
    "concat",
    "concatenate",
    "dstack",
    "hstack",
    "isin",
    "meshgrid",
    "polygamma",
    "row_stack",
    "std_mean",
    "var_mean",
    "vstack",
]

concat = concatenate = cat


def _listed(tensors: Sequence[Any]) -> list[Tensor]:
    """From either `f(a, b)` or `f([a, b])`."""
    is_nested = len(tensors) == 1 and isinstance(tensors[0], list | tuple)
    return [Tensor._tensor(x) for x in (tensors[0] if is_nested else tensors)]


def _with_dims(x: Tensor, count: int) -> Tensor:
    while x.ndim < count:
        x = x.unsqueeze(-1 if x.ndim == 2 else 0)
    return x


def _at_least(count: int, tensors: Sequence[Any]) -> Any:
    found = tuple(_with_dims(x, count) for x in _listed(tensors))
    return found[0] if len(tensors) == 1 and not isinstance(tensors[0], list | tuple) else found


def atleast_1d(*tensors: Any) -> Any:
    return _at_least(1, tensors)


def atleast_2d(*tensors: Any) -> Any:
    return _at_least(2, tensors)


def atleast_3d(*tensors: Any) -> Any:
    return _at_least(3, tensors)


def hstack(tensors: Sequence[Operand]) -> Tensor:
    parts = atleast_1d(tensors)
    return cat(parts, int(bool(parts) and parts[0].ndim > 1))


def vstack(tensors: Sequence[Operand]) -> Tensor:
    return cat(atleast_2d(tensors), 0)


def dstack(tensors: Sequence[Operand]) -> Tensor:
    return cat(atleast_3d(tensors), 2)


def column_stack(tensors: Sequence[Operand]) -> Tensor:
    return cat([x if x.ndim > 1 else x.reshape(x.numel(), 1) for x in _listed([tensors])], 1)


row_stack = vstack


def block_diag(*tensors: Operand) -> Tensor:
    blocks = atleast_2d(tensors)
    if any(x.ndim > 2 for x in blocks):
        fail("a block on a diagonal has at most two dims")
    widths = [x._shape[1] for x in blocks]
    return cat([x.pad([total(widths[:n]), total(widths[n + 1 :])]) for n, x in enumerate(blocks)])


def broadcast_tensors(*tensors: Operand) -> tuple[Tensor, ...]:
    parts = _listed(tensors)
    shape = broadcast_shapes(*(x._shape for x in parts), ())
    return tuple(x.expand(shape) for x in parts)


def meshgrid(*tensors: Any, indexing: str | None = "ij") -> tuple[Tensor, ...]:
    """With "xy", the first two dims change places, as in NumPy."""
    if indexing not in ("ij", "xy", None):
        fail(f"indexing is 'ij' or 'xy', not {indexing!r}", ArgumentError)
    axes = atleast_1d(_listed(tensors))
    if any(x.ndim > 1 for x in axes):
        fail(f"meshgrid takes vectors, not shapes {' and '.join(str(x.shape) for x in axes)}")
    shape = tuple(x._shape[0] for x in axes)
    grids = [x[(..., *[None] * (len(axes) - n - 1))].expand(shape) for n, x in enumerate(axes)]
    is_turned = indexing == "xy" and len(axes) > 1
    return tuple(x.transpose(0, 1) if is_turned else x for x in grids)


def cartesian_prod(*tensors: Operand) -> Tensor:
    grids = meshgrid(*tensors)
    return grids[0] if len(grids) == 1 else stack([x.flatten() for x in grids], 1)


@exposed
def isin(elements: Operand, test_elements: Operand, *, invert: bool = False) -> Tensor:
    dtype = Tensor._common(elements, test_elements)[1]
    sought, known = (Tensor._tensor(x, dtype) for x in (elements, test_elements))
    found = sought.unsqueeze(-1).eq(known.flatten()).any(-1)
    return ~found if invert else found


def polygamma(n: int, input: Operand) -> Tensor:  # noqa: A002
    return Tensor._tensor(input).polygamma(n)


@exposed
def var_mean(
    input: Operand,  # noqa: A002
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    x = Tensor._tensor(input)
    return x.var(dim, unbiased, keepdim, correction=correction), x.mean(dim, keepdim)


@exposed
def std_mean(
    input: Operand,  # noqa: A002
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    x = Tensor._tensor(input)
    return x.std(dim, unbiased, keepdim, correction=correction), x.mean(dim, keepdim)
