"""Polynomials that stand in for smooth functions, with the terms that a dtype can tell apart.

Their coefficients are worked out from each function's definition, when it is first used.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from snell.ir.dtypes import Array
from snell.tensor.ops.functions import Functions

SAMPLES = 128  # far more than any degree, so that their rounding errors average out
Curve = Callable[..., float]  # of a number, and then of any parameters


def integral(integrand: Callable[[Array], Array]) -> Any:
    """From zero to infinity, of what falls off as exp(-t) does or faster.

    The trapezoid rule converges geometrically on the logarithm of t.
    """
    step = 1 / 16
    t = np.exp(np.arange(-90, 4.5, step))
    return (integrand(t) * t).sum().item() * step


@functools.cache
def _fit(curve: Curve, low: float, high: float, eps: float, *parameters: Any) -> list[float]:
    """Chebyshev's series on an interval, cut short, in powers of the distance from its middle."""
    odd, middle, radius = 2 * np.arange(SAMPLES) + 1, (low + high) / 2, (high - low) / 2

    def wave(n: int) -> Any:
        return np.cos(n * odd % (4 * SAMPLES) * (math.pi / 2 / SAMPLES))

    values = np.array([curve(middle + radius * x, *parameters) for x in wave(1).tolist()])
    mean = math.fsum(values) / SAMPLES
    terms = [mean, *(2 * math.fsum((values - mean) * wave(n)) / SAMPLES for n in range(1, 64))]
    negligible = abs(values).max() * eps / 4
    count = next(n for n in range(2, 62) if max(map(abs, terms[n : n + 2])) < negligible)
    powers = np.polynomial.chebyshev.cheb2poly(terms[:count])
    return [float(c) / radius**n for n, c in enumerate(powers)]


def _by_reciprocal(t: float, curve: Curve, shift: float, *parameters: Any) -> float:
    return curve(1 / t - shift, *parameters)


class Approximations(Functions):
    """For f32 and f64."""

    __slots__ = ()

    @property
    def _limits(self) -> np.finfo[Any]:
        return np.finfo(self.dtype.numpy)

    def _series(self, coefficient: Callable[[int], float], reach: float) -> Self:
        """A power series that sums to about one, for elements no larger than `reach`."""
        negligible = float(self._limits.eps) / 8
        count = next(n for n in itertools.count(2) if abs(coefficient(n)) * reach**n < negligible)
        return self._polynomial([coefficient(n) for n in range(count)])

    def _fitted(self, curve: Curve, low: float, high: float, *parameters: Any) -> Self:
        """A curve that keeps about the same size from `low` to `high`."""
        powers = _fit(curve, low, high, float(self._limits.eps), *parameters)
        return (self - (low + high) / 2)._polynomial(powers)

    def _fitted_tail(self, curve: Curve, low: float, shift: float, *parameters: Any) -> Self:
        """The same from `low` to infinity, as a polynomial in 1 / (x + shift)."""
        t = (self + shift).reciprocal()
        return t._fitted(_by_reciprocal, 0, 1 / (low + shift), curve, shift, *parameters)
