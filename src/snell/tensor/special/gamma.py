"""The gamma function's logarithm, its derivatives, and Hurwitz's zeta function."""

import functools
import math
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from typing import Self

import numpy as np

from snell.errors import ArgumentError
from snell.ir.dtypes import DType, f32, f64
from snell.ir.graph import Op
from snell.tensor.base import as_size, fail
from snell.tensor.ops.approximations import integral
from snell.tensor.ops.elementary import Elementary, floating_pair
from snell.tensor.ops.functions import floating

STIRLING_FROM = 3
# For Euler and Maclaurin's formula: the terms that are summed, and the corrections for the rest.
SUMMED, CORRECTIONS = {f32: 6, f64: 10}, {f32: 5, f64: 8}
LARGEST_FACTORIAL = 170


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, k) * _bernoulli(k) for k in range(n))
    return Fraction(-earlier, n + 1) if n else Fraction(1)


def _stirling_error(x: float) -> float:
    """x times what Stirling's formula leaves out of lgamma(x), by Binet's integral."""
    return float(2 * x * integral(lambda t: np.arctan(t / x) / np.expm1(2 * math.pi * t)))


def _lgamma_without_zeros(x: float) -> float:
    """lgamma(1 + x) / (x (x - 1)), in decimals, since floats would cancel near those zeros."""

    def shifted(z: Decimal) -> Decimal:
        far, total = z + 40, Decimal(0)
        for n in range(2, 18, 2):
            top, bottom = (_bernoulli(n) / (n * (n - 1))).as_integer_ratio()
            total += top / far ** (n - 1) / bottom
        rising = math.prod((z + k for k in range(1, 40)), start=Decimal(1))
        return total + (far - Decimal("0.5")) * far.ln() - far - rising.ln()

    with localcontext(Context(prec=32)):
        z = Decimal(x)
        return float((shifted(z) - shifted(Decimal(0))) / (z * (z - 1)))


class Gamma(Elementary):
    __slots__ = ()

    def _is_pole(self) -> Self:
        return (self <= 0) & (self <= self.floor())

    def _log_factorial(self) -> Self:
        """lgamma(1 + x), from zero to two."""
        return self * (self - 1) * self._fitted(_lgamma_without_zeros, 0, STIRLING_FROM - 1)

    def _stirling_rest(self) -> Self:
        """lgamma(x) - (x - 1/2) (log(x) - 1)."""
        error = self._fitted_tail(_stirling_error, STIRLING_FROM, 1) / self
        return error + (math.log(2 * math.pi) - 1) / 2

    @floating
    def lgamma(self) -> Self:
        small = (size := self.abs()) < 1
        logarithm = size.log()
        near = self._select(small, size, size - 1)._log_factorial()
        far = (size - 0.5) * (logarithm - 1) + size._stirling_rest()
        smooth = self._select(size < STIRLING_FROM, near, far)  # of 1 + size, if that is small
        reflected = -(abs(self._sin_pi()) / math.pi * size.maximum(1)).log() - smooth
        value = self._select(self < 0, reflected, smooth + (-logarithm).where(small, 0))
        return value.masked_fill(self._is_pole(), math.inf)

    @floating
    def mvlgamma(self, p: int) -> Self:
        if not isinstance(p, int) or p < 1:
            fail(f"mvlgamma's p is a whole number, one or more, not {p!r}", ArgumentError)
        halves = self._iota(as_size(p)).to(self.dtype) * 0.5
        terms = (self.unsqueeze(-1) - halves).lgamma()
        total = terms._unary(Op.SUM_REDUCE, self.ndim, shape=self._shape)
        return total + p * (p - 1) / 4 * math.log(math.pi)

    @floating
    def digamma(self) -> Self:
        x, count = self.to(f64), SUMMED[self.dtype]  # the parts cancel near its zeros
        positive = self._select(x < 0, 1 - x, x)
        far = positive + count
        orders = range(2, 2 * CORRECTIONS[self.dtype] + 1, 2)
        corrections = (far**-2)._polynomial([0, *(float(_bernoulli(n) / n) for n in orders)])
        value = far.log() - 0.5 / far - corrections
        for k in reversed(range(count)):
            value -= (positive + k if k else positive).reciprocal()
        reflected = value - math.pi / ((x - x.round()) * math.pi).tan()
        return self._select(x < 0, reflected.masked_fill(x._is_pole(), math.nan), value)

    @floating
    def polygamma(self, n: int) -> Self:
        if not isinstance(n, int) or not 0 <= n <= LARGEST_FACTORIAL:
            fail(f"polygamma's order is from 0 to {LARGEST_FACTORIAL}, not {n!r}", ArgumentError)
        if n == 0:
            return self.digamma()
        zeta = self._const(n + 1, f64)._zeta(self.to(f64), self.dtype)
        return zeta * float((-1) ** (n + 1) * math.factorial(n))

    @floating_pair
    def zeta(self, other: Self) -> Self:
        s, q = self.to(f64), other.to(f64)  # a logarithm's rounding error is multiplied by s
        undefined = (s < 1) | ((q < 0) & (s > s.floor()) & ~q._is_pole())
        return (
            s._zeta(q, self.dtype).masked_fill(undefined, math.nan).masked_fill(s.eq(1), math.inf)
        )

    def _zeta(self, q: Self, precision: DType) -> Self:
        """The sum of (q + k)^-s. Its terms below zero are the difference of two more such sums."""
        above = self._zeta_of_positive(self._select(q < 0, q - q.floor(), q), precision)
        below, beyond = (self._zeta_of_positive(x, precision) for x in (q.ceil() - q, 1 - q))
        whole = self._select(self._is_odd(), above - below + beyond, above + below - beyond)
        return self._select(q < 0, whole, above).masked_fill(q._is_pole(), math.inf)

    def _zeta_of_positive(self, q: Self, precision: DType) -> Self:
        s, far = self.minimum(1e300), q + SUMMED[precision]
        # The bound only matters where the power that multiplies the corrections is zero.
        bounded, inverse_square = self.minimum(2000), far**-2
        corrections = self._const(0, f64)
        for n in range(2 * CORRECTIONS[precision], 0, -2):
            rising = (bounded + (n - 2)) * (bounded + (n - 3)) if n > 2 else bounded
            weight = float(_bernoulli(n) / math.factorial(n))
            corrections = (corrections + weight) * rising * inverse_square
        total = (far.log2() * (1 - s)).exp2() * (1 / (s - 1) + 0.5 / far + corrections)
        for k in reversed(range(SUMMED[precision])):
            total += ((q + k).log2() * -s).exp2()
        return total
