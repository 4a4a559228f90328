"""A model's weights as its kernels read them, in one array on huge pages if the system has them.

If they come from files, the cache keeps that array, and the next start maps it. Each model and
format has one such file, which the next version replaces. An entry beside it says which files it
was made from, and gives its checksum, which is tested only if it has been touched since.
"""

import contextlib
import itertools
import mmap
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from snell.compiler.kernel.layout import ALIGNMENT, SLACK, Buffer
from snell.ir.digest import digest
from snell.ir.dtypes import Array
from snell.runtime import memory
from snell.store import container, eviction, file_stamps
from snell.store.cache import WEIGHTS, Cache, replacing

WORTH_CACHING = 4 << 20  # bytes
DISK_SHARE = 1 / 4  # of what is free, at most


@dataclass(frozen=True)
class Origin:
    """Of weights that come from files."""

    files: tuple[Path, ...]
    form: str = ""  # tells apart what is made from the same files, such as two number formats
    checksum: str | None = None  # of the files, if they state one that has been tested


def load(
    buffers: Mapping[str, Buffer],
    fill: Callable[[Mapping[str, Array]], None],
    origin: Origin | None,
    cache: Cache,
    compiler: str,
) -> dict[str, Array]:
    """The bytes of each buffer: from the cache, or else as `fill` writes them."""
    sizes = {name: buffers[name].nbytes.hi for name in sorted(buffers)}
    rooms = (-(-size // ALIGNMENT) * ALIGNMENT + SLACK for size in sizes.values())
    *starts, nbytes = itertools.accumulate(rooms, initial=0)

    def split(whole: Array) -> dict[str, Array]:
        return {name: whole[at : at + sizes[name]] for name, at in zip(sizes, starts, strict=True)}

    cached = mapped = None
    if origin and nbytes >= WORTH_CACHING:
        layout = digest(str([compiler, *((name, buffers[name].key) for name in sizes)]))
        with contextlib.suppress(OSError):  # its files are gone, which reading them will say
            cached = _CachedWeights(cache, origin, layout, nbytes)
            mapped = cached.read()
    if mapped is not None:
        return split(mapped)
    whole = memory.reserve(nbytes, dense=True)
    fill(split(whole))
    with contextlib.suppress(OSError):  # the next start only takes longer
        mapped = cached.write(whole) if cached else None
    return split(whole if mapped is None else mapped)


class _CachedWeights:
    def __init__(self, cache: Cache, origin: Origin, layout: str, nbytes: int) -> None:
        self.cache, self.origin = cache, origin
        self.layout, self.nbytes = layout, nbytes
        self.name = f"{WEIGHTS}/{digest(repr((origin.files, origin.form)))}"
        self.path = cache.folder / f"{self.name}.bin"
        self.stamps = self._stamps()
        self.is_reliable = all(stamp.is_reliable for stamp in self.stamps.values())

    def _stamps(self) -> dict[str, file_stamps.Stamp]:
        return {str(path): file_stamps.stamp(path) for path in self.origin.files}

    @cached_property
    def contents(self) -> str:
        return self.origin.checksum or file_stamps.contents(self.origin.files)

    def _source(self) -> dict[str, Any]:
        """What an entry says of the files. Reliable stamps can stand for the contents."""
        files = {path: list(stamp) for path, stamp in self.stamps.items()}
        return {"files": files, "settled": self.is_reliable}

    def read(self) -> Array | None:
        entry, source = self.cache.get(self.name), self._source()
        is_alike = entry and entry.get("layout") == self.layout
        is_untouched = is_alike and entry["settled"] and entry["files"] == source["files"]
        if self.origin.checksum or not is_untouched:
            contents = self.contents  # now, so that it is of the files as they are before packing
            if not is_alike or entry["contents"] != contents:
                return None
        mapped = self._mapped(entry)
        if mapped is not None:
            self.cache.put(self.name, entry | source)  # which also marks it as lately used
        return mapped

    def _mapped(self, entry: Mapping[str, Any]) -> Array | None:
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size != self.nbytes:
                return None
            is_untouched = status.st_mtime_ns == entry["written"]
            if is_untouched or container.checksum(file, self.nbytes).hex() == entry["checksum"]:
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                memory.advise(pages, "HUGEPAGE")
                return np.frombuffer(pages, np.uint8)
        return None

    def write(self, whole: Array) -> Array | None:
        """Gives the same bytes, mapped from the cache, if it takes them."""
        if self._stamps() != self.stamps or self.cache.is_newer(self.name):
            return None
        self.path.unlink(missing_ok=True)
        if not eviction.room_for_weights(self.cache, self.nbytes):
            return None
        if self.nbytes > shutil.disk_usage(self.cache.folder).free * DISK_SHARE:
            return None
        self.path.parent.mkdir(exist_ok=True)
        entry = self._source() | {"layout": self.layout, "contents": self.contents}
        with replacing(self.path) as partial, partial.open("x+b") as file:
            file.write(whole.data)
            file.flush()
            os.fsync(file.fileno())
            entry["checksum"] = container.checksum(file, self.nbytes).hex()
            entry["written"] = os.fstat(file.fileno()).st_mtime_ns
            if hasattr(os, "posix_fadvise"):  # only what is read back in gets huge pages
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self.cache.put(self.name, entry)  # first, since only what has an entry is ever evicted
        return self._mapped(entry)
