"""The outside of a `.snell` file: named arrays in the safetensors layout, and a checksum.

The library checks and reads the layout. It can only write arrays that are all in memory at once,
and only gives out copies, so writing and mapping are done here, one array at a time.
"""

import hashlib
import json
import math
import mmap
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from snell.ir import dtypes
from snell.ir.dtypes import Array, DType
from snell.store.validation import expect

KIND = "snell program"
FORMAT = 2
PIECE = 16 << 20  # bytes that are hashed apart, so that all cores can share the work
_OPENING = re.compile(rb'\{"__metadata__":\{"kind":"%s","format":"([1-9]\d{0,8})"' % KIND.encode())
_CHECKSUM, _CHECKSUM_BYTES = "checksum", 32
_DTYPES = {x.name.upper(): x for x in dtypes.DTYPES if x != dtypes.u4}


@dataclass(frozen=True)
class Entry:
    """An array in the file. It is read only when it is needed."""

    dtype: DType
    shape: tuple[int, ...]
    read: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def of_bytes(data: bytes) -> "Entry":
        return Entry(dtypes.u8, (len(data),), lambda: np.frombuffer(data, np.uint8))


def write(file: BinaryIO, entries: Mapping[str, Entry]) -> None:
    """`file` is empty, and open for reading too."""
    # The layout allows no gaps, so the widest types go first to keep every array aligned.
    ordered = dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))
    file.write(_header(ordered | {_CHECKSUM: Entry.of_bytes(bytes(_CHECKSUM_BYTES))}))
    for entry in ordered.values():
        if entry.nbytes:
            file.write(np.ravel(entry.read()).view(np.uint8).data)
    file.flush()
    total = checksum(file, file.tell())
    file.seek(0, os.SEEK_END)
    file.write(total)
    file.flush()
    os.fsync(file.fileno())


def _header(entries: Mapping[str, Entry]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"kind": KIND, "format": str(FORMAT)}}
    end = 0
    for name, entry in entries.items():
        offsets = [end, end + entry.nbytes]
        end += entry.nbytes
        dtype = entry.dtype.name.upper()
        header[name] = {"dtype": dtype, "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read(file: BinaryIO, path: Path) -> tuple[dict[str, Entry], int]:
    """Entries that can be read while `file` is open, and the file's format.

    Raises ValueError unless the file is whole.
    """
    version = _version(file.read(128))
    forms = _forms(path)
    end = file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
    if stated_checksum(file) != checksum(file, end):
        raise ValueError("it is damaged or was edited, as its checksum doesn't match")
    last = [*forms.items()][-1:]
    expect(last == [(_CHECKSUM, ("U8", (_CHECKSUM_BYTES,)))], "the checksum to come last", last)
    del forms[_CHECKSUM]
    entries = {}
    for name, (code, shape) in reversed(forms.items()):
        expect(code in _DTYPES, "one of snell's dtypes", code)
        entries[name] = _ending_at(end, file, _DTYPES[code], shape)
        end -= entries[name].nbytes
    return entries, version


def _forms(path: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each array's dtype and shape. The library's slices keep the file open while they live."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy", backend="pread") as opened:
            parts = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in parts.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None


def _version(start: bytes) -> int:
    """The format that a file's first bytes state, if this snell reads it."""
    if found := _OPENING.match(start, 8):
        version = int(found[1])
        if version > FORMAT:
            raise ValueError(
                f"it has the newer format {version}, and this snell reads {FORMAT}; upgrade snell"
            )
        return version
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer: run `git lfs pull`")
    if len(start) < 128:
        raise ValueError(
            f"it is truncated, or isn't from `Program.save`: it has {len(start)} bytes"
        )
    raise ValueError("it isn't a file from `Program.save`, or its start is damaged")


def _ending_at(end: int, file: BinaryIO, dtype: DType, shape: tuple[int, ...]) -> Entry:
    start = end - math.prod(shape) * dtype.itemsize
    return Entry(dtype, shape, lambda: _mapped(file, start, end).view(dtype.numpy).reshape(shape))


def _mapped(file: BinaryIO, start: int, end: int) -> Array:
    """A map of its own, so that its pages count as the process's only while the array lives."""
    if start == end:
        return np.empty(0, np.uint8)
    base = start - start % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(file.fileno(), end - base, access=mmap.ACCESS_READ, offset=base)
    return np.frombuffer(pages, np.uint8)[start - base :]


def stated_checksum(file: BinaryIO) -> bytes:
    file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
    return file.read()


def checksum(file: BinaryIO, nbytes: int) -> bytes:
    """Of the first so many bytes. On Windows, mapping them moves the file's position."""

    def piece(start: int) -> bytes:
        return hashlib.sha256(_mapped(file, start, min(start + PIECE, nbytes)).data).digest()

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return hashlib.sha256(b"".join(pool.map(piece, range(0, nbytes, PIECE)))).digest()
