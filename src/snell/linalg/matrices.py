"""What the factorisations share: each is a loop whose step updates a whole batch of matrices.

A step takes its row or its column by an index that is data, and masks what it must leave alone. So
all steps have one shape, and the time to compile doesn't depend on the size.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from snell.ir.dtypes import DType
from snell.ir.symbolic import Size
from snell.tensor.loops.control import scan
from snell.tensor.ops.views import broadcast_shapes
from snell.tensor.tensor import Tensor, arange

_T = TypeVar("_T")


def sweep(step: Callable[[_T, Tensor], _T], start: _T, count: Size, reverse: bool = False) -> _T:
    """`step` takes what it updates, and its own number."""
    if count == 0:
        return start
    last: _T = scan(lambda carry, k: (step(carry, k), None), start, arange(count), reverse=reverse)[
        0
    ]
    return last


def row(a: Tensor, k: Tensor) -> Tensor:
    """As a matrix of one row."""
    return a.index_select(-2, k)


def column(a: Tensor, k: Tensor) -> Tensor:
    return a.index_select(-1, k)


def places(a: Tensor) -> tuple[Tensor, Tensor]:
    """Each element's row and column."""
    return arange(a.shape[-2])[:, None], arange(a.shape[-1])


def diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1)


def identity(rows: Size, columns: Size, dtype: DType) -> Tensor:
    return arange(rows)[:, None].eq(arange(columns)).to(dtype)


def unit_lower(a: Tensor) -> Tensor:
    """What lies below the diagonal, under a diagonal of ones."""
    rows, columns = places(a)
    return a.where(rows > columns, rows.eq(columns).to(a.dtype))


def symmetric(a: Tensor, upper: bool = False) -> Tensor:
    """From one triangle. As in PyTorch, its gradient is shared evenly between the two."""
    rows, columns = places(a)
    whole = a.where(rows <= columns if upper else rows >= columns, a.mT)
    return whole._as_if(lambda: (a + a.mT) * 0.5)


def batched_as(x: Tensor, *others: Tensor) -> Tensor:
    """Matrices, repeated for the batch dims of the others."""
    batch = broadcast_shapes(*(y._shape[:-2] for y in (x, *others)))
    return x.expand(*batch, *x._shape[-2:])


def first_failure(has_failed: Tensor) -> Any:
    """Along the last dim, and counted from 1 as LAPACK does. It is zero if there is none."""
    is_before = has_failed.cumsum(-1).eq(0)
    return (is_before.sum(-1) + 1).where(has_failed.any(-1), 0).int()
