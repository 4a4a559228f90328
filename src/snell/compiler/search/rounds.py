"""Measured search: shares time among kernels or regions, and times what their trees suggest.

A challenger has to beat the incumbent twice, timed side by side. What was learnt is recorded after
every round, so a search can be stopped at any moment and picked up later.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Protocol, Self

from snell.compiler.decisions import Choices
from snell.compiler.estimates import typical_size
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.scheduler import Scheduler
from snell.compiler.search import heuristics
from snell.compiler.search.candidates import Build, Candidate, propose, recorded_or_first
from snell.compiler.search.cost_model import History, Model, Sample, fit_costs
from snell.compiler.search.records import Records, Trial
from snell.compiler.search.tree import Tree
from snell.ir.dtypes import Array

Field = Sequence[Candidate[Any]]  # candidates that are timed together, the incumbent first


class Bench(Protocol):
    def measure(self, schedules: Sequence[Any]) -> list[float]:
        """Seconds for each, timed in turns. Infinity for one that fails its check, or can't run."""

    def bound(self, kernel: Kernel) -> float:
        """Seconds at this machine's roofline."""


@dataclass(frozen=True)
class Tuning:
    """What a search needs from the outside world."""

    records: Records
    bench: Bench
    budget: float = 0
    report: Callable[[int], None] = lambda _: None  # told how many more candidates were timed
    rivals: Choices | None = None  # labels to take, whatever the records and the estimate say


