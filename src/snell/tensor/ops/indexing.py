"""Subscripts, gathers and scatters. An index out of range raises when the program runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from snell.errors import DTypeError, OutOfRangeError
from snell.ir import dtypes
from snell.ir.graph import Combiner, Guard, Op
from snell.ir.symbolic import Expr, Shape, as_expr, at_most, ceil_div, maximum, minimum
from snell.runtime import arrays
from snell.tensor.base import Base, as_size, at_least, fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.reductions import Reductions
from snell.tensor.ops.views import broadcast_shapes, with_size


def is_mask(item: object) -> bool:
    """Whether it is a tensor or an array of bools."""
    return str(getattr(item, "dtype", None)) in ("bool", "torch.bool")


def _item(item: Any) -> Any:
    """One part of a subscript. A list, or a bool, becomes an array."""
    if isinstance(item, list | tuple | range):
        return np.array(item, None if len(item) else np.int64)
    return np.array(item) if isinstance(item, bool | np.bool_) else item


def _dims_covered(item: Any) -> int:
    return item.ndim if is_mask(item) else int(item is not None and item is not Ellipsis)


class Indexing(Reductions):
    __slots__ = ()

    @classmethod
    def _positions(cls, shape: Shape, dim: int) -> Self:
        """Each element's position along `dim`."""
        return cls._along(cls._iota(shape[dim]), shape, dim)

    @classmethod
    def _along(cls, index: Self, shape: Shape, dim: int) -> Self:
        return index.reshape(*index._shape, *[1] * (len(shape) - dim - index.ndim)).expand(shape)

    @classmethod
    def _index(cls, index: Operand) -> Self:
        if isinstance(index, list | tuple):
            index = np.array(index, None if len(index) else np.int64)
        found = cls._tensor(index)
        if not found.dtype.is_integer:
            advice = ": a mask would make the shape depend on data, so use snell.where" * (
                found.dtype.bits == 1
            )
            fail(f"indices must be integers, not {found.dtype}{advice}", DTypeError)
        return found

    def _in_reach(self, shape: Shape) -> tuple[Guard, ...]:
        problem = f"no index is in range for shape {self.shape}"
        empty = [
            size for size in self._shape if size.lo < 1 and 0 not in shape and size not in shape
        ]
        return tuple(guard for size in empty for guard in at_least(size, 1, problem))

    def _gather(self, indices: Sequence[Self]) -> Self:
        shape = indices[0]._shape
        return self._make(Op.GATHER, [self, *indices], shape, self.dtype, (), self._in_reach(shape))

    def _scatter(self, indices: Sequence[Self], values: Self, combiner: Combiner | None) -> Self:
        if values.dtype != self.dtype:
            fail(f"can't write {values.dtype} values into a tensor of {self.dtype}", DTypeError)
        merges = combiner not in (None, Combiner.ANY)
        wide = dtypes.widened(self.dtype) if merges else self.dtype
        combiner = Combiner.MAX if merges and wide == dtypes.boolean else combiner
        args, guards = [self.to(wide), values.to(wide), *indices], self._in_reach(values._shape)
        return self._make(Op.SCATTER, args, self._shape, wide, [combiner], guards).to(self.dtype)

    def _places_in(self, indices: Sequence[Operand]) -> list[Self]:
        found = [self._index(x) for x in indices]
        if not 0 < len(found) == self.ndim:
            fail(f"shape {self.shape} takes an index for each of its dims, not {len(found)}")
        shape = broadcast_shapes(*(x._shape for x in found))
        return [x._broadcast(shape) for x in found]

    def gather_nd(self, indices: Sequence[Operand]) -> Self:
        """The primitive itself: an index for each dim, broadcast together, and none negative."""
        return self._gather(self._places_in(indices))

    def scatter_nd(
        self, indices: Sequence[Operand], values: Operand, accumulate: bool = False
    ) -> Self:
        """`index_put`, with indices as `gather_nd` takes them."""
        places = self._places_in(indices)
        new = self._tensor(values, self.dtype).expand(places[0]._shape)
        return self._scatter(places, new, Combiner.SUM if accumulate else None)

    def _elementwise_indices(self, dim: int, index: Operand) -> list[Self]:
        own, dim = self._index(index), self._dim(dim)
        others = (x for n, x in enumerate(zip(own._shape, self._shape, strict=False)) if n != dim)
        if not 0 < own.ndim == self.ndim or not all(at_most(*pair) for pair in others):
            fail(f"an index of shape {own.shape} doesn't fit {self.shape}, apart from dim {dim}")
        return [own if n == dim else self._positions(own._shape, n) for n in range(self.ndim)]

    def gather(self, dim: int, index: Operand) -> Self:
        return self._gather(self._elementwise_indices(dim, index))

    def scatter(self, dim: int, index: Operand, src: Operand) -> Self:
        """Where an index repeats, the last value wins."""
        return self._scatter(*self._scattered(dim, index, src), None)

    def scatter_add(self, dim: int, index: Operand, src: Operand) -> Self:
        return self._scatter(*self._scattered(dim, index, src), Combiner.SUM)

    def _scattered(self, dim: int, index: Operand, src: Operand) -> tuple[list[Self], Self]:
        indices = self._elementwise_indices(dim, index)
        shape, values = indices[0]._shape, self._operand(src)
        if not isinstance(values, Base):
            values = self._tensor(values, self.dtype).expand(shape)
        if values.ndim != len(shape):
            fail(f"values of shape {values.shape} don't fit an index of shape {shape}")
        for n, size in enumerate(shape):
            values = values.narrow(n, 0, size)
        return indices, values

    def _slice_indices(self, dim: int, index: Operand) -> list[Self]:
        own, dim = self._index(index), self._dim(dim)
        if own.ndim > 1 or not self.ndim:
            fail(f"an index of shape {own.shape} can't pick slices of shape {self.shape}")
        shape = with_size(self._shape, dim, *own.flatten()._shape)
        return [
            self._along(own.flatten(), shape, n) if n == dim else self._positions(shape, n)
            for n in range(self.ndim)
        ]

    def index_select(self, dim: int, index: Operand) -> Self:
        return self._gather(self._slice_indices(dim, index))

    def index_copy(self, dim: int, index: Operand, source: Operand) -> Self:
        return self._scatter(*self._sliced(dim, index, source), None)

    def index_add(self, dim: int, index: Operand, source: Operand) -> Self:
        return self._scatter(*self._sliced(dim, index, source), Combiner.SUM)

    def _sliced(self, dim: int, index: Operand, source: Operand) -> tuple[list[Self], Self]:
        indices, values = self._slice_indices(dim, index), self._tensor(source)
        if values._shape != indices[0]._shape:
            fail(f"these indices need values of shape {indices[0].shape}, not {values.shape}")
        return indices, values

    def select(self, dim: int, index: Any) -> Self:
        dim, at = self._dim(dim), as_size(index)
        size = self._shape[dim] if self.ndim else fail("a scalar can't be indexed")
        if at.lo >= size.hi or at.hi < -size.hi:
            fail(f"index {at} is out of range for size {size}", OutOfRangeError)
        return self.narrow(dim, at, 1).reshape(with_size(self._shape, dim))

    def _range(self, dim: int, bounds: slice) -> Self:
        """Bounds that are numbers clamp, as in Python. Those with dims must be in range."""
        size, step = self._shape[dim], as_size(1 if bounds.step is None else bounds.step)
        if step.leaves or step.lo < 1:
            fail(f"a slice's step must be a positive number, not {step}: use flip to reverse")
        guards: list[Guard] = []

        def place(bound: Any, default: Expr, clamp: Callable[[Expr, Expr], Expr]) -> Expr:
            """Only on its outer side: past the other end, the slice is empty anyway."""
            given = default if bound is None else as_size(bound)
            from_end = given.lo < 0 and given.hi <= 0
            at = given + size if from_end else given
            if bound is None or given.is_constant:
                return clamp(at, default)
            problem = f"the slice's bound {given} is outside size {size}"
            guards.extend(at_least(at, 0, problem) + at_least(size, at + int(from_end), problem))
            return at

        start, stop = place(bounds.start, as_expr(0), maximum), place(bounds.stop, size, minimum)
        return self._slice(
            dim, start, maximum(ceil_div(stop - start, step.lo), 0), step.lo, tuple(guards)
        )

    def __getitem__(self, subscript: Any) -> Self:
        part, indices = self._subscripted(subscript)
        tensors = part._with_known_masks(indices)
        return part._picked({dim: self._index(index) for dim, index in tensors.items()})

    def _subscripted(self, subscript: Any) -> tuple[Self, dict[int, Operand]]:
        """The view that its numbers and slices take, and its indices and masks for that view.

        Each is listed by the first dim that it covers. A mask that is an array stays one.
        """
        items = list(map(_item, subscript if isinstance(subscript, tuple) else [subscript]))
        left = sum(map(_dims_covered, items))
        if left > self.ndim or sum(item is Ellipsis for item in items) > 1:
            fail(f"too many indices for shape {self.shape}")
        dim, indices = 0, {}
        for item in items:
            left -= _dims_covered(item)
            if item is Ellipsis:
                dim = self.ndim - left
            elif item is None:
                self, dim = self.unsqueeze(dim), dim + 1
            elif isinstance(item, slice):
                self, dim = self._range(dim, item), dim + 1
            elif is_mask(item):
                if not item.ndim:
                    self, item = self.unsqueeze(dim), item[None]
                if tuple(item.shape) != self.shape[dim : dim + item.ndim]:
                    fail(
                        f"a mask of shape {tuple(item.shape)} doesn't fit dim {dim} of {self.shape}"
                    )
                indices[dim], dim = item, dim + item.ndim
            elif isinstance(item, Base) or (arrays.is_array(item) and item.ndim):
                indices[dim], dim = self._index(item), dim + 1
            else:
                self = self.select(dim, item)
        return self, indices

    def _with_known_masks(self, indices: dict[int, Operand]) -> dict[int, Self]:
        """A mask that is an array, and so known now, becomes the positions that it selects."""
        found = {}
        for dim, index in indices.items():
            if isinstance(index, Base):
                found[dim] = self._tensor(index)
            else:
                places = np.nonzero(arrays.to_numpy(index, "a mask"))
                found.update(enumerate(map(self._index, places), dim))
        return found

    def _picked(self, tensors: dict[int, Self]) -> Self:
        return self._gather(self._subscript_places(tensors)) if tensors else self

    def _subscript_places(self, tensors: dict[int, Self]) -> list[Self]:
        """In a subscript an index of no dims counts as a number, and parts no others."""
        return self._advanced_places(tensors, [dim for dim, x in tensors.items() if x.ndim])

    def _advanced_places(self, tensors: dict[int, Self], anchors: Sequence[int] = ()) -> list[Self]:
        """The indices broadcast together. Their dims go where they were if adjacent, else first."""
        picked = broadcast_shapes(*(x._shape for x in tensors.values()))
        first, last = min(anchors or tensors), max(anchors or tensors)
        others = [dim for dim in range(self.ndim) if dim not in tensors]
        are_adjacent = not any(first < dim < last for dim in others)
        at = sum(dim < first for dim in others) if are_adjacent else 0
        sizes = [self._shape[dim] for dim in others]
        shape = (*sizes[:at], *picked, *sizes[at:])
        indices = {
            dim: self._positions(shape, n + len(picked) * (n >= at)) for n, dim in enumerate(others)
        }
        for dim, index in tensors.items():
            if index.dtype.kind == "int":  # what is too negative is left as it is, for the message
                wide, size = index.to(dtypes.i64), self._shape[dim]
                index = self._select((wide < 0) & (wide >= -size), wide + size, wide)
            indices[dim] = self._along(index.expand(picked), shape, at)
        return [indices[dim] for dim in range(self.ndim)]

    def __len__(self) -> int:
        if not self.ndim or self._shape[0].leaves:
            fail(f"shape {self.shape} has no fixed length: use .shape")
        return self._shape[0].lo

    def __iter__(self) -> Iterator[Self]:
        return (self[n] for n in range(len(self)))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(self.movedim(dim, 0).__iter__())

    def _offsets(self) -> Self:
        if self.ndim < 2:
            fail(f"a triangle needs two dims, and shape {self.shape} has fewer")
        return self._positions(self._shape[-2:], 1) - self._positions(self._shape[-2:], 0)

    def tril(self, diagonal: Operand = 0) -> Self:
        return self.masked_fill(self._offsets() > diagonal, 0)

    def triu(self, diagonal: Operand = 0) -> Self:
        return self.masked_fill(self._offsets() < diagonal, 0)
