"""Writes out a loop whose copies run some steps ahead of it, through a ring of buffers.

Each step ends with one barrier. After it, no thread still reads the oldest slot, so the next copies
go there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Const, Load, index_value
from snell.ir import dtypes
from snell.ir.symbolic import Expr, as_expr, total
from snell.schedulers.gpu import storage
from snell.schedulers.gpu.access import accesses
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.boxes import Box, box
from snell.schedulers.gpu.emit.nest import (
    Assign,
    AwaitBoxes,
    AwaitCopies,
    Barrier,
    Code,
    CommitCopies,
    CopyBox,
    Expect,
    Signal,
    When,
)
from snell.schedulers.gpu.emit.places import ZERO, Digits, Places, Scope, along, assign, below
from snell.schedulers.gpu.emit.pointwise import Pointwise
from snell.schedulers.gpu.schedule import GpuStage, Ring
from snell.schedulers.nest import For, If, Let, Local
from snell.schedulers.stages import Loop

# Gives the scope in which a copy is made, from that of the loop's step.
Enter = Callable[[GpuStage, Scope, Code], Scope]


class Pipeline:
    def __init__(
        self,
        places: Places,
        owner: GpuStage,
        ring: Ring,
        copies: Sequence[GpuStage],
        boxes: list[Box],
    ) -> None:
        """The boxes that its copies take are added to `boxes`."""
        self.places, self.ring, self.copies, self.boxes = places, ring, copies, dict[str, int]()
        self.all_boxes, homes = boxes, places.storage.homes
        for copy in copies if ring.bulk else ():
            if found := box(copy, accesses(copy.values)[0], homes[copy.name]):
                self.boxes[copy.name] = len(boxes)
                boxes.append(found)
        self.by_threads = len(self.boxes) < len(copies)
        self.is_first = below(places.thread.expr, 1)
        if self.boxes:  # a counter's rounds go on from one run of the loop to the next
            self.counters = homes[f"{owner.name}_full{owner.rings.index(ring)}"].buffer
            self.turn = places.declare("turn", dtypes.i32, [], places.preamble).at({})
            signals = [Signal(self.counter(as_expr(n))) for n in range(ring.slots)]
            start = Assign(assign(self.turn, Const(dtypes.i32, 0)))
            places.preamble += [start, When(self.is_first, signals), Barrier()]

    def counter(self, slot: Expr) -> Load:
        return terms.load(self.counters, [ZERO, slot])

    def write(self, loop: Loop, outer: Scope, enter: Enter, body: loops.Body, lag: int) -> Code:
        """A slot is still being read for `lag` steps after its own."""
        count, most = loops.steps(loop, outer)
        counter = Local(self.places.name(str(loop.axis)), 0, max(most - 1, 1))
        places, slots, code, turn = self.places, self.ring.slots, Code(), ZERO
        ahead = slots - lag
        if self.boxes:
            code.append(Let(local := Local(places.name("turn"), 0, 2 * slots - 1), self.turn))
            turn = local.expr

        def slotted(step: Expr, code: Code) -> tuple[Scope, Expr]:
            slot, scope = (
                places.let("slot", (turn + step) % slots, code),
                loops.at_step(loop, outer, step),
            )
            return replace(
                scope, slots={**scope.slots, **{x.name: slot for x in self.copies}}
            ), slot

        def start(step: Expr) -> Code:
            inner: Code = []
            inner += self.start(*slotted(step, inner), enter)
            return [If(count - step, inner), *[CommitCopies()] * self.by_threads]

        early = Local(places.name("early"), 0, ahead - 1)
        code.append(For(early, as_expr(ahead), start(early.expr)))
        code += [AwaitCopies(ahead - 1), Barrier()] * self.by_threads
        step: Code = []
        scope, slot = slotted(counter.expr, step)
        if self.boxes:
            step.append(AwaitBoxes(self.counter(slot), (turn + counter.expr) // slots % 2))
        step += [*body(scope), *[AwaitCopies(ahead - 2)] * self.by_threads, Barrier()]
        code.append(For(counter, count, step + start(counter.expr + ahead)))
        if self.boxes:
            code.append(
                Assign(assign(self.turn, index_value((turn + count) % (2 * slots), dtypes.i32)))
            )
        return code

    def start(self, scope: Scope, slot: Expr, enter: Enter) -> Code:
        code, bulk, nbytes = Code(), Code(), 0
        for copy in self.copies:
            inner = enter(copy, scope, code)
            if copy.name in self.boxes:
                bulk += self.fetch(copy, inner, slot)
                nbytes += self.places.storage.homes[copy.name].buffer.nbytes.hi
            else:
                code += Pointwise(self.places, copy, inner).copy()
        return code + (
            [When(self.is_first, [Expect(self.counter(slot), nbytes), *bulk])] if bulk else []
        )

    def fetch(self, copy: GpuStage, scope: Scope, slot: Expr) -> Code:
        number = self.boxes[copy.name]

        def panel(digits: Digits) -> Code:
            dims = self.all_boxes[number].dims
            place = (
                total((scope.starts[a] + along(digits, a)) * n for a, n in x.items()) for x in dims
            )
            target = self.places.in_memory(copy.tiles[0], scope, (), digits)
            return [CopyBox(target, number, tuple(place), self.counter(slot))]

        return self.places.unrolled(storage.panel_bits(copy)[2], {}, panel)
