"""Compiles, checks and times candidates for the search, in a process of their own."""

import contextlib
import math
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, Self

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.scheduler import Scheduler
from snell.errors import DeviceError, MiscompileWarning, SnellError
from snell.ir.graph import Function, Op
from snell.runtime.engine import named
from snell.schedulers.hardware import Hardware
from snell.schedulers.schedule import Schedule
from snell.store.cache import Cache
from snell.store.versions import PACKAGE
from snell.tuning import worker
from snell.tuning.demand import demand
from snell.tuning.fixtures import Scene
from snell.tuning.roofline import Roofline
from snell.tuning.worker import UNTESTABLE, Worker

PATIENCE = 60  # seconds for an answer, besides what the kernel's size calls for
SECONDS_PER_CYCLE = 1e-7  # some hundreds of runs
STAYS_IN_CACHE = 8 << 20  # bytes of weights


def is_cold(functions: Mapping[str, Function]) -> bool:
    """Whether the weights are too large to stay in a cache from call to call."""
    return sum(node.bits for node in named(functions, Op.WEIGHT).values()) > 8 * STAYS_IN_CACHE


class CandidateBuilder(Protocol):
    """What a bench needs of a back end's `Builder`, where each of these is described."""

    cache: Cache
    hardware: Hardware
    slowdown: int

    @property
    def scheduler(self) -> Scheduler[Any]: ...
    def entry(self, folder: str, key: str) -> str: ...
    def candidates(self, schedules: Sequence[Schedule[Any]], cache: Cache) -> Sequence[Any]: ...
    def worker(self, cold: bool) -> Callable[[], Worker[Any]]: ...
    def probe(self) -> Any: ...


class WorkerLostError(Exception):
    pass


class Bench:
    def __init__(self, builder: CandidateBuilder, cold: bool) -> None:
        """`cold` says that the program's weights are too large to stay in a cache."""
        self.builder, self.cold = builder, cold
        self.process: subprocess.Popen[bytes] | None = None
        self.verdicts: dict[object, bool] = {}
        self.folder: tempfile.TemporaryDirectory[str] | None = None
        self._roofline: Roofline | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        if self.folder:
            self.folder.cleanup()

    def measure(self, schedules: Sequence[Schedule[Any]]) -> list[float]:
        self.folder = self.folder or tempfile.TemporaryDirectory(
            prefix="snell-", ignore_cleanup_errors=True
        )
        binaries = self.builder.candidates(schedules, Cache(Path(self.folder.name)))
        field = {
            x: schedule
            for schedule, x in zip(schedules, binaries, strict=True)
            if x and self.passes(schedule, x)
        }
        times: dict[object, float] = {}
        if field:
            try:
                entrants = [(schedule.kernel, binary) for binary, schedule in field.items()]
                times = dict(zip(field, self.ask([*field.values()], "time", entrants), strict=True))
            except WorkerLostError as error:
                warnings.warn(
                    f"candidates couldn't be timed: {error}", RuntimeWarning, stacklevel=2
                )
        return [times.get(binary, math.inf) for binary in binaries]

    def time(self, kernel: Kernel, binary: object, scene: Scene) -> float:
        """Seconds for a kernel that needs no check. Infinity if it fails on these arguments."""
        work = demand(kernel, self.builder.hardware, scene)
        try:
            cycles = work.instructions + work.nbytes
            return float(self.ask([], "time_alone", kernel, binary, scene, cycles=cycles))
        except WorkerLostError as error:
            warnings.warn(f"a kernel couldn't be timed: {error}", RuntimeWarning, stacklevel=2)
            return math.inf

    def bound(self, kernel: Kernel) -> float:
        """The seconds that the roofline allows a kernel, at the sizes that `measure` times."""
        work = demand(kernel, self.builder.hardware, Scene.typical(kernel))
        return self.roofline().bound(work, self.cold).seconds

    def roofline(self, again: bool = False) -> Roofline:
        """Measured once for each machine. If it is measured `again`, the higher roofs are kept."""
        builder = self.builder
        if self._roofline and not again:
            return self._roofline
        name = builder.entry("rooflines", platform.node())
        found = Roofline(**stored) if (stored := builder.cache.get(name)) else None
        if again or not found:
            probe = builder.probe()
            try:
                fresh: Roofline = self.ask([], "probe", probe, builder.hardware)
            except WorkerLostError as error:
                raise DeviceError(f"the roofline couldn't be measured: {error}") from None
            found = fresh.best(found or fresh)
            builder.cache.put(name, asdict(found))
        self._roofline = found
        return found

    def passes(self, schedule: Schedule[Any], binary: object) -> bool:
        if binary not in self.verdicts:
            try:
                problem = self.ask([schedule], "check", schedule.kernel, binary)
            except WorkerLostError as error:
                problem = str(error)
            if problem not in (None, UNTESTABLE):
                message = f"snell has a bug, and threw a candidate away because {problem}:"
                warnings.warn(f"{message}\n{schedule}", MiscompileWarning, stacklevel=2)
            self.verdicts[binary] = problem is None
        return self.verdicts[binary]

    def ask(
        self, schedules: Sequence[Schedule[Any]], method: str, *arguments: object, cycles: float = 0
    ) -> Any:
        """The worker has time for these schedules, and for so many more `cycles`."""
        process = self.process or self.start()
        estimate = sum(self.builder.scheduler.workload(x.kernel).serial for x in schedules)
        cycles += estimate * self.builder.slowdown
        patience = PATIENCE + cycles * SECONDS_PER_CYCLE
        watchdog = threading.Timer(patience, process.kill)
        watchdog.start()
        try:
            self.send((method, arguments))
            answer = pickle.load(process.stdout)  # type: ignore[arg-type]
        except (OSError, EOFError, pickle.UnpicklingError):
            status, hung = process.wait(), not watchdog.is_alive()
            self.stop()
            cause = f"gave no answer in {patience:.0f} s" if hung else f"ended with status {status}"
            raise WorkerLostError(f"its process {cause}") from None
        finally:
            watchdog.cancel()
        if isinstance(answer, SnellError):  # a GPU's context is of no use after a fault
            self.stop()
            raise WorkerLostError(str(answer))
        return answer

    def start(self) -> subprocess.Popen[bytes]:
        paths = os.pathsep.join([*filter(None, sys.path), str(PACKAGE.parent)])
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {worker.__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": paths},
            start_new_session=True,
        )
        self.send(self.builder.worker(self.cold))
        return self.process

    def send(self, message: object) -> None:
        if self.process and self.process.stdin:
            self.process.stdin.write(pickle.dumps(message))
            self.process.stdin.flush()

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            with contextlib.suppress(OSError):
                self.process.communicate()
        self.process = None
