"""Host memory for buffers."""

import contextlib
import ctypes
import mmap
from typing import Any

import numpy as np

from snell.compiler.kernel.layout import ALIGNMENT, SLACK
from snell.errors import ResourceError, memory_size
from snell.ir.dtypes import Array
from snell.runtime.limits import free_memory

_CHUNK = 1 << 16
_pointer_at = ctypes.c_size_t.from_address
_BYTE = np.dtype(np.uint8)


def address(array: Array) -> int:
    """It is the first field of an array in NumPy's ABI. Asking NumPy takes five times as long."""
    return _pointer_at(id(array) + object.__basicsize__).value


def allocate(nbytes: int) -> Array:
    """Aligned bytes that are about to be written in full, with slack after them."""
    return new_array((nbytes,), _BYTE, nbytes)[0]


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> tuple[Array, int]:
    """As `allocate`, with a shape and a dtype; and its address."""
    try:
        raw = np.empty(nbytes + SLACK + ALIGNMENT, _BYTE)
    except (MemoryError, ValueError):
        raise _refusal(nbytes) from None
    start = address(raw)
    skip = -start % ALIGNMENT
    return np.ndarray(shape, dtype, raw, skip), start + skip


def reserve(nbytes: int, dense: bool = False) -> Array:
    """Zeroed bytes, with slack after them, which take memory only as they are written.

    Huge pages are only for what is `dense`: a KV cache is written in many thin stripes.
    """
    try:
        pages = mmap.mmap(-1, nbytes + SLACK, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise _refusal(nbytes) from None
    advise(pages, "HUGEPAGE" if dense else "NOHUGEPAGE")
    return np.frombuffer(pages, np.uint8)[:nbytes]


def advise(pages: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(OSError, AttributeError):  # only Linux takes it
        pages.madvise(getattr(mmap, f"MADV_{advice}"))


def sparse_copy(data: Array) -> Array:
    """A copy that leaves runs of zeros unwritten, so that they still take no memory."""
    copy = reserve(len(data))
    for start in range(0, len(data), _CHUNK):
        if (chunk := data[start : start + _CHUNK]).any():
            copy[start : start + _CHUNK] = chunk
    return copy


def require(nbytes: int, what: str, advice: str = "") -> None:
    if nbytes > (free := free_memory()):
        raise ResourceError(
            f"{what} would take {memory_size(nbytes)} of memory, and {memory_size(free)} is"
            f" available{advice}"
        )


def _refusal(nbytes: int) -> ResourceError:
    return ResourceError(
        f"the system refused {memory_size(nbytes)} of memory;"
        f" {memory_size(free_memory())} is available"
    )
