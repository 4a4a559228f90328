"""Finds that a node is windows that slide over another, as a convolution or a pool takes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from snell.ir.graph import Node, Op
from snell.ir.symbolic import Expr, Var, as_expr, product, total
from snell.onnx.export.values import Value, merged, split, whole
from snell.onnx.export.writer import Writer, carrier


@dataclass(frozen=True)
class Slide:
    """Along one dim of the source. Its two dims of the node are None if they have one element."""

    dim: int
    place: int | None
    tap: int | None
    stride: int
    dilation: int
    offset: Expr


@dataclass(frozen=True)
class Sliding:
    node: Node
    source: Node
    slides: Sequence[Slide]
    digits: dict[int, list[int]]  # for each other dim of the source, the node's that it is cut into

    @property
    def others(self) -> list[int]:
        return [dim for own in self.digits.values() for dim in own]

    @property
    def places(self) -> list[list[int]]:
        return [[] if x.place is None else [x.place] for x in self.slides]

    @property
    def taps(self) -> list[list[int]]:
        return [[] if x.tap is None else [x.tap] for x in self.slides]

    def extents(self, groups: Sequence[Sequence[int]]) -> list[Expr]:
        return [product(self.node.shape[dim] for dim in group) for group in groups]

    def operand(
        self,
        write: Writer,
        value_of: Callable[[Node], Value],
        batch: Sequence[int],
        channels: Sequence[int],
        fill: float,
    ) -> tuple[str, dict[str, Any]]:
        """The source as (batch, channels, *places), and the attributes that go with it."""
        kernel, counts = [x.lo for x in self.extents(self.taps)], self.extents(self.places)
        reaches = [(k - 1) * x.dilation + 1 for k, x in zip(kernel, self.slides, strict=True)]
        is_whole = all(
            x.offset == 0 and (self.source.shape[x.dim] - reach) // x.stride + 1 == count
            for x, reach, count in zip(self.slides, reaches, counts, strict=True)
        )
        source, pads = self._unpadded(fill, reaches) if is_whole else (self.source, None)
        rank = len(self.node.shape)
        shape = (*self.node.shape, *(source.shape[x.dim] for x in self.slides))
        own = self.digits | {x.dim: [rank + n] for n, x in enumerate(self.slides)}
        name = whole(write, value_of(source), source.shape)
        value = split(write, name, source.shape, [own[dim] for dim in sorted(own)], shape)
        name = merged(write, value, [batch, channels, *([dim] for dim in range(rank, len(shape)))])
        if not is_whole:
            each = zip(self.slides, reaches, counts, strict=True)
            ends = [x.offset + (count - 1) * x.stride + reach for x, reach, count in each]
            bounds = write.sizes([x.offset for x in self.slides]), write.sizes(ends)
            name = write("Slice", name, *bounds, write.constant(range(2, 2 + len(ends))))
        attributes = {"kernel_shape": kernel, "strides": [x.stride for x in self.slides]}
        if any(x.dilation > 1 for x in self.slides):
            attributes["dilations"] = [x.dilation for x in self.slides]
        return name, attributes | ({"pads": pads} if pads and any(pads) else {})

    def _unpadded(self, fill: float, reaches: Sequence[int]) -> tuple[Node, list[int]]:
        dims, node = [x.dim for x in self.slides], self.source
        pads = [0] * 2 * len(dims)
        while node.op is Op.PAD and node.attrs[0] in dims and node.attrs[2] == fill:
            (dim, before, _), n = node.attrs, dims.index(node.attrs[0])
            after = node.shape[dim] - before - node.args[0].shape[dim]
            sums = before + pads[n], after + pads[len(dims) + n]
            if any(x.leaves or x.lo >= reaches[n] for x in sums):  # a pool takes no such margin
                break
            pads[n], pads[len(dims) + n], node = sums[0].lo, sums[1].lo, node.args[0]
        return node, pads


def sliding(node: Node, summed: Sequence[int]) -> Sliding | None:
    axes = [Var(f"axis {n}", 0, max(size.hi - 1, 0)) for n, size in enumerate(node.shape)]
    source, index, windowed = node, [axis.expr for axis in axes], set[int]()
    while step := _through(source, index, windowed):
        source, (index, windowed) = source.args[0], step
    slides, digits = [], {}
    for dim, at in enumerate(index):
        strides = {n: at.stride(axis) for n, axis in enumerate(axes) if axis in at.leaves}
        if dim in windowed:
            slides.append(_slide(dim, at, strides, axes, summed))
            continue
        digits[dim] = own = _digits(at, axes, node)
        if product(node.shape[n] for n in own) != source.shape[dim]:
            return None
    found = [x for x in slides if x]
    is_fixed = all(x.tap is None or node.shape[x.tap].is_constant for x in found)
    if not slides or len(found) < len(slides) or not is_fixed or product(node.shape).lo < 1:
        return None
    return Sliding(node, source, found, digits)


def _digits(at: Expr, axes: Sequence[Var], node: Node) -> list[int]:
    """The dims whose indices make up this one, slowest first; or none if it isn't made so."""
    left, found, unit = at, list[int](), as_expr(1)
    while left != 0:
        matches = [
            n
            for n, x in enumerate(axes)
            if x in left.leaves and x not in (left - x.expr * unit).leaves
        ]
        if not matches:
            return []
        left, unit = left - axes[matches[0]].expr * unit, unit * node.shape[matches[0]]
        found.insert(0, matches[0])
    return found


