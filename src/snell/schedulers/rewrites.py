"""The loop rewrites that every device has. Each keeps what a kernel computes.

Loops are named by axis and step: "j/16" walks j sixteen at a time.
"""

from collections.abc import Collection
from dataclasses import replace

from snell.compiler.decisions import require
from snell.compiler.kernel.terms import Axis
from snell.schedulers.stages import Kind, Loop, StageT


def split(_: object, stage: StageT, name: str, step: int) -> StageT:
    """Add a loop that walks an axis `step` at a time, around the loops with finer steps."""
    axis = stage.axis(name)
    finer = [n for n, loop in enumerate(stage.loops) if loop.axis == axis and loop.step < step]
    require(finer, f"{name} is already walked in larger steps")
    at = min(finer[0], sum(loop.rolled for loop in stage.loops))
    return replace(stage, loops=(*stage.loops[:at], Loop(axis, step), *stage.loops[at:]))


def reorder(_: object, stage: StageT, *names: str) -> StageT:
    """Nest the loops in this order, outermost first."""
    loops = {loop.name: loop for loop in stage.loops}
    require(sorted(names) == sorted(loops), "every loop must be named once")
    return replace(stage, loops=tuple(loops[name] for name in names))


def parallelise(_: object, stage: StageT, *names: str) -> StageT:
    """Make a task of each step of the outer loops."""
    return with_kind(stage, names, Kind.PARALLEL)


def compute_at(_: object, stage: StageT, owner: str, loop: str) -> StageT:
    """Compute a stage's tile at each step of another's loop, or before its loops."""
    return replace(stage, place=(owner, loop))


def with_kind(stage: StageT, names: Collection[str], kind: Kind) -> StageT:
    require(set(names) <= {loop.name for loop in stage.loops}, f"{stage.name} lacks a loop")
    loops = (loop._replace(kind=kind) if loop.name in names else loop for loop in stage.loops)
    return replace(stage, loops=tuple(loops))


def with_finest(stage: StageT, axis: Axis, step: int) -> StageT:
    """The stage once each step of the innermost loop over `axis` does `step` elements."""
    finest = [loop for loop in stage.loops if (loop.axis, loop.step) == (axis, 1)]
    if step > 1 and any((loop.axis, loop.step) == (axis, step) for loop in stage.loops):
        loops = [loop for loop in stage.loops if loop not in finest]
    else:
        loops = [loop._replace(step=step) if loop in finest else loop for loop in stage.loops]
    return replace(stage, loops=tuple(loops))
