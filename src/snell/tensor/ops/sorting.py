"""Sorting, and what is found by it. Every sort is stable, and NaN ranks above infinity."""

from typing import Self

from snell.ir import dtypes
from snell.ir.graph import Op
from snell.ir.symbolic import Size
from snell.tensor.base import as_size, at_least, fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.order import selection, sorts
from snell.tensor.ops.order.keys import keys_of
from snell.tensor.ops.placing import Placing
from snell.tensor.ops.reductions import Extreme

LONGEST_SORTED = 256  # elements in a row, for which finding the best first saves less than it costs


class Sorting(Placing):
    __slots__ = ()

    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Self:
        if not self.ndim:
            return self._const(0, dtypes.i64)
        order = sorts.order(keys_of(self.movedim(dim, -1), descending))
        return order.movedim(-1, dim).to(dtypes.i64)

    def _at(self, dim: int, indices: Self) -> Extreme:
        return Extreme(self.gather(dim, indices) if self.ndim else self, indices)

    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Extreme:
        return self._at(dim, self.argsort(dim, descending))

    def topk(self, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extreme:  # noqa: A002
        """Always in order, and of equal values the first."""
        if not self.ndim:
            return self.sort(dim)
        guards = self.narrow(dim, 0, k)._node.guards
        size, count = self._shape[self._dim(dim)], as_size(k)
        if count.lo > 0 and selection.has_rounds(size, count):
            keys = keys_of(self._unary(Op.CAST, None, guards=guards).movedim(dim, -1), largest)
            indices = selection.in_rounds(keys, count.lo).to(dtypes.i64)
            return self._at(dim, indices.movedim(-1, dim))
        sorts_all = size.hi <= max(LONGEST_SORTED, 2 * count.hi)
        if count.lo < 1 or (sorts_all and not selection.has_tournament(size, count)):
            return self._at(dim, self.argsort(dim, largest).narrow(dim, 0, k))
        best, chosen = selection.first(self.movedim(dim, -1), count, largest)
        values, order = best._unary(Op.CAST, None, guards=guards).sort(-1, largest)
        indices = chosen.gather(-1, order).to(dtypes.i64)
        return Extreme(values.movedim(-1, dim), indices.movedim(-1, dim))

    def _ranked(self, dim: int, rank: Operand, keepdim: bool) -> Extreme:
        """`rank` may be a tensor, with a size of one along `dim`."""
        if not self.ndim:
            return self.sort(dim)
        ranks = self._tensor(rank).expand(self.narrow(dim, 0, 1)._shape)
        at = selection.position_of(keys_of(self.movedim(dim, -1)), ranks.movedim(dim, -1))
        found = self._at(dim, at.movedim(-1, dim).to(dtypes.i64))
        return found if keepdim else Extreme(*(x.squeeze(dim) for x in found))

    def kthvalue(self, k: Size, dim: int = -1, keepdim: bool = False) -> Extreme:
        size = self._shape[self._dim(dim)] if self.ndim else 1
        problem = f"k is from 1 to {size}, not {k}"
        guards = at_least(k, 1, problem) + at_least(size, k, problem)
        return self._ranked(dim, self._tensor(k - 1)._unary(Op.CAST, None, guards=guards), keepdim)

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
        low = self._const(0, dtypes.u32 if size.hi < 2**31 else dtypes.i64, sought._shape)
        high = low + size
        for _ in range(size.hi.bit_length()):
            middle = (low + high) >> 1
            there = rows.gather(-1, middle.minimum(size - 1))
            stops = (there > sought if right else there >= sought) | (low >= high)
            low, high = self._select(stops, low, middle + 1), self._select(stops, middle, high)
        return low.reshape(wanted._shape).to(dtypes.i64)

    def bucketize(self, boundaries: Operand, *, right: bool = False) -> Self:
        return self._tensor(boundaries).searchsorted(self, right=right)
