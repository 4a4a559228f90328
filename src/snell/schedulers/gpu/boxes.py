"""Describes a tile to a copy engine, which moves it with no thread's help."""

import math
from dataclasses import dataclass

from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis
from snell.ir.symbolic import Expr, as_expr
from snell.schedulers.gpu.access import accesses, axes_of, log2, strides
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.gpu.storage import strip_bits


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


def box_of(schedule: GpuSchedule, stage: GpuStage) -> Box | None:
    """The box for one strip of a copy's tile, or of the tile of results, if there is one."""
    source = schedule.kernel.stores[0] if stage.is_result else accesses(stage.values)[0]
    hardware, layout = schedule.hardware, stage.shared_layout
    found, limits = strides(source), hardware.bulk_copies
    if not (found and layout and limits):
        return None
    (steps, start), bits = found, strip_bits(stage, hardware)
    swizzle = source.dtype.itemsize << len(bits.row)
    merged, extent = dict[Axis, int](), as_expr(1)
    for axis in layout.columns:  # whole axes that follow each other are one dim
        if steps[axis] != extent or extent != math.prod(stage.steps[x] for x in merged):
            break
        merged[axis], extent = extent.lo, extent * axis.extent
    others = list(dict.fromkeys([*layout.rows, *sorted(axes_of(source) - merged.keys())]))
    sizes = 1 << len(bits.row), *(stage.steps[x] if x in layout.rows else 1 for x in others)
    extents, distances = (extent, *(x.extent for x in others)), [steps[x] for x in others]
    in_bytes = [x * source.dtype.itemsize for x in (start, *distances)]
    if stage.is_result:  # the engine may store all of a row's last vector
        in_bytes.append(extent * source.dtype.itemsize)
    conditions = (
        swizzle > hardware.vector_bytes,
        len(bits.rows) >= log2(hardware.swizzle_rows),  # whole patterns of the swizzle
        all(axis in merged for axis, _ in bits.row),
        len(sizes) <= limits.most_dims and max(sizes) <= limits.longest_side,
        all(x.hi <= limits.longest_extent for x in extents),
        all(x.lo >= 0 and x.hi <= limits.longest_stride for x in in_bytes),
        all(x % limits.alignment == 0 for x in in_bytes),
    )
    if not all(conditions):
        return None
    dims = (merged, *({x: 1} for x in others))
    all_strides = as_expr(1), *distances
    return Box(source.buffer, start, dims, extents, all_strides, sizes, swizzle)
