"""The shapes of register tiles, how far to unroll, and how much a pass takes at once."""

import math
from collections.abc import Sequence

from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.roles import Role
from snell.schedulers.cpu.access import stride
from snell.schedulers.cpu.hardware import SET_STRIDE
from snell.schedulers.cpu.heuristics.workload import CHUNK, CpuWorkload
from snell.schedulers.cpu.tiles import Frame, Match
from snell.schedulers.stages import Stage

CROWDED_STRIDE = 512  # bytes. The lines of a tile's rows and steps then overflow a few cache sets
ADJACENT = 8  # bytes between rows, for a whole tile's to share a cache line
MOST_ROWS = 8  # each needs an address register
COLUMNS = 1, 2, 3, 4, 6, 8
IN_FLIGHT = 8  # independent accumulators that keep the multiply-add units busy
COLUMN_LOAD = 2  # times a row's, since the columns stream from further away
INTENSITY_WEIGHT = 0.25  # the power of a tile's products per load: loads mostly hide behind them
LONE_DOT_REGISTERS = 3  # for each accumulator, where one row of dots can't hide a spill
FEW_DOTS = 16  # in a sum, too few to hide spilling the outer sums that it is added to
PLAIN_TEMPORARIES = 2  # registers, for a sum that no row of the instruction table computes

WHOLE_UNROLL = 8  # steps of a sum that is written out whole,
WHOLE_UNROLL_COPIES = 128  # if its tile then has no more statements
UNPACKED_WORDS = 8  # of a dot product, that a copy makes at once. So many fill whole bytes
FEW_VECTORS = 4  # that a stage with no register tile takes at once, to hide its latency
OVERLAPPED_ROWS = 4, 2, 1  # of a scan, to hide a step's latency,
COLLIDING_ROWS = 2  # and the most, if their reads and writes all fall in one set of the cache
OTHER_ROWS = [4, 2, 8]  # of any other stage, which then reads so many streams
LONG_BODY = 12  # operations in a stage whose latency is worth hiding so
CHUNK_STEPS = CHUNK, 64, 256, 32, 512, 1024  # its scores should stay in the first cache
ROW_CHUNK_STEPS = 1024, 512, 2048, 256, 128  # with no product, a chunk is of one row, so more fit
CHUNK_ROWS = 64, 32, 16, 8, 128, 256, 1  # that share each chunk of keys
FEWEST_CHUNK_ROWS = 8  # even if threads are left idle


def row_axes(work: CpuWorkload, stage: Stage, vector_axis: Axis) -> list[Axis]:
    """The longest first, unless an operand's rows and steps would then evict each other from the
    cache. Rows that lie side by side share their lines instead."""
    axes = work.reuse_axes(stage, vector_axis)

    def distance(load: Load, axis: Axis) -> int:
        return stride(load, axis) * load.dtype.itemsize

    def is_crowded(load: Load, axis: Axis) -> bool:
        return distance(load, axis) > 0 and distance(load, axis) % CROWDED_STRIDE == 0

    for load in stage.loads if len(axes) > 1 else ():
        is_broadcast = vector_axis not in load.free and load.buffer.role is not Role.TILE
        if is_broadcast and is_crowded(load, axes[0]) and is_crowded(load, stage.reduced[0]):
            return sorted(axes, key=lambda axis: not 0 < distance(load, axis) <= ADJACENT)
    return axes


def is_brief(work: CpuWorkload, stage: Stage, match: Match | None) -> bool:
    if match is None or match.row.depth == 1:
        return False
    has_outer_sum = any(reader.reduced for reader in work.readers[stage.name])
    return has_outer_sum and work.volume(stage.reduced) <= FEW_DOTS * match.row.depth


def tiles(
    legal: Sequence[tuple[int, int]], frame: Frame, panel: int, loads_first: bool
) -> list[tuple[int, int]]:
    is_lone_dot = frame.height == 1 and frame.match and frame.match.row.depth > 1

    def is_likely(rows: int, columns: int) -> bool:
        if frame.match and frame.match.row.accumulators:  # its operands have registers of their own
            needed = rows * columns
        elif is_lone_dot:  # it also holds the outer sums, and bytes that are half unpacked
            needed = rows * columns * LONE_DOT_REGISTERS
        else:
            # The operands that stay in registers: all, or else those of the shorter side.
            held = rows + columns - 1 if loads_first else min(rows, columns)
            needed = rows * columns + held
            if frame.is_brief and rows * columns > IN_FLIGHT:  # the outer sums, and unpacking
                needed += rows * columns + columns
        elements = columns * frame.column
        fits_panels = frame.column == 1 or elements % panel == 0 or panel % elements == 0
        fits = needed <= frame.registers or rows * columns == 1
        return rows <= MOST_ROWS and columns in COLUMNS and fits and fits_panels

    def merit(shape: tuple[int, int]) -> float:
        rows, columns = shape
        accumulators = rows * columns
        used = frame.height / math.ceil(frame.height / rows)  # on average, with the last tile
        used *= frame.width / math.ceil(frame.width / columns / frame.column)
        busy = min(accumulators / IN_FLIGHT, 1)
        intensity = accumulators / (rows + COLUMN_LOAD * columns)
        return used / accumulators * busy * math.pow(intensity, INTENSITY_WEIGHT)

    ranked = sorted((shape for shape in legal if is_likely(*shape)), key=merit, reverse=True)
    first = [(rows, columns) for rows, columns in ranked if columns * frame.column == frame.stream]
    return [*first[:1], *(shape for shape in ranked if shape not in first[:1])]


def unroll_counts(axis: Axis, steps: int, statements: int, loads_first: bool) -> list[int]:
    """For a sum's last axis, under a register tile of so many statements."""
    is_short = steps <= WHOLE_UNROLL and steps * statements <= WHOLE_UNROLL_COPIES
    if loads_first and statements >= IN_FLIGHT // 2:  # a second step's operands would spill
        counts = 1, 2, 4
    elif is_short and axis.extent.is_constant:
        counts = steps, 2, 4
    elif axis.extent % 4 == 0:  # no remainder loop is needed
        counts = 2, 1, 4
    else:
        counts = 1, 2, 4
    return [min(count, steps) for count in counts]


def vector_counts(stage: Stage, vectors: int, is_transposed: bool) -> list[int]:
    """For a stage with no operand to keep in registers, whose axis has so many vectors."""
    if is_transposed:  # its rows hide the latency, and two vectors fill a cache line
        return [min(2, vectors), 1]
    wants_several = stage.reduced or vectors <= FEW_VECTORS or stage.operations > LONG_BODY
    counts = (FEW_VECTORS, 2, 1) if wants_several else (1, 2, FEW_VECTORS)
    return [min(count, vectors) for count in counts]


def transposed_rows(lanes: int) -> list[int]:
    """Whole squares."""
    return [lanes, 2 * lanes, 1]


def overlapped_rows(work: CpuWorkload, axis: Axis) -> list[int]:
    """Of a scan, as long as every thread still has some, and they don't crowd one cache set."""
    out = work.kernel.stores[0]
    collides = stride(out, axis) * out.dtype.itemsize % SET_STRIDE == 0
    each = (
        work.volume(set(work.kernel.axes).difference(work.kernel.ordered)) / work.hardware.threads
    )
    most = min(each, COLLIDING_ROWS) if collides else each
    return [rows for rows in OVERLAPPED_ROWS if rows <= most] or [1]


def chunk_rows(work: CpuWorkload) -> list[int]:
    most = max(work.per_task, FEWEST_CHUNK_ROWS)
    return sorted(CHUNK_ROWS, key=lambda rows: rows > most)
