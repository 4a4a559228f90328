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

    @property
    def unit(self) -> float:
        """A value, over that of the f16 that has its bits."""
        return 2.0 ** (15 - self._bias)

    def in_units(self, codes: Tensor) -> Tensor:
        """The quick part of decoding, from signed codes. It takes e4m3's NaN for a number."""
        bits = codes.to(snell.i16) << 10 - self.mantissa  # the sign fills all above the exponent
        if self.exponent < 5:
            bits &= -0x8000 | (1 << 10 + self.exponent) - 1
        return bits.view(snell.f16).float()

    def decode(self, codes: Tensor) -> Tensor:
        """The f32 value of each code."""
        sign = 1 << self.exponent + self.mantissa
        values = self.in_units((codes.to(snell.i16) ^ sign) - sign) * self.unit
        if not self.nan:
            return values
        is_nan = (codes.to(snell.u32) & 127) + 1 >> 7
        return (values.view(snell.u32) | is_nan * 0x7FC00000).view(snell.f32)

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
