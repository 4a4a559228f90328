"""Gaussian elimination with partial pivoting, and what the factors give."""

from typing import Any, NamedTuple

from snell.ir.dtypes import i32
from snell.ir.symbolic import Size, minimum
from snell.linalg import triangular
from snell.linalg.matrices import (
    batched_as,
    column,
    diagonal,
    places,
    row,
    sweep,
    unit_lower,
)
from snell.tensor.tensor import Tensor, arange, where, zeros


class Factors(NamedTuple):
    """As LAPACK has them: step k exchanged row k with row `pivots[k]`, counted from 1."""

    LU: Any
    pivots: Any


def factor(a: Tensor) -> Factors:
    """A column of zeros is left as it is, so a singular matrix has factors too."""
    (rows, columns), steps = places(a), arange(minimum(*a.shape[-2:]))

    def eliminate(carry: tuple[Tensor, Tensor], k: Tensor) -> tuple[Tensor, Tensor]:
        rest, pivots = carry
        best = abs(column(rest, k)).where(rows >= k, -1).argmax(-2, True)
        rest = _rows_in(rest, _exchange(rows, k, best))
        own = row(rest, k)
        pivot = column(own, k)
        multiples = column(rest, k) / pivot.masked_fill(pivot.eq(0), 1)
        below = where(columns > k, rest - multiples * own, multiples.where(columns.eq(k), rest))
        return below.where(rows > k, rest), where(steps.eq(k), best.squeeze(-1).int() + 1, pivots)

    unset = zeros(*a.shape[:-2], *steps.shape, dtype=i32)
    return Factors(*sweep(eliminate, (a, unset), steps.shape[0]))


def _exchange(rows: Tensor, k: Tensor, other: Tensor) -> Tensor:
    return where(rows.eq(k), other, where(rows.eq(other), k, rows))


def _rows_in(a: Tensor, order: Tensor) -> Tensor:
    """`order` has a column for each matrix."""
    a = batched_as(a, order)
    return a.gather(-2, order.expand(a.shape))


def _order(pivots: Tensor, count: Size) -> Tensor:
    """The row of the matrix that each row of its factors came from."""
    rows, is_in_range = arange(count)[:, None], (pivots >= 1) & (pivots <= count)
    pivots = pivots._requiring(is_in_range.all(), "a pivot is a row's number, counted from 1")
    pivots = pivots.where(is_in_range, 1)

    def exchange(order: Tensor, k: Tensor) -> Tensor:
        return _rows_in(order, _exchange(rows, k, row(pivots[..., None], k) - 1))

    return sweep(exchange, batched_as(rows, pivots[..., None]), pivots.shape[-1])


def permutation(pivots: Tensor, count: Size) -> Tensor:
    """The P of `P @ L @ U`, in bools."""
    return arange(count)[:, None].eq(_order(pivots, count).mT)


def triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    count = minimum(*packed.shape[-2:])
    return unit_lower(packed.narrow(-1, 0, count)), packed.narrow(-2, 0, count).triu()


def solve(factors: Factors, b: Tensor, transposed: bool = False) -> Tensor:
    """The x of `a @ x = b`, or of `a.mT @ x = b`."""
    packed, order = factors.LU, _order(factors.pivots, b.shape[-2])
    if not transposed:
        y = triangular.solve(packed, _rows_in(b, order), upper=False, unit=True)
        return triangular.solve(packed, y, upper=True)
    y = triangular.solve(packed.mT, b, upper=False)
    x = triangular.solve(packed.mT, y, upper=True, unit=True)
    return x.scatter(-2, order.expand(x.shape), x)


def determinant(factors: Factors) -> Tensor:
    return diagonal(factors.LU).prod(-1)._negated_if(_is_odd(factors.pivots))


def signed_logarithm(factors: Factors) -> tuple[Tensor, Tensor]:
    """The determinant's sign, and the logarithm of its size."""
    own = diagonal(factors.LU)
    return own.sign().prod(-1)._negated_if(_is_odd(factors.pivots)), abs(own).log().sum(-1)


def _is_odd(pivots: Tensor) -> Tensor:
    exchanges = pivots.ne(arange(1, pivots.shape[-1] + 1)).sum(-1)
    return (exchanges & 1).bool()
