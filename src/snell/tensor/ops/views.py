"""Methods that only move elements around."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Self

from snell.ir.dtypes import Scalar
from snell.ir.graph import Guard, Op
from snell.ir.symbolic import Expr, Shape, Size, as_expr, ceil_div, minimum, product
from snell.tensor.base import Base, as_shape, as_size, at_least, fail, valid_shape

ONE = as_expr(1)


def with_size(shape: Shape, dim: int, *sizes: Expr) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


@lru_cache(maxsize=1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    result = []
    for dim in range(-max(map(len, shapes)), 0):
        sizes = list(dict.fromkeys(x[dim] for x in shapes if len(x) >= -dim and x[dim] != 1))
        if len(sizes) > 1:
            listed = " and ".join(map(str, dict.fromkeys(x for x in shapes if x)))
            fail(f"shapes {listed} don't broadcast: the sizes {sizes[0]} and {sizes[1]} differ")
        result.append(sizes[0] if sizes else ONE)
    return tuple(result)


class Views(Base):
    __slots__ = ()

    def reshape(self, *sizes: Any) -> Self:
        shape, count = as_shape(sizes), product(self._shape)
        if shape.count(-1) == 1 and (known := product(x for x in shape if x != -1)) != 0:
            filled = with_size(shape, shape.index(-1), count // known)
            shape = filled if product(filled) == count else shape
        if product(shape) != count or any(size.hi < 0 for size in shape):
            fail(f"can't reshape {self._shape} to {shape}: it has {count} elements")
        return self if shape == self._shape else self._unary(Op.RESHAPE, shape=shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        start, stop = self._dim(start_dim), self._dim(end_dim) + 1
        if start >= stop:
            fail(f"can't flatten from dim {start_dim} back to dim {end_dim}")
        return self.reshape(
            *self._shape[:start], product(self._shape[start:stop]), *self._shape[stop:]
        )

    def unflatten(self, dim: int, sizes: Sequence[Size]) -> Self:
        dim, parts = self._dim(dim), as_shape([sizes])
        if -1 in parts and (known := product(x for x in parts if x != -1)) != 0:
            parts = with_size(parts, parts.index(-1), self._shape[dim] // known)
        return self.reshape(with_size(self._shape, dim, *parts))

    def unsqueeze(self, dim: int) -> Self:
        dim = self._dim(dim, extra=1)
        return self._unary(Op.RESHAPE, shape=(*self._shape[:dim], ONE, *self._shape[dim:]))

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        dims = range(self.ndim) if dim is None else self._dims(dim)
        return self.reshape([x for n, x in enumerate(self._shape) if x != 1 or n not in dims])

    def _dims(self, dims: int | Sequence[int]) -> list[int]:
        found = [self._dim(dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]
        if len(set(found)) < len(found):
            fail(f"dims {dims} name a dim twice")
        return found[: self.ndim]

    def permute(self, *given: Any, dims: Sequence[int] = ()) -> Self:
        order = self._dims(given[0] if len(given) == 1 else given or dims)
        if len(order) != self.ndim:
            fail(f"permuting shape {self.shape} takes {self.ndim} dims, not {len(order)}")
        if order == sorted(order):
            return self
        return self._unary(Op.PERMUTE, *order, shape=tuple(self._shape[dim] for dim in order))

    def transpose(self, dim0: int, dim1: int) -> Self:
        swap = {self._dim(dim0): self._dim(dim1), self._dim(dim1): self._dim(dim0)}
        return self.permute([swap.get(dim, dim) for dim in range(self.ndim)])

    def movedim(self, source: int | Sequence[int], destination: int | Sequence[int]) -> Self:
        sources, places = self._dims(source), self._dims(destination)
        if len(sources) != len(places):
            fail(f"dims {source} can't move to places {destination}, which aren't as many")
        order = [dim for dim in range(self.ndim) if dim not in sources]
        for place, dim in sorted(zip(places, sources, strict=True)):
            order.insert(place, dim)
        return self.permute(order)

    @property
    def T(self) -> Self:  # noqa: N802
        return self.permute(list(reversed(range(self.ndim))))

    @property
    def mT(self) -> Self:  # noqa: N802
        return self.transpose(-2, -1)

    def t(self) -> Self:
        return self.T

    def expand(self, *sizes: Any) -> Self:
        shape = as_shape(sizes)
        own = (ONE,) * (len(shape) - self.ndim) + self._shape
        if -1 in shape[: len(shape) - self.ndim]:
            fail(f"can't expand {self._shape} to {shape}: a new dim needs a size")
        shape, guards = valid_shape(
            [old if new == -1 else new for old, new in zip(own, shape, strict=False)]
        )
        if len(own) != len(shape) or any(
            old not in (1, new) for old, new in zip(own, shape, strict=True)
        ):
            fail(f"can't expand {self._shape} to {as_shape(sizes)}: only sizes of one can grow")
        return self._broadcast(shape, guards)

    def expand_as(self, other: Base) -> Self:
        return self.expand(other._shape)

    def view_as(self, other: Base) -> Self:
        return self.reshape(other._shape)

    def _broadcast(self, shape: Shape, guards: tuple[Guard, ...] = ()) -> Self:
        """`expand`, to a shape that is known to fit."""
        if shape == self._shape:
            return self
        if self._node.op is Op.CONST:
            return self._make(Op.CONST, (), shape, self.dtype, self._node.attrs, guards)
        own = (ONE,) * (len(shape) - self.ndim) + self._shape
        padded = self if len(own) == self.ndim else self._unary(Op.RESHAPE, shape=own)
        return padded if own == shape else padded._unary(Op.EXPAND, shape=shape, guards=guards)

    def repeat(self, *sizes: Any) -> Self:
        counts = as_shape(sizes)
        own = (ONE,) * (len(counts) - self.ndim) + self._shape
        if len(counts) < self.ndim:
            fail(f"repeating shape {self.shape} takes at least {self.ndim} counts")
        spaced = self.reshape([x for size in own for x in (1, size)])
        grown = spaced.expand([x for pair in zip(counts, own, strict=True) for x in pair])
        return grown.reshape([count * size for count, size in zip(counts, own, strict=True)])

    def repeat_interleave(self, repeats: Size, dim: int | None = None) -> Self:
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        dim = self._dim(dim)
        shape = with_size(self._shape, dim, self._shape[dim], as_size(repeats))
        return self.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)

    def contiguous(self) -> Self:
        """The compiler chooses layouts, so this does nothing."""
        return self

    def _slice(
        self, dim: int, start: Expr, count: Expr, step: int = 1, guards: tuple[Guard, ...] = ()
    ) -> Self:
        if start == 0 and count == self._shape[dim] and step == 1:
            return self
        return self._unary(
            Op.SLICE, dim, start, step, shape=with_size(self._shape, dim, count), guards=guards
        )

    def narrow(self, dim: int, start: Size, length: Size) -> Self:
        dim, first, count = self._dim(dim), as_size(start), as_size(length)
        size = self._shape[dim] if self.ndim else fail("a scalar can't be narrowed")
        first = first + size if first.hi < 0 else first
        problem = f"{count} elements from {start} are out of range for size {size}"
        checks = first, count, size - first - count
        return self._slice(
            dim, first, count, guards=sum((at_least(x, 0, problem) for x in checks), ())
        )

    def flip(self, *given: Any, dims: Sequence[int] = ()) -> Self:
        for dim in self._dims(given[0] if len(given) == 1 else given or dims):
            self = self._slice(dim, self._shape[dim] - 1, self._shape[dim], -1)
        return self

    def split(self, split_size: int | Sequence[Size], dim: int = 0) -> tuple[Self, ...]:
        size = self._shape[self._dim(dim)]
        if isinstance(split_size, Sequence):
            counts = as_shape([split_size])
        elif size.leaves or split_size < 1:
            fail(f"can't split size {size} into parts of {split_size}: list the parts' sizes")
        else:
            counts = tuple(
                minimum(split_size, size - n) for n in range(0, max(size.lo, 1), split_size)
            )
        if sum(counts) != size:
            fail(f"parts of sizes {counts} don't add up to {size}")
        starts = accumulate(counts, initial=as_expr(0))
        return tuple(self.narrow(dim, *part) for part in zip(starts, counts, strict=False))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        size = self._shape[self._dim(dim)]
        if chunks < 1 or (size.leaves and size % chunks != 0):
            fail(f"can't cut size {size} into {chunks} chunks")
        return self.split(
            [size // chunks] * chunks if size.leaves or size == 0 else ceil_div(size, chunks).lo,
            dim,
        )

    def unfold(self, dimension: int, size: int, step: int) -> Self:
        dim = self._dim(dimension)
        if size < 1 or step < 1 or not self.ndim:
            fail(f"can't unfold shape {self.shape} into windows of {size}, {step} apart")
        guards = at_least(
            self._shape[dim], size, f"a window of {size} doesn't fit size {self._shape[dim]}"
        )
        shape = (*with_size(self._shape, dim, (self._shape[dim] - size) // step + 1), as_expr(size))
        return self._unary(Op.WINDOW, dim, step, shape=shape, guards=guards)

    def _pad(self, dim: int, before: Expr, after: Expr, value: Scalar = 0) -> Self:
        if before == 0 and after == 0:
            return self
        guards = at_least(
            minimum(before, after), 0, "padding that depends on a dim can't be negative"
        )
        shape = with_size(self._shape, dim, before + self._shape[dim] + after)
        return self._unary(
            Op.PAD, dim, before, self.dtype.convert(value), shape=shape, guards=guards
        )
