"""A model's files: from a folder, or from the Hugging Face Hub by way of its cache."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from snell import ModelError
from snell.models import hub


class Files:
    def __init__(self, model: str) -> None:
        self.model, folder = model, Path(model).expanduser()
        if folder.is_file():
            raise ModelError(
                f"{model} is a file; a model is a Hub id or a folder with config.json in it"
            )
        self.folder, self.remote = folder, frozenset[str]()
        if not (model and folder.is_dir()):
            if model.startswith((".", "~")) or folder.is_absolute():
                raise ModelError(f"there is no folder {model}")
            self.folder, self.remote = hub.snapshot(model)

    def find(self, name: str) -> Path | None:
        if (path := self.folder / name).is_file():
            return path
        return hub.download(self.model, name, self.folder.name) if name in self.remote else None

    def path(self, name: str) -> Path:
        if PurePosixPath(name).name != name or "\\" in name:
            raise ModelError(f"{self.model} refers to {name!r}, which is outside its own folder")
        if (path := self.find(name)) is None:
            raise ModelError(f"{self.model} has no {name}")
        return path

    def text(self, name: str, required: bool = False) -> str | None:
        path = self.path(name) if required else self.find(name)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"{path} can't be read as UTF-8 text: {error}") from None

    def json(self, name: str, required: bool = False) -> dict[str, Any]:
        text = self.text(name, required)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelError(f"{name} of {self.model} isn't valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise ModelError(f"{name} of {self.model} must hold a JSON object")
        return value
