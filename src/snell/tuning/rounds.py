"""Measured search: shares time among kernels or regions, and times what their trees suggest.

A round screens a batch of challengers, and then times the few that look better with care. So a
challenger has to beat the incumbent twice, side by side. What was learnt is recorded as it goes, so
a search can be stopped at any moment and picked up later.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

from snell.compiler.decisions import Choices
from snell.compiler.estimates import typical_size
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.scheduler import Scheduler
from snell.compiler.search.candidates import Build, Candidate, propose, recorded_or_first
from snell.compiler.search.records import Trial
from snell.runtime import limits
from snell.tuning import heuristics
from snell.tuning.experience import Experience
from snell.tuning.process import OutOfTimeError
from snell.tuning.proposer import Proposer
from snell.tuning.records import Records

Field = Sequence[Candidate[Any]]  # candidates that are timed together, the incumbent first
Timing = Callable[[Sequence[Any]], list[float]]  # gives the seconds for each of some schedules


class Bench(Protocol):
    """`tuning/bench.py` describes each of these."""

    def screen(self, schedules: Sequence[Any], meanwhile: Callable[[], None]) -> list[float]: ...
    def measure(self, schedules: Sequence[Any]) -> list[float]: ...
    def bound(self, kernel: Kernel) -> float: ...
    def price(self, schedule: Any) -> float: ...
    def recall(self, schedule: Any) -> None: ...
    def keep(self, schedule: Any) -> None: ...


@dataclass(frozen=True)
class Tuning:
    """What the subjects of one search have in common."""

    scheduler: Scheduler[Any]
    records: Records
    bench: Bench
    experience: Experience
    report: Callable[[int], None] = lambda _: None  # told how many more candidates were timed


class Subject:
    """What is searched: one kernel's schedules, or one region's plans."""

    margin = heuristics.SCHEDULE_MARGIN  # of the incumbent's time, to take its place

    def __init__(self, key: str, build: Build, tuning: Tuning, share: float = 1) -> None:
        """`share` is of the program's time, by the estimate."""
        self.key, self.tuning, self.share = key, tuning, share
        self.record = tuning.records.get(key)
        self.build, seed = build, f"{key} {len(self.record.trials)}"
        self.proposer = Proposer(
            build, seed, tuning.scheduler, tuning.experience, tuning.bench.price
        )
        self.done = self.record.settled
        self.seconds = math.inf  # the incumbent's, in its last round
        self.first_choices = self.record.choices  # the winner's, before this search
        self._saved, self._next_save = self.record, 0.0

    @cached_property
    def best(self) -> Candidate[Any]:
        return recorded_or_first(self.build, self.record.choices)

    # What it is worth

    @property
    def fruitless(self) -> int:
        """Trials since the winner's."""
        labels = list(self.record.trials)
        return len(labels) - (labels.index(self.best.label) if self.best.label in labels else 0)

    @property
    def is_finished(self) -> bool:
        return self.done or self.fruitless >= heuristics.PATIENCE

    @cached_property
    def estimate(self) -> float:
        """Of its seconds."""
        cycles = sum(self.tuning.scheduler.workload(x.kernel).cycles for x in self.best.schedules)
        counted = sum(self.proposer.sample(self.best).counts)
        return min(cycles, counted) * heuristics.SECONDS_PER_CYCLE

    @cached_property
    def trial_seconds(self) -> float:
        """That one more candidate is expected to take. Each round measures it anew."""
        side_by_side = min(limits.cores(), heuristics.LEAST_BATCH)
        return heuristics.USUAL_TRIAL + self.proposer.price(self.best) / side_by_side

    @cached_property
    def bound(self) -> float:
        return sum(self.tuning.bench.bound(x.kernel) for x in self.best.schedules)

    @property
    def gain(self) -> float:
        """What a second more of search is expected to save, as a share of the program's time."""
        excess = heuristics.USUAL_SLOWNESS
        if self.seconds < math.inf:
            least = self.seconds * heuristics.LEAST_HEADROOM
            excess = max(self.seconds - self.bound, least) / self.estimate
        fatigue = self.fruitless + len(self.record.trials) * heuristics.TRIAL_FATIGUE
        trials = heuristics.FRESHNESS + fatigue
        return self.share * excess / trials / self.trial_seconds

    def fits(self, seconds: float) -> bool:
        """Whether a round should end within so long. One that is cut short is lost."""
        needed = self.trial_seconds * heuristics.LEAST_BATCH
        if self.seconds == math.inf:
            buffers = [x for schedule in self.best.schedules for x in schedule.kernel.buffers]
            setup = heuristics.SETUP_CYCLES * sum(typical_size(x.nbytes) for x in buffers)
            needed += setup * heuristics.SECONDS_PER_CYCLE + heuristics.ROUND_RUNS * self.estimate
        return needed < seconds

    def batch_size(self, seconds: float) -> int:
        count = int(min(heuristics.ROUND_SECONDS, seconds / 2) / self.trial_seconds)
        return min(max(count, heuristics.LEAST_BATCH), heuristics.MOST_BATCH)

    def seeds(self) -> list[Choices]:
        """Of candidates that are timed first, whatever the model says."""
        return []

    def challengers(self, count: int, seconds_left: float) -> list[Candidate[Any]]:
        self.proposer.learn(self.best, self.record.trials)
        return self.proposer.batch(self.seeds(), count, seconds_left)

    # Rounds

    def begin(self) -> None:
        """Record the incumbent, even if it is the first candidate, by choices that apply here."""
        if self.record.choices and not self.best.follows(self.record.choices):
            self.tuning.records.report_unfit(self.key)
            self.record = replace(self.record, choices=self.best.choices)
            self.first_choices = self.best.choices
        self.save()

    def round(self, seconds_left: float) -> None:
        start, count = time.monotonic(), self.batch_size(seconds_left)
        batch = self.challengers(count, seconds_left)
        if not batch:
            self.done = True
            return
        if self.seconds == math.inf:
            for schedule in self.best.schedules:
                self.tuning.bench.recall(schedule)
        field = [self.best, *batch]
        screen = partial(self.tuning.bench.screen, meanwhile=partial(self.proposer.think, count))
        seconds, common = self.time(field, screen)
        self.trial_seconds = (time.monotonic() - start) / len(batch)
        self.rematch(field, seconds)
        self.enter(field, [x + common for x in seconds])
        self.seconds = min(seconds) + common
        self.done = self.seconds == math.inf
        self.tuning.report(len(batch))

    def time(self, field: Field, timing: Timing) -> tuple[list[float], float]:
        """The seconds of each, apart from the kernels that all have; and an estimate of those."""
        schedules = {x.label: x for candidate in field for x in candidate.schedules}
        common = set(schedules).intersection(*({x.label for x in y.schedules} for y in field))
        differing = [label for label in schedules if label not in common]
        measured = dict(zip(differing, timing([schedules[x] for x in differing]), strict=True))
        cycles = sum(sum(self.tuning.scheduler.counts(schedules[label])) for label in common)
        seconds = [sum(measured.get(x.label, 0) for x in y.schedules) for y in field]
        return seconds, cycles * heuristics.SECONDS_PER_CYCLE

    def rematch(self, field: Field, seconds: list[float]) -> None:
        """Time those that beat the incumbent again, correct their `seconds`, and crown a winner."""
        fastest = sorted(range(len(field)), key=seconds.__getitem__)[: heuristics.FINALISTS]
        finalists = [n for n in fastest if seconds[n] < seconds[0] * self.margin]
        if finalists:
            self.contest(self.best, {n: field[n] for n in finalists}, seconds)

    def contest(
        self, incumbent: Candidate[Any], finalists: dict[int, Candidate[Any]], seconds: list[float]
    ) -> None:
        """The finalists are by their places in `seconds`."""
        (held, *times), _ = self.time([incumbent, *finalists.values()], self.tuning.bench.measure)
        again = dict(zip(finalists, times, strict=True))
        is_comparable = 0 < held < math.inf and seconds[0] < math.inf
        for n, taken in again.items():
            seconds[n] = taken / held * seconds[0] if is_comparable else taken
        winner = min(again, key=again.__getitem__)
        if again[winner] < held * self.margin:
            self.best = finalists[winner]
            self.record = replace(self.record, choices=self.best.choices)
        elif held == math.inf:  # nothing can be checked, and so nothing can win
            seconds[:] = [math.inf] * len(seconds)

    def enter(self, field: Field, seconds: Sequence[float]) -> None:
        """A machine's speed drifts, so times are recorded as if the incumbent's were unchanged."""
        trials, drift = dict(self.record.trials), 1.0
        if (before := trials.get(field[0].label)) and before.seconds and seconds[0] < math.inf:
            drift = before.seconds / seconds[0]
        for candidate, taken in zip(field, seconds, strict=True):
            recorded = taken * drift if taken < math.inf else None
            choices, counts = self.proposer.sample(candidate)
            trials.setdefault(candidate.label, Trial(choices, recorded, time.time(), counts))
        self.record = replace(self.record, trials=trials)
        if self.record.choices != self._saved.choices or time.monotonic() > self._next_save:
            self.save()

    def save(self) -> None:
        """A record with thousands of trials is slow to write, and so is written less often."""
        start = time.monotonic()
        self.tuning.records.put(self.key, self.record)
        self._saved = self.record
        self._next_save = start + (time.monotonic() - start) / heuristics.SAVING_SHARE

    def end(self) -> None:
        if self.record is not self._saved:
            self.save()
        if self.record.choices != self.first_choices:
            for schedule in self.best.schedules:
                self.tuning.bench.keep(schedule)

    @property
    def first(self) -> Candidate[Any]:
        """The winner that it began with."""
        return recorded_or_first(self.build, self.first_choices)

    def revert(self) -> None:
        """Back to the winner that it began with. Its trials stay."""
        if self.record.choices != self.first_choices:
            self.record = replace(self.record, choices=self.first_choices)
            self.best = self.first
            self.save()


