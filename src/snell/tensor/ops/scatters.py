"""Writes at positions that are data. Each gives a new tensor."""

from collections.abc import Sequence
from typing import Self

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.tensor.base import fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.indexing import Indexing
from snell.tensor.ops.views import ONE, broadcast_shapes


class Scatters(Indexing):
    __slots__ = ()

    def index_put(
        self, indices: Sequence[Operand], values: Operand, accumulate: bool = False
    ) -> Self:
        """An index of None takes a whole dim. One mask may stand for the indices of its dims."""
        given = {n: self._operand(x) for n, x in enumerate(indices) if x is not None}
        new = self._tensor(values, self.dtype)
        for dim, mask in given.items():
            if len(given) == 1 and getattr(mask, "dtype", None) == dtypes.boolean:
                return self._put_where(dim, self._tensor(mask), new, accumulate)
        places = self._advanced_places({n: self._index(x) for n, x in given.items()})
        shape = places[0]._shape
        new = new.squeeze(range(max(new.ndim - len(shape), 0))).expand(shape)
        return self._scatter(places, new, Combiner.SUM if accumulate else None)

    def _put_where(self, dim: int, mask: Self, new: Self, accumulate: bool) -> Self:
        if mask._shape != self._shape[dim : dim + mask.ndim]:
            fail(f"a mask of shape {mask.shape} doesn't fit dim {dim} of {self.shape}")
        leading = max(new.ndim - (self.ndim - dim - mask.ndim), 0)
        if any(size != 1 for size in new._shape[:leading]):
            fail("with a mask, the values can't differ along the masked dims")
        new = new.reshape(new._shape[leading:])
        return self._select(
            self._along(mask, self._shape, dim), self + new if accumulate else new, self
        )

    def index_fill(self, dim: int, index: Operand, value: Operand) -> Self:
        return self.index_put([*[None] * self._dim(dim), self._index(index).flatten()], value)

    def masked_scatter(self, mask: Operand, source: Self) -> Self:
        """A source with too few elements raises when the program runs."""
        shape = broadcast_shapes(self._shape, (where := self._tensor(mask))._shape)
        old, where, new = (
            self.expand(shape).flatten(),
            where.expand(shape).flatten(),
            source.flatten(),
        )
        at = self._select(where, where.cumsum(0), 0)  # the first is a spare, for what isn't written
        return self._select(where, new._pad(0, ONE, ONE - 1).index_select(0, at), old).reshape(
            shape
        )

    def scatter_reduce(
        self, dim: int, index: Operand, src: Operand, reduce: str, *, include_self: bool = True
    ) -> Self:
        return self._merged(*self._scattered(dim, index, src), reduce, include_self)

    def index_reduce(
        self, dim: int, index: Operand, source: Operand, reduce: str, *, include_self: bool = True
    ) -> Self:
        return self._merged(*self._sliced(dim, index, source), reduce, include_self)

    def _merged(self, places: list[Self], values: Self, reduce: str, include_self: bool) -> Self:
        if reduce == "amin":
            flipped = self._reversed()._merged(places, values._reversed(), "amax", include_self)
            return flipped._reversed()
        if reduce not in ("sum", "mean", "amax"):
            fail(f"reduce is 'sum', 'mean', 'amax' or 'amin', not {reduce!r}", ArgumentError)
        combiner, base = Combiner.MAX if reduce == "amax" else Combiner.SUM, self
        if not include_self:
            first = self._const(combiner.identity(self.dtype), self.dtype, values._shape)
            base = self._scatter(places, first, None)
        result = base._scatter(places, values, combiner)
        if reduce != "mean":
            return result
        counts = self._const(int(include_self), dtypes.i64, self._shape)
        counts = counts._scatter(places, self._const(1, dtypes.i64, values._shape), combiner)
        counts = counts.maximum(1)
        return (result / counts if self.dtype.is_float else result // counts).to(self.dtype)
