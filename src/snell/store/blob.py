"""Compiled code, which stays usable whatever becomes of the file that it was read from."""

import _ctypes
import ctypes
import sys
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from snell.errors import DeviceError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Blob:
    checksum: str
    data: bytes = field(compare=False, repr=False)
    path: Path = field(compare=False)  # in the cache, which may be emptied at any time

    def read_by(self, loader: Callable[[Path], _T]) -> _T:
        """For a loader that only takes a file."""
        try:
            return loader(self.path)
        except (OSError, DeviceError):
            if self.path.exists():
                raise
        with tempfile.TemporaryDirectory(prefix="snell-", ignore_cleanup_errors=True) as folder:
            copy = Path(folder, self.path.name)
            copy.write_bytes(self.data)
            return loader(copy)

    def load(self) -> ctypes.CDLL:
        """As a shared library, for as long as the process lives."""
        return self.read_by(lambda path: ctypes.CDLL(str(path)))


class Library:
    """A shared library that is unloaded with this object: a process can only have so many maps."""

    def __init__(self, blob: Blob) -> None:
        self.native = blob.load()
        weakref.finalize(self, _unload, self.native._handle).atexit = False


def _unload(handle: int) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(handle)
    else:
        _ctypes.dlclose(handle)
