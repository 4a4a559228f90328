"""Chebyshev's polynomials in closed form, so that the degree may be a tensor.

With x = cos(t), each is f((n + offset) t) / f(offset t), where f is the sine or the cosine.
Beyond one, the same holds of the hyperbolic functions.
"""

from typing import Self

from snell.ir.dtypes import f64
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.elementary import Elementary

KINDS = {"t": (0, False), "u": (1, True), "v": (0.5, False), "w": (0.5, True)}  # offset, is a sine


class Polynomials(Elementary):
    __slots__ = ()

    def _chebyshev(self, kind: str, degree: Operand, shifted: bool = False) -> Self:
        # In f64, since the angle's rounding error is multiplied by the degree.
        x, n = self.to(f64), self._tensor(degree, f64).trunc()
        x, (offset, is_sine) = x * 2 - 1 if shifted else x, KINDS[kind]
        # Negating x negates the odd degrees, and exchanges the third kind with the fourth.
        sine = (x < 0) ^ is_sine if offset == 0.5 else self._tensor(is_sine)
        size = abs(x)
        inside, outside = size._oscillating(n, offset, sine), size._growing(n, offset, sine)
        value = self._select(size < 1, inside, outside)
        if offset:
            value = self._select(size.eq(1) & sine, n / offset + 1, value)
        value = value._negated_if((x < 0) & n._is_odd()).masked_fill(n < 1, 1)
        return value.where(n >= 0, 0).to(self._float_type(degree))

    def _oscillating(self, n: Self, offset: float, sine: Self) -> Self:
        height = ((1 - self) * (1 + self)).sqrt()
        steep = height > self
        # An odd function is measured from its zero at x = 0, to stay accurate near it.
        turned = steep & n._is_odd() & (offset != 0.5)
        angle = self._select(steep, self / height, height / self)._angle(steep & ~turned)
        phase = (n + offset) * angle
        wave = self._select(sine | turned, phase.sin(), phase.cos())
        wave = wave._negated_if(turned & (n * 0.5).floor()._is_odd())
        if offset == 0.5:
            return wave / (self._select(sine, 1 - self, 1 + self) * 0.5).sqrt()
        return wave / height if offset else wave

    def _growing(self, n: Self, offset: float, sine: Self) -> Self:
        rate = self.acosh()
        # What is left of each f once its exponential growth is taken out, which can't overflow.
        falls = ((rate * (multiple * -2)).expm1() for multiple in (n + offset, offset))
        above, below = (self._select(sine, -fall, fall + 2) for fall in falls)
        return (n * rate)._exp_times(above / (below if offset else 2))

    def chebyshev_polynomial_t(self, n: Operand) -> Self:
        return self._chebyshev("t", n)

    def chebyshev_polynomial_u(self, n: Operand) -> Self:
        return self._chebyshev("u", n)

    def chebyshev_polynomial_v(self, n: Operand) -> Self:
        return self._chebyshev("v", n)

    def chebyshev_polynomial_w(self, n: Operand) -> Self:
        return self._chebyshev("w", n)

    def shifted_chebyshev_polynomial_t(self, n: Operand) -> Self:
        return self._chebyshev("t", n, shifted=True)

    def shifted_chebyshev_polynomial_u(self, n: Operand) -> Self:
        return self._chebyshev("u", n, shifted=True)

    def shifted_chebyshev_polynomial_v(self, n: Operand) -> Self:
        return self._chebyshev("v", n, shifted=True)

    def shifted_chebyshev_polynomial_w(self, n: Operand) -> Self:
        return self._chebyshev("w", n, shifted=True)
