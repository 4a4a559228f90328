"""From functions to a program on a device, skipping whatever the cache already holds."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from snell.backends import registry
from snell.backends.builder import Builder
from snell.backends.registry import REFERENCE
from snell.compiler.link.executable import Executable
from snell.driver.program import Program
from snell.driver.settings import Settings
from snell.errors import DeviceError
from snell.ir.digest import digest, signature
from snell.ir.graph import CONTROL, SOURCES, Function, Op
from snell.runtime import calls
from snell.runtime.engine import Interpreter, named
from snell.store import eviction
from snell.store.versions import code_version
from snell.store.weight_cache import Origin
from snell.tuning import strict
from snell.tuning.encoding import Winners
from snell.tuning.records import Database

Functions = Mapping[str, Function]


def build(functions: Functions, settings: Settings, builder: Builder[Any] | None = None) -> Program:
    if settings.device == REFERENCE:
        return Program(functions, Interpreter(functions), settings.device)
    builder, name = builder or registry.builder(settings), fingerprint(functions)
    executable = _executable(name, functions, builder, settings)
    return _load(functions, executable, builder, settings)


def workspace(functions: Functions, settings: Settings) -> int:
    """Plans them, and gives the bytes for the values in between, at the largest sizes."""
    if settings.device == REFERENCE:
        return 0
    builder, name = registry.builder(settings), fingerprint(functions)
    executable = _executable(name, functions, builder, settings)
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
        executable = _executable(name, functions, builder, settings)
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
        functions = trace()
        name = fingerprint(functions)
        executable = _executable(name, functions, builder, settings)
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


def _executable(
    name: str, functions: Functions, builder: Builder[Any], settings: Settings
) -> Executable:
    loops = (x for function in functions.values() for x in function.nodes if x.op in CONTROL)
    for loop in loops if not builder.can_loop else ():
        raise DeviceError(f"the device {settings.device} has no loops or branches\n  {loop.origin}")
    if earlier := _recall(name, builder, settings):
        return earlier
    from snell.driver.compiling import compile_anew  # a warm start doesn't import the compiler

    executable = compile_anew(functions, builder, settings)
    builder.cache.put_object(builder.entry("programs", name), executable)
    return executable


def _recall(name: str, builder: Builder[Any], settings: Settings) -> Executable | None:
    """An earlier compilation, unless this one is to search or to be watched, or plans changed."""
    if settings.budget or settings.debug:
        return None
    found: Executable | None = builder.cache.get_object(builder.entry("programs", name))
    plans = found.plans.items() if found else ()
    return found if all(builder.records.get(key).choices == x for key, x in plans) else None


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
