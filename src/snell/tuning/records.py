"""Tuning records in the cache: this machine's own, or else the nearest machine's as a start."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from snell.compiler.decisions import Choices
from snell.compiler.search.records import Record
from snell.errors import CacheWarning
from snell.store.cache import Cache
from snell.tuning import encoding
from snell.tuning.encoding import Winners
from snell.tuning.machine import Kinship, Machine

FORMAT = 2  # of a record's file. The cache's other entries have a number of their own.


class Address(NamedTuple):
    machine: Machine
    key: str


class Database:
    """Every machine's records.

    A saved program's `winners` come before the cache's records, and never enter the cache.
    """

    def __init__(self, cache: Cache, winners: Winners | None = None) -> None:
        self.cache, self.winners = cache, winners or {}

    def machines(self) -> list[Machine]:
        cached = filter(None, map(Machine.parse, self.cache.names("records")))
        return sorted({*cached, *self.winners})

    def keys(self, machine: Machine) -> list[str]:
        files = (x for x in self.cache.names(f"records/{machine}") if x.endswith(".json"))
        cached = filter(encoding.KEY.fullmatch, (x.removesuffix(".json") for x in files))
        return sorted({*cached, *self.winners.get(machine, ())})

    def read(self, machine: Machine, key: str, compiler: str | None = None) -> Record | None:
        """None for a record that is missing, damaged or of a newer format.

        Given a `compiler`, it leaves out the trials of any other, whose times say nothing.
        """
        if key in self.winners.get(machine, ()):
            return self.winners[machine][key]
        record, timed_by = self._cached(machine, key)
        if record and compiler not in (None, timed_by):
            return replace(record, trials={})
        return record

    def is_newer(self, machine: Machine, key: str) -> bool:
        return self.cache.is_newer(_name(machine, key), FORMAT)

    def write(self, machine: Machine, key: str, record: Record, compiler: str) -> None:
        self.cache.put(_name(machine, key), encoding.record_to_json(record, compiler), FORMAT)

    def set_winner(self, machine: Machine, key: str, winner: Record) -> None:
        """The trials that the cache has stay as they are."""
        before, timed_by = self._cached(machine, key)
        self.write(machine, key, replace(winner, trials=before.trials if before else {}), timed_by)

    def _cached(self, machine: Machine, key: str) -> tuple[Record | None, str]:
        """With the compiler that made its trials."""
        entry = self.cache.get_entry(_name(machine, key), FORMAT)
        if entry is None:
            return None, ""
        try:
            return encoding.record_from_json(entry.value, entry.version)
        except ValueError:
            return None, ""


def _name(machine: Machine, key: str) -> str:
    return f"records/{machine}/{key}"


class Records:
    """What the compiler sees of the records, on one machine."""

    def __init__(
        self, cache: Cache, machine: Machine, compiler: str, kinship: Kinship | None = None
    ) -> None:
        self.database, self.machine, self.compiler = Database(cache), machine, compiler
        self.kinship = kinship or Kinship()
        self._given: dict[str, tuple[Address, Record]] = {}  # the last winner for each key
        self._stale: dict[str, Choices] = {}  # by key

    def get(self, key: str) -> Record:
        return self.own(key) or self._borrow(key)

    def own(self, key: str) -> Record | None:
        record = self.database.read(self.machine, key, self.compiler)
        if record:
            self._remember(key, Address(self.machine, key), record)
        return record

    def put(self, key: str, record: Record) -> None:
        before = self.own(key) or Record()  # another process may be searching, or importing
        winner = before if before.settled and not record.settled else record
        merged = replace(winner, trials={**before.trials, **record.trials})
        self.database.write(self.machine, key, merged, self.compiler)
        self._remember(key, Address(self.machine, key), merged)

    def report_unfit(self, key: str) -> None:
        """This machine's own record is then stale. Borrowed choices aren't expected to fit."""
        own = self.own(key)
        if own is None:
            return
        if not self._stale:  # one warning speaks for the whole program
            warnings.warn(self._advice(key, own), CacheWarning, stacklevel=1)
        self._stale[key] = own.choices

    def is_stale(self, key: str) -> bool:
        """Whether its record was reported as unfit, and has not been replaced since."""
        own = self.own(key) if key in self._stale else None
        return own is not None and own.choices == self._stale[key]

    def _advice(self, key: str, record: Record) -> str:
        place = f"in {self.database.cache.folder}"
        remedy = "tune again (`snell tune`, or a budget)"
        if key in self.database.winners.get(self.machine, ()):
            place = "in the saved program"
            remedy = "compile its graph again with a budget, and save that"
        elif record.settled:
            remedy = f"run `snell cache reopen`, and then {remedy}"
        return (
            f"the tuning record {self.machine}/{key} {place} is stale: some of its choices don't "
            "apply with this version of snell and these settings, so the program may run slower "
            f"than it was tuned to. To replace it, {remedy}. `explain` shows any others"
        )

    def used(self, keys: Iterable[str]) -> Winners:
        """The winners that were last given for these keys, each under the machine that had it."""
        winners: Winners = {}
        for address, record in filter(None, map(self._given.get, keys)):
            winners.setdefault(address.machine, {})[address.key] = record
        return winners

    def _remember(self, key: str, source: Address, record: Record) -> None:
        self._given[key] = source, replace(record, trials={})

    def distance(self, other: Machine) -> tuple[float, ...]:
        return self.kinship.distance(self.machine, other)

    def elsewhere(self, key: str) -> list[Address]:
        """Where other machines keep their records of the same computation, the nearest first."""
        found = self._others.get(_computation(key), ())
        return sorted(found, key=lambda x: (self.distance(x.machine), x.key != key, x))

    @cached_property
    def _others(self) -> dict[str, list[Address]]:
        """The records of other machines of this kind, by their computation."""
        found = defaultdict(list)
        for machine in self.database.machines():
            if machine != self.machine and self.kinship.are_kin(machine, self.machine):
                for key in self.database.keys(machine):
                    found[_computation(key)].append(Address(machine, key))
        return found

    def _borrow(self, key: str) -> Record:
        """Another machine's choices are a good start, but its times say nothing here."""
        for address in self.elsewhere(key):
            record = self.database.read(*address)
            if record and (record.choices or record.trials or record.settled):
                self._remember(key, address, record)
                return Record(record.choices)
        return Record()


def _computation(key: str) -> str:
    """The part of a key that doesn't depend on layouts, and so not on the hardware."""
    return key.partition("-")[0]