class KernelSubject(Subject):
    def __init__(self, kernel: Kernel, tuning: Tuning, shuffled: float | None = None) -> None:
        build = partial(propose, kernel, tuning.scheduler, shuffled=shuffled)
        super().__init__(kernel.record, build, tuning)
        self.kernel = kernel
        if shuffled is not None:
            self.proposer.departure = 0
        self._seeded: list[Choices] = []

    def seeds(self) -> list[Choices]:
        fresh = [x for x in self.tuning.experience.seeds(self.kernel) if x not in self._seeded]
        self._seeded += fresh
        return fresh

    def enter(self, field: Field, seconds: Sequence[float]) -> None:
        super().enter(field, seconds)
        history = self.proposer.history(self.best, self.record.trials)
        self.tuning.experience.note(self.kernel, self.record.choices, history, len(field) - 1)


def search(subjects: Sequence[Subject], deadline: float, limit: float | None = None) -> None:
    """Give each round to the subject that is expected to gain most by it. No round begins after the
    `deadline`, or if it isn't expected to end by the `limit`."""
    for subject in subjects:
        if not subject.done:
            subject.begin()
    waiting = list(subjects)
    try:
        while time.monotonic() < deadline:
            waiting = [x for x in waiting if not x.is_finished]
            if not waiting:
                break
            subject = max(waiting, key=lambda x: x.gain) if waiting[1:] else waiting[0]
            seconds_left = (limit or deadline) - time.monotonic()
            if subject.fits(seconds_left):
                subject.round(seconds_left)
            else:
                waiting.remove(subject)
    except OutOfTimeError:
        pass
    finally:
        for subject in subjects:
            subject.end()
