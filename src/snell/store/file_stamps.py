"""Whether a file is still the one that was read before, usually without reading it again.

Its time of modification doesn't tell: archives, images and `cp -p` set that to what they like.
"""

import ctypes
import hashlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from snell.store import container

SAMPLES, SAMPLE_BYTES = 32, 256
CLOCK_TICK = 2 * 10**9  # nanoseconds, on the file system with the coarsest times


class Stamp(NamedTuple):
    """What is quick to learn about a file, and changes when its contents do."""

    size: int
    modified: int
    changed: int  # the system sets this time at every write, and no program can set it back
    inode: int
    sample: str  # for a read-only image, in which even those two are made up

    @property
    def is_reliable(self) -> bool:
        """Whether another write would be sure to give another stamp."""
        return abs(time.time_ns() - self.changed) > CLOCK_TICK


def stamp(path: Path) -> Stamp:
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        sample = hashlib.sha256()
        for n in range(SAMPLES):
            file.seek(status.st_size * n // SAMPLES)
            sample.update(file.read(SAMPLE_BYTES))
        changed = _time_of_change(file)
    return Stamp(status.st_size, status.st_mtime_ns, changed, status.st_ino, sample.hexdigest())


def contents(paths: Iterable[Path]) -> str:
    """A hash of all that the files hold."""
    whole = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            whole.update(container.checksum(file, os.fstat(file.fileno()).st_size))
    return whole.hexdigest()


if sys.platform == "win32":
    import msvcrt

    _FILE_BASIC_INFO, _CHANGE_TIME = 0, 3  # the class of information, and the field in it
    _UNIX_EPOCH = 116_444_736 * 10**9  # in Windows' ticks of 100 ns since 1601

    def _time_of_change(file: BinaryIO) -> int:
        """On Windows, `st_ctime` is when the file was created."""
        handle, fields = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_int64 * 5
        ask, info = ctypes.windll.kernel32.GetFileInformationByHandleEx, fields()
        if not ask(handle, _FILE_BASIC_INFO, info, ctypes.sizeof(info)):
            raise ctypes.WinError()
        return int(info[_CHANGE_TIME] - _UNIX_EPOCH) * 100

else:

    def _time_of_change(file: BinaryIO) -> int:
        return os.fstat(file.fileno()).st_ctime_ns
