"""The loop rewrites. Each keeps what a kernel computes, up to the order of its sums.

A step is plain data, such as ("split", "s1", "j", 16), so a schedule can be stored and replayed.
Loops are named by axis and step: "j/16" walks j sixteen at a time.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Reduce, Term, binary
from snell.ir.graph import Combiner, Op
from snell.schedulers.hardware import Instruction
from snell.schedulers.schedule import IllegalError, Schedule, Step, require, with_finest
from snell.schedulers.stages import Kind, Loop, Stage, Vector, new_stage

Stages = tuple[Stage, ...]
_Rewrite = TypeVar("_Rewrite", bound=Callable[..., Stage | Stages])
REWRITES: dict[str, Callable[..., Stage | Stages]] = {}


def rewrite(function: _Rewrite) -> _Rewrite:
    """Registers a function that returns the changed stage, or else all the stages."""
    REWRITES[function.__name__] = function
    return function


def advance(schedule: Schedule, step: Step) -> Schedule:
    """One step, unverified."""
    name, stage, *arguments = step
    require(name in REWRITES, f"there is no rewrite {name}")
    result = REWRITES[str(name)](schedule, schedule[str(stage)], *arguments)
    if isinstance(result, Stage):
        result = tuple(result if x.name == stage else x for x in schedule.stages)
    return replace(schedule, stages=result, steps=(*schedule.steps, step))


def replay(schedule: Schedule, steps: Iterable[Step]) -> Schedule:
    for step in steps:
        schedule = advance(schedule, step)
    schedule.verify()
    return schedule


def _axis(stage: Stage, name: str) -> Axis:
    for axis in stage.span:
        if axis.name == name:
            return axis
    raise IllegalError(f"{stage.name} has no axis {name}")


def _marked(stage: Stage, names: Iterable[str], kind: Kind) -> Stage:
    require(set(names) <= {loop.name for loop in stage.loops}, f"{stage.name} lacks a loop")
    loops = (replace(loop, kind=kind) if loop.name in names else loop for loop in stage.loops)
    return replace(stage, loops=tuple(loops))


@rewrite
def split(_: Schedule, stage: Stage, name: str, step: int) -> Stage:
    """Add a loop that walks an axis `step` at a time, around the loops with finer steps."""
    axis = _axis(stage, name)
    finer = [n for n, loop in enumerate(stage.loops) if loop.axis == axis and loop.step < step]
    require(finer, f"{name} is already walked in larger steps")
    at = min(finer[0], sum(loop.rolled for loop in stage.loops))
    return replace(stage, loops=(*stage.loops[:at], Loop(axis, step), *stage.loops[at:]))


@rewrite
def block(_: Schedule, stage: Stage, name: str, step: int) -> Stage:
    """Let a pass take `step` steps of an axis between two updates of what it carries."""
    require(stage.over and step > 1 and Loop(_axis(stage, name)) in stage.loops, "it isn't a pass")
    return replace(stage, loops=with_finest(stage.loops, _axis(stage, name), step))


@rewrite
def reorder(_: Schedule, stage: Stage, *names: str) -> Stage:
    """Nest the loops in this order, outermost first."""
    loops = {loop.name: loop for loop in stage.loops}
    require(sorted(names) == sorted(loops), "every loop must be named once")
    return replace(stage, loops=tuple(loops[name] for name in names))


@rewrite
def unroll(_: Schedule, stage: Stage, *names: str) -> Stage:
    """Write the inner loops out. A reduction keeps what they cover in registers."""
    return _marked(stage, names, Kind.UNROLLED)


@rewrite
def split_reduction(_: Schedule, stage: Stage, name: str) -> Stage:
    """Unroll a loop of a reduction into independent parts, which are merged at its end."""
    return _marked(stage, [name], Kind.PARTIAL)


@rewrite
def parallelise(_: Schedule, stage: Stage, *names: str) -> Stage:
    """Make a task of each step of the outer loops."""
    return _marked(stage, names, Kind.PARALLEL)


@rewrite
def vectorise(_: Schedule, stage: Stage, name: str, lanes: int) -> Stage:
    """Do `lanes` steps of an axis at once."""
    axis = _axis(stage, name)
    require(stage.vector is None and lanes in (2, 4, 8, 16), "one axis has lanes, 2 to 16 of them")
    return replace(stage, vector=Vector(axis, lanes), loops=with_finest(stage.loops, axis, lanes))


def factors(value: Term) -> tuple[Term, ...]:
    """The two factors, if `value` is a sum of products."""
    match value:
        case Reduce(combiner=Combiner.SUM, body=Apply(op=Op.MUL, args=args)):
            return args
    return ()


def computes(row: Instruction, value: Term, operands: Iterable[Term]) -> bool:
    """Whether a row can add up the products of `value` exactly, with its factors in this order."""
    a, b = operands
    if not isinstance(value, Reduce) or value.dtype != row.result or value.dtype.is_float:
        return value.dtype == row.result
    return row.exact(a.range, b.range, math.prod(axis.extent.hi for axis in value.axes))


def can_deepen(kernel: Kernel, axis: Axis, depth: int) -> bool:
    """Whether every step of `axis` is sure to have `depth` elements."""
    in_blocks = any(online.is_lane(x) and axis in x.children[0].free - x.free for x in kernel.terms)
    is_whole = axis.extent % depth == 0 and not in_blocks
    return depth == 1 or (is_whole and axis not in masks.limits(kernel))


@rewrite
def use(schedule: Schedule, stage: Stage, name: str, over: str, swapped: int) -> Stage:
    """Compute a vectorised sum of products by an instruction, whose depth runs `over` an axis."""
    rows = [row for row in schedule.hardware.instructions if row.name == name]
    vector, depth = stage.vector, _axis(stage, over)
    if not rows or not vector or vector.instruction or not all(map(factors, stage.values)):
        raise IllegalError(f"{name} needs a vectorised sum of products")
    row, order = rows[0], -1 if swapped else 1
    require(all(computes(row, x, factors(x)[::order]) for x in stage.values), f"{name} is inexact")
    require(row.lanes == vector.lanes, f"{name} has {row.lanes} lanes")
    if row.depth == 1:
        return replace(stage, vector=replace(vector, instruction=row, swapped=bool(swapped)))
    require(depth in stage.reduced and vector.axis in stage.axes, "each lane sums for itself")
    require(can_deepen(schedule.kernel, depth, row.depth), f"{row.depth} doesn't divide {over}")
    vector = Vector(vector.axis, vector.lanes, row, depth, bool(swapped))
    return replace(stage, vector=vector, loops=with_finest(stage.loops, depth, row.depth))


def _before(schedule: Schedule, stage: Stage, value: Term) -> tuple[list[Stage], Term]:
    """The stages with a new one for `value` ahead of `stage`, and the term that reads it."""
    name = f"s{len(schedule.stages) + sum(step[0] == 'share_loops' for step in schedule.steps)}"
    fresh, read = new_stage(name, value, schedule.kernel.all_axes)
    at = schedule.stages.index(stage)
    return [*schedule.stages[:at], fresh, *schedule.stages[at:]], read


@rewrite
def offset(schedule: Schedule, stage: Stage, factor: int, amount: int) -> Stages:
    """sum(a * b) is sum((a + c) * b) - c * sum(b). This makes a signed integer `a` unsigned."""
    require(stage.values, "a pass has no sum of its own")
    value = stage.values[0]
    plain = len(stage.values) == 1 and not (stage.vector and stage.vector.instruction)
    if not isinstance(value, Reduce) or not factors(value) or value.dtype.is_float or not plain:
        raise IllegalError("only a plain sum of integer products can be offset")
    pair = list(factors(value))
    correction = replace(value, body=binary(Op.MUL, pair[1 - factor], -amount))
    pair[factor] = binary(Op.ADD, pair[factor], amount)
    shifted = replace(stage, values=(replace(value, body=binary(Op.MUL, *pair)),))
    stages, total = _before(schedule, stage, correction)
    old = terms.load(stage.tiles[0], (axis.expr for axis in stage.axes))
    new = binary(Op.ADD, old, total)
    return tuple(shifted if x is stage else x.reading(old, new) for x in stages)


@rewrite
def stage_tile(schedule: Schedule, stage: Stage, number: int) -> Stages:
    """Copy a stage's nth load to a tile, converted and laid out as the stage wants to read it."""
    require(0 <= number < len(stage.loads), f"{stage.name} has no load {number}")
    value: Term = stage.loads[number]
    require(not schedule.kernel.is_recurrence, "a recurrence reads what it has just written")
    if value.dtype.is_float:
        converted = (x for x in terms.walk(stage.values) if isinstance(x, Apply))
        value = next((x for x in converted if x.op is Op.CAST and x.args == (value,)), value)
    stages, read = _before(schedule, stage, value)
    return tuple(x.reading(value, read) if x is stage else x for x in stages)


