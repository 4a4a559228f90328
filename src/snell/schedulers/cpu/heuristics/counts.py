"""Counts what a schedule does, for the search's cost model, which fits what each kind costs."""

import math
from typing import NamedTuple

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.terms import Axis, Load, Store, Term
from snell.compiler.kernel.work import term_cost
from snell.compiler.roles import Role
from snell.schedulers.cpu.access import is_dense, stride
from snell.schedulers.cpu.heuristics import traffic
from snell.schedulers.cpu.heuristics.workload import ISSUE_WIDTH, LAUNCH, workload
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import remembered

LATENCY = 4  # cycles from one step of an accumulator to the next
TRIP_CYCLES = 0.5  # for each step of a rolled loop
DRAIN_CYCLES = 2  # for an accumulator to be cleared and stored,
HORIZONTAL_CYCLES = 8  # and for its lanes to be added up
TASK_CYCLES = 20  # for a thread to claim one
HIDDEN_LOADS = 0.75  # that each arithmetic instruction hides,
EXPOSED_LOADS = 1 / 4  # though this share of them always shows
TESTED_TAIL = 3  # times a body's statements, if its last step has to test each copy
STRAGGLING = 1 / 8  # of a task, that the other threads wait for the slowest

FIRST_CACHE = 32 << 10  # bytes
USABLE = 3 / 4  # of a cache
# Much of a miss is hidden behind other work. These are the cycles that show.
NEAR_BYTE_CYCLES = 1 / 256  # from a core's second cache
FAR_BYTE_CYCLES = 1 / 48  # from beyond it,
FAR_RUN_CYCLES = 4  # and at each jump there
FIRST_READ = 1 / 2  # of the cost of memory


class _StageCounts(NamedTuple):
    """Cycles for one run of a stage."""

    arithmetic: float
    loads: float
    scattered_lanes: float
    waiting: float  # for accumulators
    spills: float
    loops: float
    drains: float


def counts(schedule: CpuSchedule) -> list[float]:
    """Cycles for each of `_StageCounts`. Then come those for the misses of the first cache, for the
    bytes and the runs that miss the second, for memory, for starting tasks, and for the last."""
    hardware = schedule.hardware
    work = workload(schedule.kernel, hardware)
    capacities = FIRST_CACHE * USABLE, hardware.private_cache * USABLE
    rows = []
    for stage in (x for x in schedule.stages if x.values):
        visits, sizes = schedule.extents(stage, work.sizes)
        own = [visits * x for x in _stage_counts(schedule, stage, sizes)]
        missing = [0.0, 0.0, 0.0]
        if any(x.buffer.role is not Role.TILE for x in stage.loads) or not work.is_minor(stage):
            near, far = traffic.misses(schedule, stage, work.sizes, capacities)
            missing[0] = near.nbytes * NEAR_BYTE_CYCLES
            missing[1:] = far.nbytes * FAR_BYTE_CYCLES, far.runs * FAR_RUN_CYCLES
        done = schedule.share(stage) * _unmasked(schedule, stage, work.sizes)
        rows.append([x * done for x in (*own, *missing)])
    memory = FIRST_READ * work.first_reads
    tasks = schedule.task_count(work.sizes)
    share = _busiest_share(schedule, work.sizes)
    found = [x * share for x in (*map(sum, zip(*rows, strict=True)), memory)]
    straggling = STRAGGLING * sum(found) * min(hardware.threads / tasks, 1)
    return [*found, LAUNCH + TASK_CYCLES * tasks * share, straggling]


def _unmasked(schedule: CpuSchedule, stage: CpuStage, full: Sizes) -> float:
    """A masked loop goes as far as the last of the rows that share it may. So under a triangle, it
    takes half of its steps for single rows, and all of them for all rows together."""
    share = 1.0
    around = [name for name, depth in schedule.path_through(stage.name) if depth == 0]
    for axis, limit in masks.limits(schedule.kernel).items():
        starters = [name for name in around if axis in schedule.anew(name)]
        if starters and limit.free:
            _, sizes = schedule.extents(schedule[starters[-1]], full)
            share *= (1 + math.prod(sizes[x] / full[x] for x in limit.free)) / 2
    return share


def statements(schedule: CpuSchedule) -> float:
    """About how many its code has. A loop whose last step may be short has its body twice."""
    longest = {axis: axis.extent.hi for axis in schedule.kernel.all_axes}
    total = 0.0
    for stage in (x for x in schedule.stages if x.values):
        _, _, copies = _trips_and_copies(stage, schedule.extents(stage, longest)[1])
        operations, accesses = _body(stage.values)
        each = {x.free: 0.0 for x in accesses} | {x: min(n, 4) for x, n in operations.items()}
        for access in accesses:
            each[access.free] += 1 + _scattered(stage, access, copies)
        body = sum(n * math.prod(copies.get(x, 1) for x in axes) for axes, n in each.items())
        body += 3 * math.prod(copies.values())  # each result is cleared, made and stored
        steps: dict[tuple[str, Axis], int] = {}
        for name, depth in schedule.path_through(stage.name):
            steps |= {(name, x.axis): x.step for x in schedule[name].loops[:depth][-1:]}
        tails = {axis: _tail(schedule, axis, step) for (_, axis), step in steps.items() if step > 1}
        total += body * math.prod(tails.values())
    return total


