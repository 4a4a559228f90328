"""Has the copy engine fill a ring with a block's next stretches of each weight that it streams.

The first are asked for before the kernel ahead has ended, and one more as each has been read.
"""

from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Load
from snell.ir.symbolic import Expr, as_expr
from snell.schedulers.gpu.emit.nest import (
    AwaitCounter,
    Barrier,
    Code,
    CopyRange,
    Expect,
    Signal,
    When,
)
from snell.schedulers.gpu.emit.places import ZERO, Scope, Window
from snell.schedulers.gpu.emit.tasks import Grid
from snell.schedulers.gpu.schedule import GpuStage
from snell.schedulers.gpu.streams import WeightStream, weight_streams
from snell.schedulers.nest import For, If, Local
from snell.schedulers.schedule import Position


class Streamer:
    """A stretch's `number` counts all those of its weight that the block reads."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self.places = grid, grid.places
        self.streams = weight_streams(grid.schedule)

    def start(self) -> Code:
        if not self.streams:
            return []
        counters = (self.counter(x, as_expr(n)) for x in self.streams for n in range(x.slots))
        code: Code = [When(self.places.is_leader, [Signal(x, 1) for x in counters]), Barrier()]
        for stream in self.streams:
            early = Local(self.places.name("early"), 0, max(stream.slots - 1, 1))
            code.append(For(early, as_expr(stream.slots), self.copy(stream, early.expr)))
        return self.grid.if_busy(code)

    def read(self, stage: GpuStage, scope: Scope, code: Code) -> Scope:
        """Waits for a stage's stretches, and gives the scope in which it finds them."""
        windows = {}
        for stream in (x for x in self.streams if x.stage == stage.name):
            number = self.number(stream, scope)
            code.append(AwaitCounter(self.counter(stream, number), number // stream.slots % 2))
            slot = self.slot(stream, number)
            shift = slot.index[1] - stream.start(scope.starts)
            windows[stream.load.buffer.name] = Window(slot.buffer, shift)
        return replace(scope, windows=windows)

    def refill(self, position: Position, scope: Scope) -> Code:
        code = Code()
        for stream in (x for x in self.streams if x.position == position):
            code += self.copy(stream, self.number(stream, scope) + stream.slots)
        return code

    def number(self, stream: WeightStream, scope: Scope) -> Expr:
        within = stream.start(scope.starts) - stream.start(scope.task)
        return (self.grid.turn * stream.task + within) // stream.stretch

    def count(self, stream: WeightStream) -> Expr:
        return self.grid.turns * (stream.task // stream.stretch)

    def slot(self, stream: WeightStream, number: Expr) -> Load:
        ring = self.places.storage.allocations[stream.name].buffer
        return terms.load(ring, [ZERO, number % stream.slots * stream.stretch])

    def counter(self, stream: WeightStream, number: Expr) -> Load:
        counters = self.places.storage.allocations[f"{stream.name}_counters"].buffer
        return terms.load(counters, [ZERO, number % stream.slots])

    def copy(self, stream: WeightStream, number: Expr) -> Code:
        code, in_a_task = Code(), stream.task // stream.stretch
        task = self.grid.at_turn(number // in_a_task, self.grid.whole, code)
        first = stream.start(task.starts) + number % in_a_task * stream.stretch
        source, counter = terms.load(stream.load.buffer, [first]), self.counter(stream, number)
        copy = CopyRange(self.slot(stream, number), source, stream.nbytes, counter)
        code.append(When(self.places.is_leader, [Expect(counter, stream.nbytes), copy]))
        return [If(self.count(stream) - number, code)]
