"""Uploaded models on disk, which any number of servers may share. docs/serving.md has the format.

A model exists once its manifest does. That is written last, when all that it names is on the disk.
"""

import contextlib
import hashlib
import json
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from snell.serve.graphs.package import Declared, Deployment
from snell.serve.replies import RefusedError, log
from snell.store.cache import replacing

FORMAT = 1
_ID = re.compile("[0-9a-f]{32}")
OURS = ".snell-upload"  # an empty file, which says that a server wrote the others of its id


class UnreadableError(RefusedError):
    def __init__(self, path: Path, newer: int | None = None) -> None:
        cure = (
            f"has the newer format {newer}: upgrade snell"
            if newer
            else "is damaged: deploy it again"
        )
        super().__init__(503, f"{path.parent.name}/{path.name} in the store {cure}")
        self.is_newer = bool(newer)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, folder / "files"

    def _entry(self, kind: str, name: str) -> Path:
        key = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        return self.folder / kind / f"{key}.json"

    def lock(self, name: str, wait: bool = True) -> FileLock:
        """It holds among servers, and ends with the process that has it."""
        return FileLock(self.folder / f"{name}.lock", -1 if wait else 0, thread_local=False)

    def find(self, name: str) -> Deployment | None:
        return self._deployment(self._entry("models", name))

    def _deployment(self, path: Path) -> Deployment | None:
        if (stored := _read(path)) is None:
            return None
        try:
            if not _ID.fullmatch(stored["id"]):
                raise ValueError(stored["id"])
            program, tokenizer = self.paths(stored["id"])
            parts = program, tokenizer if stored["tokenizer"] else None
            declared = Declared(**stored["declared"])
            return Deployment(
                stored["name"], *parts, declared, stored["version"], stored["created"]
            )
        except (KeyError, TypeError, ValueError):
            raise UnreadableError(path) from None

    def paths(self, upload: str) -> tuple[Path, Path]:
        return self.files / f"{upload}.snell", self.files / f"{upload}.tokenizer.json"

    def _manifests(self) -> list[Path]:
        return sorted(self.folder.glob(f"models/{'[0-9a-f]' * 64}.json"))

    def all(self) -> list[Deployment]:
        found = []
        for path in self._manifests():
            try:
                found.append(self._deployment(path))
            except UnreadableError as error:  # the other models still work
                log.warning("%s", error)
        return sorted(filter(None, found), key=lambda x: x.name)

    @contextlib.contextmanager
    def receiving(self) -> Iterator[str]:
        """The id of an upload, whose files are removed unless it is committed."""
        self.files.mkdir(parents=True, exist_ok=True)
        upload = uuid.uuid4().hex
        try:
            with self.lock(f"files/{upload}"):
                self._claim(upload)
                yield upload
        finally:
            if upload not in {x.program.stem for x in self.all()}:
                self._discard(upload)
            self.sweep()

    def _claim(self, upload: str) -> None:
        (self.files / f"{upload}{OURS}").touch()

    def _discard(self, upload: str) -> None:
        """The claim goes last, so what Windows can't remove yet is left for a later sweep."""
        lock, claim = self.files / f"{upload}.lock", self.files / f"{upload}{OURS}"
        with contextlib.suppress(OSError):
            for path in (*self.paths(upload), lock, claim):
                path.unlink(missing_ok=True)

    def commit(self, upload: str, deployment: Deployment) -> Deployment:
        """It takes the place of any earlier model of its name, as the next version."""
        for path in filter(None, (deployment.program, deployment.tokenizer, self.files)):
            _sync(path)
        manifest = self._entry("models", deployment.name)
        stored = {"name": deployment.name, "id": upload, "tokenizer": bool(deployment.tokenizer)}
        stored |= {"declared": asdict(deployment.declared), "created": int(time.time())}
        with self.lock("models"):
            try:
                earlier = self.find(deployment.name)
            except UnreadableError as error:
                if error.is_newer:
                    raise
                earlier = None
            if earlier:
                self._claim(earlier.program.stem)
            _write(manifest, stored | {"version": earlier.version + 1 if earlier else 1})
            committed = self.find(deployment.name)
        assert committed
        return committed

    def remove(self, name: str) -> bool:
        if not (manifest := self._entry("models", name)).exists():
            return False
        with self.lock("models"):
            with contextlib.suppress(UnreadableError, OSError):
                if deployment := self.find(name):
                    self._claim(deployment.program.stem)
            manifest.unlink(missing_ok=True)
            _sync(manifest.parent)
        self.sweep()
        return True

    def sweep(self) -> None:
        """Remove the uploads that no manifest names, and that no server is still receiving.

        The folder may hold the user's own files too, so only those with a claim are ever removed.
        """
        claimed = {path.stem for path in self.files.glob(f"*{OURS}")}
        # A manifest that can't be read may name any of them.
        with contextlib.suppress(UnreadableError, OSError):
            for upload in filter(_ID.fullmatch, claimed - self._in_use()):
                if self._has_arrived(upload) and upload not in self._in_use():
                    self._discard(upload)

    def _has_arrived(self, upload: str) -> bool:
        """Whether its server has committed it or given it up, after which that never changes."""
        with contextlib.suppress(Timeout), self.lock(f"files/{upload}", wait=False):
            return True
        return False

    def _in_use(self) -> set[str]:
        return {x.program.stem for x in map(self._deployment, self._manifests()) if x}

    def usage(self, name: str) -> Counter[str]:
        return Counter((_read(self._entry("usage", name)) or {}).get("totals"))

    def add_usage(self, name: str, amounts: Mapping[str, float]) -> None:
        with self.lock("usage"):
            (totals := self.usage(name)).update(amounts)
            _write(self._entry("usage", name), {"name": name, "totals": totals})


def _read(path: Path) -> Any:
    try:
        stored = json.loads(path.read_bytes())
        is_newer = stored["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (KeyError, TypeError, ValueError):
        raise UnreadableError(path) from None
    if is_newer:
        raise UnreadableError(path, stored["format"])
    return stored


def _write(path: Path, value: Mapping[str, object]) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(json.dumps({"format": FORMAT, **value}))
        _sync(partial)
    for folder in path.parents[:3]:  # each may be new
        _sync(folder)


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":  # Windows can't open one, and journals it anyway
        return
    file = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(file)
    finally:
        os.close(file)
