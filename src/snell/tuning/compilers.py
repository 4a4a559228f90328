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
        for process in [x for x in self.processes if not x.is_alive]:
            process.stop()
            self.processes.remove(process)
        while len(self.processes) < min(count, self.count):
            self.processes.append(Process(self.make, self.folder))

    def compile(
        self,
        schedules: Sequence[Any],
        prices: Sequence[float],
        meanwhile: Callable[[], None],
        deadline: float,
    ) -> list[Any]:
        """`prices` are what each is expected to take. All is idle again when this returns."""
        self.start(len(schedules))
        shares = _shared_out(prices, min(len(schedules), len(self.processes)))

        def run(process: Process, share: Sequence[int]) -> dict[int, Any]:
            arguments = "compile", [schedules[n] for n in share], self.folder
            try:
                made = process.call(*arguments, patience=PATIENCE * len(share), deadline=deadline)
            except ProcessLostError as error:
                raise DeviceError(f"candidates couldn't be compiled: {error}") from None
            return dict(zip(share, made, strict=True))

        with ThreadPoolExecutor(len(shares)) as threads:
            try:
                results = threads.map(run, self.processes, shares)
                meanwhile()
                found = {n: x for own in results for n, x in own.items()}
            except BaseException:
                for process in self.processes:
                    process.kill()
                raise
        return [found[n] for n in range(len(schedules))]

    def stop(self) -> None:
        for process in self.processes:
            process.stop()


def _shared_out(prices: Sequence[float], count: int) -> list[list[int]]:
    """The dearest goes first, to whichever has the least so far."""
    shares: list[list[int]] = [[] for _ in range(count)]
    for number in sorted(range(len(prices)), key=prices.__getitem__, reverse=True):
        min(shares, key=lambda share: (sum(prices[n] for n in share), len(share))).append(number)
    return shares