def _slide(
    dim: int, at: Expr, strides: dict[int, int | None], axes: Sequence[Var], summed: Sequence[int]
) -> Slide | None:
    taps, places = ([n for n in strides if (n in summed) == wanted] for wanted in (True, False))
    if len(taps) > 1 or len(places) > 1 or any(x is None or x < 1 for x in strides.values()):
        return None
    place, tap = (own[0] if own else None for own in (places, taps))
    steps = [1 if n is None else strides[n] or 1 for n in (place, tap)]
    return Slide(dim, place, tap, steps[0], steps[1], at.substitute(dict.fromkeys(axes, 0)))


def _through(
    node: Node, index: list[Expr], windowed: set[int]
) -> tuple[list[Expr], set[int]] | None:
    """The index into a view's source, and which of its dims have windows."""
    source = node.args[0].shape if node.args else ()
    match node.op, node.attrs:
        case Op.WINDOW, (dim, step) if len(source) not in windowed:
            return [*index[:dim], index[dim] * step + index[-1], *index[dim + 1 : -1]], {
                *windowed,
                dim,
            }
        case Op.CAST, (None,) if carrier(node.args[0].dtype) == node.dtype:
            return index, windowed
        case Op.SLICE, (dim, start, step) if (
            not windowed or dim in windowed or _is_in_windows(node)
        ):
            return [*index[:dim], start + index[dim] * step, *index[dim + 1 :]], windowed
        case _ if windowed:
            return None
        case Op.EXPAND, _:
            return [x * int(size != 1) for x, size in zip(index, source, strict=True)], windowed
        case Op.PERMUTE, order:
            return [index[order.index(dim)] for dim in range(len(order))], windowed
        case Op.RESHAPE, _:
            return _unsplit(node, index)
    return None


def _is_in_windows(node: Node) -> bool:
    return node.args[0].op is Op.WINDOW


def _unsplit(node: Node, index: list[Expr]) -> tuple[list[Expr], set[int]] | None:
    """For a reshape that only splits dims."""
    parts, found = [x for x in zip(node.shape, index, strict=True) if x[0] != 1], []
    for size in reversed(node.args[0].shape):
        unit, terms = as_expr(1), list[Expr]()
        while unit != size and parts:
            extent, at = parts.pop()
            unit, terms = unit * extent, [*terms, at * unit]
        if unit != size:
            return None
        found.append(total(terms))
    return found[::-1], set()
