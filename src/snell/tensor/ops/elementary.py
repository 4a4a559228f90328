"""Trigonometric, hyperbolic and error functions, and the parts of a float."""

import functools
import math
from collections.abc import Callable
from decimal import Context
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from snell.errors import ArgumentError, DTypeError
from snell.ir.dtypes import SIGNED, DType, f32, f64, i32, widened
from snell.tensor.base import fail
from snell.tensor.ops.approximations import Approximations, integral
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.functions import LN2, LOG2E, floating

ROOT_PI = math.sqrt(math.pi)
HUGE = 2.0**60  # adding one to it changes nothing, and an f32 still holds its square
LN2_HIGH = round(LN2 * 4096) / 4096  # so short that its product with an exponent is exact
LN2_LOW = float(Context().subtract(Context().ln(2), Context().create_decimal(LN2_HIGH)))
_T = TypeVar("_T", bound="Elementary")


def floating_pair(method: Callable[[_T, _T], _T]) -> Callable[[_T, Operand], _T]:
    """As `floating`, for two operands that are promoted together."""

    @functools.wraps(method)
    def wrapped(self: _T, /, other: Operand) -> _T:
        dtype = self._float_type(other)
        return method(self.to(widened(dtype)), self._tensor(other, widened(dtype))).to(dtype)

    return wrapped


class Frexp(NamedTuple):
    mantissa: Any
    exponent: Any


def _atan_ratio(square: float) -> float:
    return math.atan(x := math.sqrt(square)) / x


def _erfcx_slope(x: float) -> float:
    """The s for which exp(x * x) erfc(x) is 1 / (1 + s x)."""
    below = integral(lambda t: np.exp(-t * (t + 2 * x)))
    above = integral(lambda t: np.exp(-t * t) * -np.expm1(-2 * x * t))
    return float(above / below / x)


def _erfinv_ratio(position: float) -> float:
    """What `_erfc_root` multiplies its guess by, from Newton's method on -log(erfc(x))."""
    x = guess = math.expm1(position * LN2)
    depth = guess * (guess + 2 / ROOT_PI)
    for _ in range(5):
        excess = x * _erfcx_slope(x)
        x -= (x * x + math.log1p(excess) - depth) * ROOT_PI / 2 / (1 + excess)
    return x / guess


