"""Counts what a schedule does, for the search's cost model, which fits what each kind costs."""

import math
from typing import NamedTuple

import numpy as np

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Axis, Load, Store
from snell.compiler.kernel.work import term_cost
from snell.compiler.roles import Role
from snell.schedulers.cpu.access import is_dense
from snell.schedulers.cpu.heuristics.workload import CACHED_REREAD, ISSUE_WIDTH, LAUNCH, workload
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.heuristics import CYCLES_PER_BYTE
from snell.schedulers.schedule import Sizes

LATENCY = 4  # cycles from one step of an accumulator to the next
TRIP_CYCLES = 0.5  # for each step of a rolled loop
TASK_CYCLES = 20  # for a thread to claim one
HIDDEN_LOADS = 0.75  # that each arithmetic instruction hides,
EXPOSED_LOADS = 1 / 4  # though this share of them always shows
TASK_REREAD = 1 / 8  # of a first read, for each further task that reads the same operand


class _StageCounts(NamedTuple):
    """Cycles for one run of a stage."""

    arithmetic: float
    loads: float
    scattered_lanes: float
    waiting: float  # for accumulators
    spills: float
    loops: float
    cache_reads: float


def counts(schedule: CpuSchedule) -> list[float]:
    """Cycles for each of `_StageCounts`, then for reading memory, and for starting tasks."""
    hardware = schedule.hardware
    work = workload(schedule.kernel, hardware)
    total = np.zeros(len(_StageCounts._fields))
    for stage in schedule.stages:
        if stage.values:
            visits, sizes = schedule.extents(stage, work.sizes)
            visits *= schedule.share(stage)
            total += visits * np.array(_stage_counts(stage, sizes, hardware.registers))
    memory = 0.0
    for load in terms.loads(schedule.kernel.stores):
        others = [loop for loop in schedule.task_loops if loop.axis not in load.free]
        readers = max(math.prod(work.sizes[loop.axis] / loop.step for loop in others), 1)
        memory += work.traffic(load) * (1 + (readers - 1) * TASK_REREAD)
    tasks = schedule.task_count(work.sizes)
    share = math.ceil(tasks / hardware.threads) / tasks  # of the busiest thread
    return [*(float(x * share) for x in (*total, memory)), LAUNCH + TASK_CYCLES * tasks * share]


def _trips_and_copies(stage: CpuStage, sizes: Sizes) -> tuple[int, dict[Axis, int]]:
    """The steps of its rolled loops together, and the unrolled copies along each axis."""
    left, trips = dict(sizes), 1
    copies = dict.fromkeys(stage.span, 1)
    for loop in stage.loops:
        count = math.ceil(left[loop.axis] / loop.step)
        left[loop.axis] = min(left[loop.axis], loop.step)
        if loop.rolled:
            trips *= count
        else:
            copies[loop.axis] *= count
    return trips, copies


def _stage_counts(stage: CpuStage, sizes: Sizes, registers: int) -> _StageCounts:
    trips, copies = _trips_and_copies(stage, sizes)
    vector_axis = stage.vector.axis if stage.vector else None
    row = stage.vector.instruction if stage.vector else None
    finest = {axis: stage.finest_step(axis) for axis in (vector_axis, *stage.span) if axis}
    vector = [(axis, count) for axis, count in finest.items() if count > 1]
    updates = math.prod(copies.values()) if stage.reduced else 0
    accumulators = math.prod(n for axis, n in copies.items() if axis in (*stage.axes, vector_axis))

    arithmetic = updates * (row.cost - 1 if row else 1)  # the product is among the terms
    loads = scattered = cached_bytes = 0.0
    for term in terms.walk(stage.values):
        times = math.prod(copies.get(axis, 1) for axis in term.free)
        if not isinstance(term, Load | Store):
            arithmetic += term_cost(term) * times
            continue
        loads += times
        cached_bytes += math.prod(sizes[axis] for axis in term.free) * term.dtype.bits / 8
        in_memory = vector_axis in term.free and term.buffer.role is not Role.TILE
        if stage.vector and in_memory and not is_dense(term, term.buffer.layout, vector):
            scattered += times * stage.vector.lanes

    chain = updates / accumulators  # of each one, in a trip
    needed = accumulators + math.sqrt(accumulators) + 1  # with one side's operands, and the other's
    exposed_loads = max(loads - arithmetic * HIDDEN_LOADS, loads * EXPOSED_LOADS)
    return _StageCounts(
        arithmetic=trips * arithmetic / ISSUE_WIDTH,
        loads=trips * exposed_loads / ISSUE_WIDTH,
        scattered_lanes=trips * scattered,
        waiting=trips * max(chain * LATENCY - arithmetic / ISSUE_WIDTH, 0),
        spills=trips * max(needed - registers, 0) * chain,
        loops=trips * TRIP_CYCLES,
        cache_reads=cached_bytes * CYCLES_PER_BYTE * CACHED_REREAD,
    )
