"""Times a batch of candidates roughly. They take turns, and after each the losers are dropped.

A shared machine has spells in which it runs at half its speed, and such a sample would condemn a
good candidate. So a little of an incumbent is run between any two samples, as a *gauge*. A loser is
only dropped once it has lost in a calm.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from snell.compiler.kernel.kernel import Kernel

MOST_REPEATS = 500  # in one sample
ENOUGH_SECONDS = 0.4  # of samples
HOPELESS = 3  # times as slow as a rival, at which a sample is cut short
LEAST_PATIENCE = 0.02  # seconds that a sample is always given

GLANCE_SECONDS = 0.001  # in a sample
SLICE_SECONDS = 0.004  # of a kernel that takes more than twice as long
GAUGE_SECONDS, LONGEST_GAUGE = 0.0005, 0.004
LAGS = 1.6, 1.15, 1.08, 1.04  # behind the fastest, at which a candidate is dropped after each turn
MORE_TURNS = 6  # for those that still haven't met a calm,
CALM = 1.3  # in which the gauge takes no more than so many times its least

Timer = Callable[[], float]  # takes a sample: the seconds of one run


class Entrant(NamedTuple):
    kernel: Kernel
    binary: Any
    can_slice: bool = False  # its first tasks show how long all would take


class Timers(Protocol):
    """What it needs of a `Worker`, where each of these is described."""

    patience: float
    stages: dict[Kernel, Callable[[Any, int], Timer]]

    def sliced(self, entrant: Entrant, share: float) -> Timer: ...


def repeats(seconds: float, wanted: float) -> int:
    """Of a run that takes so many seconds, in a sample that should take as long as `wanted`."""
    return min(math.ceil(wanted / max(seconds, 1e-7)) or 1, MOST_REPEATS)


@dataclass
class _Score:
    kernel: Kernel
    timer: Timer
    seconds: float  # the least of its samples
    calmest: float = math.inf  # the least, over those, of the gauge's worse reading on either side


class Screening:
    def __init__(self, worker: Timers, field: Sequence[Entrant]) -> None:
        self.worker, self.field = worker, field
        self.scores: list[_Score] = []
        self.gauge: Timer = lambda: 0
        self.readings = [0.0]

    def run(self) -> list[float]:
        for entrant in self.field:
            self.scores.append(score := self.glance(entrant))
            if len(self.scores) == 1:
                self.set_gauge(entrant, score.seconds)
            self.read_gauge(score)
        start = time.monotonic()
        for lag in (*LAGS, *[0] * MORE_TURNS):
            for score in self.scores:
                if self.is_due(score, lag):
                    self.set_patience(self.least(score.kernel))
                    score.seconds = min(score.seconds, score.timer())
                    self.read_gauge(score)
            if time.monotonic() - start > ENOUGH_SECONDS:
                break
        return [score.seconds for score in self.scores]

    def least(self, kernel: Kernel) -> float:
        return min((x.seconds for x in self.scores if x.kernel == kernel), default=math.inf)

    def is_due(self, score: _Score, lag: float) -> bool:
        is_incumbent = score is next(x for x in self.scores if x.kernel == score.kernel)
        is_running = score.seconds <= lag * self.least(score.kernel) or (is_incumbent and lag > 0)
        return is_running or score.calmest > CALM * min(self.readings)

    def set_patience(self, yardstick: float) -> None:
        self.worker.patience = max(HOPELESS * yardstick, LEAST_PATIENCE)

    def glance(self, entrant: Entrant) -> _Score:
        """Its first sample is cut short if it takes far longer than the best rival of the same
        kernel, or if it has none, than all the others."""
        rival, others = self.least(entrant.kernel), sum(x.seconds for x in self.scores)
        self.set_patience(rival if rival < math.inf else others or math.inf)
        once = self.timer(entrant, max(rival, GLANCE_SECONDS))
        first = once()  # which also pays for its pages
        if first < SLICE_SECONDS:
            first = min(first, once())
        timer = once if GLANCE_SECONDS < rival < math.inf else self.timer(entrant, first)
        return _Score(entrant.kernel, timer, first)

    def timer(self, entrant: Entrant, seconds: float) -> Timer:
        if entrant.can_slice and 2 * SLICE_SECONDS < seconds < math.inf:
            return self.worker.sliced(entrant, SLICE_SECONDS / seconds)
        return self.worker.stages[entrant.kernel](entrant.binary, repeats(seconds, GLANCE_SECONDS))

    def set_gauge(self, entrant: Entrant, seconds: float) -> None:
        """A kernel has none if too little of it can be left out."""
        if entrant.can_slice and 2 * GAUGE_SECONDS < seconds < math.inf:
            gauge = self.worker.sliced(entrant, GAUGE_SECONDS / seconds)
        elif seconds < LONGEST_GAUGE:
            stage = self.worker.stages[entrant.kernel]
            gauge = stage(entrant.binary, repeats(seconds, GAUGE_SECONDS))
        else:
            return
        start, reading = time.monotonic(), gauge()
        if seconds < LONGEST_GAUGE or time.monotonic() - start < LONGEST_GAUGE:
            self.gauge, self.readings = gauge, [reading]

    def read_gauge(self, sampled: _Score) -> None:
        self.readings.append(self.gauge())
        sampled.calmest = min(sampled.calmest, max(self.readings[-2:]))
