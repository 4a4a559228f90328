"""What is kept on disk between runs: compiled kernels and tuning records.

Entries are written whole or not at all, so processes can share a cache. One that fails its checksum
is a miss. Where the folder can't be written, or holds the entry in a newer format, what is put
lasts as long as the process.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import pickle
import re
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from snell.errors import CacheWarning
from snell.ir.digest import digest
from snell.store import open_files
from snell.store.blob import Blob

FORMAT = 1  # of an entry, unless its owner passes a `version` of its own
PARTIAL = r"\.[0-9a-f]{32}"  # the name of a file while it is being written
DEFAULT_LIMIT = 32 << 30  # bytes

ENTRY = r"[0-9a-f]{32}\.json"
WEIGHTS = "weights"  # the folder
# The folders of compiled code, and the names that snell gives the files in each.
CODE = dict.fromkeys(["kernels", "programs", "outlines"], ENTRY) | {"blobs": r"[0-9a-f]{64}\.bin"}
# This file grows by a byte for each unit of code that is written, so one `stat` tells the total.
LEDGER = "snell-ledger"
LEDGER_UNIT = 4096  # bytes


def ledger_units(nbytes: int) -> int:
    return -(-nbytes // LEDGER_UNIT)


@functools.cache
def _spare_folder() -> Path:
    """Takes what can't go to a cache's own folder, until this process ends."""
    folder, owner = Path(tempfile.mkdtemp(prefix="snell-")), os.getpid()

    def remove() -> None:
        if os.getpid() == owner:  # and not a fork of it
            shutil.rmtree(folder, ignore_errors=True)

    atexit.register(remove)
    return folder


class Entry(NamedTuple):
    version: int  # of its format
    value: Any  # None if the format is newer than its reader's


class Cache:
    def __init__(self, folder: Path, must_last: bool = False, limit: int = DEFAULT_LIMIT) -> None:
        """With `must_last`, a folder that can't be written raises OSError."""
        self.folder, self.must_last, self.limit = folder, must_last, limit
        self._warned: set[Path] = set()

    def _places(self, name: str) -> list[Path]:
        """What couldn't go to the folder is newer than anything that is there."""
        spare = [self._spare(name)] if _spare_folder.cache_info().currsize else []
        return [*spare, self.folder / name]

    def _spare(self, name: str) -> Path:
        return _spare_folder() / digest(str(self.folder)) / name

    def _write(self, name: str, data: bytes) -> Path:
        try:
            path = write_whole(self.folder / name, data)
        except OSError:
            if self.must_last:
                raise
            return write_whole(self._spare(name), data)
        if path.parent.name in CODE:
            self.account(len(data))
        return path

    def account(self, nbytes: int) -> None:
        """Enter code in the ledger. Only a survey of all the code starts one."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.folder / LEDGER, os.O_WRONLY | os.O_APPEND)
            with os.fdopen(descriptor, "ab") as ledger:
                ledger.write(bytes(ledger_units(nbytes)))

    def _read(self, path: Path, version: int) -> Entry | None:
        """None unless the entry is whole, or has a format newer than `version`."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            entry = json.loads(path.read_bytes())
            if type(entry["format"]) is not int or entry["format"] < 1:
                return None
            if entry["format"] > version:
                return Entry(entry["format"], None)
            if entry["checksum"] == digest(json.dumps(entry["value"])):
                return Entry(entry["format"], entry["value"])
        return None

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self.folder / folder)  # noqa: PTH208 - thousands of paths are slow
        except OSError:
            return []

    def files(self, folder: str, pattern: str) -> list[Path]:
        matches = filter(re.compile(pattern).fullmatch, self.names(folder))
        return [self.folder / folder / name for name in matches]

    def peek(self, path: Path) -> Any:
        """An entry's value, if it is whole and of this format."""
        entry = self._read(path, FORMAT)
        return entry.value if entry else None

    def is_newer(self, name: str, version: int = FORMAT) -> bool:
        path = self.folder / f"{name}.json"
        entry = self._read(path, version)
        newer = entry is not None and entry.version > version
        if newer:
            self._warn(path)
        return newer

    def _warn(self, path: Path) -> None:
        if path not in self._warned:
            self._warned.add(path)
            message = f"{path} is in a newer snell's format, so it is neither used nor changed"
            warnings.warn(message, CacheWarning, stacklevel=1)

    def get(self, name: str) -> Any:
        entry = self.get_entry(name, FORMAT)
        return entry.value if entry else None

    def get_entry(self, name: str, version: int) -> Entry | None:
        """One whose format is `version` or older."""
        for path in self._places(f"{name}.json"):
            entry = self._read(path, version)
            if entry and entry.version > version:
                self._warn(path)
            elif entry:
                return entry
        return None

    def put(self, name: str, value: object, version: int = FORMAT) -> None:
        entry = {"format": version, "checksum": digest(json.dumps(value)), "value": value}
        if self.is_newer(name, version):
            write_whole(self._spare(f"{name}.json"), json.dumps(entry).encode())
        else:
            self._write(f"{name}.json", json.dumps(entry).encode())

    def get_blob(self, checksum: str | None) -> Blob | None:
        if not checksum:
            return None
        for path in self._places(f"blobs/{checksum}.bin"):
            with contextlib.suppress(OSError):
                data = path.read_bytes()
                if hashlib.sha256(data).hexdigest() == checksum:
                    return Blob(checksum, data, path)
        return None

    def put_blob(self, data: bytes) -> Blob:
        checksum = hashlib.sha256(data).hexdigest()
        found = self.get_blob(checksum)
        return found or Blob(checksum, data, self._write(f"blobs/{checksum}.bin", data))

    def get_object(self, name: str) -> Any:
        """The cache holds machine code, so a pickle asks for no more trust than it already has."""
        blob = self.get_blob(self.get(name))
        return pickle.loads(blob.data) if blob else None

    def put_object(self, name: str, value: object) -> None:
        self.put(name, self.put_blob(pickle.dumps(value)).checksum)


def write_whole(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(data)
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` unless something is raised."""
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        yield partial
        open_files.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
