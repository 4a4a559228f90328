"""The rest of `torch.nn.functional`'s activations."""

from typing import Self

from snell.errors import ArgumentError
from snell.ir.dtypes import DType, f64
from snell.tensor.base import fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.functions import floating
from snell.tensor.ops.reductions import Reductions

# They make mean zero and variance one a fixed point: Klambauer and others, 2017.
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class Activations(Reductions):
    __slots__ = ()

    @floating
    def elu(self, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Self:
        return self._select(self > 0, self * scale, (self * input_scale).expm1() * (alpha * scale))

    def selu(self) -> Self:
        return self.elu(SELU_ALPHA, SELU_SCALE)

    def celu(self, alpha: float = 1.0) -> Self:
        if alpha == 0:
            fail("celu divides by alpha, which can't be zero", ArgumentError)
        return self.elu(alpha, input_scale=1 / alpha)

    def leaky_relu(self, negative_slope: float = 0.01) -> Self:
        return self._select(self > 0, self, self * negative_slope)

    def prelu(self, weight: Operand) -> Self:
        """One slope, or one for each channel, along dim 1."""
        slopes = self._tensor(weight)
        if slopes.ndim > 1 or slopes.numel() not in (1, *self.shape[1:2]):
            fail(f"slopes of shape {slopes.shape} don't fit the channels of shape {self.shape}")
        slopes = slopes.reshape([slopes.numel(), *[1] * (self.ndim - 2)][: self.ndim])
        return self._select(self > 0, self, self * slopes)

    def hardtanh(self, min_val: float = -1.0, max_val: float = 1.0) -> Self:
        if min_val > max_val:
            fail(f"hardtanh's min_val {min_val} is above its max_val {max_val}", ArgumentError)
        if not self.dtype.is_float:
            low, high = self.dtype.range
            min_val, max_val = int(max(min_val, low)), int(min(max_val, high))
        # Now, while an array can still become a hidden input, and not when the slope is wanted
        least, most = self._operand(min_val), self._operand(max_val)
        return self.clamp(least, most)._flat(lambda: (self <= least) | (self >= most))

    def relu6(self) -> Self:
        return self.hardtanh(0, 6)

    @floating
    def hardsigmoid(self) -> Self:
        return (self + 3).relu6() / 6

    @floating
    def hardswish(self) -> Self:
        return self * self.hardsigmoid()

    def hardshrink(self, lambd: float = 0.5) -> Self:
        return self.masked_fill(self.abs() <= lambd, 0)

    @floating
    def softshrink(self, lambd: float = 0.5) -> Self:
        if lambd < 0:
            fail(f"softshrink's lambd is zero or more, not {lambd}", ArgumentError)
        return self - self.clamp(-lambd, lambd)

    def threshold(self, threshold: float, value: float) -> Self:
        return self.masked_fill(self <= self._const(threshold, self.dtype), value)

    @floating
    def logsigmoid(self) -> Self:
        return self._select(self < 0, self, 0) - (-self._magnitude()).exp().log1p()

    @floating
    def softplus(self, beta: float = 1.0, threshold: float = 20.0) -> Self:
        scaled = self * beta
        return self._select(scaled > threshold, self, (-scaled).logsigmoid() / -beta)

    @floating
    def softsign(self) -> Self:
        return self / (1 + self.abs())

    @floating
    def tanhshrink(self) -> Self:
        # Lambert's continued fraction has tanh(x) = x / (1 + rest), so nothing cancels near zero.
        square = rest = self * self
        for odd in range(21 if self.dtype == f64 else 11, 1, -2):
            rest = square / (odd + rest)
        value = self._select(square < 2, self * (rest / (1 + rest)), self - self.tanh())
        return value._with_slope(self, lambda _: self.tanh().square())

    @floating
    def mish(self) -> Self:
        power = self.minimum(20).exp()
        grown = power * (power + 2)  # expm1(2 softplus(x))
        return self * (grown / (grown + 2))

    @floating
    def glu(self, dim: int = -1) -> Self:
        if not self.ndim or self._shape[self._dim(dim)] % 2 != 0:
            fail(f"glu halves dim {dim}, whose size in shape {self.shape} must be even")
        values, gates = self.chunk(2, dim)
        return values * gates.sigmoid()

    def softmin(self, dim: int, dtype: DType | None = None) -> Self:
        return (-self.to(dtype or self.dtype)).softmax(dim)
