"""Checks candidates on a GPU, and times each as one job of many runs."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from snell.backends.gpu.engine import Memory
from snell.compiler.kernel.kernel import Kernel
from snell.runtime.fault import CUT_SHORT
from snell.tuning import fixtures
from snell.tuning.fixtures import Fixture, Scene, is_resident
from snell.tuning.screening import Timer
from snell.tuning.worker import UNTESTABLE, Binary, Worker

CACHED_BYTES = 8 << 20
Launches = Sequence[tuple[Binary, Sequence[int]]]  # each with its slots


class GpuWorker(Worker[Binary]):
    def __init__(self, device: Any, cold: bool) -> None:
        super().__init__(cold)
        self.device = device

    @abstractmethod
    def new_job(self, launches: Launches[Binary], slots: int, dims: int) -> Any: ...

    def job(self, fixture: Fixture, binary: Binary, runs: Sequence[Sequence[Memory]]) -> Any:
        count, dims = len(fixture.kernel.buffers), fixture.numbered_dims
        launches = [(binary, range(n * count, (n + 1) * count)) for n in range(len(runs))]
        job = self.new_job(launches, len(runs) * count, len(dims))
        job.memory[:], job.dims[:] = [x.address for run in runs for x in run], dims
        return job

    def problem(self, fixture: Fixture, binary: Binary) -> str | None:
        device = self.device
        with device.current():
            held = {buffer: device.holding(data) for buffer, data in fixture.packed.items()}
            job = self.job(fixture, binary, [list(held.values())])
            scratch = device.allocate(job.scratch_bytes)
            job.run(scratch.address)
            if fault := job.fault():
                return UNTESTABLE if fault.kind == CUT_SHORT else f"it stopped with {fault}"
            results = {
                x: device.download(held[x].address, held[x].nbytes) for x in fixture.kernel.writes
            }
        return fixture.mismatch(results)

    def stage(self, kernel: Kernel, scene: Scene) -> Callable[[Binary, int], Timer]:
        fixture, device = Fixture(kernel, scene.dims, "timing", given=scene.given), self.device
        with device.current():
            copies = [[device.holding(data) for data in fixture.packed.values()]]
            for _ in range(fixtures.copies(fixture.resident_bytes) - 1 if self.cold else 0):
                pairs = zip(fixture.packed, copies[0], strict=True)
                copies.append([self.copy(x) if is_resident(buffer) else x for buffer, x in pairs])

        def timer(binary: Binary, repeats: int) -> Timer:
            runs = list(itertools.islice(itertools.cycle(copies), repeats))
            with device.current():
                job = self.job(fixture, binary, runs)
                scratch = device.allocate(job.scratch_bytes)

            def sample(_keep: object = runs) -> float:
                with device.current():
                    job.prepare(scratch.address)
                    seconds = device.seconds(lambda: job.run(scratch.address))
                    return math.inf if job.fault() else seconds / repeats

            return sample

        return timer

    def copy(self, memory: Memory) -> Memory:
        twin = self.device.allocate(memory.nbytes)
        self.device.copy(memory.address, twin.address, memory.nbytes)
        return twin

    def bandwidth(self, nbytes: int, repeats: int) -> float:
        """Of copies, counting the bytes that are read and written."""
        device = self.device
        source, target = (device.zeros(nbytes, "the roofline's probe") for _ in range(2))

        def work() -> None:
            for _ in range(repeats):
                device.copy(source.address, target.address, nbytes)

        return 2 * nbytes * repeats / float(min(device.seconds(work) for _ in range(3)))
