"""The legal options of each decision. None is left out for being slow, and their order means
nothing: `heuristics` says which to try first."""

import math

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.terms import Axis, Const, Load
from snell.compiler.roles import Role
from snell.ir.graph import Op
from snell.schedulers.cpu.access import is_lookup
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.cpu.tiles import Frame, Match, Tile
from snell.schedulers.instructions import can_deepen, computes, factors, matrix_rows, takes_whole
from snell.schedulers.stages import ROOT, Stage, remembered
from snell.schedulers.workload import Workload

WHOLE = "all"  # of an axis, so that a level has no loop over it

# Where a size could be any number, these are its steps.
MOST_UNROLLED = 8
UNROLLED_ROWS = [2**n for n in range(5)]
CHUNK_STEPS = [2**n for n in range(4, 12)]
CHUNK_ROWS = [2**n for n in range(9)]
CACHE_BLOCKS = [2**n for n in range(3, 11)]
NARROW_WIDTHS = 2, 4, 8
BLOCK_TILES = 2, 3, 4, 6, 8, 12, 16, 32
EVEN_PARTS = 2, 3, 4, 6, 8, 12, 16
MOST_PANEL_PARTS = 8
PREFETCH_DISTANCES = [0, *(2**n for n in range(8, 14))]  # bytes


def vector_axes(work: Workload, stage: Stage) -> list[Axis | None]:
    """None is scalar code. Steps that must keep their order can't share a vector."""
    barred = work.kernel.ordered if stage.name == ROOT else ()
    return [None, *(axis for axis in reversed(stage.span) if axis not in barred)]


def vector_widths(axis: Axis, tile: Tile, lanes: int) -> list[int]:
    """All the lanes, or fewer if one vector still holds the axis. A dot product takes all."""
    narrower = [] if tile.depth else [n for n in NARROW_WIDTHS if axis.extent.hi <= n < lanes]
    return [lanes, *narrower]


def has_squares(stage: Stage, one: Axis, other: Axis, lanes: int) -> bool:
    """Whether its results have two such axes, each as long as a vector."""
    return one != other and all(x in stage.axes and x.extent.hi >= lanes for x in (one, other))


def row_axes(stage: Stage, columns: Axis | None) -> list[Axis | None]:
    """For the second side of a register tile."""
    return [None, *(axis for axis in stage.axes if axis != columns)]


def matrix_axes(stage: Stage, vector_axis: Axis, swapped: bool) -> list[Axis]:
    """For the rows of a matrix instruction."""
    a = factors(stage.values[0])[swapped]
    return [x for x in matrix_rows(stage.axes, a, vector_axis) if x.extent.hi > 1]


@remembered
def instructions(work: Workload, stage: Stage, vector_axis: Axis) -> list[Match]:
    """The rows that are exact for this stage's operands, offset if they have to be."""
    value, found = stage.values[0], []
    pair = factors(value)
    if not pair:
        return []
    over = stage.reduced[-1]
    is_scaled_sum = any(isinstance(x, Const) for x in pair)  # whose operand no one lays out for it
    # The operand that has the lanes goes first if it can: what is done to it serves all rows.
    orders = sorted((False, True), key=lambda swapped: vector_axis not in pair[swapped].free)
    for row in work.hardware.instructions:
        fits = row.depth == 1 or (
            vector_axis in stage.axes
            and not is_scaled_sum
            and can_deepen(work.kernel, over, row.steps)
        )
        if row.lanes != work.hardware.lanes or not fits or not takes_whole(row, pair):
            continue
        for swapped in orders:
            a, b = pair[::-1] if swapped else pair
            if row.takes_addresses and vector_axis in b.free:
                continue
            if row.height > 1 and not matrix_axes(stage, vector_axis, swapped):
                continue
            wants_unsigned = row.operands[0].kind == "uint" and a.dtype == row.result
            offset = max(-a.range[0], 0) if wants_unsigned and vector_axis not in b.free else 0
            if computes(row, value, (terms.binary(Op.ADD, a, offset) if offset else a, b)):
                found.append(Match(row, over, swapped, offset))
                break
    return found


