"""Bessel functions of orders zero and one: power series near zero, and fitted envelopes beyond."""

import math
from typing import Self

import numpy as np

from snell.tensor.ops.approximations import integral
from snell.tensor.ops.elementary import ROOT_PI, Elementary
from snell.tensor.ops.functions import LN2, floating

WAVES_FROM, GROWTH_FROM, DECAY_FROM = 3, 8, 1  # where the series give way: J and Y, I, and K


def _weight(k: int, order: int) -> float:
    return 1 / (math.factorial(k) * math.factorial(k + order))


def _digamma(n: int) -> float:
    return math.fsum(1 / k for k in range(1, n)) - np.euler_gamma


def _envelope(z: complex, order: int) -> complex:
    """K(z) over sqrt(pi / 2 z) exp(-z). On the imaginary axis it gives J and Y."""
    power = order - 0.5
    area = integral(lambda t: np.exp(-t) * (t * (1 + t / (2 * z))) ** power)
    return complex(area / ROOT_PI * (order + 1))


def _decay(x: float, order: int) -> float:
    return _envelope(x, order).real * math.sqrt(math.pi / 2)


def _in_phase(square: float, order: int) -> float:
    return _envelope(-1j * math.sqrt(square), order).real


def _out_of_phase(square: float, order: int) -> float:
    return _envelope(-1j * (x := math.sqrt(square)), order).imag * x


def _growth(x: float, order: int) -> float:
    """I(x) sqrt(x) exp(-x), by the midpoint rule over the angles that matter."""
    step = min(math.pi, 20 / math.sqrt(x)) / 64
    angles = (np.arange(64) + 0.5) * step
    heights = np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.cos(order * angles)
    return math.fsum(heights) * step * math.sqrt(x) / math.pi


class Bessel(Elementary):
    __slots__ = ()

    def _regular(self, order: int, sign: int, reach: float) -> Self:
        """The series of I, or of J if its signs alternate."""
        total = (self * self * (sign / 4))._series(lambda k: _weight(k, order), reach**2 / 4)
        return total * (self * 0.5) if order else total

    def _singular(self, order: int, sign: int, reach: float) -> Self:
        """What the series of K and of Y have in common, apart from a pole."""

        def weight(k: int) -> float:
            return _weight(k, order) * (LN2 + (_digamma(k + 1) + _digamma(k + order + 1)) / 2)

        rest = (self * self * (sign / 4))._series(weight, reach**2 / 4)
        rest = rest * (self * 0.5) if order else rest
        return self.log() * self._regular(order, sign, reach) - rest

    def _waves(self, order: int) -> tuple[Self, Self]:
        """J and Y. Subtracting their phase from a large x would round it away."""
        square, sin, cos = self * self, self.sin(), self.cos()
        p, q = (
            square._fitted_tail(part, WAVES_FROM**2, 40, order)
            for part in (_in_phase, _out_of_phase)
        )
        real, imaginary = (sin - cos, -sin - cos) if order else (sin + cos, sin - cos)
        q, scale = q / self, self.sqrt() * ROOT_PI
        return (p * real - q * imaginary) / scale, (p * imaginary + q * real) / scale

    @floating
    def _j(self, order: int) -> Self:
        far, _ = (size := self._magnitude())._waves(order)
        far = far._negated_if(self < 0) if order else far
        return self._select(size < WAVES_FROM, self._regular(order, -1, WAVES_FROM), far)

    @floating
    def _y(self, order: int) -> Self:
        near, (_, far) = self._singular(order, -1, WAVES_FROM) * (2 / math.pi), self._waves(order)
        near = near - 2 / math.pi / self if order else near
        return self._select(self < WAVES_FROM, near, far).masked_fill(self.eq(0), -math.inf)

    @floating
    def _i(self, order: int, scaled: bool) -> Self:
        size, near = self._magnitude(), self._regular(order, 1, GROWTH_FROM)
        far = size._fitted_tail(_growth, GROWTH_FROM, 4, order) / size.sqrt()
        far = far._negated_if(self < 0) if order else far
        if scaled:
            return self._select(size < GROWTH_FROM, (-abs(self))._exp_times(near), far)
        far = size._exp_times(far).masked_fill(size.isposinf(), math.nan)  # as PyTorch does
        return self._select(size < GROWTH_FROM, near, far)

    @floating
    def _k(self, order: int, scaled: bool) -> Self:
        near = self._singular(order, 1, DECAY_FROM)
        near = near + self.reciprocal() if order else -near
        far = self._fitted_tail(_decay, DECAY_FROM, 2, order) / self.sqrt()
        near, far = (near * self.exp(), far) if scaled else (near, (-self)._exp_times(far))
        return self._select(self < DECAY_FROM, near, far).masked_fill(self.eq(0), math.inf)

    def bessel_j0(self) -> Self:
        return self._j(0)

    def bessel_j1(self) -> Self:
        return self._j(1)

    def bessel_y0(self) -> Self:
        return self._y(0)

    def bessel_y1(self) -> Self:
        return self._y(1)

    def i0(self) -> Self:
        return self._i(0, scaled=False)

    def i1(self) -> Self:
        return self._i(1, scaled=False)

    def i0e(self) -> Self:
        return self._i(0, scaled=True)

    def i1e(self) -> Self:
        return self._i(1, scaled=True)

    modified_bessel_i0, modified_bessel_i1 = i0, i1

    def modified_bessel_k0(self) -> Self:
        return self._k(0, scaled=False)

    def modified_bessel_k1(self) -> Self:
        return self._k(1, scaled=False)

    def scaled_modified_bessel_k0(self) -> Self:
        return self._k(0, scaled=True)

    def scaled_modified_bessel_k1(self) -> Self:
        return self._k(1, scaled=True)

    @floating
    def spherical_bessel_j0(self) -> Self:
        return (self.sin() / self).masked_fill(self.eq(0), 1).masked_fill(self.isinf(), 0)
