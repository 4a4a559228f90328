"""Compiles kernels for a GPU, or for its emulator."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from snell.backends.cuda import blas, emulator, nvrtc, printer
from snell.backends.cuda.engine import CudaEngine, all_launches
from snell.backends.cuda.job import Binary
from snell.backends.cuda.opening import open_device
from snell.backends.cuda.printer import Part
from snell.backends.cuda.worker import CudaWorker
from snell.backends.gpu.builder import SOFTWARE_SLOWDOWN, GpuBuilder
from snell.backends.gpu.engine import require_room
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Executable
from snell.ir.graph import Data
from snell.runtime import limits
from snell.runtime.engine import CompiledEngine
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.gpu.scheduler import GpuScheduler
from snell.schedulers.schedule import Schedule
from snell.store.cache import Cache
from snell.store.weight_cache import Origin

EMULATED = "These are the emulator's times, which say nothing of a GPU's."


class CudaBuilder(GpuBuilder[Binary]):
    can_loop = True

    def __init__(self, name: str, cache: Cache, tf32: bool = False, libraries: bool = True) -> None:
        self.name, self.device, self.tf32 = name, open_device(name, cache), tf32
        target = self.device.target
        toolchain = emulator.host() if self.device.is_emulated else f"nvrtc {nvrtc.version()}"
        hardware = target.hardware(tf32, blas.libraries(self.device) if libraries else ())
        super().__init__(GpuScheduler(hardware), cache, toolchain, str(hardware.libraries))
        if self.device.is_emulated:
            self.slowdown, self.caveats = SOFTWARE_SLOWDOWN, (EMULATED,)

    def compile(self, text: str) -> nvrtc.Compiled:
        if self.device.is_emulated:
            return nvrtc.Compiled(emulator.compile_kernel(text, self.device.target))
        return nvrtc.compile_kernel(text, self.device.target.architecture)

    def source(self, schedule: Schedule[Any]) -> str:
        return printer.source([_part(schedule)])

    def parts(self, kernels: Iterable[Kernel]) -> dict[Kernel, Part]:
        return self.printed(kernels, _part)

    def kernels(self, kernels: Sequence[Kernel]) -> dict[Kernel, Binary]:
        binaries = self.binaries([(x,) for x in self.parts(kernels).values()], self.cache)
        return dict(zip(kernels, binaries, strict=True))

    def candidates(self, schedules: Sequence[Schedule[Any]], cache: Cache) -> list[Binary | None]:
        """One that spills registers is dropped, unless it is the kernel's present schedule."""
        binaries = self.binaries([(_part(x),) for x in schedules], cache)
        pairs = zip(schedules, binaries, strict=True)
        return [
            None if b.spilled_bytes and x.label != self.schedule(x.kernel).label else b
            for x, b in pairs
        ]

    def binaries(self, launches: Sequence[tuple[Part, ...]], cache: Cache) -> list[Binary]:
        """They compile side by side."""

        def build(parts: tuple[Part, ...]) -> Binary:
            if parts[0].gemm:
                return Binary(None, parts)
            name = self.entry("kernels", text := printer.source(parts))
            entry = cache.get(name)
            if not (blob := cache.get_blob(entry["library"] if entry else None)):
                made = self.compile(text)
                blob = cache.put_blob(made.image)
                entry = {"library": blob.checksum, "spilled": made.spilled_bytes}
                cache.put(name, entry)
            return Binary(blob, parts, entry["spilled"])

        compilers, distinct = ThreadPoolExecutor(limits.cores()), dict.fromkeys(launches)
        try:
            built = dict(zip(distinct, compilers.map(build, distinct), strict=True))
        finally:
            compilers.shutdown(cancel_futures=True)
        return [built[x] for x in launches]

    def load(
        self, executable: Executable, weights: Mapping[str, Data], origin: Origin | None
    ) -> CudaEngine:
        require_room(executable, self.device)
        parts = self.parts(executable.kernels)
        binaries = self._launched(executable, parts)
        return CudaEngine(executable, parts, binaries, weights, self.device, self.tf32)

    def relink(self, engine: CudaEngine, executable: Executable) -> CudaEngine:
        other = engine.running(executable, self.parts(executable.kernels))
        other.binaries = self._launched(executable, other.code)
        return other

    def _launched(
        self, executable: Executable, parts: Mapping[Kernel, Part]
    ) -> dict[tuple[Part, ...], Binary]:
        launches = all_launches(executable, parts)
        return dict(zip(launches, self.binaries(launches, self.cache), strict=True))

    def is_current(self, engine: CompiledEngine) -> bool:
        return self.parts(engine.executable.kernels) == engine.code

    def worker(self, cold: bool) -> Callable[[], CudaWorker]:
        return functools.partial(_worker, self.name, self.cache.folder, self.tf32, cold)


def _part(schedule: Schedule[Any]) -> Part:
    assert isinstance(schedule, GpuSchedule)
    return printer.part(schedule)


def _worker(name: str, cache: Path, tf32: bool, cold: bool) -> CudaWorker:
    return CudaWorker(open_device(name, Cache(cache)), tf32, cold)