class Elementary(Approximations):
    __slots__ = ()

    def _float_type(self, *others: Operand) -> DType:
        _, dtype = self._common(self, *others)
        return dtype if dtype.is_float else f32

    def _need_floats(self, name: str) -> None:
        if not self.dtype.is_float:
            fail(f"{name} needs floats, not {self.dtype}: cast them first", DTypeError)

    def _negated_if(self, condition: Self) -> Self:
        return self._select(condition, -self, self)

    def _is_odd(self) -> Self:
        """Of a float that is a whole number."""
        return (self * 0.5).floor() * 2 < self

    # The parts of a float

    def _pattern(self) -> Self:
        return self.view(SIGNED[self.dtype.bits])

    def signbit(self) -> Self:
        return (self._pattern() if self.dtype.is_float else self) < 0

    def _unsigned(self) -> Self:
        """`_magnitude`, for functions that take `signbit` apart."""
        return self._magnitude()._as_if(lambda: self._negated_if(self.signbit()))

    def copysign(self, other: Operand) -> Self:
        dtype = self._float_type(other)
        size, sign = (self._tensor(x, dtype)._pattern() for x in (self, other))
        top_bit, other_bits = size.dtype.range
        value = ((size & other_bits) + (sign & top_bit)).view(dtype)
        return value._as_if(lambda: self.to(dtype).abs()._negated_if(sign < 0))

    def nextafter(self, other: Operand) -> Self:
        x, goal = self._pair(other)
        x._need_floats("nextafter")
        start = self._select(x.eq(0), x.copysign(goal), x)
        outwards, pattern = (x < goal) ^ start.signbit(), start._pattern()
        moved = self._select(outwards, pattern + 1, pattern - 1).view(x.dtype)
        value = self._select((x < goal) | (x > goal), moved, self._select(x.isnan(), x, goal))
        return value._as_if(lambda: x.masked_fill(x == goal, 0))

    def frexp(self) -> Frexp:
        self._need_floats("frexp")
        x = self.to(widened(self.dtype))
        digits, half = x._limits.nmant, -x._limits.minexp  # the exponent field of 0.5
        subnormal = abs(x) < float(x._limits.tiny)
        pattern = self._select(subnormal, x * 2.0**digits, x)._pattern()
        exponent = ((pattern >> digits) & (2 * x._limits.maxexp - 1)) - half
        mantissa = (pattern - (exponent << digits)).view(x.dtype).to(self.dtype)
        exponent, ordinary = (
            exponent - subnormal.to(exponent.dtype) * digits,
            x.isfinite() & x.ne(0),
        )
        exponent = exponent.to(i32).where(ordinary, 0)
        return Frexp(mantissa.where(ordinary, self)._as_if(lambda: self.ldexp(-exponent)), exponent)

    def ldexp(self, other: Operand) -> Self:
        dtype, whole = self._float_type(other), not self._tensor(other).dtype.is_float
        x, exponent = self.to(widened(dtype)), self._tensor(other, widened(dtype))
        # In three steps, since the power may not fit where the result does. Only the last rounds.
        most = -x._limits.minexp
        exponent = exponent.clamp(-3 * most, 3 * most) if whole else exponent
        last = exponent.clamp(-most, most)
        middle = (exponent - last).clamp(-most, most)
        return (x * (exponent - last - middle).exp2() * middle.exp2() * last.exp2()).to(dtype)

    def frac(self) -> Self:
        self._need_floats("frac")
        return self - self.trunc()

    # Choices

    def isposinf(self) -> Self:
        return self >= math.inf

    def isneginf(self) -> Self:
        return self <= -math.inf

    def isclose(
        self, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Self:
        if rtol < 0 or atol < 0:
            fail(f"tolerances can't be negative, as rtol={rtol} or atol={atol} is", ArgumentError)
        a, b = self._pair(other)
        same = (a == b) | (a.isnan() & b.isnan()) if equal_nan else a == b
        a, b = a.to(a._float_type()), b.to(a._float_type())
        error = abs(a - b)
        return same | (error.isfinite() & (error <= abs(b * rtol) + atol))

    def fmax(self, other: Operand) -> Self:
        a, b = self._pair(other)
        return self._select((a < b) | a.isnan(), b, a)

    def fmin(self, other: Operand) -> Self:
        a, b = self._pair(other)
        return self._select((b < a) | a.isnan(), b, a)

    def nan_to_num(
        self, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
    ) -> Self:
        if not self.dtype.is_float:
            return self
        largest = float(np.nextafter(*np.array([math.inf, 0], self.dtype.numpy)))
        return (
            self.masked_fill(self.isnan(), 0.0 if nan is None else nan)
            .masked_fill(self.isposinf(), largest if posinf is None else posinf)
            .masked_fill(self.isneginf(), -largest if neginf is None else neginf)
        )

    def heaviside(self, values: Operand) -> Self:
        x, at_zero = self._pair(values)
        return self._select(x.eq(0), at_zero, (x > 0).to(x.dtype))

    def lerp(self, end: Operand, weight: Operand) -> Self:
        self._need_floats("lerp")
        dtype = self._float_type(end, weight)
        a, b, t = (self._tensor(x, widened(dtype)) for x in (self, end, weight))
        # From the nearer end, so that both ends are met exactly.
        return self._select(abs(t) < 0.5, a + (b - a) * t, b - (b - a) * (1 - t)).to(dtype)

    # Angles

    @floating
    def tan(self) -> Self:
        return self.sin() / self.cos()

    def _sin_pi(self) -> Self:
        """sin(pi x), with its zeros exactly at the whole numbers."""
        whole = self.round()
        return ((self - whole) * math.pi).sin()._negated_if(whole._is_odd())

    @floating
    def sinc(self) -> Self:
        return self._select(self.eq(0), 1.0, self._sin_pi() / (self * math.pi))

    def _angle(self, steep: Self) -> Self:
        """From a tangent between zero and one, or from a cotangent where the angle is steep."""
        angle = self * (self * self)._fitted(_atan_ratio, 0, 1)
        return self._select(steep, math.pi / 2 - angle, angle)

    @floating
    def atan(self) -> Self:
        steep = (size := self._unsigned()) > 1
        angle = self._select(steep, size.reciprocal(), size)._angle(steep)
        value = angle._negated_if(self.signbit())
        return value._with_slope(self, lambda _: (1 + self * self).reciprocal())

    @floating_pair
    def atan2(self, other: Self) -> Self:
        rise, run = self._unsigned(), other._unsigned()
        steep = rise > run
        small, large = self._select(steep, run, rise), self._select(steep, rise, run)
        # Two zeros or two infinities have no quotient.
        ratio = self._select(small >= large, (large > 0).to(self.dtype), small / large)
        angle = ratio._as_if(lambda: (small / large).where(large > 0, 0))._angle(steep)
        return self._select(other.signbit(), math.pi - angle, angle)._negated_if(self.signbit())

    @floating
    def asin(self) -> Self:
        return (self / ((1 - self) * (1 + self)).sqrt()).atan()

    @floating
    def acos(self) -> Self:
        return ((1 - self) / (1 + self)).sqrt().atan() * 2

    @floating_pair
    def hypot(self, other: Self) -> Self:
        size, edge = self._magnitude() + other.abs(), 2.0 ** (self._limits.maxexp * 3 // 8)
        # A power of two keeps the squares in range, and rounds nothing.
        scale = self._const(1, self.dtype).masked_fill(size > edge, edge**-2)
        scale = scale.masked_fill(size < 1 / edge, edge**2)
        length = ((self * scale).square() + (other * scale).square()).sqrt() / scale
        return length.masked_fill(self.isinf() | other.isinf(), math.inf)

    # Exponentials and logarithms

    def _exp_times(self, factor: Operand) -> Self:
        """factor exp(x), finite wherever the product is, and without the rounding of x log2(e)."""
        x = self.clamp(-1400, 1400) if self.dtype == f64 else self.clamp(-170, 170)
        twos = (x * (LOG2E / 2)).round()
        rest, root = x - twos * (2 * LN2_HIGH) - twos * (2 * LN2_LOW), twos.exp2()
        return rest.exp().mul(factor) * root * root

    @floating
    def sinh(self) -> Self:
        near = self * (self * self)._series(lambda n: 1 / math.factorial(2 * n + 1), 1)
        half = (size := self._magnitude())._exp_times(0.5)
        return self._select(size < 1, near, (half - 0.25 / half)._negated_if(self < 0))

    @floating
    def cosh(self) -> Self:
        half = self._magnitude()._exp_times(0.5)
        return half + 0.25 / half

    def _log_of_growth(self, excess: Self) -> Self:
        """log(1 + excess), where the excess tends to 2 x and may have overflowed."""
        far = self > HUGE
        logarithm = self._select(far, self, excess).log1p()
        return self._select(far, logarithm + LN2, logarithm)

    @floating
    def asinh(self) -> Self:
        size, square = self._unsigned(), self * self
        excess = size + square / (1 + (1 + square).sqrt())
        return size._log_of_growth(excess)._negated_if(self.signbit())

    @floating
    def acosh(self) -> Self:
        above = self - 1
        return self._log_of_growth(above + above.sqrt() * (self + 1).sqrt())

    @floating
    def atanh(self) -> Self:
        size = self._unsigned()
        return ((size * 2 / (1 - size)).log1p() * 0.5)._negated_if(self.signbit())

    @floating
    def log10(self) -> Self:
        return self.to(f64).log2() * math.log10(2)  # so that an f32's powers of ten come out whole

    def _gap(self, other: Self) -> Self:
        """The distance between two values, which is zero between equal infinities too."""
        distance = (self - other)._magnitude()
        return distance.masked_fill(self == other, 0)._as_if(lambda: distance)

    @floating_pair
    def logaddexp(self, other: Self) -> Self:
        return self.clamp_min(other) + (-self._gap(other))._exp_times(1).log1p()

    @floating_pair
    def logaddexp2(self, other: Self) -> Self:
        return self.clamp_min(other) + (-self._gap(other)).exp2().log1p() * LOG2E

    @floating
    def logit(self, eps: float | None = None) -> Self:
        p = self
        if eps is not None and eps >= 0:
            low = self._const(eps, self.dtype)
            p = self._select(p < low, low, p.clamp_max(1 - low))
        return self._select(p < 0.25, (p / (1 - p)).log(), ((p * 2 - 1) / (1 - p)).log1p())

    @floating_pair
    def xlogy(self, other: Self) -> Self:
        return self._times_logarithm(other.log(), other)

    @floating_pair
    def xlog1py(self, other: Self) -> Self:
        return self._times_logarithm(other.log1p(), other)

    def _times_logarithm(self, logarithm: Self, of: Self) -> Self:
        value = (plain := self * logarithm).masked_fill(self.eq(0) & ~of.isnan(), 0)
        return value._as_if(lambda: plain.masked_fill(self.eq(0) & ~logarithm.isfinite(), 0))

    # The error function's tail

    def _exp_of_square(self, scale: float) -> Self:
        """exp(scale x x), for a power of two. The head of x is short enough to square exactly."""
        size = self._magnitude().minimum(40)
        head = (size * 64).floor() * (1 / 64)
        return (head * head * scale)._exp_times(((size - head) * (size + head) * scale).exp())

    def _erfcx_of_positive(self) -> Self:
        return 0.5 / (0.5 + self * 0.5 * self._fitted_tail(_erfcx_slope, 0, 3))

    @floating
    def erfc(self) -> Self:
        tail = self._exp_of_square(-1) * self._magnitude()._erfcx_of_positive()
        return self._select(self < 0, 2 - tail, tail)

    def _erfc_root(self) -> Self:
        """The x at which -log(erfc(x)) has this value. That is about x x + 2 x / sqrt(pi)."""
        deepest = -math.log(float(self._limits.smallest_subnormal))
        guess = self / ((self + 1 / math.pi).sqrt() + 1 / ROOT_PI)
        ratio = (guess + 1).log2()._fitted(_erfinv_ratio, 0, math.log2(math.sqrt(deepest) + 1))
        return self._select(self.isposinf(), self, guess * ratio)

    @floating
    def erfinv(self) -> Self:
        return (-(-self._unsigned()).log1p())._erfc_root()._negated_if(self.signbit())
