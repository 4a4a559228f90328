"""Counts what a schedule does, for the search's cost model, which fits what each kind costs."""

import math
from typing import NamedTuple

import numpy as np

from snell.compiler.kernel import terms
from snell.compiler.roles import Role
from snell.schedulers.gpu import storage
from snell.schedulers.gpu.access import accesses, axes_of, log2, run_length
from snell.schedulers.gpu.heuristics import registers
from snell.schedulers.gpu.heuristics.workload import REREAD, WAVE, GpuWorkload, workload
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage

LATENCY = 600  # cycles for a load from global memory
BARRIER = 30  # cycles for a block's threads to meet
TASK_CYCLES = 50  # for a multiprocessor to start its next block
SPILLING = 4  # times its arithmetic that a kernel loses if it needs twice its registers
LEAST_OPERATIONS = 0.25  # for each element, since even a plain copy issues something
FRAGMENT_ELEMENTS = 8  # of each lane, that a warp reads from shared memory in a cycle
BROADCAST = 2  # lanes that typically read the same word of a tile, at no further cost
STORED_TOGETHER = 4  # results of a lane that one store to shared memory takes


class _StageCounts(NamedTuple):
    """Cycles for one tile of a stage."""

    arithmetic: float = 0
    matrices: float = 0
    loads: float = 0
    shared: float = 0
    exchanges: float = 0
    waits: float = 0


def counts(schedule: GpuSchedule) -> list[float]:
    """Cycles, by a first guess at what each costs, for: arithmetic, matrix instructions, loads,
    shared memory, exchanges, waiting, spills, reading memory, and starting."""
    work = workload(schedule.kernel, schedule.hardware)
    if schedule.library:
        return [*_StageCounts(matrices=work.division.cycles), 0, 0, WAVE]
    tasks = schedule.task_count(work.sizes)
    waves = math.ceil(tasks / schedule.hardware.threads)
    needed, limit = registers.needed(schedule), registers.limit(schedule)
    total = _all_stages(schedule, work)
    overlapping = max(min(_resident_blocks(schedule, min(needed, limit)), waves), 1)
    total = total._replace(waits=total.waits / overlapping)  # other blocks work meanwhile
    spills = max(needed - limit, 0) / limit * (total.arithmetic + total.matrices) * SPILLING
    of_all_tasks = *total, spills, _reading(schedule, work)
    return [*(float(x * waves / tasks) for x in of_all_tasks), WAVE + TASK_CYCLES * waves]


def _all_stages(schedule: GpuSchedule, work: GpuWorkload) -> _StageCounts:
    total = np.zeros(len(_StageCounts._fields))
    for stage in (x for x in schedule.stages if x.values):
        visits, sizes = schedule.extents(stage, work.sizes)
        steps = {axis: math.ceil(sizes[axis] / stage.steps[axis]) for axis in stage.span}
        tiles = visits * schedule.share(stage) * math.prod(steps[axis] for axis in stage.axes)
        depth = math.prod(steps[axis] for axis in stage.reduced)
        total += tiles * np.array(_stage_counts(schedule, stage, depth))
    return _StageCounts(*total)


def _resident_blocks(schedule: GpuSchedule, registers_each: int) -> int:
    """That one multiprocessor holds at once."""
    hardware, threads = schedule.hardware, schedule.threads + schedule.producers
    return min(
        hardware.resident_threads // threads,
        hardware.register_file // (registers_each * threads),
        hardware.private_cache // max(storage.allocate(schedule).shared_bytes, 1),
    )


def _reading(schedule: GpuSchedule, work: GpuWorkload) -> float:
    """Each operand comes from memory once, and from the cache for each further task."""
    cycles = 0.0
    for load in terms.loads(schedule.kernel.stores):
        sharing = (loop for loop in schedule.task_loops if loop.axis not in load.free)
        readers = math.prod(math.ceil(work.sizes[loop.axis] / loop.step) for loop in sharing)
        cycles += work.traffic(load) * (1 + (readers - 1) * REREAD)
    return cycles


def _stage_counts(schedule: GpuSchedule, stage: GpuStage, steps: int) -> _StageCounts:
    """For a tile whose reduction takes so many steps."""
    hardware, warps = schedule.hardware, schedule.threads // schedule.hardware.lanes
    each, results = (1 << len(stage.registers(x)) for x in (stage.span, stage.axes))
    arithmetic = matrices = loads = shared = waits = 0.0
    if product := stage.product:
        volume = math.prod(stage.steps.values()) * len(product.pairs)
        matrices = volume * product.row.cost / product.row.depth / hardware.issue_width
        if not product.row.is_asynchronous:
            held = sum(1 << len(stage.registers([*x, product.k])) for x in (product.m, product.n))
            shared = warps * held / FRAGMENT_ELEMENTS
    else:
        depth = stage.instruction[0].depth if stage.instruction else 1
        operations = max(stage.operations / depth, LEAST_OPERATIONS)
        arithmetic = each * operations * schedule.threads / hardware.issue_width
    for access in accesses(() if product else stage.values):
        count = warps << len(stage.registers(sorted(axes_of(access))))
        if access.buffer.role is not Role.TILE:
            loads += count / run_length(schedule.kernel, access, hardware, each)
            ring = schedule.ring_of(stage)
            waits = LATENCY / ring.slots**2 if ring else LATENCY
        elif schedule.makers[access.buffer].name not in schedule.in_registers:
            nbytes = count * access.dtype.itemsize * hardware.lanes
            shared += nbytes / hardware.bank_bytes / BROADCAST
    if stage.tiles and stage.name not in schedule.in_registers:
        shared += warps * results / steps / STORED_TOGETHER
        waits += BARRIER / steps
    partial = [n for n, bit in enumerate(stage.spread) if bit and bit[0] in stage.reduced]
    in_lanes = sum(n < log2(hardware.lanes) for n in partial)
    other_warps = 2 ** (len(partial) - in_lanes) - 1
    return _StageCounts(
        arithmetic=arithmetic * steps,
        matrices=matrices * steps,
        loads=loads * steps,
        shared=shared * steps,
        exchanges=warps * results * (in_lanes + other_warps),
        waits=waits * steps + BARRIER * len(partial),
    )
