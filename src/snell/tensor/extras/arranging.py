"""More ways to arrange elements: diagonals, tiles, turns, cuts and one-hot rows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

from snell.errors import ArgumentError, DTypeError
from snell.ir import dtypes
from snell.ir.symbolic import Size
from snell.tensor.base import Base, as_shape, as_size, fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.losses import Losses
from snell.tensor.ops.placing import Placing
from snell.tensor.ops.views import ONE, broadcast_shapes, with_size


class Arranging(Placing, Losses):
    __slots__ = ()

    def ravel(self) -> Self:
        return self.flatten()

    def reshape_as(self, other: Base) -> Self:
        return self.reshape(other.shape)

    def broadcast_to(self, size: Sequence[Size]) -> Self:
        return self.expand(size)

    def swapaxes(self, axis0: int, axis1: int) -> Self:
        return self.transpose(axis0, axis1)

    swapdims, moveaxis = Placing.transpose, Placing.movedim

    def tile(self, *given: Any, dims: Sequence[Size] = ()) -> Self:
        counts = as_shape(given or dims)
        return self.repeat((ONE,) * (self.ndim - len(counts)) + counts)

    def fliplr(self) -> Self:
        return self.flip(1)

    def flipud(self) -> Self:
        return self.flip(0)

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        if len(dims) != 2 or self.ndim < 2:
            fail(f"shape {self.shape} can't be turned in the plane of dims {dims}")
        first, second = self._dims(dims)
        for _ in range(k % 4):
            self = self.flip(second).transpose(first, second)
        return self

    def tensor_split(
        self, indices_or_sections: int | Sequence[Size], dim: int = 0
    ) -> tuple[Self, ...]:
        dim = self._dim(dim)
        if isinstance(indices_or_sections, Sequence):
            bounds = pairwise([None, *indices_or_sections, None])
            return tuple(self._range(dim, slice(*pair)) for pair in bounds)
        if (count := as_size(indices_or_sections).lo) < 1:
            fail(f"a tensor is cut into one part or more, not {count}", ArgumentError)
        return self.split([(self._shape[dim] + count - 1 - n) // count for n in range(count)], dim)

    def _equal_parts(self, parts: int | Sequence[Size], dim: int) -> tuple[Self, ...]:
        size = self._shape[self._dim(dim)]
        if isinstance(parts, int) and (parts < 1 or size % parts != 0):
            fail(f"can't cut size {size} into {parts} equal parts")
        return self.tensor_split(parts, dim)

    def hsplit(self, indices_or_sections: int | Sequence[Size]) -> tuple[Self, ...]:
        return self._equal_parts(indices_or_sections, int(self.ndim > 1))

    def vsplit(self, indices_or_sections: int | Sequence[Size]) -> tuple[Self, ...]:
        return self._equal_parts(indices_or_sections, 0)

    def dsplit(self, indices_or_sections: int | Sequence[Size]) -> tuple[Self, ...]:
        return self._equal_parts(indices_or_sections, 2)

    def diff(
        self, n: int = 1, dim: int = -1, prepend: Operand = None, append: Operand = None
    ) -> Self:
        if n < 0 or not self.ndim:
            fail(f"shape {self.shape} has no difference of order {n}")
        dim = self._dim(dim)
        if n:
            self = self._cat([x for x in (prepend, self, append) if x is not None], dim)
        for _ in range(n):
            later, earlier = self._range(dim, slice(1, None)), self._range(dim, slice(-1))
            self = later ^ earlier if self.dtype == dtypes.boolean else later - earlier
        return self

    @classmethod
    def _cat(cls, tensors: Sequence[Operand], dim: int) -> Self:
        parts = [cls._tensor(x) for x in tensors]
        if not parts or not parts[0].ndim:
            fail("cat needs at least one tensor, with at least one dim")
        dim, dtype = parts[0]._dim(dim), cls._common(*parts)[1]
        if len({(x.ndim, with_size(x._shape, dim)) for x in parts}) > 1:
            fail(f"can't join shapes {' and '.join(str(x.shape) for x in parts)} along dim {dim}")
        return cls._joined([x.to(dtype) for x in parts], dim)

    # Diagonals

    def diag_embed(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Self:
        if not self.ndim:
            fail("a scalar has no dim to put on a diagonal")
        size = self._shape[-1] + abs(offset)
        rows = self._placed(self.ndim - 1, max(-offset, 0), size).unsqueeze(-1)
        square = rows.expand(*rows._shape[:-1], size)
        matrix = square.masked_fill(square._offsets().ne(offset), 0)
        return matrix.movedim((-2, -1), (dim1, dim2))

    def diagflat(self, offset: int = 0) -> Self:
        return self.flatten().diag_embed(offset)

    def diag(self, diagonal: int = 0) -> Self:
        if self.ndim not in (1, 2):
            fail(f"diag takes a vector or a matrix, not shape {self.shape}")
        return self.diag_embed(diagonal) if self.ndim == 1 else self.diagonal(diagonal)

    def trace(self) -> Self:
        if self.ndim != 2:
            fail(f"trace takes a matrix, not shape {self.shape}: use diagonal(0, -2, -1).sum(-1)")
        return self.diagonal().sum()

    # At indices

    def take(self, index: Operand) -> Self:
        return self.flatten()[self._index(index)]

    def take_along_dim(self, indices: Operand, dim: int | None = None) -> Self:
        at = self._index(indices)
        if dim is None:
            return self.take(at.flatten())
        if at.ndim != self.ndim:
            fail(f"indices of shape {at.shape} don't have the dims of shape {self.shape}")
        dim = self._dim(dim)
        shape = broadcast_shapes(*(with_size(x._shape, dim, ONE) for x in (self, at)))
        source, at = (x.expand(with_size(shape, dim, x._shape[dim])) for x in (self, at))
        return source.gather(dim, at.where(at >= 0, at + self._shape[dim]))

    def one_hot(self, num_classes: Size = -1) -> Self:
        """A class that is out of range is a `CheckError` in the call."""
        if not self.dtype.is_integer:
            fail(f"classes must be integers, not {self.dtype}", DTypeError)
        if (count := as_size(num_classes)).hi < 1:
            fail("without num_classes above zero, the shape of one_hot would depend on data")
        problem = "one_hot: a class is negative, or not less than num_classes"
        classes = self._requiring((self >= 0) & (self < count), problem)
        return classes.unsqueeze(-1).eq(self._iota(count)).to(dtypes.i64)

    def embedding(self, weight: Operand) -> Self:
        """The rows of `weight` that this tensor names."""
        table, at = self._tensor(weight), self._index(self)
        if table.ndim != 2:
            fail(f"an embedding's weight is a matrix, not shape {table.shape}")
        return table.index_select(0, at.flatten()).reshape(*at._shape, table._shape[1])
