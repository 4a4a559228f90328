"""Takes stock of the cache, and empties it. Only files with the names that snell gives are seen."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from snell.errors import CacheError
from snell.store.cache import CODE, ENTRY, LEDGER, PARTIAL, WEIGHTS, Cache
from snell.tuning import encoding
from snell.tuning.machine import Machine
from snell.tuning.records import Database

_COMPILED = (
    CODE
    | dict.fromkeys(["rooflines", "listings", "shapes"], ENTRY)
    | {WEIGHTS: r"[0-9a-f]{32}\.(json|bin)"}
)
_RECORD = rf"{encoding.KEY.pattern}\.json"


def records(folder: Path) -> dict[Machine, dict[str, int]]:
    database, counts = Database(Cache(folder)), {}
    for machine in database.machines():
        found = [database.read(machine, key) for key in database.keys(machine)]
        good = [x for x in found if x]
        counts[machine] = {
            "records": len(good),
            "tuned": sum(bool(x.trials) for x in good),
            "imported": sum(x.settled for x in good),
            "unreadable": len(found) - len(good),
            "bytes": _bytes(_files(folder, f"records/{machine}", _RECORD)),
        }
    return counts


def compiled(folder: Path) -> dict[str, int]:
    files = {name: _files(folder, name, pattern) for name, pattern in _COMPILED.items()}
    return {
        "kernels": len(files["kernels"]),
        "programs": len(files["programs"]),
        "weight_bytes": _bytes(files.pop(WEIGHTS)),
        "bytes": sum(map(_bytes, files.values())),
    }


def clear(folder: Path, keep_records: bool = False) -> dict[str, int]:
    """Remove snell's files, and the folders that this leaves empty. Count what went."""
    database = Database(Cache(folder))
    machines = [] if keep_records else database.machines()
    counts = {"records": sum(len(database.keys(x)) for x in machines), "files": 0, "bytes": 0}
    patterns = _COMPILED | {f"records/{machine}": _RECORD for machine in machines}
    for name, pattern in patterns.items():
        files = _files(folder, name, pattern)
        counts["files"] += len(files)
        counts["bytes"] += _bytes(files)
        for path in files:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise CacheError(f"{path} can't be removed: {error.strerror}") from None
    with contextlib.suppress(OSError):
        (folder / LEDGER).unlink()
    for name in (*patterns, "records"):
        with contextlib.suppress(OSError):  # it holds something else
            (folder / name).rmdir()
    return counts


def reopen(folder: Path) -> int:
    """Let the search change imported records, starting from their winners. Count them."""
    database, count = Database(Cache(folder, must_last=True)), 0
    for machine in database.machines():
        for key in database.keys(machine):
            record = database.read(machine, key)
            if record and record.settled:
                database.set_winner(machine, key, replace(record, settled=False))
                count += 1
    return count


def _files(folder: Path, name: str, pattern: str) -> list[Path]:
    """With what a killed process left half written."""
    return [path for path in Cache(folder).files(name, f"{pattern}|{PARTIAL}") if path.is_file()]


def _bytes(files: Iterable[Path]) -> int:
    total = 0
    for path in files:
        with contextlib.suppress(FileNotFoundError):  # another process has just renamed it
            total += path.stat().st_size
    return total
