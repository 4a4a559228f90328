"""How operands should reach the registers: cache blocks, copies, prefetches and stages' places."""

import math
from collections.abc import Mapping, Sequence

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import masks
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.roles import Role
from snell.schedulers.cpu.access import (
    decoded,
    follows_a_list,
    is_one_vector,
    overlaps,
    stride,
    varies,
)
from snell.schedulers.cpu.hardware import CACHE_LINE
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.cpu.space import is_operand
from snell.schedulers.cpu.tiles import Match, Tile
from snell.schedulers.heuristics import LARGEST_TILE, LONGEST_SUM
from snell.schedulers.instructions import operand
from snell.schedulers.recipe import cheapest, ranked_places
from snell.schedulers.schedule import Placement, Sizes
from snell.schedulers.skipping import step_conditions
from snell.schedulers.stages import ROOT, Stage

LITTLE_REUSE = 4  # results for each element. With fewer, a copy costs more than it saves,
MUCH_REUSE = 32  # and with so many, even a dense operand gains by being in panels

CACHE_BLOCKS = 0, 512, 128, 32, 16, 8
SCATTERED_STRIDE = 64  # elements between a broadcast operand's steps, for each to miss the cache
SCATTERED_BLOCK = 128  # steps, whose lines then stay cached for the next rows
LONG_ROW = 256  # elements between a vector operand's steps, which no prefetcher follows
FEW_STREAMS, MANY_STREAMS = 8, 32  # such rows to read side by side, with little reuse and with more

PREFETCH_DISTANCES = 1024, 0, 512, 2048, 4096  # bytes. The first is about the memory's latency
PANEL_DISTANCES = 2048, 0, 1024, 4096, 8192  # where one panel or row is all that is in flight
PLAIN_DISTANCES = 0, 8192, 512, 2048  # where the hardware's own prefetcher may well keep up
LISTED_DISTANCES = 4096, 2048, 8192, 0  # bytes of rows, each of which waits for its page's address
LEAST_STREAM = 4000  # cycles of traffic. Less is over before prefetching helps
UNCACHED_RESULTS = 8 << 20  # bytes
STREAM_REUSE = 16  # results for each element, above which arithmetic hides the memory
COLD_REUSE = 1024  # results for each element, above which even its first read is lost in them
BUSY_PANELS = 3  # that are read side by side, and keep the memory busy with no prefetch

CACHE_SHARE = 1 / 2  # of a core's cache that one stage's tile may take for nothing,
OVERFLOW_COST = 4  # and what it costs beyond that, for each cache's worth
SAME_COST = 1.01  # places that are this close count as equal

REPACK_REUSE = 256  # results for each element, to pay for a kernel that only moves it
REPACK_COVERAGE = 1 / 2  # of an operand that has to be read, since all of it is moved
WORTH_PARTS = 100_000  # cycles in a concatenation, to pay for a kernel for each part,
MOST_PART_KERNELS = 8  # and the most such kernels
FEWEST_TALLIED = 64  # steps. With fewer, comparing all pairs is as fast as keeping a table,
TALLIES_PER_STEP = 4  # and so it is if there are more entries to clear than this
TURNED_PLANE = 2048  # bytes. The planes of a gather that are smaller stay in the first cache
MOST_RUNS = 512  # of a sum, that are added up in f32. More would drift in turn
LARGEST_ON_STACK = 2048  # bytes in a tile that the C compiler may keep in registers
COPY_OPERATIONS = 1  # in a stage that only loads and widens, and is cheap to repeat for each chunk
SKIPPED_TRIPS = 16  # of a sum's loop, that one test of a mask's summary stands for
LONGEST_MASKED_SUM = 1 << 17  # steps that aren't cut into runs, where a mask ends most early


