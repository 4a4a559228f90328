"""Keeps traces in the cache, so that only a model's first start needs PyTorch and transformers."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import TypeVar

from snell import ModelError
from snell.driver import settings
from snell.ir.digest import digest
from snell.models.stored import Checkpoint
from snell.store import file_stamps
from snell.store.cache import Cache
from snell.store.versions import code_version

_T = TypeVar("_T")


def require_extra(why: str, *packages: str) -> None:
    """By default the packages are those that a trace needs."""
    for name in packages or ("torch", "transformers"):
        if importlib.util.find_spec(name) is None:
            raise ModelError(
                f"{why}, which needs {name}: install snell's `transformers` extra, "
                'with pip install ".[transformers]" in a clone'
            )


def trace_key(stored: Checkpoint | None, *details: object) -> str:
    """It changes with the files, with snell's code, and with the details."""
    stamps = [file_stamps.stamp(path) for path in (stored.files if stored else ())]
    files = [(x.size, x.modified, x.sample) for x in stamps]
    return digest(repr((stored and stored.tensors, files, details, code_version("."))))


def recalled(key: str, make: Callable[[], _T]) -> _T:
    """It is made again if another transformers has been installed since."""
    cache, name = Cache(settings.resolve().cache), f"outlines/{key}"
    installed = [x.version for x in importlib.metadata.distributions(name="transformers")]
    kept: tuple[list[str], _T] | None = cache.get_object(name)
    if kept is None or (installed and installed != kept[0]):
        kept = installed, make()
        cache.put_object(name, kept)
    return kept[1]
