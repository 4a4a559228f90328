"""Keeps the cache within its limit, by removing what was used longest ago.

Compiled code and repacked weights each have a share, so that one large model doesn't displace every
kernel. Tuning records are never removed. A process that uses a removed file is unharmed: it has its
weights mapped, and its code in memory.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from snell.store.cache import CODE, LEDGER, LEDGER_UNIT, PARTIAL, WEIGHTS, Cache, ledger_units

CODE_SHARE = 1 / 32  # of the limit
REFILL = 3 / 4  # of its share, that code is cut down to: a survey of every file is then rare
ABANDONED = 24 * 3600  # seconds, after which nobody is still writing a partial file


class _Item(NamedTuple):
    last_used: float
    nbytes: int
    paths: tuple[Path, ...]


def tidy(cache: Cache) -> None:
    with contextlib.suppress(OSError):  # the folder is read-only, or another process was quicker
        room_for_weights(cache, 0)
        _trim_code(cache)


def room_for_weights(cache: Cache, nbytes: int) -> bool:
    """Removes the weights whose files are gone, and then others, until so many more bytes fit."""
    room = cache.limit * (1 - CODE_SHARE) - nbytes
    if room < 0:
        return False
    _remove_abandoned(cache, WEIGHTS)
    return _trim(_live_weights(cache), room) <= room


def _live_weights(cache: Cache) -> Iterator[_Item]:
    for path in cache.files(WEIGHTS, r"[0-9a-f]{32}\.json"):
        entry = cache.peek(path)
        if not isinstance(entry, dict):  # it isn't ours, or is a newer snell's
            continue
        weights = path.with_suffix(".bin")
        if not _has_its_files(entry) and _removed((weights, path)):
            continue
        with contextlib.suppress(FileNotFoundError):
            yield _Item(path.stat().st_mtime, weights.stat().st_size, (weights, path))


def _has_its_files(entry: dict[str, Any]) -> bool:
    for path, (size, modified, *_) in entry.get("files", {}).items():
        try:
            status = Path(path).stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # it may be there, for another user
            continue
        if (status.st_size, status.st_mtime_ns) != (size, modified):
            return False
    return "files" in entry


def _trim_code(cache: Cache) -> None:
    share, ledger = cache.limit * CODE_SHARE, cache.folder / LEDGER
    with contextlib.suppress(FileNotFoundError):
        if ledger.stat().st_size * LEDGER_UNIT <= share:
            return
    ledger.write_bytes(b"")  # first, so that it counts what others write meanwhile
    items = []
    for folder, pattern in CODE.items():
        _remove_abandoned(cache, folder)
        for path in cache.files(folder, pattern):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                last_used = max(status.st_atime, status.st_mtime)
                items.append(_Item(last_used, ledger_units(status.st_size) * LEDGER_UNIT, (path,)))
    cache.account(_trim(items, share * REFILL))


def _trim(items: Iterable[_Item], room: float) -> int:
    """Gives the bytes that are left."""
    oldest_first = sorted(items)
    total = sum(item.nbytes for item in oldest_first)
    for item in oldest_first:
        if total > room and _removed(item.paths):
            total -= item.nbytes
    return total


def _remove_abandoned(cache: Cache, folder: str) -> None:
    for path in cache.files(folder, PARTIAL):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > ABANDONED:
                path.unlink()


def _removed(paths: Iterable[Path]) -> bool:
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError:  # Windows keeps a file that is mapped
        return False
    return True