def cache_blocks(work: CpuWorkload, stage: Stage, tile: Tile) -> list[int]:
    """A long sum should be blocked where a tile would read only a line from each of many rows."""
    outer, *inner = stage.reduced
    hardware, likeliest = work.hardware, 0
    for load in stage.loads:
        if work.volume(load.free) * load.dtype.itemsize <= hardware.private_cache:
            continue
        reuse = work.reuse(stage, load)
        if tile.vector_axis not in load.free:
            if min(stride(load, axis) for axis in stage.reduced) >= SCATTERED_STRIDE:
                likeliest = likeliest or max(SCATTERED_BLOCK // work.volume(inner), 1)
        elif (
            reuse < MUCH_REUSE
            and stride(load, outer) >= LONG_ROW
            and is_one_vector(load, tile, hardware.lanes)
        ):
            likeliest = FEW_STREAMS if reuse < LITTLE_REUSE else MANY_STREAMS
    return [likeliest, *CACHE_BLOCKS]


def copies(work: CpuWorkload, stage: Stage, load: Load, tile: Tile) -> list[bool]:
    hardware, reuse = work.hardware, work.reuse(stage, load)
    is_reused = reuse >= LITTLE_REUSE and not load.free.isdisjoint(stage.reduced)
    panel_size = math.prod(axis.extent.hi for axis in stage.walked) * hardware.panel
    if not is_reused or tile.vector_axis not in stage.axes or panel_size > LARGEST_TILE:
        return [False]
    if not varies(load, tile.vector_axis, hardware.lanes):  # it is read one by one
        is_in_words = not tile.depth or stride(load, tile.depth[0]) in (0, 1)
        return [not is_in_words, is_in_words]
    if tile.match and tile.depth and is_unpacked(stage, load, tile.match):
        return [True, False] if tile.match.row.accumulators else decodings(work, stage, load)
    if load.buffer.layout.is_split and is_coded_scale(stage, load, tile):
        return decodings(work, stage, load)
    wants_panels = reuse >= MUCH_REUSE and not load.buffer.layout.is_split
    if wants_panels or not is_one_vector(load, tile, hardware.lanes):
        return [True, False]
    return [False, True] if load.dtype.bits == 16 else [False]  # a copy would also widen it


def decodings(work: CpuWorkload, stage: Stage, load: Load) -> list[bool]:
    """Whether integers are decoded to a tile, or in registers for each tile of rows."""
    is_worth_it = work.reuse(stage, load) >= MUCH_REUSE
    return [is_worth_it, not is_worth_it]


def is_coded_scale(stage: Stage, load: Load, tile: Tile) -> bool:
    is_shared = any(axis not in load.free for axis in tile.rows) and tile.vector_axis in load.free
    is_coded = is_operand(load) and not load.dtype.is_float
    return is_shared and is_coded and decoded(stage, load).dtype.is_float


def is_unpacked(stage: Stage, load: Load, match: Match) -> bool:
    """Whether it takes instructions to make a dot product's operand of it."""
    if load.dtype.is_float:
        return False
    as_taken = operand(decoded(stage, load), match.row.operands[0])
    return bool(match.offset or load.buffer.layout.packed) or as_taken != load


def is_listed(work: CpuWorkload, stage: Stage, load: Load) -> bool:
    """Whether it reads rows in an order that no prefetcher of the hardware can foresee."""
    is_large = typical_size(load.buffer.nbytes) > work.hardware.private_cache
    return is_large and follows_a_list(load, stage.reduced)


def is_streamed(work: CpuWorkload, stage: Stage, load: Load, tile: Tile) -> bool:
    """A window's steps read the same lines, and each would ask for them again."""
    is_large = work.traffic(load) > LEAST_STREAM and not overlaps(load, stage.span)
    return is_large and work.reuse(stage, load) <= STREAM_REUSE and tile.vector_axis in load.free


def is_weight_in_panels(load: Load) -> bool:
    return load.buffer.role is Role.WEIGHT and load.buffer.layout.is_split


def is_read_by_rows(work: CpuWorkload, stage: Stage, load: Load, tile: Tile) -> bool:
    """Whether it is a matrix that a sum goes through once, along its long rows."""
    axis = tile.vector_axis
    if axis is None or axis not in stage.reduced or tile.depth or load.children:
        return False
    is_along = stride(load, axis) == 1 and work.sizes[axis] >= LONG_ROW
    return is_along and work.reuse(stage, load) == 1 and is_streamed(work, stage, load, tile)


def stream_width(work: CpuWorkload, stage: Stage, tile: Tile, is_brief: bool) -> int | None:
    """The columns of a tile that only waits for its weights. Memory is fastest for a single stream,
    so that is one row or one panel, unless each accumulator's latency would then hold it up."""
    if any(is_read_by_rows(work, stage, x, tile) for x in stage.loads):
        return 1
    weights = [x for x in stage.loads if is_weight_in_panels(x) and tile.vector_axis in x.free]
    hardware = work.hardware
    if not any(is_streamed(work, stage, x, tile) for x in weights):
        return None
    if is_brief:  # the core overlaps such sums
        return hardware.panel
    if sum(x.buffer.nbytes.hi for x in weights) <= hardware.threads * hardware.private_cache:
        return None
    depth = tile.depth[1] if tile.depth else 1
    return max(hardware.panel, CACHE_LINE // (depth * weights[0].dtype.itemsize))


def plain_streams(work: CpuWorkload, stage: Stage) -> list[Load]:
    """The operands that a stage with no register tile takes from beyond a core's caches."""
    operands = () if work.is_rare(stage) else filter(is_operand, stage.loads)
    return [x for x in operands if work.traffic(x) > LEAST_STREAM]


def prefetch_distances(work: CpuWorkload, stage: Stage, load: Load, tile: Tile) -> Sequence[int]:
    """For an operand that is streamed."""
    width = tile.sizes[tile.vector_axis] if tile.vector_axis else 1
    if width >= BUSY_PANELS * work.hardware.panel:
        return sorted(PREFETCH_DISTANCES)
    is_one_stream = is_weight_in_panels(load) or is_read_by_rows(work, stage, load, tile)
    return PANEL_DISTANCES if is_one_stream else PREFETCH_DISTANCES


def outgrows_the_caches(kernel: Kernel) -> bool:
    """Only then may its results be streamed. Smaller ones would often win when the kernel is timed
    alone, and the next kernel would pay for that by reading them from memory."""
    return sum(typical_size(buffer.nbytes) for buffer in kernel.writes) >= UNCACHED_RESULTS


def panel_parts(work: CpuWorkload, stage: Stage, load: Load, legal: Sequence[int]) -> list[int]:
    """A weight comes from memory at each call, which shows unless very many rows use it."""
    is_cold = load.buffer.role is Role.WEIGHT and work.traffic(load) > LEAST_STREAM
    return [max(legal), 1] if is_cold and work.reuse(stage, load) <= COLD_REUSE else [1]


def longest_sum(kernel: Kernel, axis: Axis) -> int:
    return LONGEST_MASKED_SUM if axis in masks.limits(kernel) else LONGEST_SUM


def places(
    schedule: CpuSchedule,
    stage: Stage,
    options: Sequence[Placement],
    tile: Tile,
    full: Sizes,
    is_cache_blocked: bool,
) -> list[Placement]:
    """First where a stage is computed least often, in whole tiles that fit the cache."""
    cache = schedule.hardware.private_cache
    in_task = {loop.axis: loop.step for loop in schedule.task_loops}
    least = {axis: min(n, full[axis], in_task.get(axis, n)) for axis, n in tile.sizes.items()}
    itemsize = (stage.tiles or stage.values)[0].dtype.itemsize
    may_overflow = math.prod(axis.extent.hi for axis in stage.axes) > LARGEST_TILE

    def cost(option: Placement) -> float:
        if may_overflow and schedule.largest_tile(stage, option) > LARGEST_TILE:
            return math.inf
        visits, sizes = schedule.windows(option, full)
        steps = math.prod(max(sizes[axis], least.get(axis, 1)) for axis in stage.axes)
        nbytes = math.prod(sizes[axis] for axis in stage.axes) * itemsize
        overflow = 0 if nbytes <= cache * CACHE_SHARE else OVERFLOW_COST * nbytes / cache
        return visits * steps * (1 + overflow)

    costs = {option: cost(option) for option in options}
    if is_cache_blocked:  # each block has to go through all of the task's tiles
        for option in costs:
            if option.path[-1] == (ROOT, len(in_task)) and costs[option] < math.inf:
                return ranked_places(option, costs)
    is_copy = not stage.reduced and stage.operations <= COPY_OPERATIONS
    skipped = _in_masked_chunks(schedule, stage, costs) if is_copy else {}
    return ranked_places(cheapest(skipped or costs, SAME_COST), costs)


def _in_masked_chunks(
    schedule: CpuSchedule, stage: Stage, costs: Mapping[Placement, float]
) -> dict[Placement, float]:
    """The places where a copy is skipped with the chunks that a mask's summary finds empty."""
    masked = step_conditions(schedule.kernel).keys() & set(stage.axes)
    chunks = {(x.name, len(x.loops)) for x in schedule.stages if masked & set(x.over)}
    return {place: cost for place, cost in costs.items() if not chunks.isdisjoint(place.path)}
