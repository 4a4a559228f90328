"""The matrix exponential: Taylor's series of a matrix that is halved until it is small, squared
back. It works in f64, since each squaring doubles the error."""

from snell.ir.dtypes import f64
from snell.linalg.matrices import batched_as, identity, sweep
from snell.tensor.loops.control import cond
from snell.tensor.tensor import Tensor

TERMS = 18  # the next is below f64's precision, at a norm of one
MOST_SQUARINGS = 64  # a loop of a fixed length has a gradient, and skips those that aren't needed


def exponential(a: Tensor) -> Tensor:
    x, count = a.to(f64), a.shape[-1]
    if x._shape[-1].hi <= 1:
        return x.exp()
    norm = abs(x.detach()).sum(-2, True).amax(-1, True)
    halvings = norm.log2().ceil().clamp(0, MOST_SQUARINGS)
    small, one = x * (-halvings).exp2(), batched_as(identity(count, count, f64), x)

    def add_term(total: Tensor, k: Tensor) -> Tensor:
        return one + small @ total / (k + 1)

    def square(power: Tensor, k: Tensor) -> Tensor:
        is_due = halvings > k
        squared: Tensor = cond(
            is_due.any(), lambda: (power @ power).where(is_due, power), lambda: power
        )
        return squared

    return sweep(square, sweep(add_term, one, TERMS, reverse=True), MOST_SQUARINGS)
