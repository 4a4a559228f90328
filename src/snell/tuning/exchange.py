"""The file that carries tuned winners from one cache to another.

It is JSON, and holds decisions and steps but no code. All of it is checked before any is stored.
"""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from snell.errors import CacheError
from snell.ir.digest import digest
from snell.store.cache import Cache, write_whole
from snell.store.validation import expect, fields
from snell.tuning import validation
from snell.tuning.machine import Machine
from snell.tuning.records import Shelf, Stored, Winners

KIND = "snell tuning records"
FORMAT = 1
LARGEST_FILE = 64 << 20  # bytes: some tens of thousands of records
OUTCOMES = "added", "replaced", "unchanged", "kept", "newer"


def export_records(folder: Path, path: Path) -> dict[Machine, dict[str, int]]:
    """Write every machine's winners, and count them, with those that were never timed."""
    shelf = Shelf(Cache(folder))
    found = {x: {key: shelf.read(x, key) for key in shelf.keys(x)} for x in shelf.machines()}
    winners = {
        machine: {key: x for key, x in records.items() if x}
        for machine, records in found.items()
        if any(records.values())
    }
    if not winners:
        raise CacheError(f"{folder} has no tuning records to export; `snell tune` makes them")
    if len(data := _encode(winners)) > LARGEST_FILE:
        raise CacheError(f"the records in {folder} take over {LARGEST_FILE >> 20} MiB as a file")
    try:
        if path.exists() and not path.is_file():
            raise CacheError(f"{path} can't be written: it isn't a regular file")
        write_whole(path.resolve(), data)
    except OSError as error:
        raise CacheError(f"{path} can't be written: {error.strerror}") from None
    return {
        machine: {
            "records": len(records),
            "untimed": sum(not (x.trials or x.settled) for x in records.values()),
            "unreadable": len(found.get(machine, ())) - len(records),
        }
        for machine, records in winners.items()
    }


def import_records(
    folder: Path, path: Path, keep_local: bool = False
) -> dict[Machine, dict[str, int]]:
    """Store a file's winners as settled, and count what became of them. Local trials stay."""
    winners, shelf = read(path), Shelf(Cache(folder, must_last=True))
    counts = {}
    try:
        for machine, records in winners.items():
            done = Counter(_store(shelf, machine, *x, keep_local) for x in records.items())
            counts[machine] = {outcome: done[outcome] for outcome in OUTCOMES}
    except OSError as error:
        raise CacheError(f"the cache {folder} can't be written: {error.strerror}") from None
    return counts


def _store(shelf: Shelf, machine: Machine, key: str, new: Stored, keep_local: bool) -> str:
    if shelf.is_newer(machine, key):
        return "newer"
    if (old := shelf.read(machine, key)) is None:
        shelf.write(machine, key, new)
        return "added"
    if keep_local and old.trials and not old.settled:
        return "kept"
    shelf.write(machine, key, replace(new, compiler=old.compiler, trials=old.trials))
    return "unchanged" if (old.choices, old.steps) == (new.choices, new.steps) else "replaced"


def read(path: Path) -> Winners:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise CacheError(f"{path} can't be read: {error.strerror}") from None
    try:
        return _decode(data)
    except RecursionError:
        cause = "it is nested too deeply"
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = f"it is damaged, cut short or not JSON ({error})"
    except ValueError as error:
        cause = str(error)
    raise CacheError(f"{path} wasn't imported: {cause}")


def winners_to_json(winners: Winners) -> dict[str, Any]:
    return {
        str(machine): {key: {"choices": x.choices, "steps": x.steps} for key, x in records.items()}
        for machine, records in winners.items()
    }


def _encode(winners: Winners) -> bytes:
    machines = winners_to_json(winners)
    whole = {"kind": KIND, "format": FORMAT, "checksum": _checksum(machines), "machines": machines}
    return f"{json.dumps(whole)}\n".encode()


def _decode(data: bytes) -> Winners:
    if len(data) > LARGEST_FILE:
        raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MiB")
    whole = json.loads(data)
    if not isinstance(whole, dict) or whole.get("kind") != KIND:
        raise ValueError("it isn't a file from `snell cache export`")
    version = whole.get("format")
    expect(type(version) is int and 0 < version < 1 << 16, "a format's number", version)
    if version != FORMAT:
        raise ValueError(f"it has format {version}, and this snell reads {FORMAT}; upgrade snell")
    *_, checksum, machines = fields(whole, "kind", "format", "checksum", "machines")
    if checksum != _checksum(machines):
        raise ValueError("it is damaged or was edited, as its checksum doesn't match")
    return winners_from_json(machines)


def winners_from_json(machines: Any) -> Winners:
    """They come out settled. Raises ValueError with the cause."""
    expect(isinstance(machines, dict), "an object of machines", machines)
    winners: Winners = {}
    for name, records in machines.items():
        expect(machine := Machine.parse(name), "a machine's name", name)
        expect(isinstance(records, dict), f"an object of records for {name}", records)
        assert machine
        winners[machine] = {key: _winner(key, x) for key, x in records.items()}
    return winners


def _winner(key: str, value: Any) -> Stored:
    expect(validation.KEY.fullmatch(key), "a record's key", key)
    try:
        choices, steps = fields(value, "choices", "steps")
        return Stored(
            choices=validation.choices(choices), steps=validation.steps(steps), settled=True
        )
    except ValueError as error:
        raise ValueError(f"in record {key}, {error}") from None


def _checksum(machines: object) -> str:
    """Of the data and not the bytes, so that an editor or a checkout may lay them out anew."""
    return digest(json.dumps(machines, sort_keys=True))
