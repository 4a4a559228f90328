"""The Python side of the thread pool in `c/pool.c`, which runs a whole program in one call."""

import ctypes
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from snell.backends.cpu.features import ask_for_tiles
from snell.runtime.cancellation import POLL_SECONDS
from snell.runtime.fault import Fault
from snell.store.blob import Blob, Library

BUSY, PAUSED = -2, -3  # as in c/base.h
# A loop pauses now and then, so that signals are handled and other jobs have a turn.
FIRST_ALLOWANCE = 1 << 27  # operations until the first pause. Later ones follow the clock,
STEEPEST_GROWTH = 4  # but each is no longer than so many times the one before


@dataclass(frozen=True)
class Binary(Blob):
    """A compiled kernel."""

    scratch_bytes: int
    suffix: str = ""  # of its functions' names, if the library holds other kernels too

    @staticmethod
    def of(blob: Blob, scratch_bytes: int, suffix: str = "") -> "Binary":
        return Binary(blob.checksum, blob.data, blob.path, scratch_bytes, suffix)

    def function(self, name: str) -> Any:
        return getattr(self.library.native, name + self.suffix)

    def address(self, name: str) -> int | None:
        return _address(self.function(name))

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


class _Stretch(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("first", "stop", "work", "is_alone", "again", "done")),
        *((name, c_int64) for name in ("trips", "flag", "wanted", "left", "swap_count")),
        ("swaps", ctypes.POINTER(c_int32)),
    )


class NativeJob(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("launches", "route")),
        *((name, c_int64) for name in ("at", "allowance")),
        *((name, c_void_p) for name in ("memory", "dims", "scratch")),
        *((name, c_int64) for name in ("scratch_bytes", "fault", "culprit", "index", "size")),
        ("cancelled", c_int64),
    )


def _address(function: object) -> int | None:
    return ctypes.cast(function, c_void_p).value  # type: ignore[arg-type]


def scratch_bytes(binaries: Iterable[Binary]) -> int:
    """For each thread, in whole pages."""
    return -(-max((x.scratch_bytes for x in binaries), default=0) // 4096) * 4096


class Runnable(Protocol):
    native: NativeJob


class Job:
    """Waves of kernels that are no program, such as candidates to time. Each kernel comes with the
    slots of its buffers. Set `memory` and `dims`, and run it."""

    def __init__(
        self, waves: Sequence[Sequence[tuple[Binary, Sequence[int]]]], slots: int, dims: int
    ) -> None:
        flat = [(*call, n == len(wave)) for wave in waves for n, call in enumerate(wave, 1)]
        self._binaries = [x[0] for x in flat]  # which keep their libraries loaded
        entries = {x: (x.address("tasks"), x.address("run")) for x in set(self._binaries)}
        self._slots = [(c_int32 * len(own))(*own) for _, own, _ in flat]
        self._launches = (_Launch * len(flat))()
        for n, ((binary, _, last), own) in enumerate(zip(flat, self._slots, strict=True)):
            self._launches[n] = _Launch(*entries[binary], ctypes.addressof(own), last)
        self.memory: Any = (c_void_p * slots)()
        self.dims: Any = (c_int64 * dims)()
        self.scratch_bytes = scratch_bytes(entries)
        self._straight = _Stretch(0, len(flat))
        tables = self._launches, self._straight, self.memory, self.dims
        launches, route, memory, sizes = map(ctypes.addressof, tables)
        self.native = NativeJob(launches, route, 0, 0, memory, sizes, None, self.scratch_bytes)

    def shorten(self, share: float, threads: int) -> float:
        """Has its one kernel run only its first tasks: about this share of them, and two or more
        for each thread. Gives the share of the time that those should take."""
        count = self._binaries[0].function("tasks")
        count.restype = c_int64
        each = math.ceil(count(self.dims) / threads)
        taken = max(math.ceil(each * share), 2)
        if taken >= each:
            return 1
        self._count = ctypes.CFUNCTYPE(c_int64, c_void_p)(lambda _: taken * threads)
        self._launches[0].tasks = _address(self._count)
        return float(taken / each)


class Team(NamedTuple):
    """Another library's OpenMP threads. After each of its operations they spin for milliseconds,
    on the cores that ours would need. So a call between such operations runs on them."""

    parallel: int  # the address of `GOMP_parallel`,
    thread_number: int  # and of `omp_get_thread_num`

    @classmethod
    def of(cls, library: str) -> "Team | None":
        """That of a library which is loaded, if it has one."""
        try:
            native = ctypes.CDLL(library)
            functions = native.GOMP_parallel, native.omp_get_thread_num
        except (OSError, AttributeError):
            return None
        return cls(*(_address(x) or 0 for x in functions))


class Pool:
    """Threads belong to the process, so programs share them, in turns: see `Pool.shared`."""

    _shared: dict[tuple[int, Team | None], "Pool"] = {}  # noqa: RUF012

    def __init__(self, library: Blob, threads: int, team: Team | None = None) -> None:
        ask_for_tiles()  # a worker's process is handed kernels that another one chose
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
        borrowed = (c_void_p * len(team))(*team) if team else None
        self.address: int = native.pool_start(memory, c_int64(threads), system, borrowed)
        self._run = native.pool_try

    @classmethod
    def shared(cls, library: Blob, threads: int, team: Team | None = None) -> "Pool":
        key = threads, team
        return cls._shared.get(key) or cls._shared.setdefault(key, cls(library, *key))

    def run(
        self, job: Runnable, scratch: int, waiting: Callable[[], None] = lambda: None
    ) -> Fault | None:
        """`scratch` is the address of the job's scratch bytes, once for each thread. While another
        job has the pool, and between the trips of a loop, `waiting` is called now and then. It may
        raise, and the state is then whole, since it is only updated after the last loop."""
        native = job.native
        native.scratch, native.at, native.allowance = scratch, 0, FIRST_ALLOWANCE
        outcome = self._run(self.address, ctypes.addressof(native))
        allowance = FIRST_ALLOWANCE
        while outcome in (BUSY, PAUSED):
            waiting()
            native.allowance, start = allowance, time.perf_counter()
            outcome = self._run(self.address, ctypes.addressof(native))
            if outcome == PAUSED:
                seconds = max(time.perf_counter() - start, POLL_SECONDS / STEEPEST_GROWTH)
                allowance = min(math.ceil(allowance * POLL_SECONDS / seconds), 1 << 60)
        return Fault(outcome, native.culprit, native.index, native.size) if outcome else None


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=Pool._shared.clear)
