"""Turns kernels into loadable code, through the cache. Each kind of device has a subclass."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Executable
from snell.compiler.scheduler import Scheduler
from snell.compiler.search.candidates import propose, recorded_or_first
from snell.ir.digest import digest
from snell.ir.graph import Data
from snell.runtime.engine import Compiled
from snell.schedulers.hardware import Hardware
from snell.schedulers.schedule import Schedule
from snell.store.cache import Cache
from snell.store.weight_cache import Origin
from snell.tuning.machine import Machine
from snell.tuning.records import Records
from snell.tuning.worker import Worker

PACKAGE = Path(__file__).parents[1]
_CODE = ".py", ".egg", ".h", ".c", ".cuh", ".cu", ".cpp", ".wgsl"
Binary = TypeVar("Binary")
_T = TypeVar("_T")


@functools.cache
def code_version(*folders: str) -> str:
    """Changes whenever the code in these folders of the package does."""
    found = (path for folder in folders for path in (PACKAGE / folder).rglob("*"))
    files = sorted(path for path in found if path.suffix in _CODE)
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


class Builder(ABC, Generic[Binary]):
    def __init__(
        self,
        scheduler: Scheduler[Any],
        hardware: Hardware,
        cache: Cache,
        toolchain: str,
        system: str,
    ) -> None:
        self.scheduler, self.hardware, self.cache = scheduler, hardware, cache
        machine = Machine.of(hardware)
        self.compiler = f"{code_version('ir', 'compiler', 'schedulers', 'backends')} {toolchain}"
        self.records = Records(cache, machine, self.compiler)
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

    @abstractmethod
    def source(self, schedule: Schedule[Any]) -> str: ...

    @abstractmethod
    def kernels(self, kernels: Sequence[Kernel]) -> dict[Kernel, Binary]:
        """Each kernel's best known schedule. What is cached isn't even scheduled again."""

    @abstractmethod
    def candidates(
        self, schedules: Sequence[Schedule[Any]], cache: Cache
    ) -> Sequence[Binary | None]:
        """None for one that isn't worth running."""

    @abstractmethod
    def load(
        self, executable: Executable, weights: Mapping[str, Data], origin: Origin | None
    ) -> Compiled: ...

    @abstractmethod
    def worker(self, cold: bool) -> Callable[[], Worker[Binary]]:
        """Makes the one that checks and times candidates. It is pickled to another process."""

    @abstractmethod
    def probe(self) -> Binary | None:
        """The code with which that worker measures the roofline, if it needs any."""
