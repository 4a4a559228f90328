"""A model's files: from a folder, or from the Hugging Face Hub by way of its cache."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from snell import ModelError
from snell.models import hub

LFS_POINTER = "version https://git-lfs"
_ADVICE = {
    "model.safetensors": "; snell reads weights only in that format",
    "tokenizer.json": "; transformers writes one when it saves a tokenizer",
}


class Files:
    def __init__(self, model: str) -> None:
        self.model, self.folder = model, Path(os.path.expanduser(model))  # noqa: PTH111
        self.remote: frozenset[str] | None = frozenset()  # None if the Hub couldn't be asked
        if os.path.isfile(self.folder):  # noqa: PTH113 - unlike Path's, it never raises
            raise ModelError(
                f"{model} is a file; a model is a Hub id or a folder with a config.json"
            )
        if not (model and os.path.isdir(self.folder)):  # noqa: PTH112
            if model.startswith((".", "~")) or self.folder.is_absolute():
                raise ModelError(f"there is no folder {model}")
            self.folder, self.remote = hub.snapshot(model)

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

    def text(self, name: str, required: bool = False) -> str | None:
        path = self.path(name) if required else self.find(name)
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
