"""The tile of a stage that has no operand to keep in registers: a few vectors, in a few rows."""

import math

from snell.compiler.kernel.terms import Axis
from snell.schedulers.cpu import space
from snell.schedulers.cpu.access import is_dense
from snell.schedulers.cpu.heuristics import registers, vectors
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.cpu.tiles import Tile
from snell.schedulers.cpu.tiling import Tiler
from snell.schedulers.recipe import decision
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import ROOT, Stage


def plain_tile(tiler: Tiler, schedule: CpuSchedule, stage: Stage) -> Tile:
    work, lanes = tiler.work, tiler.hardware.lanes
    sizes = work.sizes if stage.name == ROOT else schedule.extents(stage, work.sizes)[1]
    if work.is_rare(stage):  # all that it usually does is clear a tile for its reader
        vector = schedule.readers[stage.name][0].vector
        return Tile(vector.axis if vector and vector.axis in stage.axes else None)
    if stage.name != ROOT and (unpacked := _as_read(tiler, schedule, stage)):
        return unpacked
    if stage.name != ROOT and (turned := _turned(tiler, schedule, stage, sizes)):
        return turned
    ranked = tiler.ranker.ranked(stage, sizes)
    axis, matters = ranked[0], tiler.matters(stage)
    if matters:
        likely = ranked[: vectors.LIKELY_AXES]
        axis = tiler.decide(f"vector axis in {stage.name}", stage, ranked, likely)
    if axis is None:
        return _with_rows(tiler, stage, Tile(None), sizes)
    # Vectors in a root that does little would make each reduction work on several rows.
    is_reduced_beneath = any(x.reduced and axis in work.inherited[x.name] for x in work.stages)
    if stage.name == ROOT and not matters and is_reduced_beneath:
        return Tile(None)
    most = math.ceil(sizes[axis] / lanes)
    is_turned = vectors.transposed_axis(stage, axis, sizes, lanes) is not None
    counts = registers.vector_counts(stage, most, is_turned)[: None if matters else 1]
    count = tiler.decide(f"vectors in {stage.name}", stage, space.unroll_counts(most), counts)
    return _with_rows(tiler, stage, Tile(axis, {axis: count * lanes}), sizes)


def _as_read(tiler: Tiler, schedule: CpuSchedule, stage: Stage) -> Tile | None:
    """A copy of what already lies in a dot product's panels is made a whole operand at a time."""
    vector = schedule.dot_of_reader(schedule[stage.name])
    if not vector or not vector.depth:
        return None
    steps = (vector.axis, vector.lanes), (vector.depth, vector.group)
    operands = [x for x in stage.loads if space.is_operand(x) and vector.depth in x.free]
    if not all(vector.axis in x.free and is_dense(x, x.buffer.layout, steps) for x in operands):
        return None
    _, room = schedule.extents(stage, tiler.work.sizes)
    columns = min(math.ceil(room[vector.axis] / vector.lanes) * vector.lanes, tiler.hardware.panel)
    depth = min(registers.UNPACKED_WORDS * vector.group, vector.depth.extent.hi)
    others = tuple(axis for axis in stage.axes if axis != vector.axis)
    return Tile(vector.axis, {vector.axis: columns, vector.depth: depth}, others, is_as_read=True)


def _turned(tiler: Tiler, schedule: CpuSchedule, stage: Stage, sizes: Sizes) -> Tile | None:
    """A copy that is read across its source's rows stores an element at a time, unless it takes
    its reader's lanes, and transposes squares in registers."""
    vector, lanes = schedule.readers[stage.name][0].vector, tiler.hardware.lanes
    if not vector or vector.axis not in stage.axes:
        return None
    if vector.instruction and vector.instruction.depth > 1:  # its lanes hold several steps
        return None
    steps = vectors.turned_squares(stage, vector.axis, sizes, lanes)
    if not steps:
        return None
    # A record that counts the plain copy's vectors was timed with that copy.
    was_plain = decision(f"vectors in {stage.name}", stage) in tiler.decisions.recorded
    likely = [not was_plain, was_plain]
    is_turned = tiler.decide(f"squares in {stage.name}", stage, [True, False], likely)
    turned = Tile(vector.axis, {vector.axis: lanes, **steps}, rows=tuple(steps))
    return turned if is_turned else None


def _with_rows(tiler: Tiler, stage: Stage, tile: Tile, sizes: Sizes) -> Tile:
    """Unrolls a second axis."""
    axis, counts = _likely_rows(tiler, stage, tile, sizes)
    free = space.vector_axes(tiler.work, stage)
    axis = axis if axis in free else None
    if tiler.matters(stage):
        legal = [x for x in space.row_axes(stage, tile.vector_axis) if x in free]
        legal = [x for x in legal if x is None or x == axis or sizes[x] > 1]
        chosen = tiler.decide(f"row axis in {stage.name}", stage, legal, [axis, legal[-1]])
        axis, counts = chosen, counts if chosen == axis else registers.OTHER_ROWS
    if axis is None:
        return tile
    rows = tiler.decide(f"rows in {stage.name}", stage, space.row_counts(axis), counts)
    return Tile(tile.vector_axis, {**tile.sizes, axis: rows})


def _likely_rows(
    tiler: Tiler, stage: Stage, tile: Tile, sizes: Sizes
) -> tuple[Axis | None, list[int]]:
    """An axis whose two results are interleaved in registers, one along which an operand lies, so
    that squares of it are transposed there, or one whose steps can overlap while each waits for its
    carry. With it come the likely numbers of its steps."""
    kernel, lanes = tiler.work.kernel, tiler.hardware.lanes
    if paired := vectors.paired_axis(stage, tile):
        return paired, [2]
    if tile.vector_axis:
        axis = vectors.transposed_axis(stage, tile.vector_axis, sizes, lanes)
        return axis, registers.transposed_rows(lanes)
    free = [axis for axis in stage.axes if axis not in kernel.ordered]
    if stage.name == ROOT and kernel.is_recurrence and free:
        return free[-1], registers.overlapped_rows(tiler.work, free[-1])
    return None, []
