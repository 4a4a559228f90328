"""Runs the compiler on a device's scheduler, with its records and a bench for the search."""

import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from snell.backends.builder import Builder
from snell.compiler.link.executable import Executable
from snell.compiler.pipeline import compile_functions
from snell.compiler.search.records import Record
from snell.compiler.search.rounds import Tuning
from snell.driver.racing import race
from snell.driver.settings import Settings
from snell.ir.graph import Function
from snell.tuning import progress
from snell.tuning.bench import Bench, is_cold

LEAST_BUDGET = 1e-6  # seconds. A search with no time left must still record what it starts from


def compile_anew(
    functions: Mapping[str, Function], builder: Builder[Any], settings: Settings
) -> Executable:
    if settings.budget and not builder.can_time:
        message = f"the device {settings.device} can't time candidates, so the budget is ignored"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        settings = replace(settings, budget=0)
    cold = is_cold(functions)
    with Bench(builder, cold) as bench, progress.searching(settings.budget) as report:
        tuning = Tuning(builder.records, bench, settings.budget, report)
        if settings.budget:
            deadline = time.monotonic() + settings.budget
            race(functions, builder, tuning)
            tuning = replace(tuning, budget=max(deadline - time.monotonic(), LEAST_BUDGET))
        executable = compile_functions(functions, builder.scheduler, tuning)
    if settings.budget:
        executable = _conclude(executable, builder)
    if settings.debug:
        _show(functions, executable, builder, settings.debug)
    return executable


def _conclude(executable: Executable, builder: Builder[Any]) -> Executable:
    """A plan that no rival beat is a result too: unrecorded, it would be searched on import."""
    records, plans, substitutes = builder.records, {**executable.plans}, {**executable.substitutes}
    for key in plans:
        own = records.own(key)
        if own is None or (key in substitutes and not own.settled):
            plans[key] = substitutes.pop(key, plans[key])
            records.put(key, Record(plans[key]))
    if imported := sum(records.get(x.record).settled for x in executable.tunable):
        progress.left_alone(imported, len(executable.tunable))
    return replace(executable, plans=plans, substitutes=substitutes)


def _show(
    functions: Mapping[str, Function], executable: Executable, builder: Builder[Any], level: int
) -> None:
    """Level 1 prints the kernels and their schedules, 2 every stage, and 3 the source too."""
    sections: list[tuple[str, object]] = []
    for name, entry in executable.entries.items() if level >= 2 else ():
        sections.append((f"graph {name}", functions[name]))
        sections += [(f"{name} with {[(x.lo, x.hi) for x in a.dims]}", a) for a in entry.assemblies]
    for kernel in executable.kernels:
        schedule, name = builder.schedule(kernel), kernel.key[:8]
        sections.append((f"kernel {name}", "\n".join(map(str, [*kernel.buffers, kernel]))))
        sections.append((f"schedule {name}", schedule))
        sections += [(f"source {name}", builder.source(schedule))] if level >= 3 else []
    for title, body in sections:
        print(f"== {title}\n{body}\n", file=sys.stderr)
