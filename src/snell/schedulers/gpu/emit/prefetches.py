"""Asks for a block's weights some way ahead of its loads, so that memory never waits for it.

The tasks of a block each read one range of a weight, a *stretch* at a time. Before the kernel ahead
has ended, the block asks for its first few stretches, and as it reads each, for one more.
"""

import math
from typing import NamedTuple

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.roles import Role
from snell.ir.symbolic import Expr, as_expr, minimum, total
from snell.schedulers.gpu.access import axes_of, in_memory, offset
from snell.schedulers.gpu.emit.nest import AllowNext, Code, PrefetchRange
from snell.schedulers.gpu.emit.places import Scope, below
from snell.schedulers.gpu.emit.pointwise import when
from snell.schedulers.gpu.emit.tasks import Grid
from snell.schedulers.gpu.heuristics import emit as heuristics
from snell.schedulers.gpu.schedule import GpuStage
from snell.schedulers.nest import For, If, Local


class _Stream(NamedTuple):
    """Lengths are in items of the weight."""

    load: Load
    stage: str
    rows: list[Axis]  # the kernel's own axes that it has. A stretch has all of the others
    task: int
    stretch: int


class Prefetcher:
    def __init__(self, grid: Grid) -> None:
        self.grid, self.places, schedule = grid, grid.places, grid.schedule
        stages = schedule.stages if schedule.prefetch else ()
        found = (self.stream(stage, x) for stage in stages for x in in_memory(stage.values))
        self.streams = [x for x in found if x]
        nbytes = sum(x.stretch * x.load.dtype.itemsize for x in self.streams)
        self.lead = max(round(schedule.prefetch / max(nbytes, 1)), 1)  # stretches

    def stream(self, stage: GpuStage, load: object) -> _Stream | None:
        if not (isinstance(load, Load) and load.buffer.role is Role.WEIGHT):
            return None
        schedule = self.grid.schedule
        rows = [x for x in schedule.kernel.axes if x in load.free and x in stage.axes]
        task = {loop.axis: loop.step for loop in self.grid.loops if loop.axis in rows}
        whole, part = (_contiguous(load, x) for x in (task, {x: stage.steps[x] for x in rows}))
        alignment = schedule.hardware.vector_bytes // load.dtype.itemsize
        if not (task and whole and part) or whole % part or part % alignment:
            return None
        starts = offset(load, {x: x.expr * task[x] if x in task else 0 for x in load.free})
        is_aligned = starts % alignment == 0 and _items(load) % alignment == 0
        return _Stream(load, stage.name, rows, whole, part) if is_aligned else None

    def first(self) -> Code:
        """With no stream of its own, it lets the next kernel's prefetches start at once."""
        if not self.streams:
            return [AllowNext()]
        number = Local(self.places.name("early"), 0, max(self.lead - 1, 1))
        asks = [y for x in self.streams for y in self.ask(x, number.expr * x.stretch)]
        return self.grid.if_busy([For(number, as_expr(self.lead), asks)])

    def further(self, stage: GpuStage, scope: Scope) -> Code:
        """Where a stage begins a stretch."""
        code = Code()
        for stream in (x for x in self.streams if x.stage == stage.name):
            load, rows = stream.load, stream.rows
            here = offset(load, {x: scope.starts[x] if x in rows else 0 for x in load.free})
            done = self.grid.turn * stream.task + here - self.start(stream, self.grid.scope)
            ahead = done + self.lead * stream.stretch
            asks = self.ask(stream, ahead)
            if stream == self.streams[-1]:
                asks.append(If(ahead + stream.stretch + 1 - self.length(stream), [AllowNext()]))
            code.append(If(1 - total(scope.starts[x] for x in load.free - set(rows)), asks))
        return code

    def length(self, stream: _Stream) -> Expr:
        return self.grid.turns * stream.task

    def start(self, stream: _Stream, task: Scope) -> Expr:
        load = stream.load
        return offset(load, {x: task.starts[x] if x in stream.rows else 0 for x in load.free})

    def ask(self, stream: _Stream, place: Expr) -> Code:
        """For the stretch at a place in all that the block reads. A few threads share it."""
        load, code, thread = stream.load, Code(), self.places.thread.expr
        task = self.grid.at_turn(place // stream.task, self.grid.whole, code)
        piece = min(stream.stretch, heuristics.PREFETCH_PIECE // load.dtype.itemsize)
        first = self.start(stream, task) + place % stream.task + thread * piece
        at = terms.load(load.buffer, [minimum(first, _items(load) - piece)])
        is_asked = below(thread, math.ceil(stream.stretch / piece))
        code += when(is_asked, [PrefetchRange(at, piece * load.dtype.itemsize)])
        return [If(self.length(stream) - place, code)]


def _items(load: Load) -> Expr:
    return load.buffer.nbytes // load.dtype.itemsize


def _contiguous(load: Load, steps: dict[Axis, int]) -> int:
    """The items that so many steps read of a weight, if they are their own and lie side by side."""
    axes = axes_of(load)
    if load.children or not all(axis.extent.is_constant for axis in axes):
        return 0
    sizes = {axis: min(steps.get(axis, axis.extent.hi), axis.extent.hi) for axis in axes}
    first, last = (offset(load, {a: (n - 1) * end for a, n in sizes.items()}) for end in (0, 1))
    length = (last - first + 1).hi
    return length if 0 < length <= math.prod(sizes.values()) else 0
