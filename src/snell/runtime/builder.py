"""Turns kernels into loadable code, through the cache."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from snell.backends.cpu import printer, toolchain
from snell.backends.cpu.pool import Binary
from snell.backends.cpu.targets import Target
from snell.compiler.emit import emit
from snell.compiler.kernel import Kernel
from snell.compiler.schedule import Schedule
from snell.compiler.search import winner
from snell.compiler.terms import digest
from snell.runtime import vetting
from snell.runtime.cache import Cache
from snell.runtime.machine import Machine
from snell.runtime.records import Records

PACKAGE = Path(__file__).parents[1]


@functools.cache
def code_version(*folders: str) -> str:
    """Changes whenever the code in these folders of the package does."""
    found = (path for folder in folders for path in (PACKAGE / folder).rglob("*"))
    files = sorted(path for path in found if path.suffix in (".py", ".egg", ".h", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def source(schedule: Schedule) -> tuple[str, int]:
    """C for a schedule, and the scratch bytes that each thread needs to run it."""
    nest = emit(schedule)
    return printer.source(nest), nest.scratch_bytes


class Builder:
    def __init__(self, target: Target, threads: int, cache: Cache) -> None:
        self.target, self.cache, self.hardware = target, cache, target.hardware(threads)
        machine = Machine.of(self.hardware)
        compiler = f"{code_version('ir', 'compiler', 'backends')} zig {toolchain.version()}"
        self.records = Records(cache, machine, compiler)
        self._context = f"{compiler} {machine} {target.architecture} {target.system}"

    def entry(self, folder: str, key: str) -> str:
        """A name in the cache for something that only holds for this compiler and this machine."""
        return f"{folder}/{digest(self._context + key)}"

    def schedule(self, kernel: Kernel) -> Schedule:
        record = self.records.best(kernel.record)
        if record.steps and not vetting.in_proportion(record.steps, kernel):
            record = replace(record, steps=None)
        return winner(kernel, self.hardware, record)

    def kernels(self, kernels: Sequence[Kernel]) -> dict[Kernel, Binary]:
        """Each kernel's best known schedule. What is cached isn't even scheduled again."""
        records = (self.records.best(x.record) for x in kernels)
        jobs = (
            (
                f"{x.key} {record.steps} {sorted(record.choices.items())}",
                functools.partial(lambda x: source(self.schedule(x)), x),
            )
            for x, record in zip(kernels, records, strict=True)
        )
        return dict(zip(kernels, self._build(jobs, self.cache), strict=True))

    def candidates(self, schedules: Sequence[Schedule], cache: Cache) -> list[Binary]:
        return self._build(
            ((f"{x.kernel.key} {x.steps}", functools.partial(source, x)) for x in schedules), cache
        )

    def pool(self) -> Path:
        return self.handwritten('#include "pool.c"').path

    def handwritten(self, text: str) -> Binary:
        return self._build([(text, lambda: (text, 0))], self.cache)[0]

    def _build(
        self, jobs: Iterable[tuple[str, Callable[[], tuple[str, int]]]], cache: Cache
    ) -> list[Binary]:
        def compile_one(name: str, text: str, scratch: int) -> Binary:
            path = cache.put_blob(toolchain.compile_library(text, self.target))
            cache.put(name, {"library": path.stem, "scratch": scratch})
            return Binary(path, scratch)

        results: list[Callable[[], Binary]] = []
        compilers = ThreadPoolExecutor(os.cpu_count())
        try:
            for key, write in jobs:
                name = self.entry("kernels", key)
                if (entry := cache.get(name)) and (path := cache.get_blob(entry["library"])):
                    results.append(functools.partial(Binary, path, entry["scratch"]))
                else:  # the next source is written while this one compiles
                    results.append(compilers.submit(compile_one, name, *write()).result)
            return [result() for result in results]
        finally:
            compilers.shutdown(cancel_futures=True)
