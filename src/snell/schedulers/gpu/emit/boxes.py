"""Describes a tile to a copy engine, which fetches it with no thread's help."""

import math
from dataclasses import dataclass

from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis
from snell.ir.symbolic import Expr, as_expr
from snell.schedulers.gpu.access import Access, axes_of, strides
from snell.schedulers.gpu.hardware import VECTOR
from snell.schedulers.gpu.schedule import GpuStage
from snell.schedulers.gpu.storage import Home, panel_bits

MOST_DIMS, LONGEST_SIDE, LONGEST_STRIDE = 5, 256, 2**40


@dataclass(frozen=True)
class Box:
    """What a copy engine takes at once from a strided array. Its dims go from the fastest."""

    source: Buffer
    start: Expr  # in elements, as the strides are
    dims: tuple[dict[Axis, int], ...]  # what a step of each axis adds to the coordinate
    extents: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    sizes: tuple[int, ...]
    swizzle: int


def box(stage: GpuStage, source: Access, home: Home) -> Box | None:
    """The box that fills one panel of a tile, if there is one."""
    if (found := strides(source)) is None or not home.swizzle or not stage.panels:
        return None
    (steps, start), (row, rows, _), item = found, panel_bits(stage), source.dtype.itemsize
    merged, extent = dict[Axis, int](), as_expr(1)
    for axis in stage.panels.columns:  # whole axes that follow each other are one dim
        if steps[axis] != extent or extent != math.prod(stage.steps[x] for x in merged):
            break
        merged[axis], extent = extent.lo, extent * axis.extent
    others = list(dict.fromkeys([*stage.panels.rows, *sorted(axes_of(source) - merged.keys())]))
    sizes = 1 << len(row), *(stage.steps[x] if x in stage.panels.rows else 1 for x in others)
    extents, distances = (extent, *(x.extent for x in others)), [steps[x] for x in others]
    conditions = (
        len(rows) >= 3 and {axis for axis, _ in row} <= merged.keys(),  # whole swizzles of one dim
        len(sizes) <= MOST_DIMS and max(sizes) <= LONGEST_SIDE,
        all(x.hi < 2**31 for x in extents),
        all(x.lo >= 0 and x.hi * item < LONGEST_STRIDE for x in (start, *distances)),
        all(x * item % VECTOR == 0 for x in (start, *distances)),
    )
    if not all(conditions):
        return None
    dims = (merged, *({x: 1} for x in others))
    return Box(source.buffer, start, dims, extents, (as_expr(1), *distances), sizes, home.swizzle)
