"""A model's files: from a folder, or from the Hugging Face Hub by way of its cache."""

import json
import os
import re
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

from snell import ModelError
from snell.models import hub

LFS_POINTER = "version https://git-lfs"
_ADVICE = {
    "model.safetensors": "; snell reads weights only in that format",
    "tokenizer.json": "; transformers writes one when it saves a tokenizer",
}


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(LFS_POINTER.encode()):
            raise ModelError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`")


def _is_a_model(name: str) -> bool:
    """A GGUF file, unless it is a later shard, or a helper for pictures or for quantising."""
    later = re.search(r"-(?!00001)\d{5}-of-\d{5}\.gguf$|mmproj|imatrix\.gguf$", name.lower())
    return name.lower().endswith(".gguf") and not later


class Files:
    """`single` is the one file that is the model, if there is one: a GGUF file, or an export."""

    def __init__(self, model: str) -> None:
        self.model, self.folder = model, Path(os.path.expanduser(model))  # noqa: PTH111
        self.remote: frozenset[str] | None = frozenset()  # None if the Hub couldn't be asked
        self.single: str | None = None
        self.missed = set[str]()  # optional files that the Hub has, and that are out of reach
        tag = ""
        if os.path.isfile(self.folder):  # noqa: PTH113 - unlike Path's, it never raises
            self.folder, self.single = self.folder.parent, self.folder.name
            return
        if not (model and os.path.isdir(self.folder)):  # noqa: PTH112
            is_file = model.lower().endswith((".gguf", ".snell")) and ":" not in model
            if is_file or model.startswith((".", "~")) or self.folder.is_absolute():
                raise ModelError(f"there is no {'file' if is_file else 'folder'} {model}")
            self.model, tag = hub.parts(model)
            self.folder, self.remote = hub.snapshot(self.model)
        names = self.remote or {x.relative_to(self.folder).as_posix() for x in self._local()}
        has_weights = any(x.endswith(".safetensors") for x in names) and "config.json" in names
        if tag or not has_weights:
            self.single = self._choose(sorted(filter(_is_a_model, names)), tag)

    def _local(self) -> list[Path]:
        return [*self.folder.glob("*"), *self.folder.glob("*/*.gguf")]

    def _choose(self, names: list[str], tag: str) -> str | None:
        """A tag is the end of a file's name, or failing that, a part of it."""
        stems = {re.sub(r"(-00001-of-\d{5})?\.gguf$", "", x.lower()): x for x in names}
        word = rf"(^|[-._/]){re.escape(tag.lower().removesuffix('.gguf'))}"
        for pattern in (f"{word}$", f"{word}[-./]") if tag else ("",):
            if found := [name for stem, name in stems.items() if re.search(pattern, stem)]:
                if len(found) == 1:
                    return found[0]
                how = f"as {self.model}:END_OF_ITS_NAME" if self.remote else "by its path"
                raise ModelError(f"{self.model} has {', '.join(found)}: pick one, {how}")
        if tag:
            have = f"it has {', '.join(names)}" if names else "it has no GGUF file"
            raise ModelError(f"{self.model} has no {tag}: {have}")
        return None

    def shard(self, name: str) -> Path:
        """The single file, or another that goes with it."""
        if ".." not in PurePosixPath(name).parts and (path := self.find(name)):
            return path
        raise ModelError(f"the shard {name} of {self.model} is missing")

    def find(self, name: str) -> Path | None:
        """A file that is there but can't be opened is an error, even an optional one."""
        path = self.folder / name
        try:
            path.open("rb").close()
        except FileNotFoundError:
            if name in (self.remote or ()):
                return hub.download(self.model, name, self.folder.name)
            if path.is_symlink():
                raise ModelError(f"{path} is a link to a file that isn't there") from None
            return None
        except OSError as error:
            raise ModelError(f"{path} can't be read: {error.strerror}") from None
        return path

    def path(self, name: str) -> Path:
        if PurePosixPath(name).name != name or "\\" in name:
            raise ModelError(f"{self.model} refers to {name!r}, which is outside its own folder")
        if path := self.find(name):
            return path
        if self.remote is None:
            raise ModelError(f"there is no cached copy of {name} of {self.model}, and no network")
        raise ModelError(f"{self.model} has no {name}{_ADVICE.get(name, '')}")

    def _optional(self, name: str) -> Path | None:
        """As in transformers, a model that was downloaded in part runs without a network."""
        try:
            return self.find(name)
        except hub.UnreachableError as error:
            self.missed.add(name)
            warnings.warn(f"{error}; the model runs without that file", stacklevel=2)
            return None

    def text(self, name: str, required: bool = False) -> str | None:
        path = self.path(name) if required else self._optional(name)
        try:
            text = path.read_text(encoding="utf-8-sig") if path else None
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} can't be read as UTF-8 text: {error}") from None
        if text and text.startswith(LFS_POINTER):
            raise ModelError(f"{path} is a Git LFS pointer: run `git lfs pull`")
        return text

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        text = self.text(name, required)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelError(f"{name} of {self.model} isn't valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise ModelError(f"{name} of {self.model} must hold a JSON object")
        return value