def register_tiles(frame: Frame) -> list[tuple[int, int]]:
    """The rows and columns whose accumulators fit in the registers."""
    most_rows = min(frame.height, frame.registers)
    most_columns = min(math.ceil(frame.width / frame.column), frame.registers)
    shapes = [(r, c) for r in range(1, most_rows + 1) for c in range(1, most_columns + 1)]
    return [(r, c) for r, c in shapes if r * c <= frame.registers] or [(1, 1)]


def unroll_counts(steps: int) -> range:
    """How many of a loop's steps to write out."""
    return range(1, min(steps, MOST_UNROLLED) + 1)


def row_counts(axis: Axis) -> list[int]:
    """How many steps of a second axis to write out, in a stage that has no reduction."""
    return [count for count in UNROLLED_ROWS if count <= axis.extent.hi]


def cache_blocks(work: Workload, stage: Stage, tile: Tile) -> list[int]:
    """Steps of a sum's outer axis that go through all of a task's tiles in turn; 0 is all of them.

    Only a plain sum for each of the kernel's own elements can be interrupted so.
    """
    is_plain = not work.chunked and not tile.depth and not masks.limits(work.kernel)
    if not is_plain or stage.axes != work.kernel.axes or tile.vector_axis not in stage.axes:
        return [0]
    outer, *inner = stage.reduced
    lengths = {*CACHE_BLOCKS, *(max(steps // work.volume(inner), 1) for steps in CACHE_BLOCKS)}
    return [0, *sorted(x for x in lengths if 2 * x <= work.sizes[outer])]


def is_operand(load: Load) -> bool:
    """Whether it is read from memory, and so could be copied or prefetched."""
    return load.buffer.role is not Role.TILE and not is_lookup(load)


def copies(work: Workload, load: Load, current: Stage) -> list[bool]:
    """Whether to copy an operand to a tile. `current` lacks it once its index has been copied."""
    is_read = load in terms.loads(current.values)
    return [False, True] if is_read and not work.kernel.is_recurrence else [False]


def streaming(schedule: CpuSchedule) -> list[bool]:
    """Whether results bypass the caches. That takes vectors, which nothing in it reads back."""
    kernel = schedule.kernel
    is_read = kernel.is_recurrence or any(store.combiner for store in kernel.stores)
    return [False, True] if schedule[ROOT].vector and not is_read else [False]


def prefetch_distances(load: Load, tile: Tile) -> list[int]:
    return PREFETCH_DISTANCES if tile.vector_axis in load.free else [0]


def panel_parts(work: Workload, load: Load, tile: Tile) -> range:
    """How many tiles of rows share the prefetch of the next panel; 1 is no prefetch."""
    is_panel = load.buffer.layout.is_split and tile.vector_axis in load.free
    if not is_panel or not tile.rows or tile.rows[0] in load.free or load.children:
        return range(1, 2)
    (rows,) = tile.rows
    return range(1, min(math.ceil(work.sizes[rows] / tile.sizes[rows]), MOST_PANEL_PARTS) + 1)


def task_lengths(axis: Axis, grain: int) -> list[int]:
    """Powers of two, from the one that holds a tile to the one that holds the axis."""
    least, most = ((size - 1).bit_length() for size in (grain, axis.extent.hi))
    return [2**power for power in range(min(least, most), most + 1)]


def even_lengths(axis: Axis, grain: int) -> dict[str, int]:
    """Of tasks that share a fixed axis equally, by the part that each takes."""
    counts = [n for n in EVEN_PARTS if axis.extent.is_constant and n * grain < axis.extent.hi]
    return {f"1/{n}": math.ceil(axis.extent.hi / n / grain) * grain for n in counts}


def block_tiles(length: int, grain: int) -> list[int | str]:
    """How many grains of a task's `length` are taken together."""
    return [WHOLE, *(count for count in BLOCK_TILES if count * grain < length)]
