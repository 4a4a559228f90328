"""The extensions that this CPU has, and that its system lets programs use."""

import contextlib
import ctypes
import functools
from pathlib import Path

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

# NumPy doesn't look for these. They are named as Linux lists them, and found only there.
LISTED_BY_LINUX = frozenset({"avx_vnni", "bf16", "i8mm"})
AMX = frozenset({"amx_int8", "amx_bf16"})
ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA = 158, 0x1023, 18  # a system call, and its arguments


@functools.cache
def features() -> frozenset[str]:
    known = {name for name, is_there in _multiarray_umath.__cpu_features__.items() if is_there}
    known |= LISTED_BY_LINUX & _linux_flags()
    return frozenset(known | AMX if ask_for_tiles() else known)


def ask_for_tiles() -> bool:
    """Linux ends a process that touches AMX's tiles without having asked for room to save them."""
    if not AMX.issubset(_linux_flags()):
        return False
    arguments = map(ctypes.c_long, (ARCH_PRCTL, REQUEST_PERMISSION, TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


@functools.cache
def _linux_flags() -> set[str]:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(encoding="latin-1") as lines:
        for line in lines:
            key, _, flags = line.partition(":")
            if key.strip() in ("flags", "Features"):
                return set(flags.split())
    return set()
