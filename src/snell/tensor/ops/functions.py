"""Elementary functions and activations. Narrow floats are computed in f32 and rounded once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import numpy as np

from snell.errors import ArgumentError, DTypeError
from snell.ir.dtypes import boolean, f32, f64, widened
from snell.ir.graph import Op
from snell.tensor.base import Base, fail
from snell.tensor.ops.arithmetic import Arithmetic, Operand

LN2, LOG2E = math.log(2), 1 / math.log(2)
ERF_IS_ONE = 6.0  # from here on, in f64 too
NO_TAIL = 16.0  # from here on, an f32 holds nothing of the normal distribution
_T = TypeVar("_T", bound=Arithmetic)
_P = ParamSpec("_P")


def floating(method: Callable[Concatenate[_T, _P], _T]) -> Callable[Concatenate[_T, _P], _T]:
    """The method sees f32 or f64. Its result has the tensor's own float type, or else f32."""

    @functools.wraps(method)
    def wrapped(self: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        dtype = self.dtype if self.dtype.is_float else f32
        return method(self.to(widened(dtype)), *args, **kwargs).to(dtype)

    return wrapped


@functools.cache
def _erfc_fit() -> tuple[list[float], float, float]:
    """p, a and b such that erfc(x) = exp(-x * x) * p(a + b / (2 + x)), up to ERF_IS_ONE."""
    scaled = np.vectorize(lambda t: math.erfc(x := 1 / t - 2) * math.exp(x * x))
    fit = np.polynomial.Chebyshev.interpolate(scaled, 20, [1 / (2 + ERF_IS_ONE), 1 / 2])
    shift, scale = fit.mapparms()
    return (
        [float(c) for c in np.polynomial.chebyshev.cheb2poly(fit.coef)],
        float(shift),
        float(scale),
    )


@functools.cache
def _normal_tail_fit() -> list[float]:
    """p such that a normal variable exceeds x with a chance of 2 ** p(x), give or take 3e-8.

    At this degree the last coefficient is negative, so that holds past the fitted range too.
    """
    x = (1 - np.cos(np.linspace(0, np.pi, 200))) * 2.75
    twice = np.array([math.erfc(at * math.sqrt(0.5)) for at in x])
    weights = twice * (1 + x) + 2e-6
    fit = np.polynomial.polynomial.polyfit(x, np.log2(twice), range(1, 9), w=weights)
    return [-1.0, *map(float, fit[1:])]


class Functions(Arithmetic):
    __slots__ = ()

    def _polynomial(self, coefficients: Sequence[float]) -> Self:
        result = self * coefficients[-1]
        for coefficient in reversed(coefficients[1:-1]):
            result = (result + coefficient) * self
        return result + coefficients[0]

    @floating
    def exp2(self) -> Self:
        return self._unary(Op.EXP2)

    @floating
    def log2(self) -> Self:
        return self._unary(Op.LOG2)

    @floating
    def sqrt(self) -> Self:
        return self._unary(Op.SQRT)

    @floating
    def reciprocal(self) -> Self:
        return self._unary(Op.RECIP)

    @floating
    def sin(self) -> Self:
        return self._unary(Op.SIN, 0)

    @floating
    def cos(self) -> Self:
        return self._unary(Op.SIN, 1)

    @floating
    def rsqrt(self) -> Self:
        return self.sqrt().reciprocal()

    @floating
    def exp(self) -> Self:
        return (self * LOG2E).exp2()

    @floating
    def log(self) -> Self:
        return self.log2() * LN2

    @floating
    def expm1(self) -> Self:
        terms = 15 if self.dtype == f64 else 8
        series = self * self._polynomial([1 / math.factorial(n + 1) for n in range(terms)])
        return self._select(abs(self) < 0.5, series, self.exp() - 1)._as_if(self.exp)

    @floating
    def log1p(self) -> Self:
        rounded = self + 1  # the ratio below undoes this rounding
        return self._select(
            rounded.eq(1) | self.eq(math.inf), self, rounded.log() * (self / (rounded - 1))
        )._as_if(rounded.log)

    @floating
    def tanh(self) -> Self:
        grown = (self.clamp(-20, 20) * 2).expm1()
        return (grown / (grown + 2))._with_slope(self, lambda y: 1 - y * y)

    @floating
    def erf(self) -> Self:
        terms = 13 if self.dtype == f64 else 6
        taylor = [
            2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1)
            for n in range(terms)
        ]
        size = self._magnitude().minimum(ERF_IS_ONE)
        square = size * size
        if self.dtype == f64:
            fit, shift, scale = _erfc_fit()
            far = 1 - (-square).exp() * (scale / (size + 2) + shift)._polynomial(fit)
        else:  # twice a normal tail, which takes no division
            tail = [x * math.sqrt(2) ** n + (n == 0) for n, x in enumerate(_normal_tail_fit())]
            far = 1 - size._polynomial(tail).exp2()
        return self._select(
            size < 0.5, self * square._polynomial(taylor), self._select(self < 0, -far, far)
        )

    @floating
    def sigmoid(self) -> Self:
        value = (1 + (self * -LOG2E).exp2()).reciprocal()
        return value._with_slope(self, lambda y: y * (1 - y))

    @floating
    def silu(self) -> Self:
        def slope(_: Self) -> Self:
            gate = self.sigmoid()
            return gate * (1 + self * (1 - gate))

        return (self / (1 + (self * -LOG2E).exp2()))._with_slope(self, slope)

    @floating
    def gelu(self, approximate: str = "none") -> Self:
        if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
            return self * (self * (1 + 0.044715 * self * self) * math.sqrt(8 / math.pi)).sigmoid()
        if approximate != "none":
            fail(f"approximate is 'none' or 'tanh', not {approximate!r}", ArgumentError)
        if self.dtype == f64:
            return self * 0.5 * (1 + (self * math.sqrt(0.5)).erf())
        value = self._gelu(self._magnitude())
        return value._as_if(lambda: self._gelu(self._magnitude().minimum(NO_TAIL)))

    def _gelu(self, size: Self) -> Self:
        tail = size._polynomial(_normal_tail_fit()).exp2()
        return self * self._select(self < 0, tail, 1 - tail)

    def relu(self) -> Self:
        value = self.clamp_min(0)
        return value._as_if(lambda: self.masked_fill(value <= 0, 0))

    def square(self) -> Self:
        return self**2

    def __pow__(self, exponent: Operand) -> Self:
        exponent = self._operand(exponent)
        base, power = self._pair(exponent)
        dtype, is_number = base.dtype, isinstance(exponent, int | float)
        if not dtype.is_float and not is_number:
            return base._integer_power(power)
        if not dtype.is_float and exponent < 0:
            fail("an integer's exponent can't be negative: cast it to a float", DTypeError)
        if is_number and (not dtype.is_float or exponent in range(-2, 9)):
            return base.to(widened(dtype))._whole_power(int(exponent)).to(dtype)
        if is_number and abs(exponent) == 0.5:
            return base.sqrt() if exponent > 0 else base.rsqrt()
        # In f64, since the logarithm's rounding error is multiplied by the exponent.
        x, y = (
            base.to(f64),
            (self._tensor(exponent, widened(dtype)) if is_number else power).to(f64),
        )
        plain = (y * abs(x).log2()).exp2()
        size = self._select(y.eq(0) | x.eq(1) | x.abs().eq(1) & y.isinf(), 1.0, plain)
        if dtype == f64:  # 10 ** 2 must be 100, and nothing wider rounds it there
            is_whole = x.eq(x.floor()) & y.eq(y.floor()) & (y >= 0)
            size = self._select(is_whole, size.round(), size)
        whole, negative = y == y.floor(), (x < 0) | (1 / x < 0)
        flipped = negative & whole & ((y * 0.5).floor() * 2 != y)
        undefined = (x < 0) & (x > -math.inf) & ~whole

        def formula() -> Any:
            signed = plain * self._select(flipped, -1.0, 1.0).masked_fill(undefined, math.nan)
            slope = y.eq(1).to(f64).masked_fill((y > 0) & (y < 1), math.inf) + x * y.eq(2)
            return self._select(x.eq(0) & (y >= 0), x * slope, signed)

        count = _as_count(exponent)
        if count is not None and dtype == f32:
            return x._counted_power(count)._as_if(formula).to(dtype)
        value = self._select(flipped, -size, size)
        return self._select(undefined, math.nan, value)._as_if(formula).to(dtype)

    def _counted_power(self, count: Self) -> Self:
        """With a tensor of whole exponents, few of the special cases are left."""
        size = (count.to(f32).to(f64) * abs(self).log2()).exp2().masked_fill(count.eq(0), 1)
        is_odd = (count & 1).to(boolean) & (abs(count.to(f32)) < 2**24)  # a larger f32 is even
        return size * self._select(((self < 0) | (1 / self < 0)) & is_odd, -1.0, 1.0)

    def _whole_power(self, n: int) -> Self:
        if n < 0:
            return self._whole_power(-n).reciprocal()
        if n < 2:
            return self if n else self._const(1, self.dtype, self._shape)
        half = self._whole_power(n // 2)
        return half * half * self if n % 2 else half * half

    def _integer_power(self, exponent: Self) -> Self:
        """By squaring. A negative exponent leaves only 1 and -1 standing."""
        result, square = self._const(1, self.dtype), self
        for bit in range(self.dtype.range[1].bit_length()):
            result = self._select((exponent & 1 << bit).ne(0), result * square, result)
            square = square * square
        return result.masked_fill((exponent < 0) & abs(self).ne(1), 0)

    def __rpow__(self, base: Operand) -> Self:
        power, x = self._pair(base)
        if isinstance(base, int | float) and base == 2 and power.dtype.is_float:
            return power.exp2()
        rounded = f32.convert(base) if isinstance(base, int | float) else 0
        if power.dtype == f32 and 0 < rounded < math.inf and rounded != 1:  # no special cases
            return (power.to(f64) * math.log2(rounded)).exp2().to(f32)
        return x**power

    pow = __pow__


def _as_count(exponent: Any) -> Any:
    """The integer tensor that it is, or that it was just cast from."""
    if isinstance(exponent, Base) and exponent._node.op is Op.CAST and exponent.dtype == f32:
        exponent = type(exponent)(exponent._node.args[0], exponent.graph)
    return exponent if isinstance(exponent, Base) and exponent.dtype.kind == "int" else None
