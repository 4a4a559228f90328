"""Measured search: climbs from each kernel's first candidate, one or two decisions at a time.

A challenger has to beat the incumbent twice, timed side by side. What was learnt is recorded after
every round, so a search can be stopped at any moment and picked up later.
"""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from snell.compiler import rewrites
from snell.compiler.hardware import Hardware
from snell.compiler.kernel import Kernel
from snell.compiler.recipe import Candidate, propose
from snell.compiler.schedule import IllegalError, Schedule, Step
from snell.compiler.terms import digest

BATCH = 5  # challengers in a round
MARGIN = 0.975  # of the incumbent's time, to take its place
PAIRS = 20  # random changes of two decisions to try, once no single change helps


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


@dataclass(frozen=True)
class Tuning:
    """What a search needs from the outside world."""

    records: Records
    bench: Bench
    budget: float = 0
    report: Callable[[int], None] = lambda _: None  # told how many more candidates were timed


def winner(kernel: Kernel, hardware: Hardware, record: Record) -> Schedule:
    """The schedule that a record's steps give, or else its choices, or else the first candidate."""
    if record.steps is not None:
        try:
            return rewrites.replay(Schedule.naive(kernel, hardware), record.steps)
        except (IllegalError, IndexError, TypeError, ValueError):
            pass  # the record is from a compiler with other rewrites
    try:
        return propose(kernel, hardware, record.choices).schedule
    except IllegalError:
        return propose(kernel, hardware).schedule


def search(
    shares: Mapping[Kernel, float], hardware: Hardware, tuning: Tuning, deadline: float
) -> None:
    """Give rounds to the kernels in proportion to their shares of the program's time."""
    shares = {x: share for x, share in shares.items() if not tuning.records.get(x.record).settled}
    for kernel in shares:  # that its first candidate leads is a result too
        tuning.records.put(kernel.record, tuning.records.get(kernel.record))
    climbs = {kernel: _climb(kernel, hardware, tuning) for kernel in shares}
    rounds = {kernel: len(tuning.records.get(kernel.record).trials) / BATCH for kernel in shares}
    while climbs:
        kernel = max(climbs, key=lambda kernel: shares[kernel] / (1 + rounds[kernel]))
        rounds[kernel] += 1
        if not next(climbs[kernel], False):
            del climbs[kernel]
        if time.monotonic() >= deadline:
            break


def label(schedule: Schedule) -> str:
    return digest(str(schedule.steps))[:16]


def _climb(kernel: Kernel, hardware: Hardware, tuning: Tuning) -> Iterator[bool]:
    record = tuning.records.get(kernel.record)
    best = propose(kernel, hardware, record.choices)
    while batch := _challengers(best, record):
        field = [best, *batch]
        seconds = tuning.bench.measure([x.schedule for x in field])
        timed = {
            label(x.schedule): Trial(x.choices, t if t < math.inf else None, time.time())
            for x, t in zip(field, seconds, strict=True)
        }
        record = replace(record, trials={**record.trials, **timed})
        ranked = sorted(zip(seconds, range(len(field)), strict=True))
        if finalists := [field[n] for t, n in ranked[:2] if t < seconds[0] * MARGIN]:
            incumbent, *again = tuning.bench.measure([x.schedule for x in (best, *finalists)])
            if min(again) < incumbent * MARGIN:
                best = finalists[again.index(min(again))]
                record = replace(record, choices=best.choices, steps=best.schedule.steps)
        tuning.records.put(kernel.record, record)
        tuning.report(len(batch))
        if min(seconds) == math.inf:
            return
        yield True


def _challengers(best: Candidate, record: Record) -> list[Candidate]:
    """Untried neighbours: each decision's next-best option first, so that a round covers many."""
    changes = [
        (rank, {name: option})
        for name, options in best.space.items()
        for rank, option in enumerate(x for x in options if x != best.choices[name])
    ]
    singles = [change for _, change in sorted(changes, key=lambda x: x[0])]
    rng = random.Random(label(best.schedule))
    pairs = [rng.choice(singles) | rng.choice(singles) for _ in range(PAIRS if singles else 0)]
    found: dict[str, Candidate] = {}
    for change in singles + pairs:
        candidate = propose(
            best.schedule.kernel, best.schedule.hardware, {**best.choices, **change}
        )
        if (name := label(candidate.schedule)) not in (*record.trials, label(best.schedule)):
            found[name] = candidate
        if len(found) == BATCH:
            break
    return list(found.values())
