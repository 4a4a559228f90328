"""Puts the trials in tuning records on one clock, which only runs while a search does."""

import itertools
from collections.abc import Iterable

from snell.compiler.search.records import Record
from snell.explain.findings import Attempt

IDLE = 30  # seconds with no trial, after which the next belongs to another search
PAUSE = 1  # seconds that stand for such a gap


class Clock:
    def __init__(self, records: Iterable[Record]) -> None:
        moments = [trial.at for record in records for trial in record.trials.values()]
        self.candidates = len(moments)
        self.seconds = 0.0
        self.resumed: list[float] = []  # where each search after the first begins
        self._elapsed = dict.fromkeys(sorted(moments), 0.0)
        for before, now in itertools.pairwise(list(self._elapsed)):
            if now - before > IDLE:
                self.seconds += PAUSE
                self.resumed.append(self.seconds)
            else:
                self.seconds += now - before
            self._elapsed[now] = self.seconds

    def attempts(self, record: Record) -> tuple[Attempt, ...]:
        return tuple(
            Attempt(self._elapsed[x.at], x.seconds, dict(x.choices), x.choices == record.choices)
            for x in record.trials.values()
        )
