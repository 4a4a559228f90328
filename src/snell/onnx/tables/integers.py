"""Sums of products of quantised operands, taken in integers.

Zero points are multiplied out, so that both factors of the large sum stay bytes. A product whose
operands were only just dequantised, as in a model of QDQ form, is taken from their codes too.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from snell.ir import dtypes
from snell.ir.graph import Op
from snell.onnx.sizes.questions import RUNNING, fitted, known
from snell.tensor.tensor import Tensor

LONGEST_SUM = 1 << 16  # products of bytes, whose total is sure to fit 32 bits


@dataclass(frozen=True)
class Coded:
    """Its values are `(codes - zero) * scale`. Those two broadcast with the codes."""

    codes: Tensor
    zero: Tensor | int = 0
    scale: Tensor | float = 1.0

    @classmethod
    def of(cls, codes: Tensor, zero: Tensor | None, scale: Tensor | float = 1.0) -> Self:
        return cls(codes, 0 if zero is None or is_zero(zero) else zero.int(), scale)

    def transposed(self) -> Self:
        def turned(x: Any) -> Any:
            return x.T if isinstance(x, Tensor) else x

        return replace(self, codes=self.codes.T, zero=turned(self.zero), scale=turned(self.scale))

    def signed(self) -> Self:
        """The same values, with codes of i8. Most CPUs multiply unsigned bytes by signed ones."""
        if self.codes.dtype != dtypes.u8:
            return self
        zero = self.zero - 128
        if isinstance(zero, Tensor) and is_zero(zero):
            zero = 0
        return replace(self, codes=(self.codes.int() - 128).to(dtypes.i8), zero=zero)


def is_zero(x: Tensor) -> bool:
    if x._node.op is Op.WEIGHT:
        return not np.asarray(x._node.attrs[1]).any()
    found = known(x)
    return found is not None and not any(found)


def _notes() -> dict[Any, Coded]:
    return RUNNING.get().notes


def remember(values: Tensor, coded: Coded) -> None:
    if coded.codes.dtype in (dtypes.i8, dtypes.u8) and values.dtype == dtypes.f32:
        _notes()[values._node] = coded


def sources(x: Tensor, w: Tensor, weight_dim: int) -> tuple[Coded, Coded] | None:
    """If both are dequantised, with one scale for `x`, and for `w` at most one along that dim."""
    a, b = _notes().get(x._node), _notes().get(w._node)
    if a is None or b is None or min(x.ndim, w.ndim) < 2:
        return None
    steps = w.numel() // w._shape[weight_dim]
    varying = [
        [n for n, size in enumerate(getattr(y.scale, "shape", ())) if size != 1] for y in (a, b)
    ]
    fits = not varying[0] and varying[1] in ([], [weight_dim]) and steps.hi <= LONGEST_SUM
    return (a, b) if fits else None


def products(
    contract: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    w: Tensor,
    zeros: tuple[Tensor | int, Tensor | int],
    reduced: tuple[Tensor, Tensor],
) -> Tensor:
    """`contract(x - zeros[0], w - zeros[1])`, where each zero broadcasts with that result.

    `reduced` has, for each operand, ones in the least shape that the other can be contracted with.
    """
    total, (x_zero, w_zero), (x_ones, w_ones) = contract(x, w), zeros, reduced
    has_x, has_w = (isinstance(zero, Tensor) or zero != 0 for zero in zeros)
    if has_w:
        total = total - contract(x, w_ones) * w_zero
    if has_x:
        sums = contract(x_ones, w)
        total = total - (sums - contract(x_ones, w_ones) * w_zero if has_w else sums) * x_zero
    return total


def matmul(a: Coded, b: Coded) -> Tensor:
    b = b.signed()
    x, w = fitted(a.codes, [b.codes._shape[max(b.codes.ndim - 2, 0)]]).int(), b.codes.int()
    if min(x.ndim, w.ndim) < 2:
        return (x - a.zero) @ (w - b.zero)
    ones = Tensor._const(1, dtypes.i32, x._shape[-1:])
    return products(Tensor.matmul, x, w, (a.zero, b.zero), (ones[None], ones[:, None]))


def scaled_matmul(a: Coded, b: Coded) -> Tensor:
    return matmul(a, b).float() * (Tensor._tensor(a.scale) * b.scale)
