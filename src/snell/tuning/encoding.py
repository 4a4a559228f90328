"""Tuning records as JSON: in the cache, in an exported file and in a saved program.

The last two hold only winners, which are records without their trials. Anyone may have written
what is read, so each `from_json` checks it, and raises ValueError with the cause. Its `version` is
the format of the file that the JSON came from.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

from snell.compiler.decisions import Choices
from snell.compiler.search.records import Record, Trial
from snell.store.validation import expect, fields
from snell.tuning.machine import Machine

KEY = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16})?")  # a plan's, or a kernel's
MOST_CHOICES = 4096
LONGEST_CHOICE = 512  # characters

# A decision is named "WHAT of AXES". Format 2 changed these four, which only a CPU's kernels have.
RENAMED_IN_FORMAT_2 = {
    "stretch": "cache block",
    "lanes": "vector axis",
    "steps in a block": "steps in a chunk",
    "rows in a block": "rows in a chunk",
}

Winners = dict[Machine, dict[str, Record]]


def record_to_json(record: Record, compiler: str) -> dict[str, Any]:
    """`compiler` is the one that made the trials."""
    return {
        "compiler": compiler,
        "choices": dict(record.choices),
        "trials": {label: asdict(trial) for label, trial in record.trials.items()},
        "settled": record.settled,
    }


def record_from_json(value: Any, version: int) -> tuple[Record, str]:
    """The record, and the compiler that made its trials."""
    names = "compiler", "choices", "trials", "settled"
    compiler, choices, trials, settled = _fields(value, version, *names)
    expect(isinstance(compiler, str), "a compiler's name", compiler)
    expect(isinstance(trials, dict), "an object of trials", trials)
    expect(isinstance(settled, bool), "true or false", settled)
    return Record(_choices(choices, version), _LazyTrials(trials, version), settled), compiler


def winners_to_json(winners: Winners) -> dict[str, Any]:
    return {
        str(machine): {key: {"choices": dict(x.choices)} for key, x in records.items()}
        for machine, records in winners.items()
    }


def winners_from_json(machines: Any, version: int) -> Winners:
    """They come out settled."""
    expect(isinstance(machines, dict), "an object of machines", machines)
    winners: Winners = {}
    for name, records in machines.items():
        machine = Machine.parse(name)
        expect(machine, "a machine's name", name)
        expect(isinstance(records, dict), f"an object of records for {name}", records)
        assert machine
        winners[machine] = {key: _winner(key, x, version) for key, x in records.items()}
    return winners


def _winner(key: str, value: Any, version: int) -> Record:
    expect(KEY.fullmatch(key), "a record's key", key)
    try:
        (choices,) = _fields(value, version, "choices")
        return Record(_choices(choices, version), settled=True)
    except ValueError as error:
        raise ValueError(f"in record {key}, {error}") from None


def _fields(value: Any, version: int, *names: str) -> list[Any]:
    """Format 1 also had the winner's steps, which its choices give again."""
    if version == 1:
        return fields(value, *names, "steps")[:-1]
    return fields(value, *names)


def _choices(value: Any, version: int) -> Choices:
    fits = isinstance(value, dict) and len(value) <= MOST_CHOICES
    expect(fits, f"an object of at most {MOST_CHOICES} choices", value)
    choices = {_renamed(name) if version == 1 else name: option for name, option in value.items()}
    for text in (*choices, *choices.values()):
        is_plain = isinstance(text, str) and len(text) <= LONGEST_CHOICE and text.isprintable()
        expect(is_plain, "a short line of text in a choice", text)
    return choices


def _renamed(decision: str) -> str:
    what, of, axes = decision.partition(" of ")
    return RENAMED_IN_FORMAT_2.get(what, what) + of + axes


def _trial(value: Any, version: int) -> Trial:
    choices, seconds, at, features = fields(value, "choices", "seconds", "at", "features")
    expect(isinstance(features, list), "a list of features", features)
    numbers = [at, *features] if seconds is None else [at, seconds, *features]
    for number in numbers:
        is_finite = type(number) in (int, float) and abs(number) < 1e300
        expect(is_finite, "a finite number in a trial", number)
    expect(seconds is None or seconds >= 0, "a time", seconds)
    return Trial(_choices(choices, version), seconds, at, tuple(features))


class _LazyTrials(Mapping[str, Trial]):
    """Trials are many, and a warm start needs none, so they are parsed when first looked at."""

    def __init__(self, encoded: Mapping[str, Any], version: int) -> None:
        self._encoded, self._version = encoded, version

    @cached_property
    def _parsed(self) -> dict[str, Trial]:
        trials = {}
        for label, value in self._encoded.items():
            with contextlib.suppress(ValueError):  # a damaged trial is only timed again
                trials[label] = _trial(value, self._version)
        return trials

    def __getitem__(self, label: str) -> Trial:
        return self._parsed[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parsed)

    def __len__(self) -> int:
        return len(self._parsed)

    def __bool__(self) -> bool:
        return bool(self._encoded)
