"""Applies a bilinear identity to a sum over x[i + r] * w[r], along each such pair of axes.

The data and the weights are transformed, multiplied and summed over the remaining axes, and the
result is transformed back. Each step is an ordinary definition.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snell.compiler.algebra import toom_cook
from snell.compiler.algebra.definitions import Definitions, Form, below, guarded, times
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Const, Reduce, Term
from snell.compiler.roles import Role
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, Size, as_expr, ceil_div, minimum

MOST_ERROR_GROWTH = 35  # over all the axes. It keeps f32's errors within 1e-5 of a tile's magnitude


@dataclass(frozen=True)
class Slide:
    """The data depends on two axes only through `position`, which is place + dilation * tap."""

    place: Axis
    tap: Axis
    dilation: int  # negative where the window is read backwards

    @property
    def window(self) -> int:
        return self.tap.extent.lo

    def axis(self, what: str, extent: Size) -> Axis:
        """One of its own. Axes of different extents may have the same name."""
        return Axis(f"{what} of {self.place} < {self.place.extent}", extent)

    @property
    def position(self) -> Axis:
        reach = abs(self.dilation) * (self.window - 1)
        return self.axis("position", self.place.extent + reach)

    @property
    def forwards(self) -> Expr:
        """The tap that is so many dilations on from a window's start."""
        return self.tap.expr if self.dilation > 0 else self.window - 1 - self.tap.expr

    def positioned(self, data: Term) -> Term:
        start = self.position.expr - self.forwards * abs(self.dilation)
        return terms.substitute(data, {self.place: start})


class _Tiling:
    """A slide's axes, once its places are cut into tiles. A dilation interleaves so many tiles."""

    def __init__(self, slide: Slide, size: int) -> None:
        self.slide, self.identity = slide, toom_cook.identity(size, slide.window)
        place, gap, products = slide.place, abs(slide.dilation), size + slide.window - 1
        self.tile = slide.axis("tile", ceil_div(place.extent, size * gap) * gap)
        self.result = slide.axis("result", size)
        self.point = slide.axis("point", products)
        self.element = slide.axis("element", products)
        start = self.tile.expr // gap * gap * size + self.tile.expr % gap
        # What lies past the end only reaches results that are never read.
        self.position = minimum(start + self.element.expr * gap, slide.position.extent - 1)
        own_tile = place.expr // (size * gap) * gap + place.expr % gap
        self.of_place = {self.tile: own_tile, self.result: place.expr // gap % size}


def bilinear(kernel: Kernel, _: Form) -> dict[str, Form]:
    """One way for each size of tile whose error is small enough."""
    match kernel.stores[0].value:
        case Reduce(combiner=Combiner.SUM, body=Apply(op=Op.MUL, args=(a, b))) as total:
            pairs = ((x, w, _slides(x, w, total)) for x, w in ((a, b), (b, a)))
            data, weights, slides = max(pairs, key=lambda pair: len(pair[2]))
        case _:
            return {}
    found = {}
    for size in range(2, toom_cook.MOST_PRODUCTS) if slides and total.dtype.is_float else ():
        if any(size + x.window - 1 > toom_cook.MOST_PRODUCTS for x in slides):
            break
        tilings = [_Tiling(slide, size) for slide in slides]
        if math.prod(x.identity.error_growth for x in tilings) <= MOST_ERROR_GROWTH:
            name = " ".join(f"F({size},{slide.window})" for slide in slides)
            new = Definitions(kernel, f"bilinear {name}", _order(kernel, tilings))
            found[name] = new.giving(_tiled(new, total, data, weights, tilings))
    return found


def _slides(data: Term, weights: Term, total: Reduce) -> list[Slide]:
    taps = [x for x in total.axes if x.extent.is_constant and x in weights.free]
    taps = [x for x in taps if x.extent.lo < toom_cook.MOST_PRODUCTS]
    found: dict[Axis, Slide] = {}
    for index in (at for read in terms.loads([data]) for x in read.index for at in _parts(x)):
        places = [x for x in sorted(total.free - weights.free) if index.stride(x) == 1]
        for place in places:
            for slide in (Slide(place, tap, index.stride(tap) or 0) for tap in taps):
                if slide.dilation and slide.tap not in slide.positioned(data).free:
                    found.setdefault(place, slide)
    return list(found.values())


def _parts(index: Expr) -> Iterator[Expr]:
    """An index, and those inside its clamps and divisions."""
    yield index
    for compound in index.compounds:
        yield from _parts(compound.a)


def _order(kernel: Kernel, tilings: Sequence[_Tiling]) -> list[Axis]:
    """Points come last, so that a transform finds all of a tile in one place."""
    return [*kernel.axes, *(x.tile for x in tilings), *(x.point for x in tilings)]


def _tiled(
    new: Definitions, total: Reduce, data: Term, weights: Term, tilings: Sequence[_Tiling]
) -> Term:
    def table(entries: Array, row: Expr, column: Expr) -> Term:
        axes = Axis("row", len(entries)), Axis("column", len(entries.T))
        whole = new.define(_entry(entries, axes, total.dtype))
        return terms.substitute(whole, dict(zip(axes, (row, column), strict=True)))

    for x in tilings:
        data = x.slide.positioned(data)
    # What the products read and write is stored. Fused with a transform, their register tile
    # would have the rows of only one line of tiles.
    for x in tilings:
        elements = terms.substitute(data, {x.slide.position: x.position})
        entry = table(x.identity.data, x.point.expr, x.element.expr)
        role = Role.SHARED if x is tilings[-1] else Role.TEMPORARY
        data = new.sum([x.element], times(entry, elements), role)
    taps = [x.slide.tap for x in tilings]
    factors = [table(x.identity.weights, x.point.expr, x.slide.forwards) for x in tilings]
    weights = new.sum(taps, times(*factors, weights), Role.SHARED)
    others = [axis for axis in total.axes if axis not in taps]
    results = times(data, weights)
    if others:
        results = new.sum(others, results, Role.SHARED)
    for x in tilings:
        results = new.sum(
            [x.point], times(table(x.identity.results, x.result.expr, x.point.expr), results)
        )

    # An infinity or a NaN spreads over its whole tile, which then takes the direct sum instead.
    within = [*(x.result for x in tilings), *sorted(weights.free & total.free)]
    is_spoilt = new.has_non_finite(within, results)
    places = {axis: at for x in tilings for axis, at in x.of_place.items()}
    spoilt, fast = (terms.substitute(x, places) for x in (is_spoilt, results))
    return guarded(spoilt, total, fast)


def _entry(entries: Array, axes: Sequence[Axis], dtype: DType) -> Term:
    """That of a small table, at these axes."""
    if not axes:
        return Const(dtype, float(entries))
    value = _entry(entries[-1], axes[1:], dtype)
    for n in reversed(range(len(entries) - 1)):
        is_here = below(axes[0].expr, as_expr(n + 1))
        value = terms.select(is_here, _entry(entries[n], axes[1:], dtype), value)
    return value
