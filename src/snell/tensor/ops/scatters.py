"""Writes at positions that are data. Each gives a new tensor."""

import math
from collections.abc import Sequence
from typing import Self

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import as_expr, product
from snell.tensor.base import fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.indexing import Indexing
from snell.tensor.ops.views import ONE, broadcast_shapes

WRITES_FOR_A_COPY = 16  # to each of its elements, beside which clearing and merging it cost little
SHORTEST_PART = 1024  # steps
SHORTEST_COUNTED_ROW = 64  # elements, for a scan of its own to be worth starting
FEWEST_PARTS, MOST_PARTS = 8, 4096  # to pay for two more kernels, and to fill a GPU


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
        where = where.expand(shape)
        new = source.flatten()._pad(0, ONE, ONE - 1)  # the first is for what isn't written
        return self._select(where, new._gather([self._select(where, where._counts(), 0)]), self)

    def _counts(self) -> Self:
        """Of a mask's true elements so far, in their flat order. Long rows are counted apart."""
        index = dtypes.i32 if product(self._shape).hi < 2**31 else dtypes.i64
        if self.ndim < 2 or self._shape[-1].lo < SHORTEST_COUNTED_ROW:
            return self.flatten().cumsum(0, dtype=index).reshape(self._shape)
        totals = self.sum(-1, True, dtype=index)
        before = totals.flatten().cumsum(0, dtype=index).reshape(totals._shape) - totals
        return before + self.cumsum(-1, dtype=index)

    def scatter_reduce(
        self, dim: int, index: Operand, src: Operand, reduce: str, *, include_self: bool = True
    ) -> Self:
        places, values = self._scattered(dim, index, src)
        return self._merged(self._dim(dim), places, values, reduce, include_self)

    def index_reduce(
        self, dim: int, index: Operand, source: Operand, reduce: str, *, include_self: bool = True
    ) -> Self:
        places, values = self._sliced(dim, index, source)
        return self._merged(self._dim(dim), places, values, reduce, include_self)

    def _merged(
        self, dim: int, places: list[Self], values: Self, reduce: str, include_self: bool
    ) -> Self:
        if reduce == "amin":
            x, values = self._reversed(), values._reversed()
            flipped = x._merged(dim, places, values, "amax", include_self)
            return flipped._reversed()
        if reduce not in ("sum", "mean", "amax"):
            fail(f"reduce is 'sum', 'mean', 'amax' or 'amin', not {reduce!r}", ArgumentError)
        combiner = Combiner.MAX if reduce == "amax" else Combiner.SUM
        counts = self._hits(dim, places[dim])
        base = self if include_self else self.masked_fill(counts > 0, combiner.identity(self.dtype))
        result = base._scatter(places, values, combiner)
        if reduce != "mean":
            return result
        counts = (counts + int(include_self)).maximum(1)
        return (result / counts if self.dtype.is_float else result // counts).to(self.dtype)

    def _hits(self, dim: int, index: Self) -> Self:
        """How often each element is written. An index that is only repeated across the whole of
        another dim is counted once, and the result has a size of one there."""
        shape = list(self._shape)
        if index._node.op is Op.EXPAND:
            for n, size in enumerate(index._node.args[0].shape):
                if n != dim and size == 1 and index._shape[n] == shape[n] and shape[n].lo > 0:
                    index, shape[n] = index.narrow(n, 0, 1), ONE
        dtype = dtypes.i32 if index._shape[dim].hi < 2**30 else dtypes.i64
        return self._const(0, dtype, tuple(shape)).scatter_add(dim, index, 1)

    def _scatter(self, indices: Sequence[Self], values: Self, combiner: Combiner | None) -> Self:
        """Writes to one element keep their order, so one thread makes them. Where each element
        takes many, as in a histogram, each part of the values is merged into a copy of its own."""
        sizes = [size.lo for size in values._shape]
        each = math.prod(sizes) // max(product(self._shape).hi, 1)
        parts = min(each // WRITES_FOR_A_COPY, max(sizes, default=0) // SHORTEST_PART, MOST_PARTS)
        is_exact = self.dtype == values.dtype == dtypes.widened(self.dtype) != dtypes.boolean
        if parts < FEWEST_PARTS or not is_exact or combiner not in (Combiner.SUM, Combiner.MAX):
            return super()._scatter(indices, values, combiner)
        dim, identity = sizes.index(max(sizes)), combiner.identity(self.dtype)
        length = values._shape[dim] // parts
        split = [
            x.narrow(dim, 0, parts * length).unflatten(dim, (parts, length))
            for x in (values, *indices)
        ]
        rest = [x._slice(dim, parts * length, x._shape[dim] % parts) for x in (values, *indices)]
        blank = self._const(identity, self.dtype, (as_expr(parts), *self._shape))
        part = self._positions(split[0]._shape, dim)
        copies = Indexing._scatter(blank, [part, *split[1:]], split[0], combiner)
        if combiner is Combiner.SUM:
            merged = self + copies.sum(0, dtype=self.dtype)
        else:
            merged = self.maximum(copies.amax(0))
        whole = super()._scatter(indices, values, combiner)
        return Indexing._scatter(merged, rest[1:], rest[0], combiner)._as_if(lambda: whole)
