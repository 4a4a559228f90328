"""Orthogonal polynomials that have no closed form, by their three-term recurrences.

The degree may be a tensor, so a loop runs up to the highest, and each element stops at its own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from snell.interop.torch.tables.registry import last_resorts
from snell.ir.dtypes import f64, widened
from snell.tensor.loops.control import while_loop
from snell.tensor.tensor import Tensor, full

Recurrence = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of x, k, and P(k - 1) and P(k)
RECURRENCES: dict[str, Recurrence] = {
    "hermite_polynomial_h": lambda x, k, before, now: 2 * x * now - 2 * k * before,
    "hermite_polynomial_he": lambda x, k, before, now: x * now - k * before,
    "laguerre_polynomial_l": lambda x, k, before, now: (
        ((2 * k + (1 - x)) * now - k * before) / (k + 1)
    ),
    "legendre_polynomial_p": lambda x, k, before, now: (
        ((2 * k + 1) * x * now - k * before) / (k + 1)
    ),
}


def _polynomial(name: str, point: Any, degree: Any, *, like: Tensor) -> Tensor:
    """As in eager, a negative degree gives zero, and one at which Hermite's overflow gives NaN."""
    dtype = widened(like.dtype)
    x, n = Tensor._tensor(point, dtype), Tensor._tensor(degree, dtype).trunc().expand(like.shape)
    highest = (512 if dtype == f64 else 128) if name.startswith("hermite") else 2**62
    steps = n.where(n <= highest, 0).long()

    def advance(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        k, before, now = state
        after = RECURRENCES[name](x, k.to(dtype), before, now)
        return k + 1, now, after.where(steps > k, now)

    def goes_on(state: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return ((steps > state[0]) & ~state[2].isnan()).any()

    value: Tensor = while_loop(goes_on, advance, (full((), 0), like.to(dtype), like.to(dtype) + 1))[
        2
    ]
    return value.masked_fill(n > highest, math.nan).where(n >= 0, 0)


last_resorts({f"special_{name}": partial(_polynomial, name) for name in RECURRENCES})
