"""What is kept on disk between runs: compiled kernels and tuning records.

Entries are written whole or not at all, so processes can share a cache. One that fails its checksum
is a miss. Where the folder can't be written, entries last as long as the process.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import pickle
import shutil
import tempfile
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from snell.compiler.search import Record, Trial
from snell.compiler.terms import digest

FORMAT = 1


@functools.cache
def _spare_folder() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="snell-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None)
    return folder


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _places(self, name: str) -> list[Path]:
        """What couldn't go to the folder is newer than anything that is there."""
        spare = [self._spare(name)] if _spare_folder.cache_info().currsize else []
        return [*spare, self.folder / name]

    def _spare(self, name: str) -> Path:
        return _spare_folder() / digest(str(self.folder)) / name

    def _write(self, name: str, data: bytes) -> Path:
        try:
            return _write_whole(self.folder / name, data)
        except OSError:
            return _write_whole(self._spare(name), data)

    def get(self, name: str) -> Any:
        for path in self._places(f"{name}.json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                entry = json.loads(path.read_bytes())
                if entry["format"] == FORMAT and entry["checksum"] == digest(
                    json.dumps(entry["value"])
                ):
                    return entry["value"]
        return None

    def put(self, name: str, value: object) -> None:
        entry = {"format": FORMAT, "checksum": digest(json.dumps(value)), "value": value}
        self._write(f"{name}.json", json.dumps(entry).encode())

    def get_blob(self, checksum: str | None) -> Path | None:
        for path in self._places(f"blobs/{checksum}.bin") if checksum else ():
            with contextlib.suppress(OSError):
                if hashlib.sha256(path.read_bytes()).hexdigest() == checksum:
                    return path
        return None

    def put_blob(self, data: bytes) -> Path:
        """Blobs are named by their checksums, which is the stem of the path."""
        checksum = hashlib.sha256(data).hexdigest()
        return self.get_blob(checksum) or self._write(f"blobs/{checksum}.bin", data)

    def get_object(self, name: str) -> Any:
        """The cache holds machine code, so a pickle asks for no more trust than it already has."""
        path = self.get_blob(self.get(name))
        return pickle.loads(path.read_bytes()) if path else None

    def put_object(self, name: str, value: object) -> None:
        self.put(name, self.put_blob(pickle.dumps(value)).stem)


def _write_whole(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(data)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Records:
    """Tuning records for one kind of machine. They are data: decisions, steps and times."""

    def __init__(self, cache: Cache, machine: str, compiler: str) -> None:
        self.cache, self.machine, self.compiler = cache, machine, compiler

    def get(self, key: str) -> Record:
        stored = self.cache.get(f"records/{self.machine}/{key}")
        if stored is None:
            return Record()
        steps = None if stored["steps"] is None else tuple(map(tuple, stored["steps"]))
        # Another compiler's winner is still a good start, but its times say nothing.
        return Record(
            stored["choices"],
            steps,
            {label: Trial(**x) for label, x in stored["trials"].items()}
            if stored["compiler"] == self.compiler
            else {},
            stored["settled"],
        )

    def put(self, key: str, record: Record) -> None:
        trials = {**self.get(key).trials, **record.trials}  # another process may be searching too
        stored = {
            "compiler": self.compiler,
            "choices": record.choices,
            "steps": record.steps,
            "trials": {label: asdict(x) for label, x in trials.items()},
            "settled": record.settled,
        }
        self.cache.put(f"records/{self.machine}/{key}", stored)
