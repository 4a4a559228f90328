"""Counts what a block's schedule does, for the search's cost model."""

import math

import numpy as np

from snell.compiler.kernel import terms
from snell.compiler.roles import Role
from snell.schedulers.gpu import registers, storage
from snell.schedulers.gpu.access import accesses, axes_of, log2, run_length
from snell.schedulers.gpu.hardware import BANKS
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.gpu.workload import REREAD, WAVE, WIDTH, workload
from snell.schedulers.stages import ROOT, Kind

LATENCY, BARRIER = 600, 30  # cycles
RESIDENT_THREADS = 2048


def counts(schedule: GpuSchedule) -> list[float]:
    """Cycles, by a first guess at what each costs, for: arithmetic, matrix instructions, loads,
    shared memory, exchanges, waiting, spills, reading memory, and starting."""
    work, hardware = workload(schedule.kernel, schedule.hardware), schedule.hardware
    if schedule.library:
        return [0, work.division[0], 0, 0, 0, 0, 0, 0, WAVE]
    blocks = {x.axis: x.step for x in schedule[ROOT].loops if x.kind is Kind.PARALLEL}
    tasks = math.prod(math.ceil(work.sizes[axis] / step) for axis, step in blocks.items())
    total = np.zeros(6)
    for stage in (x for x in schedule.stages if x.values):
        runs, sizes = schedule.windows(schedule.placements[stage.name], work.sizes)
        sizes |= {axis: work.sizes[axis] for axis in stage.walked}
        steps = {axis: math.ceil(sizes[axis] / stage.steps[axis]) for axis in stage.span}
        tiles = runs * math.prod(steps[axis] for axis in stage.axes)
        total += tiles * np.array(
            _stage_counts(schedule, stage, math.prod(steps[x] for x in stage.reduced))
        )
    needed, limit = registers.needed(schedule), registers.limit(schedule)
    resident = min(
        RESIDENT_THREADS // schedule.threads,
        registers.REGISTER_FILE // (min(needed, limit) * schedule.threads),
        hardware.private_cache // max(storage.allocate(schedule).shared_bytes, 1),
    )
    waves = math.ceil(tasks / hardware.threads)
    total[5] /= max(min(resident, waves), 1)  # other blocks work meanwhile
    memory = 0.0
    for load in terms.loads(schedule.kernel.stores):
        readers = math.prod(
            math.ceil(work.sizes[a] / n) for a, n in blocks.items() if a not in load.free
        )
        memory += work.traffic(load) * (1 + (readers - 1) * REREAD)
    spills = max(needed - limit, 0) / limit * float(total[:2].sum()) * 4
    return [*(float(x * waves / tasks) for x in (*total, spills, memory)), WAVE + 50 * waves]


def _stage_counts(schedule: GpuSchedule, stage: GpuStage, steps: int) -> list[float]:
    warps = schedule.threads // schedule.hardware.lanes
    each, results = (1 << len(stage.registers(x)) for x in (stage.span, stage.axes))
    arithmetic = matrices = loads = shared = waits = 0.0
    if product := stage.product:
        volume = math.prod(stage.steps.values()) * len(product.pairs)
        matrices = volume * product.row.cost / product.row.depth / WIDTH
        sides = [len(stage.registers([*x, product.k])) for x in (product.m, product.n)]
        shared = 0 if product.row.is_asynchronous else warps * sum(2**n for n in sides) / 8
    else:
        deep = stage.instruction[0].depth if stage.instruction else 1
        arithmetic = each * max(stage.operations / deep, 0.25) * schedule.threads / WIDTH
    for access in accesses(() if product else stage.values):
        count = warps << len(stage.registers(sorted(axes_of(access))))
        if access.buffer.role is not Role.TILE:
            loads += count / run_length(schedule.kernel, access, each)
            ring = schedule.ring_of(stage)
            waits = LATENCY / ring.slots**2 if ring else LATENCY
        elif schedule.makers[access.buffer].name not in schedule.in_registers:
            shared += count * access.dtype.itemsize * schedule.hardware.lanes / BANKS / 2
    if stage.tiles and stage.name not in schedule.in_registers:
        shared += warps * results / steps / 4
        waits += BARRIER / steps
    partial = [n for n, bit in enumerate(stage.spread) if bit and bit[0] in stage.reduced]
    lanes = sum(n < log2(schedule.hardware.lanes) for n in partial)
    exchanges = warps * results * (lanes + 2 ** (len(partial) - lanes) - 1)
    return [
        *(x * steps for x in (arithmetic, matrices, loads, shared)),
        exchanges,
        waits * steps + BARRIER * len(partial),
    ]
