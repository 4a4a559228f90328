"""From a `.snell` file to a program."""

import os
from collections.abc import Sequence

from snell.backends.registry import REFERENCE
from snell.driver import building, settings
from snell.driver.program import Program
from snell.driver.saving import Saved, as_path
from snell.ir.graph import Op
from snell.runtime import memory
from snell.runtime.engine import named


def load(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    budget: float | None = None,
    threads: int | None = None,
) -> Program:
    source, chosen = as_path(path), settings.resolve(device, budget, threads)
    saved = Saved(source)
    try:
        return load_entries(saved, list(saved.functions), chosen)
    finally:
        saved.close()


def load_entries(saved: Saved, entries: Sequence[str], chosen: settings.Settings) -> Program:
    functions = {name: saved.functions[name] for name in entries}
    if chosen.device == REFERENCE:  # other devices commit memory only as it is written
        states = named(functions, Op.STATE).values()
        memory.require(sum(node.bits for node in states) // 8, "the state")
    return building.build_saved(functions, saved.winners, saved.origin, chosen)
