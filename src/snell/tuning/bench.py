"""Compiles, checks and times candidates for the search. They run in a process of their own."""

import math
import platform
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, Protocol, Self

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.scheduler import Scheduler
from snell.errors import DeviceError, MiscompileWarning
from snell.ir.graph import Function, Op
from snell.runtime.engine import named
from snell.schedulers.hardware import Hardware
from snell.schedulers.schedule import Schedule
from snell.store.cache import Cache
from snell.tuning.compilers import Compilers, Failure, Maker, compiled
from snell.tuning.demand import demand
from snell.tuning.fixtures import Scene
from snell.tuning.process import Process, ProcessLostError
from snell.tuning.roofline import Roofline
from snell.tuning.screening import Entrant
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
    def twin(self) -> Callable[[], Maker] | None: ...
    def kernels(self, kernels: Sequence[Kernel]) -> Mapping[Kernel, Any]: ...
    def keep(self, kernel: Kernel, binary: Any) -> None: ...
    def schedule(self, kernel: Kernel) -> Schedule[Any]: ...
    def compile_seconds(self, schedule: Schedule[Any]) -> float: ...
    def can_slice(self, schedule: Schedule[Any]) -> bool: ...
    def worker(self, cold: bool) -> Callable[[], Worker[Any]]: ...
    def probe(self) -> Any: ...


