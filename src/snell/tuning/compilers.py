"""Compiles candidates on all the cores. Writing their source takes Python, so each core has a
process, and gives all of its share to one run of the device's compiler."""

import functools
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from snell.errors import DeviceError, ResourceError
from snell.runtime import limits
from snell.store.cache import Cache
from snell.tuning.process import Process, ProcessLostError

MOST_PROCESSES = 16  # each takes about 100 MB
PATIENCE = 60  # seconds for each candidate


class Maker(Protocol):
    def candidates(self, schedules: Sequence[Any], cache: Cache) -> Sequence[Any]: ...


class Failure(NamedTuple):
    """In place of a candidate's code."""

    cause: str


def compiled(maker: Maker, schedules: Sequence[Any], folder: str) -> list[Any]:
    """A candidate that can't be compiled doesn't spoil the others."""
    try:
        return list(maker.candidates(schedules, Cache(Path(folder))))
    except (DeviceError, ResourceError, OSError):
        raise
    except Exception as error:
        if len(schedules) > 1:
            return [x for schedule in schedules for x in compiled(maker, [schedule], folder)]
        return [Failure(traceback.format_exception_only(error)[-1].strip())]


class _Compiler:
    def __init__(self, make: Callable[[], Maker]) -> None:
        self.compile = functools.partial(compiled, make())


class Compilers:
    def __init__(self, make: Callable[[], Maker], folder: str) -> None:
        self.make, self.folder = functools.partial(_Compiler, make), folder
        self.count = min(limits.cores(), MOST_PROCESSES)
        self.processes: list[Process] = []

    def start(self, count: int) -> None:
        self.processes = [x for x in self.processes if x.is_alive]
        while len(self.processes) < min(count, self.count):
            self.processes.append(Process(self.make, self.folder))

    def compile(
        self, schedules: Sequence[Any], meanwhile: Callable[[], None], deadline: float
    ) -> list[Any]:
        """All of them are idle again when this returns."""
        self.start(len(schedules))
        count = min(len(schedules), len(self.processes))

        def share(number: int) -> list[Any]:
            own, process = schedules[number::count], self.processes[number]
            try:
                patience = PATIENCE * len(own)
                found = process.call(
                    "compile", own, self.folder, patience=patience, deadline=deadline
                )
            except ProcessLostError as error:
                raise DeviceError(f"candidates couldn't be compiled: {error}") from None
            return list(found)

        with ThreadPoolExecutor(count) as threads:
            try:
                shares = [threads.submit(share, number) for number in range(count)]
                meanwhile()
                found = [x.result() for x in shares]
            except BaseException:
                for process in self.processes:
                    process.kill()
                raise
        return [found[n % count][n // count] for n in range(len(schedules))]

    def stop(self) -> None:
        for process in self.processes:
            process.stop()
