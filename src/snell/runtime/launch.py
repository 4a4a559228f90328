"""From functions to a program on a device."""

import sys
from collections.abc import Mapping

from snell.backends.cpu.targets import Target, usable_targets
from snell.compiler.pipeline import Executable, compile_functions
from snell.compiler.search import Tuning
from snell.ir.graph import Function, Op
from snell.runtime import progress
from snell.runtime.bench import Bench
from snell.runtime.builder import Builder, source
from snell.runtime.cache import Cache
from snell.runtime.engine import Interpreter, named
from snell.runtime.native import Native
from snell.runtime.program import Program
from snell.runtime.settings import Settings

STAYS_IN_CACHE = 8 << 20  # bytes of weights


def build(
    functions: Mapping[str, Function], settings: Settings, target: Target | None = None
) -> Program:
    if settings.device == "reference":
        return Program(functions, Interpreter(functions), settings.device)
    builder = Builder(target or usable_targets()[0], settings.threads, Cache(settings.cache))
    cold = sum(node.bits for node in named(functions, Op.WEIGHT).values()) > 8 * STAYS_IN_CACHE
    with Bench(builder, cold) as bench, progress.searching(settings.budget) as report:
        tuning = Tuning(builder.records, bench, settings.budget, report)
        executable = compile_functions(functions, builder.hardware, tuning)
    if settings.debug:
        _show(executable, builder, settings.debug)
    return Program(functions, Native(executable, builder), settings.device)


def _show(executable: Executable, builder: Builder, level: int) -> None:
    """Level 1 prints the kernels and their schedules, 2 every stage, and 3 the C too."""
    sections: list[tuple[str, object]] = []
    for name, entry in executable.entries.items() if level >= 2 else ():
        sections.append((f"graph {name}", entry.function))
        sections += [(f"{name} with {[(x.lo, x.hi) for x in a.dims]}", a) for a in entry.assemblies]
    for kernel in executable.kernels:
        schedule, name = builder.schedule(kernel), kernel.key[:8]
        sections.append((f"kernel {name}", "\n".join(map(str, [*kernel.buffers, kernel]))))
        sections.append((f"schedule {name}", schedule))
        sections += [(f"source {name}", source(schedule)[0])] if level >= 3 else []
    for title, body in sections:
        print(f"== {title}\n{body}\n", file=sys.stderr)
