"""Measured search: shares time among kernels or regions, and times what their trees suggest.

A challenger has to beat the incumbent twice, timed side by side. What was learnt is recorded after
every round, so a search can be stopped at any moment and picked up later.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Protocol

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.search import cost_model
from snell.compiler.search.tree import Tree
from snell.ir.dtypes import Array
from snell.schedulers import rewrites
from snell.schedulers.cpu.recipe import Candidate, propose
from snell.schedulers.hardware import Hardware
from snell.schedulers.schedule import IllegalError, Schedule, Step
from snell.schedulers.workload import typical_size

BATCH = 4  # challengers in a round
PATIENCE = 80  # trials since the last gain, after which a search is over
REMEMBERED = 300  # trials that the model is fitted to
OPTIMISM = 0.7  # standard deviations
ROUND = 100  # times the estimate of one run: a round makes some fifty, and most are slower
SETUP = 60  # cycles for each byte of the arguments that a first round makes up, and checks on
OVERTIME = 1.0  # seconds of such work that a round may always take
SECONDS_PER_CYCLE = 1 / 3e9


@dataclass(frozen=True)
class Trial:
    choices: Mapping[str, str]
    seconds: float | None  # None if it was rejected
    at: float  # when it was timed, in seconds since the epoch
    features: Sequence[float] = ()  # what the cost model knows of it


@dataclass(frozen=True)
class Record:
    """What is known about one kernel, or one region's plans, on one machine."""

    choices: Mapping[str, str] = field(default_factory=dict)  # the winner's
    steps: tuple[Step, ...] | None = None  # None while the first candidate leads
    trials: Mapping[str, Trial] = field(default_factory=dict)  # by label, the oldest first
    settled: bool = False  # it was tuned elsewhere, on the same hardware, and isn't searched again


class Records(Protocol):
    def get(self, key: str) -> Record: ...
    def put(self, key: str, record: Record) -> None: ...


class Bench(Protocol):
    def measure(self, schedules: Sequence[Schedule]) -> list[float]:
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


def winner(kernel: Kernel, hardware: Hardware, record: Record) -> Schedule:
    """The schedule that a record's steps give, or else its choices, or else the first candidate."""
    if record.steps is not None and not hardware.scheduler:
        try:
            return rewrites.replay(Schedule.naive(kernel, hardware), record.steps)
        except (IllegalError, IndexError, TypeError, ValueError):
            pass  # the record is from a compiler with other rewrites
    try:
        return propose(kernel, hardware, record.choices).schedule
    except IllegalError:
        return propose(kernel, hardware).schedule


