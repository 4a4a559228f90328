"""Turns kernels into loadable code, through the cache. Each kind of device has a subclass."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Executable
from snell.compiler.scheduler import Scheduler
from snell.compiler.search.candidates import propose, recorded_or_first
from snell.errors import DeviceError
from snell.ir.digest import digest
from snell.ir.graph import Data
from snell.runtime.engine import CompiledEngine
from snell.schedulers.hardware import Hardware
from snell.schedulers.schedule import Schedule
from snell.store.cache import Cache
from snell.store.versions import compiler_version
from snell.store.weight_cache import Origin
from snell.tuning.machine import Kinship, Machine
from snell.tuning.records import Records

if TYPE_CHECKING:
    from snell.tuning.worker import Worker

Binary = TypeVar("Binary")
_T = TypeVar("_T")


class DeviceScheduler(Scheduler[Any], Protocol):
    """A scheduler, with the description of the hardware that it schedules for."""

    @property
    def hardware(self) -> Hardware: ...


class Builder(ABC, Generic[Binary]):
    """`source`, `kernels` and `load` run programs. To time them, see `can_time`."""

    can_time = False  # whether it has `candidates` and `worker`, which a search and `explain` need
    can_loop = False  # whether its engine follows `Assembly.loops`
    can_relink = False  # whether it has `relink`
    keeps_code = False  # whether `keep` spares it compiling a winner again
    slowdown = 1  # how many times its scheduler's estimate a candidate is allowed for
    core = "thread"  # what a report calls the hardware that runs one task
    caveats: tuple[str, ...] = ()  # for a report, about its times
    kinship = Kinship()

    def __init__(
        self, scheduler: DeviceScheduler, cache: Cache, toolchain: str, system: str = ""
    ) -> None:
        """Cached code holds for one `toolchain` and `system`, and trials for one `toolchain`."""
        self.scheduler, self.hardware, self.cache = scheduler, scheduler.hardware, cache
        machine = Machine.of(self.hardware)
        self.compiler = f"{compiler_version()} {toolchain}"
        self.records = Records(cache, machine, self.compiler, self.kinship)
        self._context = f"{self.compiler} {machine} {system}"

    def entry(self, folder: str, key: str) -> str:
        """A name in the cache for something that only holds for this compiler and this machine."""
        return f"{folder}/{digest(self._context + key)}"

    def schedule(self, kernel: Kernel) -> Schedule[Any]:
        """The one that its record gives, as far as that applies, and else the first candidate."""
        recorded = self.records.get(kernel.record).choices
        candidate = recorded_or_first(functools.partial(propose, kernel, self.scheduler), recorded)
        if not candidate.follows(recorded):
            self.records.report_unfit(kernel.record)
        schedule: Schedule[Any] = candidate.schedule
        return schedule

    def winner_key(self, kernel: Kernel) -> str:
        """Settles a kernel's schedule, without the time that making it takes."""
        record = self.records.get(kernel.record)
        return f"{kernel.key} {sorted(record.choices.items())}"

    def printed(
        self, kernels: Iterable[Kernel], write: Callable[[Schedule[Any]], _T]
    ) -> dict[Kernel, _T]:
        """What `write` makes of each kernel's best known schedule, through the cache."""
        found = {}
        for kernel in kernels:
            name = self.entry("kernels", self.winner_key(kernel))
            if (part := self.cache.get_object(name)) is None:
                self.cache.put_object(name, part := write(self.schedule(kernel)))
            found[kernel] = part
        return found

    def description(self) -> dict[str, Any]:
        """The device's `model`, and its `features`."""
        rows = dict.fromkeys(x.name.partition("/")[0] for x in self.hardware.instructions)
        return {"model": str(self.records.machine), "features": [*rows]}

    def is_current(self, engine: CompiledEngine) -> bool:
        """Whether the records still give the kernels that an engine was loaded with."""
        return self.kernels(engine.executable.kernels) == engine.code

    @abstractmethod
    def source(self, schedule: Schedule[Any]) -> str:
        """The generated code, for people to read."""

    @abstractmethod
    def kernels(self, kernels: Sequence[Kernel]) -> dict[Kernel, Binary]:
        """Each kernel's best known schedule. What is cached isn't even scheduled again."""

    @abstractmethod
    def load(
        self, executable: Executable, weights: Mapping[str, Data], origin: Origin | None
    ) -> CompiledEngine:
        """`origin` names the files that the weights come from, if they do."""

    def relink(self, engine: Any, executable: Executable) -> CompiledEngine:
        """As `load`, but with the weights that an engine of this builder's already holds."""
        raise DeviceError(f"{self.hardware.name} can't share weights between programs")

    def candidates(
        self, schedules: Sequence[Schedule[Any]], cache: Cache
    ) -> Sequence[Binary | None]:
        """They are built in a `cache` that is thrown away. None for one not worth running."""
        raise DeviceError(f"{self.hardware.name} can't time candidates")

    def twin(self) -> Callable[[], "Builder[Binary]"] | None:
        """Makes this builder in other processes, which then make candidates side by side."""
        return None

    def keep(self, kernel: Kernel, binary: Binary) -> None:
        """This candidate has become the kernel's winner, so `kernels` may use its code."""

    def compile_seconds(self, schedule: Schedule[Any]) -> float:
        """A guess, by which the search avoids candidates that would take the time of many."""
        return 0

    def can_slice(self, schedule: Schedule[Any]) -> bool:
        """Whether the worker may time its first tasks alone, and estimate the rest."""
        return False

    def worker(self, cold: bool) -> Callable[[], "Worker[Binary]"]:
        """Makes the one that checks and times candidates. It is pickled to another process."""
        raise DeviceError(f"{self.hardware.name} can't time candidates")

    def probe(self) -> Binary | None:
        """The code with which that worker measures the roofline, if it needs any."""
        return None
