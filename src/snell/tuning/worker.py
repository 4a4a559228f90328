"""The process in which candidates run, so that one that crashes or hangs takes nothing with it.

It answers pickled requests from its parent on standard input, until that is closed.
"""

import pickle
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from snell.compiler.kernel.kernel import Kernel
from snell.errors import DeviceError, ResourceError, SnellError
from snell.tuning.fixtures import Fixture, Scene
from snell.tuning.roofline import Roofline

UNTESTABLE = "untestable"  # the answer for a kernel whose arguments can't be made up
CHECKS = ((149, "random"), (37, "extreme"), (3, "random"))  # prime sizes leave tails
SAMPLE_SECONDS = 0.004
ROUNDS, FEWEST_ROUNDS = 9, 4
ENOUGH_SECONDS = 1  # of samples
HOPELESS = 3  # times as slow as a rival: one sample says enough
KEPT_BYTES = 1 << 30  # of the arguments on which candidates are checked

Binary = TypeVar("Binary")
Timer = Callable[[], float]  # takes a sample: the seconds of one run


class Worker(ABC, Generic[Binary]):
    def __init__(self, cold: bool) -> None:
        self.cold = cold
        self.fixtures: dict[Kernel, list[Fixture]] = {}
        self.stages: dict[Kernel, Callable[[Binary, int], Timer]] = {}

    @abstractmethod
    def problem(self, fixture: Fixture, binary: Binary) -> str | None:
        """What is wrong with a compiled schedule's results, if anything."""

    @abstractmethod
    def stage(self, kernel: Kernel, scene: Scene) -> Callable[[Binary, int], Timer]:
        """Arguments for a kernel, with enough copies of its weights that each is met cold. The
        result makes a timer that runs a binary so many times."""

    @abstractmethod
    def probe(self, binary: Any, hardware: Any) -> Roofline: ...

    def slack(self, kernel: Kernel) -> float:
        """The error, besides rounding to nearest, that a device may add to each term of a sum."""
        return 0

    def check(self, kernel: Kernel, binary: Binary) -> str | None:
        if kernel not in self.fixtures:
            kept = (x for fixtures in self.fixtures.values() for x in fixtures)
            if sum(2 * len(data) for x in kept for data in x.packed.values()) > KEPT_BYTES:
                self.fixtures.clear()
            self.fixtures[kernel] = []
            for size, style in CHECKS if kernel.dims else CHECKS[:2]:
                try:
                    fixture = Fixture.at(kernel, size, style, self.slack(kernel))
                    self.fixtures[kernel] += [fixture] if fixture.oracle else []
                except (SnellError, IndexError, MemoryError):
                    pass  # the kernel needs more of its arguments than can be read off it
        problems = (self.problem(x, binary) for x in self.fixtures[kernel])
        try:
            return next(filter(None, problems), None) if self.fixtures[kernel] else UNTESTABLE
        except ResourceError:
            return UNTESTABLE

    def time(self, field: Sequence[tuple[Kernel, Binary]]) -> list[float]:
        """The candidates take turns, and the lower quartile of each one's samples counts."""
        self.stages = {x: self.stages[x] for x, _ in field if x in self.stages}  # they are large
        for kernel in {kernel for kernel, _ in field} - self.stages.keys():
            self.stages[kernel] = self.stage(kernel, Scene.typical(kernel))
        timers = [_timer(self.stages[kernel], binary) for kernel, binary in field]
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
        timer, samples = _timer(self.stage(kernel, scene), binary), list[float]()
        while len(samples) < ROUNDS and sum(samples) < ENOUGH_SECONDS:
            samples.append(timer())
        return float(np.quantile(samples, 0.25, method="lower"))


def _timer(stage: Callable[[Binary, int], Timer], binary: Binary) -> Timer:
    once = stage(binary, 1)
    seconds = once()
    seconds = min(seconds, once()) if seconds < 10 * SAMPLE_SECONDS else seconds
    return stage(binary, min(int(SAMPLE_SECONDS / max(seconds, 1e-7)) + 1, 500))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    worker = pickle.load(requests)()
    while requests.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(requests)
        try:
            answer = getattr(worker, method)(*arguments)
        except (DeviceError, ResourceError) as error:  # the parent then ends this process
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
