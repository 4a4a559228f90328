"""Benches that compile and run nothing, so that a search's course is the same on any machine."""

import math
import time

from snell.compiler.search.candidates import propose
from snell.tuning import heuristics
from snell.tuning.bench import Bench
from snell.tuning.experience import Experience
from snell.tuning.rounds import Tuning, search
from support.compiling import builder


class Scripted:
    """`clock` gives a schedule's seconds. After so many `rounds`, the user presses Ctrl-C."""

    def __init__(self, clock, rounds=math.inf, least=0):
        self.clock, self.rounds, self.least, self.seen = clock, rounds, least, []

    def screen(self, schedules, meanwhile):
        if len(self.seen) >= self.rounds:
            raise KeyboardInterrupt
        self.seen.append(schedules)
        meanwhile()
        return self.measure(schedules)

    def measure(self, schedules):
        return list(map(self.clock, schedules))

    def bound(self, kernel):
        return self.least

    def price(self, schedule):
        return 0

    def recall(self, schedule):
        pass

    def keep(self, schedule):
        pass


def anything_but_the_first(schedule):
    return 2.0 if schedule == propose(schedule.kernel, builder().scheduler).schedule else 1.0


def tuning(own, bench):
    return Tuning(own.scheduler, own.records, bench, Experience(own.records))


def finish(*subjects):
    search(subjects, time.monotonic() + 600)


def steady(monkeypatch, patience=60):
    """So that a slow machine searches as a fast one does."""
    settings = {"THINKING": math.inf, "LEAST_BATCH": 8, "MOST_BATCH": 8, "PATIENCE": patience}
    for name, value in settings.items():
        monkeypatch.setattr(heuristics, name, value)


def script(monkeypatch, clock, patience=8):
    """Every search in this process times by `clock`."""
    steady(monkeypatch, patience)
    scripted = Scripted(clock)
    for method in ("screen", "measure", "bound", "recall"):
        monkeypatch.setattr(Bench, method, getattr(scripted, method))
    return scripted
