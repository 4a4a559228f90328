"""Operators that only move elements."""

from collections.abc import Sequence
from typing import Any

from snell.errors import ShapeError
from snell.ir import symbolic
from snell.ir.symbolic import Expr, Size, as_expr, ceil_div, product, total
from snell.onnx.sizes.questions import (
    Given,
    broadcast_shape,
    dims,
    fitted,
    numbers,
    scalar,
    sizes,
    spreadable,
)
from snell.onnx.tables.registry import operator
from snell.tensor.tensor import Tensor, cat

ZERO = as_expr(0)


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for {rank} dims")
    return axis % rank


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Where the counts can't be proved equal, each call checks that they are."""
    count = product(shape)
    return x.reshape(shape) if count == x.numel() else fitted(x.flatten(), [count]).reshape(shape)


@operator("Reshape", moves=True)
def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    wanted = sizes(shape)
    if not allowzero:
        wanted = [x._shape[n] if size == 0 else size for n, size in enumerate(wanted)]
    if wanted.count(as_expr(-1)) == 1:
        # Sizes that stay as they are cancel, even if they are zero or can't be divided by.
        given, others = list(x._shape), list[Expr]()
        for size in (size for size in wanted if size != -1):
            given.remove(size) if size in given else others.append(size)
        wanted[wanted.index(as_expr(-1))] = product(given) // product(others)
    return reshaped(x, wanted)


@operator("Flatten", moves=True)
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(product(x._shape[:axis]), product(x._shape[axis:]))


@operator("Squeeze", moves=True)
def _squeeze(x: Tensor, axes: Given | None = None) -> Tensor:
    if axes is None:
        return x.reshape([size for size in x._shape if not _is_one(size)])
    gone = {axis_of(axis, x.ndim) for axis in numbers(axes)}
    x = fitted(x, [1 if n in gone else None for n in range(x.ndim)])
    return x.reshape([size for n, size in enumerate(x._shape) if n not in gone])


def _is_one(size: Expr) -> bool:
    return dims().at_most(size, 1, usually=False) and dims().at_most(1, size)


@operator("Unsqueeze", moves=True)
def _unsqueeze(x: Tensor, axes: Given) -> Tensor:
    given, own = numbers(axes), iter(x._shape)
    new = {axis_of(axis, x.ndim + len(given)) for axis in given}
    return x.reshape([1 if n in new else next(own) for n in range(x.ndim + len(given))])


@operator("Transpose", moves=True)
def _transpose(x: Tensor, perm: list[int] | None = None) -> Tensor:
    return x.T if perm is None else x.permute(perm)


@operator("Expand", moves=True)
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted = tuple(sizes(shape))
    whole = broadcast_shape(wanted, x._shape)
    return spreadable(x, whole).expand(whole)


@operator("Tile", moves=True)
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(sizes(repeats)) if x.ndim else x


@operator("Concat", moves=True)
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    dim = axis_of(axis, parts[0].ndim)
    parts = tuple(x for x in parts if x._shape[dim] != 0) or parts[:1]
    shape = [None if n == dim else size for n, size in enumerate(parts[0]._shape)]
    return cat([fitted(x, shape) for x in parts], dim)


def parted(x: Tensor, counts: Sequence[Size], axis: int) -> tuple[Tensor, ...]:
    dim = axis_of(axis, x.ndim)
    x = fitted(x, [total(counts), *[None] * (x.ndim - dim - 1)])
    return x.split(list(counts), dim)


