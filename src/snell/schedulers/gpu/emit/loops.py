"""Writes out the loops that a whole block walks together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis
from snell.ir.symbolic import Expr, as_expr, ceil_div, minimum
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit.nest import TRUE, Code
from snell.schedulers.gpu.emit.places import ZERO, Element, Places, Scope
from snell.schedulers.gpu.schedule import GpuStage
from snell.schedulers.nest import For, If, Let, Local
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


@dataclass(frozen=True)
class Trips:
    """The steps that a loop takes: all of them in turn, or those that are `listed` in memory."""

    places: Places
    loop: Loop
    outer: Scope
    count: Expr
    most: int
    listed: Buffer | None = None

    @staticmethod
    def all_of(places: Places, loop: Loop, outer: Scope) -> "Trips":
        return Trips(places, loop, outer, *steps(loop, outer))

    def scope(self, trip: Expr, code: Code) -> Scope:
        if self.listed is None:
            return at_step(self.loop, self.outer, trip)
        step = Local(self.places.name("step"), 0, self.most - 1)
        code.append(Let(step, terms.load(self.listed, [ZERO, trip])))
        return at_step(self.loop, self.outer, step.expr)

    def each(self, body: BodyWriter) -> Code:
        code = Code()
        if self.most <= 1:
            inner = body(self.scope(ZERO, code))
            return code + inner if self.count.lo > 0 else [If(self.count, code + inner)]
        counter = Local(self.places.name(str(self.loop.axis)), 0, self.most - 1)
        inner = body(self.scope(counter.expr, code))
        return [For(counter, self.count, code + inner)]


def nested(places: Places, loops: Sequence[Loop], scope: Scope, body: BodyWriter) -> Code:
    if not loops:
        return body(scope)
    return Trips.all_of(places, loops[0], scope).each(lambda x: nested(places, loops[1:], x, body))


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
