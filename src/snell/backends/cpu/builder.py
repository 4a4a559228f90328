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
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Executable
from snell.ir.graph import Data
from snell.runtime import calls, limits, memory
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.cpu.scheduler import CpuScheduler
from snell.schedulers.schedule import Schedule
from snell.store.cache import Cache
from snell.store.weight_cache import Origin
from snell.tuning.machine import Family, Kinship


def source(schedule: Schedule[Any]) -> tuple[str, int]:
    """C for a schedule, and the scratch bytes that each thread needs to run it."""
    from snell.backends.cpu import printer  # a warm start needs neither these nor the worker
    from snell.schedulers.cpu.emit import emit

    assert isinstance(schedule, CpuSchedule)
    nest = emit(schedule)
    return printer.source(nest), nest.scratch_bytes


class CpuBuilder(Builder[Binary]):
    can_time = can_loop = True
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
        binaries = self._build(jobs, self.cache, toolchain.KERNEL_FLAGS)
        return dict(zip(kernels, binaries, strict=True))

    def candidates(self, schedules: Sequence[Schedule[Any]], cache: Cache) -> list[Binary]:
        jobs = ((f"{x.kernel.key} {x.steps}", functools.partial(source, x)) for x in schedules)
        return self._build(jobs, cache, toolchain.KERNEL_FLAGS)

    def load(
        self, executable: Executable, weights: Mapping[str, Data], origin: Origin | None
    ) -> CpuEngine:
        memory.require(calls.weight_bytes(executable), "the weights")
        code = self.kernels(executable.kernels)
        engine = CpuEngine(executable, code, self.pool(), self.hardware.threads)
        engine.load_weights(weights, origin, self.cache, self.compiler)
        return engine

    def worker(self, cold: bool) -> Callable[[], Any]:
        from snell.backends.cpu.worker import CpuWorker

        return functools.partial(CpuWorker, self.pool(), self.hardware.threads, cold)

    def probe(self) -> Binary:
        from snell.backends.cpu import probe

        return self.handwritten(probe.source(self.hardware))

    def pool(self) -> Binary:
        return self.handwritten('#include "pool.c"')

    def handwritten(self, text: str, flags: Sequence[str] = ()) -> Binary:
        return self._build([(text, lambda: (text, 0))], self.cache, flags)[0]

    def _build(
        self,
        jobs: Iterable[tuple[str, Callable[[], tuple[str, int]]]],
        cache: Cache,
        flags: Sequence[str],
    ) -> list[Binary]:
        def compile_one(name: str, text: str, scratch: int) -> Binary:
            blob = cache.put_blob(toolchain.compile_library(text, self.target, flags))
            cache.put(name, {"library": blob.checksum, "scratch": scratch})
            return Binary.of(blob, scratch)

        results: list[Callable[[], Binary]] = []
        compilers = ThreadPoolExecutor(limits.cores())
        try:
            for key, write in jobs:
                name = self.entry("kernels", key)
                if (entry := cache.get(name)) and (blob := cache.get_blob(entry["library"])):
                    results.append(functools.partial(Binary.of, blob, entry["scratch"]))
                else:  # the next source is written while this one compiles
                    results.append(compilers.submit(compile_one, name, *write()).result)
            return [result() for result in results]
        finally:
            compilers.shutdown(cancel_futures=True)
