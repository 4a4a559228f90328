"""The process in which candidates run, so that one that crashes or hangs takes nothing with it.

It answers pickled requests from its parent on standard input, until that is closed.
"""

import itertools
import math
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from snell.backends.cpu.pool import Binary, Pool
from snell.compiler.hardware import Hardware
from snell.compiler.kernel import Kernel
from snell.errors import SnellError
from snell.ir.dtypes import Array
from snell.runtime import fixtures, memory, roofline
from snell.runtime.bench import UNTESTABLE
from snell.runtime.fixtures import Fixture, Scene, is_resident

CHECKS = ((149, "random"), (37, "extreme"), (3, "random"))  # prime sizes leave tails
SAMPLE_SECONDS = 0.004
ROUNDS, FEWEST_ROUNDS = 9, 4
ENOUGH_SECONDS = 1  # of samples
HOPELESS = 3  # times as slow as a rival: one sample says enough
KEPT_BYTES = 1 << 30  # of the arguments on which candidates are checked


class Worker:
    def __init__(self, pool: Path, threads: int, cold: bool) -> None:
        self.pool, self.threads, self.cold = Pool.shared(pool, threads), threads, cold
        self.fixtures: dict[Kernel, list[Fixture]] = {}
        self.stages: dict[Kernel, Callable[[Binary], Callable[[], float]]] = {}

    def check(self, kernel: Kernel, binary: Binary) -> str | None:
        if kernel not in self.fixtures:
            kept = (x for fixtures in self.fixtures.values() for x in fixtures)
            if sum(2 * len(data) for x in kept for data in x.packed.values()) > KEPT_BYTES:
                self.fixtures.clear()
            self.fixtures[kernel] = []
            for size, style in CHECKS if kernel.dims else CHECKS[:2]:
                try:
                    fixture = Fixture.at(kernel, size, style)
                    self.fixtures[kernel] += [fixture] if fixture.oracle else []
                except (SnellError, IndexError, MemoryError):
                    pass  # the kernel needs more of its arguments than can be read off it
        problems = (x.check(binary, self.pool, self.threads) for x in self.fixtures[kernel])
        return next(filter(None, problems), None) if self.fixtures[kernel] else UNTESTABLE

    def time(self, field: Sequence[tuple[Kernel, Binary]]) -> list[float]:
        """The candidates take turns, and the lower quartile of each one's samples counts."""
        self.stages = {x: self.stages[x] for x, _ in field if x in self.stages}  # they are large
        for kernel in {kernel for kernel, _ in field} - self.stages.keys():
            self.stages[kernel] = self.stage(kernel, Scene.typical(kernel))
        timers = [self.stages[kernel](binary) for kernel, binary in field]
        samples, start = [[timer()] for timer in timers], time.monotonic()
        for turn in range(1, ROUNDS):
            if turn >= FEWEST_ROUNDS and time.monotonic() - start > ENOUGH_SECONDS:
                break
            for (kernel, _), timer, own in zip(field, timers, samples, strict=True):
                rivals = (min(x) for (y, _), x in zip(field, samples, strict=True) if y == kernel)
                if min(own) <= HOPELESS * min(rivals):
                    own.append(timer())
        return [float(np.quantile(x, 0.25, method="lower")) for x in samples]

    def time_alone(self, kernel: Kernel, binary: Binary, scene: Scene) -> float:
        timer, samples = self.stage(kernel, scene)(binary), list[float]()
        while len(samples) < ROUNDS and sum(samples) < ENOUGH_SECONDS:
            samples.append(timer())
        return float(np.quantile(samples, 0.25, method="lower"))

    def probe(self, binary: Binary, hardware: Hardware) -> roofline.Roofline:
        return roofline.measure(self.pool, binary, hardware)

    def stage(self, kernel: Kernel, scene: Scene) -> Callable[[Binary], Callable[[], float]]:
        """Arguments for a kernel, with enough copies of its weights that each is met cold."""
        fixture = Fixture(kernel, scene.dims, "timing", given=scene.given)
        resident = sum(len(data) for buffer, data in fixture.packed.items() if is_resident(buffer))
        count = fixtures.copies(resident) if self.cold else 1
        copies = [list(fixture.packed.values())]
        for _ in range(count - 1):
            copies.append(
                [_copy(x) if is_resident(buffer) else x for buffer, x in fixture.packed.items()]
            )
        turns = itertools.cycle([[memory.address(x) for x in copy] for copy in copies])

        def timer(binary: Binary, repeats: int = 0) -> Callable[[], float]:
            if not repeats:
                once = timer(binary, 1)
                seconds = once()
                seconds = min(seconds, once()) if seconds < 10 * SAMPLE_SECONDS else seconds
                repeats = min(int(SAMPLE_SECONDS / seconds) + 1, 500)
            job = fixture.job(binary, repeats)
            scratch = memory.reserve(job.scratch_bytes * self.threads)

            def sample(_keep: object = copies) -> float:
                job.memory[:] = [x for copy in itertools.islice(turns, repeats) for x in copy]
                start = time.perf_counter()
                fault = self.pool.run(job, memory.address(scratch))
                return math.inf if fault else (time.perf_counter() - start) / repeats

            return sample

        return timer


def _copy(data: Array) -> Array:
    copy = memory.allocate(len(data))
    copy[:] = data
    return copy


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    worker = Worker(*pickle.load(requests))
    while requests.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(requests)
        pickle.dump(getattr(worker, method)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    main()
