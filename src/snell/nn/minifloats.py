"""Floats of eight and four bits, as arithmetic on their codes.

Decoding compares nothing and only widens, since a step that took fewer bits than the codes would be
folded into a weight of its own.
"""

from dataclasses import dataclass

import snell
from snell import Tensor


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a mantissa. With five bits of exponent it has infinities."""

    exponent: int  # bits
    mantissa: int
    largest: float
    nan: bool = False  # whether the largest code is NaN, in a format with no infinities

    @property
    def _bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    def decode(self, codes: Tensor) -> Tensor:
        """The f32 value of each code, by way of the f16 that has its bits."""
        width, shift = self.exponent + self.mantissa, 10 - self.mantissa
        wide = codes.to(snell.u16)
        size = (wide & (1 << width) - 1) << shift
        bits = size + ((wide & 1 << width) << 15 - width)
        if self.nan:  # only the largest code carries into the bit that then fills the exponent
            bits += size + (1 << shift) & 1 << width + shift
        return bits.view(snell.f16).float() * 2.0 ** (15 - self._bias)

    def encode(self, x: Tensor) -> Tensor:
        """The nearest code, and at a tie the even one. What is too large becomes the largest."""
        x, width = x.float(), self.exponent + self.mantissa
        size = x.abs().clamp(max=self.largest)
        exponent = (size.view(snell.i32) >> 23).clamp(min=128 - self._bias)  # as f32 biases it
        steps = (size * (254 + self.mantissa - exponent << 23).view(snell.f32)).round().int()
        code = snell.where(
            x.isnan(), (1 << width) - 1, (exponent - 128 + self._bias << self.mantissa) + steps
        )
        sign = (x.view(snell.i32) < 0).int() << width
        return (code + sign).to(snell.u4 if width < 4 else snell.u8)


e4m3 = Minifloat(4, 3, 448, nan=True)
e5m2 = Minifloat(5, 2, 57344)
e2m1 = Minifloat(2, 1, 6)
