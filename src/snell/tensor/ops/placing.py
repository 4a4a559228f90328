"""Puts elements in other places: joins, margins, diagonals and overlapping windows."""

from collections.abc import Sequence
from typing import Any, Self

from snell.errors import ArgumentError
from snell.ir import dtypes
from snell.ir.dtypes import Scalar
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, Shape, Size, as_expr, ceil_div, maximum, minimum, total
from snell.tensor.base import as_shape, as_size, at_least, fail
from snell.tensor.ops.indexing import Indexing
from snell.tensor.ops.views import with_size

ZERO = as_expr(0)


class Placing(Indexing):
    __slots__ = ()

    @classmethod
    def _joined(cls, parts: Sequence[Self], dim: int) -> Self:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        left, right = cls._joined(parts[:half], dim), cls._joined(parts[half:], dim)
        sizes = left._shape[dim], right._shape[dim]
        left, right = left._pad(dim, ZERO, sizes[1]), right._pad(dim, sizes[0], ZERO)
        return cls._select(cls._positions(left._shape, dim) < sizes[0], left, right)

    def _kept(self) -> Self:
        """A view is never stored. This is the same as a value, which the plan may store."""
        return self._unary(Op.CAST, None) if self._node.op is Op.PAD else self

    def _spaced(self, dim: int, step: int) -> Self:
        """Each element, and then `step - 1` zeros."""
        if step == 1:
            return self
        return self.unsqueeze(dim + 1)._pad(dim + 1, ZERO, as_expr(step - 1)).flatten(dim, dim + 1)

    def _placed(self, dim: int, start: Size, size: Size, value: Scalar = 0) -> Self:
        """Padded and cut to `size`, with the first element at `start`, which may be negative."""
        after = maximum(as_expr(size) - start - self._shape[dim], 0)
        padded = self._pad(dim, maximum(start, 0), after, value)
        return padded._slice(dim, maximum(-as_expr(start), 0), as_expr(size))

    def _overlapped(self, dim: int, step: int, dilation: int = 1) -> Self:
        """Adds up windows that run along the last dim, each `step` after the one before."""
        last = self.ndim - 1
        laps = ceil_div((self._shape[last] - 1) * dilation + 1, step)
        pieces = self._spaced(last, dilation)._placed(last, 0, laps * step)
        pieces = pieces.unflatten(last, (laps, step))._pad(dim, laps - 1, laps - 1)
        shape = with_size(pieces._shape, dim, self._shape[dim] + laps - 1)
        at = [self._positions(shape, n) for n in range(len(shape))]
        at[dim] = at[dim] + (laps - 1) - at[last]
        sums = pieces._gather(at).sum(last, dtype=self.dtype)
        return sums.movedim(-1, dim + 1).flatten(dim, dim + 1)

    def overlap_add(self, dimension: int, size: Size, step: int) -> Self:
        """The transpose of `unfold`: each window is added back into a dim of `size`."""
        if self.ndim < 2 or step < 1:
            fail(f"shape {self.shape} can't be windows that are {step} apart")
        dim = self._dim(dimension, extra=-1)
        return self._overlapped(dim, step)._placed(dim, 0, as_size(size))

    def pad(self, pad: Sequence[Size], mode: str = "constant", value: Scalar | None = 0) -> Self:
        """As `torch.nn.functional.pad`: a pair of amounts for each dim, from the last back."""
        amounts = as_shape([pad])
        if len(amounts) % 2 or len(amounts) > 2 * self.ndim:
            fail(f"padding {amounts} isn't pairs of amounts for the last dims of {self.shape}")
        for n, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
            if mode != "constant":
                self = self._continued(self.ndim - n, before, after, mode)
                continue
            cut = [-x if x.hi < 0 else ZERO for x in (before, after)]
            self = self._pad(self.ndim - n, before + cut[0], after + cut[1], value or 0)
            self = self.narrow(-n, cut[0], self._shape[-n] - cut[0] - cut[1])
        return self

    def _continued(self, dim: int, before: Expr, after: Expr, mode: str) -> Self:
        if mode not in ("reflect", "replicate", "circular"):
            known = "'constant', 'reflect', 'replicate' or 'circular'"
            fail(f"a padding's mode is {known}, not {mode!r}", ArgumentError)
        if before == 0 and after == 0:
            return self
        size, widest = self._shape[dim], maximum(before, after)
        least = {"reflect": widest + 1, "replicate": as_expr(1), "circular": widest}[mode]
        guards = at_least(size, least, f"size {size} is too short to {mode} by {widest}")
        at = self._iota(before + size + after, -before)
        if mode == "circular":
            at = (at + size).fmod(size)
        elif mode == "replicate":
            at = at.clamp(0, size - 1)
        else:
            at = -(at.__abs__() - (size - 1)).__abs__() + (size - 1)
        return self.index_select(dim, at._unary(Op.CAST, None, guards=guards))

    def roll(self, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Self:
        if dims is None or dims in ((), []):
            return self.flatten().roll(shifts, 0).reshape(self._shape)
        amounts, along = ([*x] if isinstance(x, Sequence) else [x] for x in (shifts, dims))
        if len(amounts) != len(along):
            fail(f"roll takes a shift for each dim, and got {shifts} for {dims}")
        for shift, dim in zip(amounts, map(self._dim, along), strict=True):
            if (size := self._shape[dim]) != 0:
                cut = (size - shift) % size
                parts = self._slice(dim, cut, size - cut), self._slice(dim, ZERO, cut)
                self = self._joined(parts, dim)
        return self

    def _diagonal_places(self, offset: int, dim1: int, dim2: int) -> list[Self]:
        rows, columns = self._dims([dim1, dim2]) if self.ndim > 1 else fail("it takes two dims")
        starts = {rows: maximum(-offset, 0), columns: maximum(offset, 0)}
        count = maximum(minimum(*(self._shape[n] - x for n, x in starts.items())), 0)
        others = [n for n in range(self.ndim) if n not in starts]
        shape = (*(self._shape[n] for n in others), count)
        return [
            self._positions(shape, others.index(n))
            if n in others
            else self._along(self._iota(count, starts[n]), shape, len(others))
            for n in range(self.ndim)
        ]

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        return self._gather(self._diagonal_places(offset, dim1, dim2))

    def diagonal_scatter(self, src: Self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        places = self._diagonal_places(offset, dim1, dim2)
        return self._scatter(places, src.to(self.dtype).expand(places[0]._shape), None)

    @classmethod
    def _strided_places(cls, shape: Shape, strides: Sequence[Size], offset: Size) -> Self:
        at = cls._tensor(as_size(offset)).expand(shape)
        for dim, stride in enumerate(as_shape([strides])):
            at = at + cls._positions(shape, dim) * stride
        return at

    def as_strided(
        self, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None = None
    ) -> Self:
        """Of the elements in row-major order, as if the tensor were contiguous."""
        shape, flat, offset = as_shape([size]), self.flatten(), storage_offset or 0
        if len(shape) != len(stride) or any(as_size(x).hi < 0 for x in (*stride, offset)):
            fail(f"shape {shape} can't have strides {stride} and offset {offset}")
        end = total((n - 1) * step for n, step in zip(shape, stride, strict=True)) + offset
        if 0 not in shape:
            at_least(flat._shape[0], end + 1, f"element {end} lies beyond shape {self.shape}")
        return flat._gather([self._strided_places(shape, stride, offset)])

    def slice_scatter(
        self, src: Self, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> Self:
        part = self._range(dim := self._dim(dim), slice(start, end, step))
        if part._shape != src._shape:
            fail(f"a slice of shape {part.shape} can't be set to values of shape {src.shape}")
        return self._overlaid(src, dim, ZERO if part is self else part._node.attrs[1], step)

    def select_scatter(self, src: Self, dim: int, index: Any) -> Self:
        if (shape := self.select(dim := self._dim(dim), index).shape) != src.shape:
            fail(f"a slice of shape {shape} can't be set to values of shape {src.shape}")
        at = as_size(index)
        return self._overlaid(src.unsqueeze(dim), dim, at + self._shape[dim] * (at.hi < 0))

    def _overlaid(self, src: Self, dim: int, start: Size, step: int = 1) -> Self:
        if src._shape == self._shape or src._shape[dim] == 0:
            return src.to(self.dtype) if src._shape == self._shape else self
        inside, values = (
            x._spaced(dim, step)._placed(dim, start, self._shape[dim])
            for x in (self._const(True, dtypes.boolean, src._shape), src.to(self.dtype))
        )
        return self._select(inside, values, self)