@rewrite
def compute_at(_: Schedule, stage: Stage, owner: str, loop: str) -> Stage:
    """Compute a stage's tile at each step of another's loop, or before its loops."""
    return replace(stage, place=(owner, loop))


@rewrite
def share_loops(schedule: Schedule, stage: Stage, name: str) -> Stages:
    """Run an earlier reduction over the same axes in this stage's loops, as a tuple."""
    other = schedule[name]
    order = [x.name for x in schedule.stages]
    alike = len({(x.axes, x.reduced, x.within) for x in (stage, other)}) == 1 and stage.reduced
    require(not (stage.over or other.over), "a pass has its own way to share its loop")
    require(alike and order.index(name) < order.index(stage.name), "the loops differ")
    waiting = [x for x in schedule.readers[name] if order.index(x.name) <= order.index(stage.name)]
    require(not waiting, f"{name} is needed sooner")
    require(not (stage.vector and stage.vector.instruction), "the instruction fits one sum only")
    both = replace(stage, values=other.values + stage.values, tiles=other.tiles + stage.tiles)
    return tuple(both if x is stage else x for x in schedule.stages if x is not other)


@rewrite
def prefetch(_: Schedule, stage: Stage, buffer: str, distance: int) -> Stage:
    """Ask for a buffer's memory so many bytes ahead of each line that the stage reads."""
    return replace(stage, prefetch=(*stage.prefetch, (buffer, distance)))
