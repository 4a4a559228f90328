"""Measures this CPU's roofs with `backends/cpu/c/probe.c`."""

import functools
import math
import time
from dataclasses import replace

import numpy as np

from snell.backends.cpu.pool import Binary, Job, Pool
from snell.runtime import memory
from snell.schedulers.hardware import Hardware
from snell.tuning.fixtures import COLD_BYTES
from snell.tuning.roofline import Roofline

ROUNDS = 4  # in which the probes take turns, so that a busy moment spoils none of them whole
TURN_SECONDS = 0.012
RUN_BYTES = 32 << 20  # that a thread reads from a cache in one run, in a millisecond or less
RUN_STEPS = 100_000  # of each chain of multiply-adds, in one run
PREFETCH_DISTANCES = 0, 1024
MIXES = 1, 2  # as `probe.c` numbers them
PAGE = 4096
SKEW = 4 * 17 * 64  # keeps a task's four streams off each other's cache sets


def _fused(hardware: Hardware) -> bool:
    return any(row.result.is_float for row in hardware.instructions)


def _chains(hardware: Hardware) -> int:
    return hardware.registers * 3 // 4


def source(hardware: Hardware) -> str:
    settings = {"LANES": hardware.lanes, "CHAINS": _chains(hardware), "FUSED": _fused(hardware)}
    return "".join(f"#define {x} {n:d}\n" for x, n in settings.items()) + '#include "probe.c"'


def measure(pool: Pool, probe: Binary, hardware: Hardware) -> Roofline:
    """The best run of each probe counts. It all takes about half a second."""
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
        mixed = max(rate(threads, RUN_STEPS, 0, mix, False) for mix in MIXES)
        issue = max(mixed * threads * RUN_STEPS * _chains(hardware), peak)
        far = max(rate(tasks, 1, part, ahead, False) for ahead in PREFETCH_DISTANCES) * len(data)
        shared = max(cached(wider), far)
        return Roofline(peak, far, shared, max(cached(near), shared), threads * private, issue)

    return functools.reduce(Roofline.best, (once() for _ in range(ROUNDS)))


def _span(nbytes: int) -> int:
    return nbytes // (4 * PAGE) * 4 * PAGE + SKEW
