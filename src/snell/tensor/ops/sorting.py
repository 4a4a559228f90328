"""Sorting, and what is found by it. Every sort is stable, and NaN ranks above infinity."""

from typing import Self

from snell.ir import dtypes
from snell.ir.symbolic import Size, as_expr
from snell.tensor.base import at_least, fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.indexing import Indexing
from snell.tensor.ops.reductions import Extreme

LONGEST_COUNTED = 512  # up to here, comparing all pairs takes less time than a sort by digits
DIGIT = 4  # bits
_UNSIGNED = {1: dtypes.u8, 8: dtypes.u8, 16: dtypes.u16, 32: dtypes.u32, 64: dtypes.u64}


class Sorting(Indexing):
    __slots__ = ()

    def _keys(self) -> Self:
        """Unsigned integers in the order of the values."""
        unsigned = _UNSIGNED.get(self.dtype.bits, dtypes.u8)
        if self.dtype.kind in ("bool", "uint"):
            return self.to(unsigned)
        top = 1 << unsigned.bits - 1
        if not self.dtype.is_float:
            return self.view(unsigned) + top
        bits = self.view(unsigned)  # a sign and a magnitude: both zeros become `top`
        return self._select(bits < top, bits + top, -bits).masked_fill(self.isnan(), 2 * top - 1)

    def _order_by_counting(self) -> Self:
        at = self._positions(self._shape, self.ndim - 1).to(dtypes.i32)
        own, other, steps = self.unsqueeze(-1), self.unsqueeze(-2), self._iota(self._shape[-1])
        ahead = self._select(steps < steps[:, None], other <= own, other < own)
        return at.scatter(-1, ahead.sum(-1, dtype=dtypes.i32), at)

    def _order_by_digits(self) -> Self:
        """A pass for each digit, from the lowest. The passes are alike, so they share kernels."""
        index = dtypes.i32 if self._shape[-1].hi < 2**31 else dtypes.i64
        keys, order = self, self._positions(self._shape, self.ndim - 1).to(index)
        every = self._iota(as_expr(1 << DIGIT)).to(index)
        for _ in range(0, self.dtype.bits, DIGIT):
            digits = (keys & (1 << DIGIT) - 1).to(index).unsqueeze(-1)
            alike = digits.eq(every).cumsum(-2, dtype=index)
            lower = (digits < every).sum(-2, True, dtype=index)
            places = (alike + lower).gather(-1, digits).squeeze(-1) - 1
            keys, order = (x.scatter(-1, places, x) for x in (keys >> DIGIT, order))
        return order

    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Self:
        if not self.ndim:
            return self._const(0, dtypes.i64)
        keys = self.movedim(dim, -1)._keys()
        keys = ~keys if descending else keys
        is_short = keys._shape[-1].hi <= LONGEST_COUNTED
        order = keys._order_by_counting() if is_short else keys._order_by_digits()
        return order.movedim(-1, dim).to(dtypes.i64)

    def _at(self, dim: int, indices: Self) -> Extreme:
        return Extreme(self.gather(dim, indices) if self.ndim else self, indices)

    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Extreme:
        return self._at(dim, self.argsort(dim, descending))

    def topk(self, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extreme:  # noqa: A002
        """Always in order, and of equal values the first."""
        order = self.argsort(dim, largest)
        return self._at(dim, order.narrow(dim, 0, k) if self.ndim else order)

    def _ranked(self, dim: int, rank: Operand, keepdim: bool) -> Extreme:
        """`rank` may be a tensor, with a size of one along `dim`."""
        order = self.argsort(dim)
        if not self.ndim:
            return Extreme(self, order)
        shape = order.narrow(dim, 0, 1)._shape
        found = self._at(dim, order.gather(dim, self._tensor(rank).expand(shape)))
        return found if keepdim else Extreme(*(x.squeeze(dim) for x in found))

    def kthvalue(self, k: Size, dim: int = -1, keepdim: bool = False) -> Extreme:
        size = self._shape[self._dim(dim)] if self.ndim else 1
        for large, small in ((k, 1), (size, k)):
            at_least(large, small, f"k is from 1 to {size}, not {k}")
        return self._ranked(dim, k - 1, keepdim)

    def _median(self, dim: int | None, keepdim: bool, skips_nan: bool) -> Self | Extreme:
        if dim is None:
            values: Self = self.flatten()._median(0, False, skips_nan)[0]
            return values._as_if(
                lambda: self.where(self == values, 0).sum() / (self == values).sum()
            )
        numbers = (~self.isnan()).sum(dim, True)
        rank = (numbers - 1).maximum(0) // 2
        if not skips_nan and self.ndim:
            rank = self._select(numbers < self._shape[self._dim(dim)], numbers, rank)
        return self._ranked(dim, rank, keepdim)

    def median(self, dim: int | None = None, keepdim: bool = False) -> Self | Extreme:
        """The lower of two middle values. Along a dim, it comes with its indices."""
        return self._median(dim, keepdim, False)

    def nanmedian(self, dim: int | None = None, keepdim: bool = False) -> Self | Extreme:
        return self._median(dim, keepdim, True)

    def searchsorted(self, values: Operand, *, right: bool = False) -> Self:
        """Where each value would go in the sorted last dim, by bisection."""
        rows, wanted = self._pair(values)
        if not self.ndim or (self.ndim > 1 and self._shape[:-1] != wanted._shape[:-1]):
            fail(f"can't search shape {self.shape} for values of shape {wanted.shape}")
        sought, size = wanted.flatten() if self.ndim == 1 else wanted, self._shape[-1]
        low = self._const(0, dtypes.i64, sought._shape)
        high = low + size
        for _ in range(size.hi.bit_length()):
            middle = (low + high) >> 1
            there = rows.gather(-1, middle.minimum(size - 1))
            stops = (there > sought if right else there >= sought) | (low >= high)
            low, high = self._select(stops, low, middle + 1), self._select(stops, middle, high)
        return low.reshape(wanted._shape)

    def bucketize(self, boundaries: Operand, *, right: bool = False) -> Self:
        return self._tensor(boundaries).searchsorted(self, right=right)
