"""The normal distribution's functions, and with them all of `torch.special`."""

import math
from typing import Self

from snell.tensor.ops.functions import floating
from snell.tensor.special.bessel import Bessel
from snell.tensor.special.incomplete_gamma import IncompleteGamma
from snell.tensor.special.polynomials import Polynomials


class Special(IncompleteGamma, Bessel, Polynomials):
    __slots__ = ()

    @floating
    def erfcx(self) -> Self:
        scaled = self._magnitude()._erfcx_of_positive()
        return self._select(self < 0, self._exp_of_square(1) * 2 - scaled, scaled)

    def _scaled_normal_tail(self) -> Self:
        """The probability of more than |x|, over exp(-x x / 2)."""
        return (self._magnitude() * math.sqrt(0.5))._erfcx_of_positive() * 0.5

    @floating
    def ndtr(self) -> Self:
        tail = self._scaled_normal_tail() * self._exp_of_square(-0.5)
        return self._select(self < 0, tail, 1 - tail)

    @floating
    def log_ndtr(self) -> Self:
        scaled = self._scaled_normal_tail()
        tail = scaled * self._exp_of_square(-0.5)
        rest = tail * tail * tail._series(lambda n: 1 / (n + 2), 1 / 16)  # rounds less than log1p
        positive = self._select(tail < 1 / 16, -tail - rest, (-tail).log1p())
        return self._select(self < 0, scaled.log() - self * 0.5 * self, positive)

    @floating
    def ndtri(self) -> Self:
        lower = self < 0.5
        both_tails = self._select(lower, self, 1 - self) * 2
        return ((0 - both_tails.log())._erfc_root() * math.sqrt(2))._negated_if(lower)

    @floating
    def entr(self) -> Self:
        return (-self).xlogy(self).masked_fill(self < 0, -math.inf)