class Subject:
    """What is searched: one kernel's schedules, or one region's plans."""

    def __init__(
        self,
        key: str,
        build: Build,
        scheduler: Scheduler[Any],
        share: float,
        tuning: Tuning,
        margin: float = heuristics.SCHEDULE_MARGIN,
    ) -> None:
        """`share` is of the program's time. `margin` is of the incumbent's, to take its place."""
        self.key, self.scheduler, self.tuning = key, scheduler, tuning
        self.share, self.margin = share, margin
        self.record = tuning.records.get(key)
        self.tree = Tree(build, seed=key)
        self.done = self.record.settled
        self.seconds = math.inf  # the least in its last round
        self.bound = cache(lambda kernel: tuning.bench.bound(kernel))
        self._samples: dict[str, list[float]] = {}

    @classmethod
    def of(cls, kernel: Kernel, scheduler: Scheduler[Any], share: float, tuning: Tuning) -> Self:
        return cls(kernel.record, partial(propose, kernel, scheduler), scheduler, share, tuning)

    @cached_property
    def best(self) -> Candidate[Any]:
        return recorded_or_first(self.tree.build, self.record.choices)

    @property
    def fruitless(self) -> int:
        """Trials since the winner's."""
        trials = list(self.record.trials.values())
        winning = (n for n, trial in enumerate(trials) if trial.choices == self.record.choices)
        return len(trials) - next(winning, 0)

    @property
    def headroom(self) -> float:
        """The part of its time that is above the roofline."""
        if self.seconds == math.inf:
            return 1
        bound = sum(self.bound(x.kernel) for x in self.best.schedules)
        return max(1 - bound / self.seconds, heuristics.LEAST_HEADROOM)

    @property
    def gain(self) -> float:
        """What one more round is expected to save, as a share of the program's time."""
        fatigue = self.fruitless + len(self.record.trials) * heuristics.TRIAL_FATIGUE
        return self.share * self.headroom / (heuristics.BATCH + fatigue)

    def fits(self, seconds: float) -> bool:
        """Whether a round should end within about so long. One that is cut short is lost."""
        cycles = heuristics.ROUND_RUNS * sum(self.sample(self.best).counts)
        if self.seconds == math.inf:
            buffers = [x for schedule in self.best.schedules for x in schedule.kernel.buffers]
            cycles += heuristics.SETUP_CYCLES * sum(typical_size(x.nbytes) for x in buffers)
        return cycles * heuristics.SECONDS_PER_CYCLE <= max(seconds, heuristics.OVERTIME)

    def sample(self, candidate: Candidate[Any]) -> Sample:
        if candidate.label not in self._samples:
            by_kind = zip(*map(self.scheduler.counts, candidate.schedules), strict=True)
            self._samples[candidate.label] = [round(sum(counts), 1) for counts in by_kind]
        return Sample(candidate.choices, self._samples[candidate.label])

    def history(self, kinds: int) -> History:
        """The latest trials that ran, and have a count for each kind of work."""
        usable = [x for x in self.record.trials.values() if x.seconds and len(x.features) == kinds]
        latest = usable[-heuristics.REMEMBERED :]
        samples = [Sample(x.choices, x.features) for x in latest]
        return History(samples, [x.seconds or 0 for x in latest])

    def challengers(self, costs: Array) -> list[Candidate[Any]]:
        """The next batch, by a model with these costs for the kinds of work."""
        history, trials = self.history(len(costs)), self.record.trials
        model = Model(history if history.samples else History([self.sample(self.best)], [1]), costs)
        rejected = {label for label, trial in trials.items() if not trial.seconds}

        def value(candidates: Sequence[Candidate[Any]]) -> list[float]:
            mean, deviation = model.predict([self.sample(x) for x in candidates])
            penalties = [x.label in rejected for x in candidates]
            return list(map(float, heuristics.OPTIMISM * deviation - mean - penalties))

        self.tree.add(self.best, 0)
        return self.tree.suggest(value, {self.best.label, *trials}, heuristics.BATCH)

    def time(self, field: Field) -> list[float]:
        """The kernels that all have in common are only estimated."""
        schedules = {x.label: x for candidate in field for x in candidate.schedules}
        common = set(schedules).intersection(*({x.label for x in y.schedules} for y in field))
        differing = [label for label in schedules if label not in common]
        measured = self.tuning.bench.measure([schedules[label] for label in differing])
        seconds = dict(zip(differing, measured, strict=True))
        for label in common:
            cycles = sum(self.scheduler.counts(schedules[label]))
            seconds[label] = cycles * heuristics.SECONDS_PER_CYCLE
        return [sum(seconds[x.label] for x in candidate.schedules) for candidate in field]

    def begin(self) -> None:
        """Record the incumbent, even if it is the first candidate, by choices that apply here."""
        if self.record.choices and not self.best.follows(self.record.choices):
            self.tuning.records.report_unfit(self.key)
            self.record = replace(self.record, choices=self.best.choices)
        self.tuning.records.put(self.key, self.record)

    def round(self, batch: Field) -> None:
        field = [self.best, *batch]
        seconds = self.time(field)
        drift = self._drift(seconds[0])
        self._rematch(field, seconds)
        trials = dict(self.record.trials)
        for candidate, taken in zip(field, seconds, strict=True):
            recorded = taken * drift if taken < math.inf else None
            trial = Trial(candidate.choices, recorded, time.time(), self.sample(candidate).counts)
            trials.setdefault(candidate.label, trial)
        self.record = replace(self.record, trials=trials)
        self.tuning.records.put(self.key, self.record)
        self.tuning.report(len(batch))
        self.seconds = min(seconds)
        self.done = self.seconds == math.inf

    def _drift(self, incumbent: float) -> float:
        """A machine's speed drifts, so times are recorded as if the incumbent's were unchanged."""
        trial = self.record.trials.get(self.best.label)
        return trial.seconds / incumbent if trial and trial.seconds and incumbent < math.inf else 1

    def _rematch(self, field: Field, seconds: list[float]) -> None:
        """Time those that beat the incumbent again, average their `seconds`, and crown a winner."""
        fastest = sorted(range(len(field)), key=seconds.__getitem__)[: heuristics.FINALISTS]
        finalists = [n for n in fastest if seconds[n] < seconds[0] * self.margin]
        if not finalists:
            return
        incumbent, *times = self.time([self.best, *(field[n] for n in finalists)])
        again = dict(zip(finalists, times, strict=True))
        if incumbent < math.inf:
            for n in finalists:
                seconds[n] = (seconds[n] + again[n] / incumbent * seconds[0]) / 2
        winner = min(again, key=again.__getitem__)
        if again[winner] < incumbent * self.margin:
            self.best = field[winner]
            self.record = replace(self.record, choices=self.best.choices)


def search(subjects: Sequence[Subject], deadline: float) -> None:
    """Give each round to the subject that is expected to gain most by it."""
    for subject in subjects:
        if not subject.done:
            subject.begin()
    while unfinished := [x for x in subjects if not x.done and x.fruitless < heuristics.PATIENCE]:
        subject = max(unfinished, key=lambda x: x.gain)
        batch = []
        if subject.fits(deadline - time.monotonic()):
            kinds = len(subject.sample(subject.best).counts)
            batch = subject.challengers(fit_costs([x.history(kinds) for x in subjects], kinds))
        if not batch:
            subject.done = True
            continue
        subject.round(batch)
        if time.monotonic() >= deadline:
            break
