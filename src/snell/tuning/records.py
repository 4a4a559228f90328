"""Tuning records in the cache: this machine's own, or else the nearest machine's as a start."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from snell.compiler.search.records import Record, Trial
from snell.store.cache import Cache
from snell.store.validation import fields
from snell.tuning import validation
from snell.tuning.machine import Machine


@dataclass(frozen=True)
class Stored:
    """A record as its file has it. Trials are many, and are parsed only for those who ask."""

    compiler: str = ""  # that made the trials
    choices: dict[str, str] = field(default_factory=dict)
    steps: tuple[validation.Step, ...] | None = None
    trials: dict[str, Any] = field(default_factory=dict)
    settled: bool = False


Winners = dict[Machine, dict[str, Stored]]


class Shelf:
    """Every machine's records."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    def machines(self) -> list[Machine]:
        return sorted(filter(None, map(Machine.parse, self.cache.names("records"))))

    def keys(self, machine: Machine) -> list[str]:
        files = (x for x in self.cache.names(f"records/{machine}") if x.endswith(".json"))
        return sorted(filter(validation.KEY.fullmatch, (x.removesuffix(".json") for x in files)))

    def read(self, machine: Machine, key: str) -> Stored | None:
        """None for a record that is missing, damaged or of a newer format."""
        if (value := self.cache.get(_name(machine, key))) is None:
            return None
        try:
            compiler, choices, steps, trials, settled = fields(
                value, "compiler", "choices", "steps", "trials", "settled"
            )
            stored = Stored(
                compiler, validation.choices(choices), validation.steps(steps), trials, settled
            )
        except ValueError:
            return None
        return (
            stored if (type(compiler), type(trials), type(settled)) == (str, dict, bool) else None
        )

    def is_newer(self, machine: Machine, key: str) -> bool:
        return self.cache.is_newer(_name(machine, key))

    def write(self, machine: Machine, key: str, stored: Stored) -> None:
        self.cache.put(_name(machine, key), vars(stored))


class Overlay(Shelf):
    """The cache's records, seen through a saved program's winners, which never enter the cache."""

    def __init__(self, cache: Cache, winners: Winners) -> None:
        super().__init__(cache)
        self.winners = winners

    def machines(self) -> list[Machine]:
        return sorted({*super().machines(), *self.winners})

    def keys(self, machine: Machine) -> list[str]:
        return sorted({*super().keys(machine), *self.winners.get(machine, ())})

    def read(self, machine: Machine, key: str) -> Stored | None:
        return self.winners.get(machine, {}).get(key) or super().read(machine, key)


def _name(machine: Machine, key: str) -> str:
    return f"records/{machine}/{key}"


class Records:
    """What the compiler sees of the records, on one machine."""

    def __init__(self, cache: Cache, machine: Machine, compiler: str) -> None:
        self.shelf, self.machine, self.compiler = Shelf(cache), machine, compiler
        self._sources: dict[str, tuple[Machine, str, Stored]] = {}  # of the last answer for a key

    def get(self, key: str) -> Record:
        stored = self.own(key)
        return replace(_best(stored), trials=self._trials(stored)) if stored else self._borrow(key)

    def best(self, key: str) -> Record:
        """As `get`, without the trials, which only a search needs."""
        stored = self.own(key)
        return _best(stored) if stored else self._borrow(key)

    def own(self, key: str) -> Stored | None:
        if stored := self.shelf.read(self.machine, key):
            self._remember(key, self.machine, key, stored)
        return stored

    def put(self, key: str, record: Record) -> None:
        before = self.own(key) or Stored()  # another process may be searching, or importing
        if before.settled and not record.settled:
            record = replace(record, choices=before.choices, settled=True)
        trials = {
            label: asdict(x) for label, x in {**self._trials(before), **record.trials}.items()
        }
        stored = Stored(self.compiler, dict(record.choices), None, trials, record.settled)
        self.shelf.write(self.machine, key, stored)
        self._remember(key, self.machine, key, stored)

    def used(self, keys: Iterable[str]) -> Winners:
        """The winners that were last given for these keys, each under the machine that had it."""
        winners: Winners = {}
        for machine, key, stored in filter(None, map(self._sources.get, keys)):
            winners.setdefault(machine, {})[key] = stored
        return winners

    def _remember(self, asked: str, machine: Machine, key: str, stored: Stored) -> None:
        self._sources[asked] = machine, key, replace(stored, trials={})

    def elsewhere(self, key: str) -> list[tuple[Machine, str]]:
        """Where other machines keep their records of the same computation, the nearest first."""
        return sorted(
            self._index.get(_computation(key), ()),
            key=lambda x: (self.machine.distance(x[0]), x[1] != key, x),
        )

    @cached_property
    def _index(self) -> dict[str, list[tuple[Machine, str]]]:
        found = defaultdict(list)
        for machine in self.shelf.machines():
            is_kin = machine != self.machine and machine.kind == self.machine.kind
            for key in self.shelf.keys(machine) if is_kin else ():
                found[_computation(key)].append((machine, key))
        return found

    def _borrow(self, key: str) -> Record:
        """Steps are written for one vector width and layout, but decisions carry over."""
        for machine, other in self.elsewhere(key):
            stored = self.shelf.read(machine, other)
            if stored and (stored.choices or stored.trials or stored.settled):
                self._remember(key, machine, other, stored)
                return Record(stored.choices)
        return Record()

    def _trials(self, stored: Stored) -> dict[str, Trial]:
        """Another compiler's winner is still a good start, but its times say nothing."""
        trials = {}
        for label, value in stored.trials.items() if stored.compiler == self.compiler else ():
            with contextlib.suppress(ValueError):
                trials[label] = validation.trial(value)
        return trials


def _best(stored: Stored) -> Record:
    return Record(stored.choices, settled=stored.settled)


def _computation(key: str) -> str:
    """The part of a key that doesn't depend on layouts, and so not on the hardware."""
    return key.partition("-")[0]