class Subject:
    """One kernel's schedules, or one region's plans."""

    def __init__(
        self,
        key: str,
        build: Callable[[Mapping[str, str]], Candidate],
        share: float,
        tuning: Tuning,
        margin: float = 0.975,
    ) -> None:
        """`share` is of the program's time. `margin` is of the incumbent's, to take its place."""
        self.key, self.share, self.tuning, self.margin = key, share, tuning, margin
        self.record, self.tree = tuning.records.get(key), Tree(build, key)
        self.counts: dict[str, list[float]] = {}
        self.seconds = math.inf  # the least in its last round
        self.bound = cache(lambda kernel: tuning.bench.bound(kernel))
        self.done = self.record.settled

    @staticmethod
    def of(kernel: Kernel, hardware: Hardware, share: float, tuning: Tuning) -> "Subject":
        return Subject(kernel.record, partial(propose, kernel, hardware), share, tuning)

    @cached_property
    def best(self) -> Candidate:
        try:
            return self.tree.build(self.record.choices)
        except IllegalError:
            return self.tree.build({})

    @property
    def fruitless(self) -> int:
        """Trials since the winner's."""
        trials = list(self.record.trials.values())
        won = (n for n, x in enumerate(trials) if x.choices == self.record.choices)
        return len(trials) - next(won, 0)

    @property
    def room(self) -> float:
        """The part of its time that is above the roofline."""
        if self.seconds == math.inf:
            return 1
        return max(1 - sum(self.bound(x.kernel) for x in self.best.schedules) / self.seconds, 0.05)

    def fits(self, seconds: float) -> bool:
        """Whether a round should end within about so long. One that is cut short is lost."""
        _, cycles = self.sample(self.best)
        buffers = (x for schedule in self.best.schedules for x in schedule.kernel.buffers)
        new_bytes = sum(typical_size(x.nbytes) for x in buffers) if self.seconds == math.inf else 0
        needed = (ROUND * sum(cycles) + SETUP * new_bytes) * SECONDS_PER_CYCLE
        return needed <= max(seconds, OVERTIME)

    @property
    def gain(self) -> float:
        """What one more round is expected to save, as a share of the program's time."""
        return self.share * self.room / (BATCH + self.fruitless + len(self.record.trials) / 4)

    def sample(self, candidate: Candidate) -> cost_model.Sample:
        if candidate.label not in self.counts:
            each = zip(*map(cost_model.counts, candidate.schedules), strict=True)
            self.counts[candidate.label] = [round(sum(x), 1) for x in each]
        return candidate.choices, self.counts[candidate.label]

    def history(self) -> tuple[list[cost_model.Sample], list[float]]:
        timed = [
            x
            for x in self.record.trials.values()
            if x.seconds and len(x.features) == cost_model.KINDS
        ][-REMEMBERED:]
        return [(x.choices, x.features) for x in timed], [x.seconds or 0 for x in timed]

    def challengers(self, costs: Array) -> list[Candidate]:
        samples, seconds = self.history()
        fitted = cost_model.Model(samples or [self.sample(self.best)], seconds or [1], costs)

        def value(candidates: Sequence[Candidate]) -> list[float]:
            mean, doubt = fitted.predict([self.sample(x) for x in candidates])
            rejected = [x.label in trials and not trials[x.label].seconds for x in candidates]
            return [float(x) for x in OPTIMISM * doubt - mean - rejected]

        trials = self.record.trials
        self.tree.add(self.best, 0)
        return self.tree.suggest(value, {self.best.label, *trials}, BATCH)

    def time(self, field: Sequence[Candidate]) -> list[float]:
        """The kernels that all have in common are only estimated."""
        everyone = [{x.label: x for x in candidate.schedules} for candidate in field]
        schedules = {name: x for own in everyone for name, x in own.items()}
        differ = [name for name in schedules if not all(name in own for own in everyone)]
        seconds = {
            name: sum(cost_model.counts(x)) * SECONDS_PER_CYCLE for name, x in schedules.items()
        }
        measured = self.tuning.bench.measure([schedules[x] for x in differ])
        seconds |= zip(differ, measured, strict=True)
        return [sum(seconds[x.label] for x in candidate.schedules) for candidate in field]

    def round(self, batch: Sequence[Candidate]) -> None:
        field, trials = [self.best, *batch], dict(self.record.trials)
        seconds = self.time(field)
        # A machine's speed drifts, so times are recorded as if the incumbent's were unchanged.
        before = trials[self.best.label].seconds if self.best.label in trials else None
        drift = before / seconds[0] if before and seconds[0] < math.inf else 1
        ranked = sorted(range(len(field)), key=seconds.__getitem__)
        if finalists := [n for n in ranked[:2] if seconds[n] < seconds[0] * self.margin]:
            incumbent, *again = self.time([self.best, *(field[n] for n in finalists)])
            for n, t in zip(finalists, again, strict=True) if incumbent < math.inf else ():
                seconds[n] = (seconds[n] + t / incumbent * seconds[0]) / 2
            if min(again) < incumbent * self.margin:
                self.best = field[finalists[again.index(min(again))]]
                self.record = replace(self.record, choices=self.best.choices, steps=self.best.steps)
        for x, t in zip(field, seconds, strict=True):
            recorded = t * drift if t < math.inf else None
            trial = Trial(x.choices, recorded, time.time(), self.sample(x)[1])
            trials.setdefault(x.label, trial)
        self.record = replace(self.record, trials=trials)
        self.tuning.records.put(self.key, self.record)
        self.tuning.report(len(batch))
        self.seconds, self.done = min(seconds), min(seconds) == math.inf


def search(subjects: Sequence[Subject], deadline: float) -> None:
    """Give each round to the subject that is expected to gain most by it."""
    for subject in (x for x in subjects if not x.done):  # that the first leads is news too
        subject.tuning.records.put(subject.key, subject.record)
    while unfinished := [x for x in subjects if not x.done and x.fruitless < PATIENCE]:
        subject = max(unfinished, key=lambda x: x.gain)
        costs = cost_model.fit_costs(x.history() for x in subjects)
        if not (batch := subject.fits(deadline - time.monotonic()) and subject.challengers(costs)):
            subject.done = True
            continue
        subject.round(batch)
        if time.monotonic() >= deadline:
            break
