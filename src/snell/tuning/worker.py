"""Checks and times candidates. A bench has one in a process of its own."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from snell.compiler.kernel.kernel import Kernel
from snell.errors import ResourceError, SnellError
from snell.tuning.fixtures import Fixture, Scene, Witnessed
from snell.tuning.roofline import Roofline
from snell.tuning.screening import ENOUGH_SECONDS, HOPELESS, Entrant, Screening, Timer, repeats

UNTESTABLE = "untestable"  # the answer for a kernel whose arguments can't be made up
CHECKS = ((149, "random"), (37, "extreme"), (3, "random"))  # prime sizes leave tails
KEPT_BYTES = 1 << 30  # of the arguments on which candidates are checked

SAMPLE_SECONDS = 0.002
ROUNDS, FEWEST_ROUNDS = 11, 3

Binary = TypeVar("Binary")


class Worker(ABC, Generic[Binary]):
    def __init__(self, cold: bool) -> None:
        self.cold = cold
        self.patience = math.inf  # seconds after which a sample may be given up, and count as is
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

    def sliced(self, entrant: Entrant, share: float) -> Timer:
        """One that runs only so much of a kernel, and estimates the rest, if the device can."""
        return self.stages[entrant.kernel](entrant.binary, 1)

    def check(self, kernel: Kernel, binary: Binary, witness: Binary | None = None) -> str | None:
        """A recurrence needs a `witness`, which is known to be right."""
        if kernel not in self.fixtures:
            kept = (x for fixtures in self.fixtures.values() for x in fixtures)
            if sum(2 * len(data) for x in kept for data in x.packed.values()) > KEPT_BYTES:
                self.fixtures.clear()
            self.fixtures[kernel] = []
            for size, style in CHECKS if kernel.dims else CHECKS[:2]:
                # The kernel may need more of its arguments than can be read off it.
                with contextlib.suppress(SnellError, IndexError, MemoryError):
                    self.fixtures[kernel] += self._fixture(kernel, size, style, witness)
        problems = (self.problem(x, binary) for x in self.fixtures[kernel])
        try:
            return next(filter(None, problems), None) if self.fixtures[kernel] else UNTESTABLE
        except ResourceError:
            return UNTESTABLE

    def _fixture(
        self, kernel: Kernel, size: int, style: str, witness: Binary | None
    ) -> list[Fixture]:
        """One that knows what to expect, or none."""
        if witness is None:
            fixture = Fixture.at(kernel, size, style, self.slack(kernel))
            return [fixture] if fixture.oracle else []
        fixture = Witnessed.at(kernel, size, style)
        return [] if self.problem(fixture, witness) else [fixture]

    def _set_stages(self, field: Sequence[Entrant]) -> None:
        kernels = dict.fromkeys(x.kernel for x in field)
        self.stages = {x: self.stages[x] for x in kernels if x in self.stages}  # they are large
        for kernel in (x for x in kernels if x not in self.stages):
            self.stages[kernel] = self.stage(kernel, Scene.typical(kernel))

    def screen(self, field: Sequence[Entrant]) -> list[float]:
        """Rough seconds for each. The incumbents come first, among those of their kernels."""
        self._set_stages(field)
        try:
            return Screening(self, field).run()
        finally:
            self.patience = math.inf

    def time(self, field: Sequence[Entrant]) -> list[float]:
        """The candidates take turns, and the lower quartile of each one's samples counts. An
        incumbent is never given up, or one stall of the machine would cost it its place."""
        self._set_stages(field)
        timers = [_timer(self.stages[x.kernel], x.binary) for x in field]
        samples, start = [[timer()] for timer in timers], time.monotonic()
        for turn in range(1, ROUNDS):
            if turn >= FEWEST_ROUNDS and time.monotonic() - start > ENOUGH_SECONDS:
                break
            for entrant, timer, own in zip(field, timers, samples, strict=True):
                pairs = zip(field, samples, strict=True)
                rivals = [x for other, x in pairs if other.kernel == entrant.kernel]
                is_incumbent = own is rivals[0]
                if is_incumbent or min(own) <= HOPELESS * min(map(min, rivals)):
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
    seconds = min(seconds, once()) if seconds < 2 * SAMPLE_SECONDS else seconds
    return once if seconds > SAMPLE_SECONDS else stage(binary, repeats(seconds, SAMPLE_SECONDS))
