"""Writes out the loops that a whole block walks together."""

import math
from collections.abc import Callable, Sequence

from snell.compiler.kernel.terms import Axis
from snell.ir.symbolic import Expr, as_expr, ceil_div, minimum
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit.nest import TRUE, Code
from snell.schedulers.gpu.emit.places import Element, Places, Scope
from snell.schedulers.gpu.schedule import GpuStage
from snell.schedulers.nest import For, If, Local
from snell.schedulers.stages import Loop

BodyWriter = Callable[[Scope], Code]


def steps(loop: Loop, scope: Scope) -> tuple[Expr, int]:
    """How many steps a loop takes, and the most that it can."""
    axis, span = loop.axis, scope.spans.get(loop.axis)
    most = math.ceil(min(span or axis.extent.hi, axis.extent.hi) / loop.step)
    if span and (most == 1 or scope.stops[axis] % span == 0):
        return as_expr(most), most
    left = scope.stops[axis] - scope.starts[axis]
    return ceil_div(minimum(left, span) if span else left, loop.step), most


def at_step(loop: Loop, scope: Scope, step: Expr | int) -> Scope:
    return scope.narrowed(loop.axis, scope.starts[loop.axis] + step * loop.step, loop.step)


def nested(places: Places, loops: Sequence[Loop], scope: Scope, body: BodyWriter) -> Code:
    if not loops:
        return body(scope)
    loop, (count, most) = loops[0], steps(loops[0], scope)
    if most <= 1:
        inner = nested(places, loops[1:], at_step(loop, scope, 0), body)
        return inner if count.lo > 0 else [If(count, inner)]
    counter = Local(places.name(str(loop.axis)), 0, most - 1)
    inner = nested(places, loops[1:], at_step(loop, scope, counter.expr), body)
    return [For(counter, count, inner)]


def strided(
    places: Places,
    axes: Sequence[Axis],
    scope: Scope,
    threads: int,
    body: Callable[[Element], Code],
) -> Code:
    """So many threads share the elements in scope, and some take the last one again."""
    longest = max(axes, key=lambda a: scope.spans.get(a) or a.extent.hi, default=None)
    step = min(threads, (longest and scope.spans.get(longest)) or threads)
    loops = tuple(Loop(axis, step if axis == longest else 1) for axis in axes)
    spread = tuple((longest, n) for n in range(log2(step))) if longest else ()
    stage = GpuStage("", tuple(axes), (TRUE,), (), loops, spread=spread)
    return nested(places, loops, scope, lambda x: body(Element(places, stage, x, {})))
