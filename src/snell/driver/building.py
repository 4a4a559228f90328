"""From functions to a program on a device, skipping whatever the cache already holds."""

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from snell.backends import registry
from snell.backends.builder import Builder
from snell.backends.registry import REFERENCE
from snell.compiler.link.executable import Executable
from snell.compiler.pipeline import compile_functions
from snell.compiler.search.records import Record
from snell.compiler.search.rounds import Tuning
from snell.driver.program import Program
from snell.driver.settings import Settings
from snell.ir.digest import digest, signature
from snell.ir.graph import SOURCES, Function, Op
from snell.runtime import calls
from snell.runtime.engine import Interpreter, named
from snell.store import eviction
from snell.store.versions import code_version
from snell.store.weight_cache import Origin
from snell.tuning import progress, strict
from snell.tuning.bench import Bench, is_cold
from snell.tuning.encoding import Winners
from snell.tuning.records import Database

Functions = Mapping[str, Function]


def build(functions: Functions, settings: Settings, builder: Builder[Any] | None = None) -> Program:
    if settings.device == REFERENCE:
        return Program(functions, Interpreter(functions), settings.device)
    builder, name = builder or registry.builder(settings), fingerprint(functions)
    executable = _recall(name, builder, settings) or _compile(name, functions, builder, settings)
    return _load(functions, executable, builder, settings)


def workspace(functions: Functions, settings: Settings) -> int:
    """Plans them, and gives the bytes for the values in between, at the largest sizes."""
    if settings.device == REFERENCE:
        return 0
    builder, name = registry.builder(settings), fingerprint(functions)
    executable = _recall(name, builder, settings) or _compile(name, functions, builder, settings)
    return max(map(calls.arena_bytes, executable.entries.values()))


def build_saved(
    functions: Functions,
    winners: Winners,
    origin: Origin | None,
    settings: Settings,
    approve: Callable[[Executable], None] = lambda _: None,
) -> Program:
    """As `build`, with winners that come before the cache's records. `approve` sees the plans
    before any memory is taken for them."""
    if settings.device == REFERENCE:
        program = build(functions, settings)
    else:
        builder = registry.builder(settings)
        builder.records.database = Database(builder.cache, winners)
        # Two tunings of one graph mustn't take each other's place in the cache.
        name = fingerprint(functions) + digest(str(winners))
        executable = _recall(name, builder, settings) or _compile(
            name, functions, builder, settings
        )
        approve(executable)
        program = _load(functions, executable, builder, settings, origin)
    used = program._winners
    program._winners = {x: winners.get(x, {}) | used.get(x, {}) for x in (*winners, *used)}
    return program


def build_known(
    identity: str, trace: Callable[[], Functions], settings: Settings, origin: Origin | None = None
) -> Program:
    """As `build`, but a later process needn't even trace the graphs.

    `identity` must settle what `trace` returns. Its weights are cached with it, so they should be
    references to files.
    """
    if settings.device == REFERENCE:
        return build(trace(), settings)
    builder, key = registry.builder(settings), f"outlines/{digest(identity + code_version('.'))}"
    name, outlines = builder.cache.get_object(key) or ("", {})
    if not (executable := _recall(name, builder, settings)):
        name = fingerprint(functions := trace())
        executable = _recall(name, builder, settings) or _compile(
            name, functions, builder, settings
        )
        outlines = {entry: _outline(function) for entry, function in functions.items()}
        builder.cache.put_object(key, (name, outlines))
    program = _load(outlines, executable, builder, settings, origin)
    program._trace = trace
    return program


def _outline(function: Function) -> Function:
    """What is left for a program to know once the function is compiled."""
    sources = tuple(node for node in function.nodes if node.op in SOURCES)
    return replace(function, nodes=sources, outputs={}, updates={})


def fingerprint(functions: Functions) -> str:
    """Covers everything that compilation depends on, which the values of weights aren't."""
    parts: list[object] = []
    for entry, function in functions.items():
        number = {node: n for n, node in enumerate(function.nodes)}
        for node in function.nodes:
            detail = node.name if node.op in SOURCES else node.origin * node.can_fail
            parts.append((signature(node, map(number.get, node.args)), detail))
        outputs = [(name, number[node]) for name, node in function.outputs.items()]
        updates = [(number[old], number[new]) for old, new in function.updates.items()]
        parts.append((entry, outputs, updates, [dim.key for dim in function.dims]))
    return digest(str(parts))


def _recall(name: str, builder: Builder[Any], settings: Settings) -> Executable | None:
    """An earlier compilation, unless this one is to search or to be watched, or plans changed."""
    if settings.budget or settings.debug:
        return None
    found: Executable | None = builder.cache.get_object(builder.entry("programs", name))
    plans = found.plans.items() if found else ()
    return found if all(builder.records.get(key).choices == x for key, x in plans) else None


def _compile(
    name: str, functions: Functions, builder: Builder[Any], settings: Settings
) -> Executable:
    if settings.budget and not builder.can_time:
        message = f"the device {settings.device} can't time candidates, so the budget is ignored"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        settings = replace(settings, budget=0)
    cold = is_cold(functions)
    with Bench(builder, cold) as bench, progress.searching(settings.budget) as report:
        tuning = Tuning(builder.records, bench, settings.budget, report)
        executable = compile_functions(functions, builder.scheduler, tuning)
    if settings.budget:
        executable = _conclude(executable, builder)
    builder.cache.put_object(builder.entry("programs", name), executable)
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


def _load(
    functions: Functions,
    executable: Executable,
    builder: Builder[Any],
    settings: Settings,
    origin: Origin | None = None,
) -> Program:
    if settings.strict:
        strict.require_records(executable.tunable, builder.records)
    weights = {name: node.attrs[1] for name, node in named(functions, Op.WEIGHT).items()}
    engine = builder.load(executable, weights, origin)
    program = Program(functions, engine, settings.device, builder)
    keys = (*executable.plans, *(kernel.record for kernel in executable.kernels))
    program._winners = builder.records.used(keys)
    eviction.tidy(builder.cache)
    return program


def _show(functions: Functions, executable: Executable, builder: Builder[Any], level: int) -> None:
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