@operator("Split", moves=True)
def _split(
    x: Tensor, split: Given | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    if split is not None:
        return parted(x, sizes(split), axis)
    whole = x._shape[axis_of(axis, x.ndim)]
    each = ceil_div(whole, outputs)
    return parted(x, [*[each] * (outputs - 1), whole - each * (outputs - 1)], axis)


def _smaller(bound: Expr, end: Expr) -> Expr:
    """A bound that is computed from dims is usually in range. A number may well be past the end."""
    if bound.is_constant and not dims().are_examples_real:
        return symbolic.minimum(bound, end)
    return bound if dims().at_most(bound, end, usually=True) else end


def _clamped(bound: Expr, size: Expr, low: Size, high: Expr) -> Expr:
    if dims().at_most(0, bound, usually=bound.hi > 0):
        return _smaller(bound, high)
    return size - _smaller(-bound, size - low)


@operator("Slice", moves=True)
def _slice(
    x: Tensor, starts: Given, ends: Given, axes: Given | None = None, steps: Given | None = None
) -> Tensor:
    firsts = sizes(starts)
    along = range(len(firsts)) if axes is None else numbers(axes)
    strides = [1] * len(firsts) if steps is None else numbers(steps)
    for axis, start, end, step in zip(along, firsts, sizes(ends), strides, strict=True):
        size = x._shape[dim := axis_of(axis, x.ndim)]
        if step == 0:
            raise ShapeError("a slice's step can't be zero")
        if size == 0:
            continue
        last = size if step > 0 else size - 1
        first, stop = _clamped(start, size, 0, last), _clamped(end, size, -(step < 0), last)
        count = ceil_div(stop - first if step > 0 else first - stop, abs(step))
        if not dims().at_most(0, count, usually=True):
            first = count = ZERO
        x = x._slice(dim, first, count, step if count.hi > 1 else 1)
    return x


@operator("Pad", moves=True)
def _pad(
    x: Tensor,
    pads: Given,
    value: Any = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    amounts = sizes(pads)
    along = range(x.ndim) if axes is None else numbers(axes)
    half = len(amounts) // 2
    fill = (scalar(value) if value.numel() != 0 else 0) if isinstance(value, Tensor) else value
    for axis, before, after in zip(along, amounts[:half], amounts[half:], strict=True):
        dim = axis_of(axis, x.ndim)
        cuts = [ZERO if dims().at_most(0, n, usually=True) else -n for n in (before, after)]
        margins = before + cuts[0], after + cuts[1]
        if mode == "constant":  # a cut may reach into the other side's margin
            x = padded(x, dim, *margins, 0 if fill is None else fill)
        x = x.narrow(dim, cuts[0], x._shape[dim] - total(cuts))
        if mode != "constant" and margins != (ZERO, ZERO):
            x = _continued(x, dim, *margins, mode)
    return x


def padded(x: Tensor, dim: int, before: Size, after: Size, fill: Any) -> Tensor:
    """The fill may be a tensor."""
    margins = as_expr(before), as_expr(after)
    if isinstance(fill, int | float):
        return x._pad(dim, *margins, fill)
    if (wide := x._pad(dim, *margins)) is x:
        return x
    at = Tensor._positions(wide._shape, dim)
    return wide.masked_fill((at < before) | (at >= before + x._shape[dim]), fill)


def _continued(x: Tensor, dim: int, before: Expr, after: Expr, mode: str) -> Tensor:
    """A margin that is longer than the tensor goes round again."""
    size, kind = (
        x._shape[dim],
        {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}[mode],
    )
    if mode == "edge" or all(dims().at_most(n + 1, size, usually=True) for n in (before, after)):
        return x._continued(dim, before, after, kind)
    period = Tensor._tensor(size if mode == "wrap" else 2 * size - 2).maximum(1)
    at = Tensor._iota(before + size + after, -before) % period
    return x.index_select(dim, at.where(at < size, period - at))


@operator("DepthToSpace", moves=True)
def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        blocks = x.unflatten(1, (blocksize, blocksize, -1)).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.unflatten(1, (-1, blocksize, blocksize)).permute(0, 1, 4, 2, 5, 3)
    return blocks.flatten(4, 5).flatten(2, 3)


@operator("SpaceToDepth", moves=True)
def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    rows, columns = (size // blocksize for size in x._shape[2:])
    x = fitted(x, [rows * blocksize, columns * blocksize])
    blocks = x.reshape(*x._shape[:2], rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.permute(order).flatten(1, 3)


@operator("Trilu")
def _triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else scalar(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)


@operator("ReverseSequence")
def _reverse_sequence(
    x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    at = Tensor._positions(x._shape, time_axis)
    ends = Tensor._along(fitted(lengths, [x._shape[batch_axis]]), x._shape, batch_axis)
    return x.gather(time_axis, at.where(at >= ends, ends - 1 - at))
