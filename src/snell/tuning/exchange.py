"""The file that carries tuned winners from one cache to another.

It is JSON, and holds choices but no code. All of it is checked before any is stored.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from snell.compiler.search.records import Record
from snell.errors import CacheError
from snell.ir.digest import digest
from snell.store.cache import Cache, write_whole
from snell.store.validation import expect, fields
from snell.tuning import encoding
from snell.tuning.encoding import Winners
from snell.tuning.machine import Machine
from snell.tuning.records import Database

KIND = "snell tuning records"
FORMAT = 2
LARGEST_FILE = 64 << 20  # bytes: some tens of thousands of records
OUTCOMES = "added", "replaced", "unchanged", "kept", "newer"


def export_records(folder: Path, path: Path) -> dict[Machine, dict[str, int]]:
    """Write every machine's winners, and count them, with those that were never timed."""
    database = Database(Cache(folder))
    keys = {machine: database.keys(machine) for machine in database.machines()}
    winners: Winners = {}
    for machine in keys:
        for key in keys[machine]:
            if record := database.read(machine, key):
                winners.setdefault(machine, {})[key] = record
    if not winners:
        raise CacheError(f"{folder} has no tuning records to export; `snell tune` makes them")
    data = _encode(winners)
    if len(data) > LARGEST_FILE:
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
            "unreadable": len(keys[machine]) - len(records),
        }
        for machine, records in winners.items()
    }


def import_records(
    folder: Path, path: Path, keep_local: bool = False
) -> dict[Machine, dict[str, int]]:
    """Store a file's winners as settled, and count what became of them. Local trials stay."""
    winners, database = read(path), Database(Cache(folder, must_last=True))
    counts = {}
    try:
        for machine, records in winners.items():
            done = Counter(
                _store(database, machine, key, winner, keep_local)
                for key, winner in records.items()
            )
            counts[machine] = {outcome: done[outcome] for outcome in OUTCOMES}
    except OSError as error:
        raise CacheError(f"the cache {folder} can't be written: {error.strerror}") from None
    return counts


def _store(database: Database, machine: Machine, key: str, new: Record, keep_local: bool) -> str:
    """Gives one of the OUTCOMES."""
    if database.is_newer(machine, key):
        return "newer"
    old = database.read(machine, key)
    if keep_local and old and old.trials and not old.settled:
        return "kept"
    database.set_winner(machine, key, new)
    if old is None:
        return "added"
    return "unchanged" if old.choices == new.choices else "replaced"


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


def _encode(winners: Winners) -> bytes:
    machines = encoding.winners_to_json(winners)
    whole = {"kind": KIND, "format": FORMAT, "checksum": _checksum(machines), "machines": machines}
    return f"{json.dumps(whole)}\n".encode()


def _decode(data: bytes) -> Winners:
    if len(data) > LARGEST_FILE:
        raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MiB")
    whole = json.loads(data)
    if not isinstance(whole, dict) or whole.get("kind") != KIND:
        raise ValueError("it isn't a file from `snell cache export`")
    version: Any = whole.get("format")
    expect(type(version) is int and 0 < version < 1 << 16, "a format's number", version)
    if version > FORMAT:
        raise ValueError(f"it has format {version}, and this snell reads {FORMAT}; upgrade snell")
    *_, checksum, machines = fields(whole, "kind", "format", "checksum", "machines")
    if checksum != _checksum(machines):
        raise ValueError("it is damaged or was edited, as its checksum doesn't match")
    return encoding.winners_from_json(machines, version)


def _checksum(machines: object) -> str:
    """Of the data and not the bytes, so that an editor or a checkout may lay them out anew."""
    return digest(json.dumps(machines, sort_keys=True))
