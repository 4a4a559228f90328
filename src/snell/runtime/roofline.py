"""This machine's roofs, as measured by `backends/cpu/c/probe.c`, and the bounds that they set."""

import functools
import math
import time
from dataclasses import astuple, dataclass, replace

import numpy as np

from snell.backends.cpu.pool import Binary, Job, Pool
from snell.compiler.hardware import Hardware
from snell.runtime import memory
from snell.runtime.demand import Demand
from snell.runtime.fixtures import COLD_BYTES, copies

COMPUTE, MEMORY, SHARED_CACHE, CORE_CACHE = "compute", "memory", "shared cache", "core cache"
ROUNDS = 4  # in which the probes take turns, so that a busy moment spoils none of them whole
TURN_SECONDS = 0.012
RUN_BYTES = 32 << 20  # that a thread reads from a cache in one run, in a millisecond or less
RUN_STEPS = 100_000  # of each chain of multiply-adds, in one run
PREFETCH_DISTANCES = 0, 1024
PAGE = 4096
SKEW = 4 * 17 * 64  # keeps a task's four streams off each other's cache sets


@dataclass(frozen=True)
class Bound:
    seconds: float
    roof: str  # that sets it


@dataclass(frozen=True)
class Roofline:
    """With all threads at work."""

    peak: float  # vector instructions a second
    memory: float  # bytes read a second
    shared_cache: float
    core_cache: float
    core_bytes: int  # in all the cores' own caches

    def best(self, other: "Roofline") -> "Roofline":
        """Whatever else the machine was doing can only have lowered a roof."""
        return Roofline(*map(max, astuple(self), astuple(other)))

    @property
    def bandwidths(self) -> dict[str, float]:
        return {MEMORY: self.memory, SHARED_CACHE: self.shared_cache, CORE_CACHE: self.core_cache}

    def bound(self, demand: Demand, cold: bool) -> Bound:
        """The least time for a kernel. If `cold`, its weights and state are met as a large model
        meets them, after much else has gone through the caches."""
        cycled = demand.resident_bytes * (copies(demand.resident_room) if cold else 1)
        bounds = [
            Bound(demand.instructions / self.peak, COMPUTE),
            self._moving(demand.resident_bytes, cycled),
            self._moving(demand.nbytes, demand.nbytes),
        ]
        return max(bounds, key=lambda bound: bound.seconds)

    def _moving(self, nbytes: int, footprint: int) -> Bound:
        """From the nearest level that may hold much of `footprint`."""
        is_near, is_far = footprint <= 2 * self.core_bytes, footprint >= COLD_BYTES / 2
        level = MEMORY if is_far else CORE_CACHE if is_near else SHARED_CACHE
        return Bound(nbytes / self.bandwidths[level], level)


def _fused(hardware: Hardware) -> bool:
    return any(row.result.is_float for row in hardware.instructions)


def _chains(hardware: Hardware) -> int:
    return hardware.registers * 3 // 4


def source(hardware: Hardware) -> str:
    settings = {"LANES": hardware.lanes, "CHAINS": _chains(hardware), "FUSED": _fused(hardware)}
    return "".join(f"#define {x} {n:d}\n" for x, n in settings.items()) + '#include "probe.c"'


def measure(pool: Pool, probe: Binary, hardware: Hardware) -> Roofline:
    """The best run of each probe counts. It all takes about a third of a second."""
    threads, private = hardware.threads, hardware.private_cache
    near, wider = _span(private // 2), _span(min(4 * private, COLD_BYTES // 8 // threads))
    tasks = 8 * threads
    part = _span(COLD_BYTES // tasks)
    job = Job([[(replace(probe, scratch_bytes=max(near, wider)), [0])]], 1, 5)
    data, scratch = memory.allocate(tasks * part), memory.allocate(threads * job.scratch_bytes)
    data.view(np.float32)[:] = scratch[:] = 0.5  # unwritten pages would all be the same one
    job.memory[0] = memory.address(data)

    def rate(*dims: int) -> float:
        """Runs a second, at best in one turn."""
        job.dims[:], best, start = dims, math.inf, time.perf_counter()
        while (before := time.perf_counter()) < start + TURN_SECONDS or best == math.inf:
            pool.run(job, memory.address(scratch))
            best = min(best, time.perf_counter() - before)
        return 1 / best

    def cached(nbytes: int) -> float:
        repeats = math.ceil(RUN_BYTES / nbytes)
        return rate(threads, repeats, nbytes, 0, True) * threads * repeats * nbytes

    def once() -> Roofline:
        issued = threads * RUN_STEPS * _chains(hardware) * (1 if _fused(hardware) else 2)
        peak = rate(threads, RUN_STEPS, 0, 0, False) * issued
        far = max(rate(tasks, 1, part, ahead, False) for ahead in PREFETCH_DISTANCES) * len(data)
        shared = max(cached(wider), far)
        return Roofline(peak, far, shared, max(cached(near), shared), threads * private)

    return functools.reduce(Roofline.best, (once() for _ in range(ROUNDS)))


def _span(nbytes: int) -> int:
    return nbytes // (4 * PAGE) * 4 * PAGE + SKEW
