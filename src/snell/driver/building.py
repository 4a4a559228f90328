"""From functions to a program on a device, skipping whatever the cache already holds."""

import functools
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from snell.backends import registry
from snell.backends.builder import Builder
from snell.backends.registry import REFERENCE
from snell.compiler.link.executable import Executable
from snell.driver import debugging
from snell.driver.program import Program
from snell.driver.settings import Settings
from snell.errors import DeviceError, SnellError
from snell.ir.digest import digest, signature
from snell.ir.graph import CONTROL, SOURCES, Function, Op
from snell.runtime import calls
from snell.runtime.engine import CompiledEngine, Interpreter, named
from snell.store import eviction
from snell.store.versions import code_version
from snell.store.weight_cache import Origin
from snell.tuning import strict
from snell.tuning.encoding import Winners
from snell.tuning.records import Database

if TYPE_CHECKING:
    from snell.compiler.pipeline import Compilation

Functions = Mapping[str, Function]


class _Compiled(NamedTuple):
    name: str  # in the cache
    executable: Executable
    compilation: "Compilation | None" = None  # unless it came from the cache


def build(
    functions: Functions,
    settings: Settings,
    builder: Builder[Any] | None = None,
    admits: Callable[[Executable], bool] = lambda _: True,
) -> Program:
    """A search only takes plans that `admits` does."""
    if settings.device == REFERENCE:
        return Program(functions, Interpreter(functions), settings.device)
    builder, name = builder or registry.builder(settings), fingerprint(functions)
    compiled = _compiled(name, functions, builder, settings)
    return _load(functions, lambda: functions, compiled, builder, settings, admits=admits)


def workspace(functions: Functions, settings: Settings) -> int:
    """Plans them, and gives the bytes for the values in between, at the largest sizes."""
    if settings.device == REFERENCE:
        return 0
    builder, name = registry.builder(settings), fingerprint(functions)
    return arena_bytes(_compiled(name, functions, builder, settings).executable)


def arena_bytes(executable: Executable) -> int:
    return max(map(calls.arena_bytes, executable.entries.values()))


def build_saved(
    functions: Functions,
    winners: Winners,
    origin: Origin | None,
    settings: Settings,
    approve: Callable[[Executable], None] = lambda _: None,
    builder: Builder[Any] | None = None,
) -> Program:
    """As `build`, with winners that come before the cache's records. `approve` sees the plans
    before any memory is taken for them."""
    if settings.device == REFERENCE:
        program = build(functions, settings)
    else:
        builder = builder or registry.builder(settings)
        compiled = _with_winners(functions, winners, builder, settings)
        approve(compiled.executable)
        admits = functools.partial(_is_approved, approve)
        program = _load(functions, lambda: functions, compiled, builder, settings, origin, admits)
    used = program._winners
    program._winners = {x: winners.get(x, {}) | used.get(x, {}) for x in (*winners, *used)}
    return program


def plan_saved(
    functions: Functions, winners: Winners, builder: Builder[Any], settings: Settings
) -> Executable:
    """What `build_saved` would load. Only a search compiles anything for this process."""
    if settings.budget:
        program = build_saved(functions, winners, None, settings, builder=builder)
        return cast(CompiledEngine, program._engine).executable
    executable = _with_winners(functions, winners, builder, settings).executable
    if settings.strict:
        strict.require_records(executable.tunable, builder.records)
    return executable


def _with_winners(
    functions: Functions, winners: Winners, builder: Builder[Any], settings: Settings
) -> _Compiled:
    builder.records.database = Database(builder.cache, winners)
    # Two tunings of one graph mustn't take each other's place in the cache.
    name = fingerprint(functions) + digest(str(winners))
    return _compiled(name, functions, builder, settings)


def _is_approved(approve: Callable[[Executable], None], executable: Executable) -> bool:
    try:
        approve(executable)
    except SnellError:
        return False
    return True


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
    traced = functools.cache(trace)
    if not (compiled := _recall(name, builder, settings)):
        compiled = _compiled(fingerprint(traced()), traced(), builder, settings)
        outlines = {entry: _outline(function) for entry, function in traced().items()}
        builder.cache.put_object(key, (compiled.name, outlines))
    program = _load(outlines, traced, compiled, builder, settings, origin)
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
        sizes = [x.key for x in function.dims] + [x.slack.key for x in function.guards]
        parts.append((entry, outputs, updates, sizes))
    return digest(str(parts))


def _compiled(
    name: str, functions: Functions, builder: Builder[Any], settings: Settings
) -> _Compiled:
    loops = (x for function in functions.values() for x in function.nodes if x.op in CONTROL)
    for loop in loops if not builder.can_loop else ():
        raise DeviceError(f"the device {settings.device} has no loops or branches\n  {loop.origin}")
    if earlier := _recall(name, builder, settings):
        return earlier
    from snell.compiler import pipeline  # a warm start doesn't import the compiler

    start = time.monotonic()
    compilation = pipeline.Compilation(functions, builder.scheduler, builder.records)
    executable = replace(compilation.executable(), seconds=time.monotonic() - start)
    builder.cache.put_object(builder.entry("programs", name), executable)
    return _Compiled(name, executable, compilation)


def _recall(name: str, builder: Builder[Any], settings: Settings) -> _Compiled | None:
    """An earlier compilation, unless this one is to be watched, or plans have changed."""
    if settings.debug:
        return None
    found: Executable | None = builder.cache.get_object(builder.entry("programs", name))
    if not found or any(builder.records.get(key).choices != x for key, x in found.plans.items()):
        return None
    return _Compiled(name, found)


def _load(
    outlines: Functions,
    whole: Callable[[], Functions],
    compiled: _Compiled,
    builder: Builder[Any],
    settings: Settings,
    origin: Origin | None = None,
    admits: Callable[[Executable], bool] = lambda _: True,
) -> Program:
    """All that a budget of 0 does comes first. The budget is for what follows."""
    searches = settings.budget and builder.can_time
    if settings.budget and not searches:
        message = f"the device {settings.device} can't time candidates, so the budget is ignored"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if settings.strict and not searches:
        strict.require_records(compiled.executable.tunable, builder.records)
    weights = {name: node.attrs[1] for name, node in named(outlines, Op.WEIGHT).items()}
    start = time.monotonic()
    engine = builder.load(compiled.executable, weights, origin)
    if searches:
        from snell.driver.job import Job
        from snell.driver.searching import improved

        seconds = time.monotonic() - start
        job = Job(outlines, whole, weights, origin, builder, admits, seconds, settings.focus)
        engine = improved(job, engine, compiled.compilation, settings.budget)
        builder.cache.put_object(builder.entry("programs", compiled.name), engine.executable)
        if settings.strict:
            strict.require_records(engine.executable.tunable, builder.records)
    executable = engine.executable
    if settings.debug:
        debugging.show(whole(), executable, builder, settings.debug)
    program = Program(outlines, engine, settings.device, builder)
    keys = (*executable.plans, *(kernel.record for kernel in executable.kernels))
    program._winners = builder.records.used(keys)
    eviction.tidy(builder.cache)
    return program