class Bench:
    def __init__(self, builder: CandidateBuilder, cold: bool) -> None:
        """`cold` says that the program's weights are too large to stay in a cache."""
        self.builder, self.cold = builder, cold
        self.deadline = math.inf  # at which whatever it is doing ends, with OutOfTimeError
        self.process: Process | None = None
        self.compilers: Compilers | None = None
        self.verdicts: dict[str, bool] = {}
        self.wrong: set[str] = set()  # the labels of those that gave wrong results
        self._kept: dict[str, Any] = {}  # the code of incumbents and finalists, by their labels,
        self._latest: dict[str, Any] = {}  # and of the last batch
        self._roofline: Roofline | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for running in (self.process, self.compilers):
            if running:
                running.stop()
        if "_folder" in vars(self):
            self._folder.cleanup()

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="snell-", ignore_cleanup_errors=True)

    def recall(self, schedule: Schedule[Any]) -> None:
        """If it is its kernel's recorded winner, the cache probably has its code."""
        kernel, label = schedule.kernel, schedule.label
        if label not in self._kept and self.builder.schedule(kernel).label == label:
            self._kept[label] = self.builder.kernels([kernel])[kernel]

    def price(self, schedule: Schedule[Any]) -> float:
        return self.builder.compile_seconds(schedule)

    def keep(self, schedule: Schedule[Any]) -> None:
        """It is now its kernel's recorded winner, and needn't be compiled again."""
        if binary := self._kept.get(schedule.label):
            self.builder.keep(schedule.kernel, binary)

    def _binaries(
        self, schedules: Sequence[Schedule[Any]], meanwhile: Callable[[], None] | None = None
    ) -> list[Any]:
        """None for one that isn't to be run."""
        known = self._latest | self._kept
        missing = list({x.label: x for x in schedules if x.label not in known}.values())
        if meanwhile and missing and (twin := self.builder.twin()):
            self.start()
            self.compilers = self.compilers or Compilers(twin, self._folder.name)
            prices = list(map(self.price, missing))
            made = self.compilers.compile(missing, prices, meanwhile, self.deadline)
        else:
            made = compiled(self.builder, missing, self._folder.name)
            if meanwhile:
                meanwhile()
        for schedule, binary in zip(missing, made, strict=True):
            if isinstance(binary, Failure):
                _report(schedule, f"it didn't compile ({binary.cause})")
            known[schedule.label] = None if isinstance(binary, Failure) else binary
        if meanwhile:
            self._latest = {x.label: known[x.label] for x in schedules}
        return [known[x.label] for x in schedules]

    def screen(
        self, schedules: Sequence[Schedule[Any]], meanwhile: Callable[[], None]
    ) -> list[float]:
        """Rough seconds for each. Only the first is checked, which is the incumbent's.
        `meanwhile` is called while they compile."""
        pairs = list(zip(schedules, self._binaries(schedules, meanwhile), strict=True))
        if pairs and pairs[0][1]:
            self.passes(*pairs[0])
        binaries = [None if x.label in self.wrong else binary for x, binary in pairs]
        try:
            return self._timed("screen", schedules, binaries)
        except ProcessLostError:  # the checks will find the culprit
            return self.measure(schedules)

    def measure(self, schedules: Sequence[Schedule[Any]]) -> list[float]:
        """Seconds for each, timed in turns. Infinity for one that fails its check, or can't run."""
        pairs = list(zip(schedules, self._binaries(schedules), strict=True))
        self._kept |= {schedule.label: binary for schedule, binary in pairs}
        right = [binary if binary and self.passes(x, binary) else None for x, binary in pairs]
        try:
            return self._timed("time", schedules, right)
        except ProcessLostError as error:
            warnings.warn(f"candidates couldn't be timed: {error}", RuntimeWarning, stacklevel=2)
            return [math.inf] * len(schedules)

    def _timed(
        self, method: str, schedules: Sequence[Schedule[Any]], binaries: Sequence[Any]
    ) -> list[float]:
        pairs = [(x, binary) for x, binary in zip(schedules, binaries, strict=True) if binary]
        field = [Entrant(x.kernel, binary, self.builder.can_slice(x)) for x, binary in pairs]
        times = iter(self.ask([x for x, _ in pairs], method, field) if field else ())
        return [next(times) if binary else math.inf for binary in binaries]

    def time(self, kernel: Kernel, binary: object, scene: Scene) -> float:
        """Seconds for a kernel that needs no check. Infinity if it fails on these arguments."""
        work = demand(kernel, self.builder.hardware, scene)
        try:
            cycles = work.instructions + work.nbytes
            return float(self.ask([], "time_alone", kernel, binary, scene, cycles=cycles))
        except ProcessLostError as error:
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
            except ProcessLostError as error:
                raise DeviceError(f"the roofline couldn't be measured: {error}") from None
            found = fresh.best(found or fresh)
            builder.cache.put(name, asdict(found))
        self._roofline = found
        return found

    def passes(self, schedule: Schedule[Any], binary: object) -> bool:
        if schedule.label not in self.verdicts:
            kernel = schedule.kernel
            witness = self.builder.kernels([kernel])[kernel] if kernel.is_recurrence else None
            try:
                problem = self.ask([schedule], "check", kernel, binary, witness)
                if problem not in (None, UNTESTABLE):
                    self.wrong.add(schedule.label)
            except ProcessLostError as error:
                problem = str(error)
            if problem not in (None, UNTESTABLE):
                _report(schedule, problem)
            self.verdicts[schedule.label] = problem is None
        return self.verdicts[schedule.label]

    def ask(
        self, schedules: Sequence[Schedule[Any]], method: str, *arguments: object, cycles: float = 0
    ) -> Any:
        """The worker has time for these schedules, and for so many more `cycles`."""
        estimate = sum(self.builder.scheduler.workload(x.kernel).serial for x in schedules)
        cycles += estimate * self.builder.slowdown
        patience = PATIENCE + cycles * SECONDS_PER_CYCLE
        return self.start().call(method, *arguments, patience=patience, deadline=self.deadline)

    def start(self) -> Process:
        if not self.process or not self.process.is_alive:
            self.process = Process(self.builder.worker(self.cold), self._folder.name)
        return self.process


def _report(schedule: Schedule[Any], problem: str) -> None:
    message = f"snell has a bug, and threw a candidate away because {problem}:"
    warnings.warn(f"{message}\n{schedule}", MiscompileWarning, stacklevel=3)
