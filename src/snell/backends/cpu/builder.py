"""Compiles kernels for this CPU, each to a library of its own."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from snell.backends.builder import Builder
from snell.backends.cpu import toolchain
from snell.backends.cpu.engine import CpuEngine
from snell.backends.cpu.pool import Binary
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target
from snell.compiler.kernel import masks
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Executable
from snell.ir.graph import Data, Op
from snell.runtime import calls, cancellation, limits, memory
from snell.schedulers.cpu.heuristics.counts import statements
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.cpu.scheduler import CpuScheduler
from snell.schedulers.schedule import Schedule
from snell.schedulers.stages import ROOT
from snell.store.cache import Cache
from snell.store.weight_cache import Origin
from snell.tuning.machine import Family, Kinship

SECONDS_PER_STATEMENT = 1.5e-4  # to write and compile it


def source(schedule: Schedule[Any], suffix: str = "", earlier: str = "") -> tuple[str, int]:
    """C for a schedule, and the scratch bytes that each thread needs to run it."""
    from snell.backends.cpu import printer  # a warm start needs neither these nor the worker
    from snell.schedulers.cpu.emit import emit

    assert isinstance(schedule, CpuSchedule)
    nest = emit(schedule)
    return printer.source(nest, suffix, earlier), nest.scratch_bytes


class CpuBuilder(Builder[Binary]):
    can_time = can_loop = can_relink = keeps_code = True
    kinship = Kinship({x.name: Family("cpu", x.architecture, x.lanes) for x in INSTRUCTION_SETS})

    def __init__(self, target: Target, threads: int, cache: Cache) -> None:
        self.target = target
        scheduler = CpuScheduler(target.hardware(threads))
        system = f"{target.isa.name} {target.architecture} {target.system}"
        super().__init__(scheduler, cache, f"zig {toolchain.version()}", system)

    def source(self, schedule: Schedule[Any]) -> str:
        return source(schedule)[0]

    def kernels(self, kernels: Sequence[Kernel]) -> dict[Kernel, Binary]:
        def write(kernel: Kernel) -> tuple[str, int]:
            return source(self.schedule(kernel))

        jobs = ((self.winner_key(x), functools.partial(write, x)) for x in kernels)
        binaries = self._build(jobs, toolchain.KERNEL_FLAGS)
        return dict(zip(kernels, binaries, strict=True))

    def candidates(self, schedules: Sequence[Schedule[Any]], cache: Cache) -> list[Binary]:
        """They share a library, since the compiler takes as long to start as a small kernel."""
        text, scratch = "", {}
        for number, schedule in enumerate(schedules):
            own, scratch[f"_{number}"] = source(schedule, f"_{number}", text)
            text += own
        if not text:
            return []
        blob = cache.put_blob(toolchain.compile_library(text, self.target, toolchain.KERNEL_FLAGS))
        return [Binary.of(blob, nbytes, suffix) for suffix, nbytes in scratch.items()]

    def twin(self) -> Callable[[], "CpuBuilder"]:
        return functools.partial(CpuBuilder, self.target, self.hardware.threads, self.cache)

    def keep(self, kernel: Kernel, binary: Binary) -> None:
        self.cache.put_blob(binary.data)
        _enter(self.cache, self.entry("kernels", self.winner_key(kernel)), binary)

    def compile_seconds(self, schedule: Schedule[Any]) -> float:
        assert isinstance(schedule, CpuSchedule)
        return SECONDS_PER_STATEMENT * statements(schedule)

    def can_slice(self, schedule: Schedule[Any]) -> bool:
        """Not if each thread does something before its tasks, or if masks make them unequal."""
        is_masked = masks.limits(schedule.kernel) or schedule.conditions
        return not is_masked and not schedule.children.get((ROOT, 0))

    def load(
        self, executable: Executable, weights: Mapping[str, Data], origin: Origin | None
    ) -> CpuEngine:
        memory.require(calls.weight_bytes(executable), "the weights")
        code = self.kernels(executable.kernels)
        engine = CpuEngine(executable, code, self.pool(), self.hardware.threads)
        engine.load_weights(weights, origin, self.cache, self.compiler)
        return engine

    def relink(self, engine: CpuEngine, executable: Executable) -> CpuEngine:
        code = self.kernels(executable.kernels)
        other = CpuEngine(executable, code, engine.pool, engine.threads)
        other.stored = {key: x for key, x in engine.stored.items() if key.kind is Op.WEIGHT}
        return other

    def worker(self, cold: bool) -> Callable[[], Any]:
        from snell.backends.cpu.worker import CpuWorker

        return functools.partial(CpuWorker, self.pool(), self.hardware.threads, cold)

    def probe(self) -> Binary:
        from snell.backends.cpu import probe

        return self.handwritten(probe.source(self.hardware))

    def pool(self) -> Binary:
        return self.handwritten('#include "runtime.c"')

    def handwritten(self, text: str, flags: Sequence[str] = ()) -> Binary:
        return self._build([(text, lambda: (text, 0))], flags)[0]

    def _build(
        self,
        jobs: Iterable[tuple[str, Callable[[], tuple[str, int]]]],
        flags: Sequence[str],
    ) -> list[Binary]:
        def compile_one(name: str, text: str, scratch: int) -> Binary:
            blob = self.cache.put_blob(toolchain.compile_library(text, self.target, flags))
            return _enter(self.cache, name, Binary.of(blob, scratch))

        results: list[Callable[[], Binary]] = []
        compilers = ThreadPoolExecutor(limits.cores())
        try:
            for key, write in jobs:
                cancellation.check()
                name = self.entry("kernels", key)
                if (entry := self.cache.get(name)) and (
                    blob := self.cache.get_blob(entry["library"])
                ):
                    fields = blob, entry["scratch"], entry["suffix"]
                    results.append(functools.partial(Binary.of, *fields))
                else:  # the next source is written while this one compiles
                    results.append(compilers.submit(compile_one, name, *write()).result)
            return [result() for result in results]
        finally:
            compilers.shutdown(cancel_futures=True)


def _enter(cache: Cache, name: str, binary: Binary) -> Binary:
    entry = {"library": binary.checksum, "scratch": binary.scratch_bytes, "suffix": binary.suffix}
    cache.put(name, entry)
    return binary
