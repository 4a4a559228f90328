"""Checks and times candidates on the thread pool."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Iterator, Sequence

from snell.backends.cpu import probe
from snell.backends.cpu.pool import Binary, Job, Pool
from snell.compiler.kernel.kernel import Kernel
from snell.ir.dtypes import Array
from snell.runtime import memory
from snell.schedulers.hardware import Hardware
from snell.tuning import fixtures
from snell.tuning.fixtures import Fixture, Scene, is_resident
from snell.tuning.roofline import Roofline
from snell.tuning.screening import Entrant, Timer
from snell.tuning.worker import Worker

WATCH_SECONDS = 0.01  # between two looks at a sample that may be given up


class CpuWorker(Worker[Binary]):
    def __init__(self, pool: Binary, threads: int, cold: bool) -> None:
        super().__init__(cold)
        self.pool, self.threads = Pool.shared(pool, threads), threads
        self.watchdog = _Watchdog()

    def screen(self, field: Sequence[Entrant]) -> list[float]:
        with self.watchdog.on_duty():
            return super().screen(field)

    def problem(self, fixture: Fixture, binary: Binary) -> str | None:
        fixture.packed |= {buffer: fixture.pack(buffer) for buffer in fixture.kernel.writes}
        job = _job(fixture, binary)
        scratch = memory.reserve(job.scratch_bytes * self.threads)
        if fault := self.pool.run(job, memory.address(scratch)):
            return f"it stopped with {fault}"
        return fixture.mismatch(fixture.packed)

    def probe(self, binary: Binary, hardware: Hardware) -> Roofline:
        return probe.measure(self.pool, binary, hardware)

    def stage(self, kernel: Kernel, scene: Scene) -> "_Stage":
        return _Stage(self, Fixture(kernel, scene.dims, "timing", given=scene.given))

    def sliced(self, entrant: Entrant, share: float) -> Timer:
        stage = self.stages[entrant.kernel]
        assert isinstance(stage, _Stage)
        return stage(entrant.binary, 1, share)


class _Stage:
    """A kernel's arguments, with as many copies of its weights as it takes to meet them cold."""

    def __init__(self, worker: CpuWorker, fixture: Fixture) -> None:
        self.worker, self.fixture = worker, fixture
        self.copies = [list(fixture.packed.values())]
        for _ in range(fixtures.copies(fixture.resident_bytes) - 1 if worker.cold else 0):
            packed = fixture.packed.items()
            self.copies.append([_copy(x) if is_resident(buffer) else x for buffer, x in packed])
        self.turns = itertools.cycle([[memory.address(x) for x in copy] for copy in self.copies])

    def __call__(self, binary: Binary, repeats: int, share: float = 1) -> Timer:
        worker, job = self.worker, _job(self.fixture, binary, repeats)
        scratch = memory.reserve(job.scratch_bytes * worker.threads)
        runs = repeats * (job.shorten(share, worker.threads) if share < 1 else 1)

        def sample() -> float:
            job.memory[:] = [x for copy in itertools.islice(self.turns, repeats) for x in copy]
            with worker.watchdog.watching(job, worker.patience):
                start = time.perf_counter()
                fault = worker.pool.run(job, memory.address(scratch))
                seconds = time.perf_counter() - start
                return math.inf if fault and not job.native.cancelled else seconds / runs

        return sample


class _Watchdog:
    """Cancels a job that overruns. It looks now and then, since a thread that was started or woken
    for each sample would push one of the pool's off its core."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.job: Job | None = None
        self.deadline = math.inf

    @contextlib.contextmanager
    def on_duty(self) -> Iterator[None]:
        relieved = threading.Event()
        thread = threading.Thread(target=self._watch, args=[relieved])
        thread.start()
        try:
            yield
        finally:
            relieved.set()
            thread.join()

    def _watch(self, relieved: threading.Event) -> None:
        while not relieved.wait(WATCH_SECONDS):
            with self.lock:
                if self.job and time.monotonic() > self.deadline:
                    self.job.native.cancelled = True

    @contextlib.contextmanager
    def watching(self, job: Job, seconds: float) -> Iterator[None]:
        with self.lock:
            self.job, self.deadline = job, time.monotonic() + seconds
        try:
            yield
        finally:
            with self.lock:
                self.job, job.native.cancelled = None, False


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
