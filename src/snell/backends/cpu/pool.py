"""The Python side of the thread pool in `c/pool.c`, which runs a whole program in one call."""

import ctypes
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from ctypes import c_double, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snell.runtime.fault import Fault
from snell.store.blob import Blob, Library

BUSY = -2  # as in c/base.h


@dataclass(frozen=True)
class Binary(Blob):
    """A compiled kernel."""

    scratch_bytes: int

    @staticmethod
    def of(blob: Blob, scratch_bytes: int) -> "Binary":
        return Binary(blob.checksum, blob.data, blob.path, scratch_bytes)

    @cached_property
    def library(self) -> Library:
        return Library(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "library"}


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("tasks", "run", "slots")),
        *((name, c_int64) for name in ("ends_wave", "start", "stop")),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        ("launches", c_void_p),
        ("count", c_int64),
        *((name, c_void_p) for name in ("memory", "dims", "scratch")),
        *((name, c_int64) for name in ("scratch_bytes", "fault", "culprit", "index", "size")),
        ("cancelled", c_int64),
    )


def _address(function: object) -> int | None:
    return ctypes.cast(function, c_void_p).value  # type: ignore[arg-type]


class Job:
    """Waves of kernels, each with the slots of its buffers. Set `memory` and `dims`, and run it."""

    def __init__(
        self, waves: Sequence[Sequence[tuple[Binary, Sequence[int]]]], slots: int, dims: int
    ) -> None:
        flat = [(*call, n == len(wave)) for wave in waves for n, call in enumerate(wave, 1)]
        self._binaries = Counter(x[0] for x in flat)  # which keep their libraries loaded
        libraries = {binary: binary.library.native for binary in self._binaries}
        entries = {binary: (_address(x.tasks), _address(x.run)) for binary, x in libraries.items()}
        self._slots = [(c_int32 * len(own))(*own) for _, own, _ in flat]
        self._launches = (_Launch * len(flat))()
        for n, ((binary, _, last), own) in enumerate(zip(flat, self._slots, strict=True)):
            self._launches[n] = _Launch(*entries[binary], ctypes.addressof(own), last)
        self.memory: Any = (c_void_p * slots)()
        self.dims: Any = (c_int64 * dims)()
        self.scratch_bytes = -(-max((x.scratch_bytes for x in libraries), default=0) // 4096) * 4096
        tables = ctypes.addressof(self.memory), ctypes.addressof(self.dims)
        self.native = _Job(
            ctypes.addressof(self._launches), len(flat), *tables, None, self.scratch_bytes
        )

    def operations(self, dims: Sequence[int]) -> float:
        """Roughly how many scalar ones a call makes."""
        sizes, total = (c_int64 * len(dims))(*dims), 0.0
        for binary, launches in self._binaries.items():
            count = binary.library.native.operations
            count.restype = c_double
            total += launches * count(sizes)
        return total


class Pool:
    """Threads belong to the process, so programs share them, in turns: see `Pool.shared`."""

    _shared: dict[int, "Pool"] = {}  # noqa: RUF012

    def __init__(self, library: Blob, threads: int) -> None:
        native, python = library.load(), ctypes.pythonapi
        native.pool_bytes.restype = native.pool_try.restype = c_int64
        native.pool_try.argtypes = c_void_p, c_void_p
        native.pool_start.restype = c_void_p
        # CPython has these on every system, and none needs the GIL.
        names = "start_new_thread", "allocate_lock", "acquire_lock", "release_lock"
        calls = [getattr(python, f"PyThread_{name}") for name in names]
        if sys.platform == "win32":
            calls.append(ctypes.windll.kernel32.SwitchToThread)
        else:
            calls.append(ctypes.CDLL(None).sched_yield)
        calls.append(python.PyThread_acquire_lock_timed)
        allocate = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_size_t)(("PyMem_RawCalloc", python))
        memory = c_void_p(
            allocate(1, native.pool_bytes(c_int64(threads)))
        )  # outlives the interpreter
        system = (c_void_p * len(calls))(*map(_address, calls))
        self.address: int = native.pool_start(memory, c_int64(threads), system)
        self._run = native.pool_try

    @classmethod
    def shared(cls, library: Blob, threads: int) -> "Pool":
        return cls._shared.get(threads) or cls._shared.setdefault(threads, cls(library, threads))

    def run(
        self, job: Job, scratch: int, waiting: Callable[[], None] = lambda: None
    ) -> Fault | None:
        """`scratch` is the address of the job's scratch bytes, once for each thread. While another
        job has the pool, `waiting` is called now and then, and may raise."""
        native = job.native
        native.scratch = scratch
        while (outcome := self._run(self.address, ctypes.addressof(native))) == BUSY:
            waiting()
        return Fault(outcome, native.culprit, native.index, native.size) if outcome else None


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=Pool._shared.clear)
