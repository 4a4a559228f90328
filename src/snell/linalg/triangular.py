"""Substitution in a triangular system, and Cholesky's factorisation."""

from snell.linalg.matrices import batched_as, column, places, row, sweep, symmetric
from snell.tensor.tensor import Tensor, where


def solve(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """The x of `a @ x = b`. Only a's triangle is read, and with `unit` not even its diagonal."""
    rows, _ = places(b)

    def substitute(x: Tensor, k: Tensor) -> Tensor:
        coefficients = column(a, k)
        known = row(x, k) if unit else row(x, k) / row(coefficients, k)
        is_unknown = rows < k if upper else rows > k
        rest = x - coefficients.where(is_unknown, 0) * known
        return where(is_unknown, rest, known.where(rows.eq(k), x))

    return sweep(substitute, batched_as(b, a), a.shape[-1], reverse=upper)


def cholesky(a: Tensor, upper: bool) -> Tensor:
    """From the same triangle of `a`. A minor that isn't positive definite leaves a NaN on the
    diagonal."""
    rows, columns = places(a)

    def eliminate(rest: Tensor, k: Tensor) -> Tensor:
        own = row(rest, k)
        own = (own / column(own, k).sqrt()).where(columns >= k, 0)
        return where(rows > k, rest - own.mT * own, own.where(rows.eq(k), rest))

    factor = sweep(eliminate, symmetric(a, upper), a.shape[-1])
    return factor if upper else factor.mT


def cholesky_solve(factor: Tensor, b: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return solve(lower.mT, solve(lower, b, upper=False), upper=True)
