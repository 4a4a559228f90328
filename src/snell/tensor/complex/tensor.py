"""`ComplexTensor`: arithmetic and the elementary functions, in those of its parts."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar, cast

import numpy as np

from snell.tensor.base import Base
from snell.tensor.complex.parts import Parts, is_complex, parts_of
from snell.tensor.ops.arithmetic import Operand

LARGEST_WHOLE_POWER = 64  # that is made by squaring
_T = TypeVar("_T")  # an extended function keeps the type that it has with real operands


class ComplexTensor(Parts):
    """A complex value in a graph, with PyTorch's methods."""

    __slots__ = ()

    def _like(self, other: Operand) -> ComplexTensor:
        """Any operand, as a complex tensor. A number takes this one's dtype."""
        if isinstance(other, ComplexTensor):
            return other
        real, imag = parts_of(other)
        _, dtype = self.real._common(self.real, real)
        return ComplexTensor(self.real._tensor(real, dtype), 0 if imag is None else imag)

    def conj(self) -> ComplexTensor:
        return ComplexTensor(self.real, -self.imag)

    conj_physical = conj

    @property
    def mH(self) -> Any:  # noqa: N802
        return self.conj().mT

    def _turned(self) -> ComplexTensor:
        """Times i."""
        return ComplexTensor(-self.imag, self.real)

    # Arithmetic

    def __neg__(self) -> ComplexTensor:
        return ComplexTensor(-self.real, -self.imag)

    def __add__(self, other: Operand) -> ComplexTensor:
        real, imag = parts_of(other)
        return ComplexTensor(self.real + real, self.imag if imag is None else self.imag + imag)

    def __sub__(self, other: Operand) -> ComplexTensor:
        real, imag = parts_of(other)
        return ComplexTensor(self.real - real, self.imag if imag is None else self.imag - imag)

    def __rsub__(self, other: Operand) -> ComplexTensor:
        return (-self).__add__(other)

    def __mul__(self, other: Operand) -> ComplexTensor:
        return cast(ComplexTensor, multilinear(operator.mul, [self, other]))

    def __matmul__(self, other: Operand) -> ComplexTensor:
        return cast(ComplexTensor, multilinear(operator.matmul, [self, other]))

    def __rmatmul__(self, other: Operand) -> ComplexTensor:
        return cast(ComplexTensor, multilinear(lambda a, b: a.__rmatmul__(b), [self, other]))

    def __truediv__(self, other: Operand) -> ComplexTensor:
        """By Smith's method, which never squares the divisor."""
        if not is_complex(other):
            return ComplexTensor(self.real / other, self.imag / other)
        divisor = self._like(other)
        steep = abs(divisor.imag) > abs(divisor.real)
        (near, far), (large, small) = self._exchanged(steep), divisor._exchanged(steep)
        ratio = (small / large).masked_fill(large.eq(0), 0)
        length = large + small * ratio
        imag = (far - near * ratio) / length
        return ComplexTensor((near + far * ratio) / length, imag._negated_if(steep))

    def _exchanged(self, condition: Any) -> tuple[Any, Any]:
        return self.imag.where(condition, self.real), self.real.where(condition, self.imag)

    def __rtruediv__(self, other: Operand) -> ComplexTensor:
        return self._like(other) / self

    def reciprocal(self) -> ComplexTensor:
        return 1 / self

    def square(self) -> ComplexTensor:
        return self * self

    def __pow__(self, exponent: Operand) -> ComplexTensor:
        if isinstance(exponent, int | float):
            if abs(exponent) <= LARGEST_WHOLE_POWER and exponent % 1 == 0:
                return self._whole_power(int(exponent))
            if abs(exponent) == 0.5:
                return self.sqrt() if exponent > 0 else self.rsqrt()
        power, is_zero = self._like(exponent), self.eq(0)
        value = (self.log() * power).exp()
        return value.masked_fill(is_zero & (power.real > 0), 0).masked_fill(power.eq(0), 1)

    def _whole_power(self, n: int) -> ComplexTensor:
        if n < 0:
            return self._whole_power(-n).reciprocal()
        if n < 2:
            return self if n else self._like(1).expand(self.shape)
        even = self._whole_power(n // 2).square()
        return even * self if n % 2 else even

    def __rpow__(self, base: Operand) -> ComplexTensor:
        return self._like(base) ** self

    # Choices and tests

    def where(self, condition: Operand, other: Operand) -> ComplexTensor:
        return cast(ComplexTensor, linear(lambda a, b: a.where(condition, b), [self, other]))

    def masked_fill(self, mask: Operand, value: Operand) -> ComplexTensor:
        return cast(ComplexTensor, linear(lambda a, b: a.masked_fill(mask, b), [self, value]))

    def __eq__(self, other: Operand) -> Any:
        if other is None:
            return NotImplemented
        real, imag = parts_of(other)
        return self.real.eq(real) & self.imag.eq(0 if imag is None else imag)

    def __ne__(self, other: Operand) -> Any:
        return NotImplemented if other is None else ~(self == other)

    __hash__ = Parts.__hash__

    def isnan(self) -> Any:
        return self.real.isnan() | self.imag.isnan()

    def isinf(self) -> Any:
        return self.real.isinf() | self.imag.isinf()

    def isfinite(self) -> Any:
        return self.real.isfinite() & self.imag.isfinite()

    # Polar form

    def __abs__(self) -> Any:
        return self.real.hypot(self.imag)._flat(lambda: self.eq(0))

    def angle(self) -> Any:
        return self.imag.atan2(self.real)

    def sgn(self) -> ComplexTensor:
        return self.div(abs(self)).masked_fill(self.eq(0), 0)

    def exp(self) -> ComplexTensor:
        size = self.real.exp()
        return ComplexTensor(size * self.imag.cos(), _vanishing(size, self.imag.sin()))

    def log(self) -> ComplexTensor:
        return ComplexTensor(abs(self).log(), self.angle())

    def log2(self) -> ComplexTensor:
        return self.log() / math.log(2)

    def log10(self) -> ComplexTensor:
        return self.log() / math.log(10)

    def sqrt(self) -> ComplexTensor:
        """The larger part comes first, since the formula for the other would cancel."""
        large = (self.real._magnitude() * 0.5 + abs(self) * 0.5).sqrt()
        small = (self.imag._unsigned() * 0.5 / large).masked_fill(large.eq(0), 0)
        real, imag = ComplexTensor(large, small)._exchanged(self.real < 0)
        return ComplexTensor(real, imag._negated_if(self.imag.signbit()))

    def rsqrt(self) -> ComplexTensor:
        return self.sqrt().reciprocal()

    def sigmoid(self) -> ComplexTensor:
        is_negative = self.real < 0
        small = self.where(is_negative, -self).exp()
        return small.where(is_negative, 1) / (small + 1)

    # Hyperbolic functions, and the circular ones that they are on the other axis

    def sinh(self) -> ComplexTensor:
        x, y = self.real, self.imag
        return ComplexTensor(x.sinh() * y.cos(), _vanishing(x.cosh(), y.sin()))

    def cosh(self) -> ComplexTensor:
        x, y = self.real, self.imag
        return ComplexTensor(x.cosh() * y.cos(), _vanishing(x.sinh(), y.sin()))

    def tanh(self) -> ComplexTensor:
        x, y = self.real.tanh(), self.imag.tan()
        return ComplexTensor(x, y) / ComplexTensor(1, x * y)

    def sin(self) -> ComplexTensor:
        return -self._turned().sinh()._turned()

    def cos(self) -> ComplexTensor:
        return self._turned().cosh()

    def tan(self) -> ComplexTensor:
        return -self._turned().tanh()._turned()

    add = __radd__ = __add__
    mul = __rmul__ = __mul__
    matmul = mm = bmm = __matmul__
    sub, div, neg, pow, abs = __sub__, __truediv__, __neg__, __pow__, __abs__
    eq, ne = __eq__, __ne__


def _vanishing(size: Any, factor: Any) -> Any:
    """Their product, which is zero with the factor, even if the size has overflowed."""
    plain = size * factor
    return factor.where(factor.eq(0), plain)._as_if(lambda: plain)


def _real_zero(x: Operand) -> Operand:
    """The imaginary part of what is real."""
    if isinstance(x, Base):
        return x._const(0, x.dtype, x._shape)
    return np.zeros(x.shape, bool) if getattr(x, "shape", ()) else 0


def linear(function: Callable[..., _T], operands: Sequence[Operand]) -> _T:
    """Extends a function of real tensors that is linear in all of them together, as `cat` is."""
    parts = [parts_of(x) if is_complex(x) else (x, _real_zero(x)) for x in operands]
    real, imag = zip(*parts, strict=True)
    return cast(_T, ComplexTensor(function(*real), function(*imag)))


def multilinear(function: Callable[..., _T], operands: Sequence[Operand]) -> _T:
    """Extends one that is linear in each, as a product is. Each imaginary part brings an i."""
    choices = [[*enumerate(parts_of(x))][: 1 + is_complex(x)] for x in operands]
    real, imag = list[Any](), list[Any]()
    for chosen in itertools.product(*choices):
        turns = sum(turn for turn, _ in chosen)
        term: Any = function(*(part for _, part in chosen))
        (imag if turns % 2 else real).append(-term if turns % 4 > 1 else term)
    return cast(_T, ComplexTensor(reduce(operator.add, real), reduce(operator.add, imag)))
