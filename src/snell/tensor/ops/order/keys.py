"""Signed integers in the order of any dtype's values, with NaN above infinity."""

from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.symbolic import Expr, Size
from snell.tensor.ops.placing import Placing

T = TypeVar("T", bound=Placing)
WORD = 32  # bits. Longer keys are taken a word at a time, which every device does well


@dataclass(frozen=True)
class Keys(Generic[T]):
    """Of equal keys, the earlier counts as the smaller."""

    values: T  # i32 or i64
    bits: int  # that they fit in

    @property
    def size(self) -> Expr:
        return self.values._shape[-1]

    @property
    def index(self) -> DType:
        """The dtype of positions and counts."""
        return dtypes.i32 if self.size.hi < 2**30 else dtypes.i64

    @property
    def largest(self) -> int:
        return (1 << self.bits - 1) - 1

    def positions(self) -> T:
        return self.values._positions(self.values._shape, self.values.ndim - 1).to(self.index)

    def like(self, values: T) -> Self:
        return replace(self, values=values)

    def padded(self, size: Size) -> Self:
        """What is added ranks last."""
        return self.like(self.values._placed(self.values.ndim - 1, 0, size, self.largest))

    def words(self) -> list[Self]:
        """Keys that give the same order when they are compared in turn."""
        if self.bits <= WORD:
            return [self]
        high = (self.values.view(dtypes.u64) >> WORD).to(dtypes.i32)
        low = self.values.to(dtypes.i32) + dtypes.i32.range[0]
        return [replace(self, values=word, bits=WORD) for word in (high, low)]


def keys_of(x: T, descending: bool = False) -> Keys[T]:
    bits = max(x.dtype.bits, 8)
    signed, top = dtypes.SIGNED[max(bits, WORD)], 1 << bits - 1
    if x.dtype.is_float:  # a sign and a magnitude: both zeros become 0
        raw = x.view(dtypes.SIGNED[bits]).to(signed)
        magnitude = raw & top - 1
        values = x._select(raw < 0, -magnitude, magnitude).masked_fill(x.isnan(), top - 1)
    else:
        values = x.to(signed) if x.dtype.kind == "int" else x.to(signed) + -top
    return Keys(~values if descending else values, bits)