def _tail(schedule: CpuSchedule, axis: Axis, step: int) -> int:
    """How many times its body's statements a loop has, with its last step."""
    is_masked = axis in masks.limits(schedule.kernel)
    if axis.extent % step == 0 and not is_masked:
        return 1
    return 2 if axis.extent.is_constant and not is_masked else TESTED_TAIL


def _busiest_share(schedule: CpuSchedule, sizes: Sizes) -> float:
    """Of all the work. It is no less than a whole task, and the tasks at the ends may be short."""
    tasks, threads = schedule.task_count(sizes), schedule.hardware.threads
    whole_task = math.prod(min(x.step / sizes[x.axis], 1) for x in schedule.task_loops)
    return max(math.ceil(tasks / threads) / tasks, whole_task)


def _trips_and_copies(stage: CpuStage, sizes: Sizes) -> tuple[float, float, dict[Axis, int]]:
    """The steps of its rolled loops together, those of them that drain the accumulators, and the
    unrolled copies along each axis. A short last tile counts as the copies that it has."""
    left, copies = dict(sizes), dict.fromkeys(stage.span, 1)
    for loop in stage.loops:
        if not loop.rolled:
            copies[loop.axis] *= math.ceil(left[loop.axis] / loop.step)
        left[loop.axis] = min(left[loop.axis], loop.step)
    trips = {x: math.ceil(sizes[x] / stage.finest_step(x)) / copies[x] for x in stage.span}
    drains = math.prod(trips[axis] for axis in stage.axes)
    for first in (x for x in stage.loops[:1] if stage.axes and x.axis in stage.reduced):
        drains *= math.ceil(sizes[first.axis] / first.step)  # it is a cache block
    return math.prod(trips.values()), drains, copies


@remembered
def _body(values: tuple[Term, ...]) -> tuple[dict[frozenset[Axis], float], list[Load | Store]]:
    """Its arithmetic, by the axes that it varies along; and its accesses."""
    arithmetic, accesses = dict[frozenset[Axis], float](), list[Load | Store]()
    for term in terms.walk(values):
        if isinstance(term, Load | Store):
            accesses.append(term)
        else:
            arithmetic[term.free] = arithmetic.get(term.free, 0) + term_cost(term)
    return arithmetic, accesses


def _scattered(stage: CpuStage, access: Load | Store, copies: Sizes) -> int:
    """The instructions for one vector, beyond a plain access."""
    vector = stage.vector
    if not vector or vector.axis not in access.free or access.buffer.role is Role.TILE:
        return 0
    axes = (axis for axis in (vector.axis, vector.depth) if axis in access.free)
    if is_dense(access, access.buffer.layout, tuple((x, stage.finest_step(x)) for x in axes if x)):
        return 0
    squares = (axis for axis, count in copies.items() if count >= vector.lanes)
    is_turned = isinstance(access, Load) and any(stride(access, axis) == 1 for axis in squares)
    return vector.lanes.bit_length() if is_turned else vector.lanes


def _is_read_across(schedule: CpuSchedule, stage: CpuStage) -> bool:
    """Whether its tile is laid out along another axis than it has its vectors along."""
    own, laid = stage.vector, schedule.tile_vector(stage)
    return bool(own and laid and own.axis != laid.axis and {own.axis, laid.axis} <= {*stage.axes})


def _stage_counts(schedule: CpuSchedule, stage: CpuStage, sizes: Sizes) -> _StageCounts:
    trips, drains, copies = _trips_and_copies(stage, sizes)
    vector_axis = stage.vector.axis if stage.vector else None
    row = stage.vector.instruction if stage.vector else None
    updates = math.prod(copies.values()) if stage.reduced else 0
    accumulators = math.prod(n for axis, n in copies.items() if axis in (*stage.axes, vector_axis))

    def times(axes: frozenset[Axis]) -> int:
        return math.prod([copies.get(axis, 1) for axis in axes])

    operations, accesses = _body(stage.values)
    arithmetic = updates * (row.cost - 1 if row else 1)  # the product is among the terms
    arithmetic += sum([cost * times(axes) for axes, cost in operations.items()])
    loads = sum([times(x.free) for x in accesses]) + (0 if updates else accumulators)
    scattered = trips * sum([times(x.free) * _scattered(stage, x, copies) for x in accesses])
    if stage.vector and stage.tiles and _is_read_across(schedule, stage):
        scattered += drains * accumulators * stage.vector.lanes
    if stage.vector and stage.stores_vectors:  # its reader has a shuffle for each halving
        scattered += drains * accumulators * stage.vector.lanes.bit_length() / ISSUE_WIDTH

    chain = updates / accumulators  # of each one, in a trip
    needed = accumulators + math.sqrt(accumulators) + 1  # with one side's operands, and the other's
    exposed_loads = max(loads - arithmetic * HIDDEN_LOADS, loads * EXPOSED_LOADS)
    drain = HORIZONTAL_CYCLES if vector_axis in stage.reduced else DRAIN_CYCLES
    return _StageCounts(
        arithmetic=trips * arithmetic / ISSUE_WIDTH,
        loads=trips * exposed_loads / ISSUE_WIDTH,
        scattered_lanes=scattered,
        waiting=trips * max(chain * LATENCY - arithmetic / ISSUE_WIDTH, 0),
        spills=trips * max(needed - schedule.hardware.registers, 0) * chain,
        loops=trips * TRIP_CYCLES,
        drains=drains * accumulators * drain if updates else 0,
    )
