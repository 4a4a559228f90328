"""Checks and times candidates on the thread pool."""

import itertools
import math
import time
from collections.abc import Callable

from snell.backends.cpu import probe
from snell.backends.cpu.pool import Binary, Job, Pool
from snell.compiler.kernel.kernel import Kernel
from snell.ir.dtypes import Array
from snell.runtime import memory
from snell.schedulers.hardware import Hardware
from snell.tuning import fixtures
from snell.tuning.fixtures import Fixture, Scene, is_resident
from snell.tuning.roofline import Roofline
from snell.tuning.worker import Timer, Worker


class CpuWorker(Worker[Binary]):
    def __init__(self, pool: Binary, threads: int, cold: bool) -> None:
        super().__init__(cold)
        self.pool, self.threads = Pool.shared(pool, threads), threads

    def problem(self, fixture: Fixture, binary: Binary) -> str | None:
        fixture.packed |= {buffer: fixture.pack(buffer) for buffer in fixture.kernel.writes}
        job = _job(fixture, binary)
        scratch = memory.reserve(job.scratch_bytes * self.threads)
        if fault := self.pool.run(job, memory.address(scratch)):
            return f"it stopped with {fault}"
        return fixture.mismatch(fixture.packed)

    def probe(self, binary: Binary, hardware: Hardware) -> Roofline:
        return probe.measure(self.pool, binary, hardware)

    def stage(self, kernel: Kernel, scene: Scene) -> Callable[[Binary, int], Timer]:
        fixture = Fixture(kernel, scene.dims, "timing", given=scene.given)
        copies = [list(fixture.packed.values())]
        for _ in range(fixtures.copies(fixture.resident_bytes) - 1 if self.cold else 0):
            copies.append(
                [_copy(x) if is_resident(buffer) else x for buffer, x in fixture.packed.items()]
            )
        turns = itertools.cycle([[memory.address(x) for x in copy] for copy in copies])

        def timer(binary: Binary, repeats: int) -> Timer:
            job = _job(fixture, binary, repeats)
            scratch = memory.reserve(job.scratch_bytes * self.threads)

            def sample(_keep: object = copies) -> float:
                job.memory[:] = [x for copy in itertools.islice(turns, repeats) for x in copy]
                start = time.perf_counter()
                fault = self.pool.run(job, memory.address(scratch))
                return math.inf if fault else (time.perf_counter() - start) / repeats

            return sample

        return timer


def _job(fixture: Fixture, binary: Binary, repeats: int = 1) -> Job:
    """Each repeat has slots of its own, which all point to the fixture at first."""
    count, dims = len(fixture.kernel.buffers), fixture.numbered_dims
    waves = [[(binary, range(n * count, (n + 1) * count))] for n in range(repeats)]
    job = Job(waves, repeats * count, len(dims))
    job.memory[:] = [memory.address(data) for data in fixture.packed.values()] * repeats
    job.dims[:] = dims
    return job


def _copy(data: Array) -> Array:
    copy = memory.allocate(len(data))
    copy[:] = data
    return copy
