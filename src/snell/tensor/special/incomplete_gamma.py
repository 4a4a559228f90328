"""The regularised incomplete gamma functions P(a, x) and Q(a, x), which add up to one.

Below x = 1 they come from a power series. Beyond, the tail that leads away from the peak at x = a
is the integral of something smooth and falling, which one rule of quadrature suits for every a.
"""

import math
from functools import partial
from typing import Self

from snell.ir.dtypes import DType, f32, f64
from snell.ir.symbolic import as_expr
from snell.tensor.ops.elementary import floating_pair
from snell.tensor.ops.reductions import Reductions
from snell.tensor.special.gamma import STIRLING_FROM, Gamma

TERMS, POINTS = {f32: 11, f64: 18}, {f32: 40, f64: 80}  # of the series, and of the quadrature
REACH = 3.75  # of the quadrature's variable, on either side of zero


class IncompleteGamma(Gamma, Reductions):
    __slots__ = ()

    @floating_pair
    def igamma(self, other: Self) -> Self:
        return self.to(f64)._tails(other.to(f64), self.dtype)[0]

    @floating_pair
    def igammac(self, other: Self) -> Self:
        return self.to(f64)._tails(other.to(f64), self.dtype)[1]

    def _tails(self, x: Self, precision: DType) -> tuple[Self, Self]:
        a, small = self, self < STIRLING_FROM - 1
        x = x._flat(partial(x.eq, 0))
        direct, stirling = a * x.log() - a._log_factorial(), a._log_poisson(x)
        lower, upper = a._tails_by_series(x, self._select(small, direct, stirling + x), precision)
        density = self._select(small, direct - x, stirling).exp()
        tail = a * a._tail_integral(x, precision) * density
        tail = tail.masked_fill(a.isposinf() | x.isposinf() | x.eq(0), 0)
        series = (x < 1) & (x > 0) & a.isfinite()
        lower = self._select(series, lower, self._select(x < a, tail, 1 - tail))
        upper = self._select(series, upper, self._select(x < a, 1 - tail, tail))
        defined = (a >= 0) & (x >= 0) & (a + x > 0) & (a.isfinite() | x.isfinite())
        return lower.where(defined, math.nan), upper.where(defined, math.nan)

    def _exp_excess(self) -> Self:
        """exp(x) - 1 - x."""
        near = self * self * self._series(lambda n: 1 / math.factorial(n + 2), 0.5)
        return self._select(self.abs() < 0.5, near, self.exp() - 1 - self)

    def _log_poisson(self, x: Self) -> Self:
        """log(x^a exp(-x) / a!) by Stirling's formula, arranged so that no large terms cancel."""
        a, b = self, self + 1
        offset = (x - a - 1) / b
        fall = self._select(
            offset.abs() < 0.5, offset.log1p()._exp_excess(), offset - (x / b).log()
        )
        return -(a * fall + offset + (b.log() + 1) * 0.5 + b._stirling_rest())

    def _tails_by_series(self, x: Self, log_first: Self, precision: DType) -> tuple[Self, Self]:
        """P is x^a / a! times the sum of (-x)^n a / ((a + n) n!)."""
        rest, negated = self._const(0, f64), -x
        for n in range(TERMS[precision], 0, -1):
            rest = (rest + 1 / math.factorial(n) / (self + n)) * negated
        first = log_first.exp()
        rest = rest * self * first
        return first + rest, -log_first.expm1() - rest

    def _tail_integral(self, x: Self, precision: DType) -> Self:
        """Of t^(a - 1) exp(-t), over x^a exp(-x), with t = x exp(u) and u leading away from a."""
        step = 2 * REACH / POINTS[precision]
        nodes = self._iota(as_expr(POINTS[precision])).to(f64) * step - REACH
        # Points crowd towards u = 0 doubly exponentially, as the integrand falls at the other end.
        crowding = (-nodes).exp()
        spread = (nodes - crowding).exp()
        a, x = self.unsqueeze(-1), x.unsqueeze(-1)
        width = (x - a).abs().maximum(x.sqrt()).reciprocal()
        # Upwards it is t itself, and not u, in which the integrand falls exponentially.
        distance = width * spread
        u = self._select(x < a, -distance, distance.log1p())
        exponent = (a - x) * u - x * u._exp_excess() - u.relu()
        return (exponent.exp() * distance * (crowding + 1)).sum(-1) * step
