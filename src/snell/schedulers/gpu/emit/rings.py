"""Writes out a loop whose copies run some steps ahead of it, through a ring of buffers.

Each step ends with one barrier. After it, no thread still reads the oldest slot, so the next copies
go there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Axis, Const, Load, index_value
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
        self.all_boxes, allocations = boxes, places.storage.allocations
        self.hardware = places.schedule.hardware
        for copy in copies if ring.bulk else ():
            if found := box(copy, accesses(copy.values)[0], allocations[copy.name], self.hardware):
                self.boxes[copy.name] = len(boxes)
                boxes.append(found)
        self.by_threads = len(self.boxes) < len(copies)
        self.is_first = below(places.thread.expr, 1)
        if self.boxes:  # a counter's rounds go on from one run of the loop to the next
            self.counters = allocations[f"{owner.name}_full{owner.rings.index(ring)}"].buffer
            self.turn = places.declare("turn", dtypes.i32, [], places.preamble).at({})
            signals = [Signal(self.counter(as_expr(n))) for n in range(ring.slots)]
            start = Assign(assign(self.turn, Const(dtypes.i32, 0)))
            places.preamble += [start, When(self.is_first, signals), Barrier()]

    def counter(self, slot: Expr) -> Load:
        return terms.load(self.counters, [ZERO, slot])

    def write(self, trips: loops.Trips, enter: Enter, body: loops.BodyWriter, lag: int) -> Code:
        """A slot is still being read for `lag` steps after its own."""
        count = trips.count
        counter = Local(self.places.name(str(trips.loop.axis)), 0, max(trips.most - 1, 1))
        places, slots, code, turn = self.places, self.ring.slots, Code(), ZERO
        ahead = slots - lag
        if self.boxes:
            local = Local(places.name("turn"), 0, 2 * slots - 1)
            code.append(Let(local, self.turn))
            turn = local.expr

        def slotted(step: Expr, code: Code) -> tuple[Scope, Expr]:
            slot = places.let("slot", (turn + step) % slots, code)
            scope = trips.scope(step, code)
            own = {copy.name: slot for copy in self.copies}
            return replace(scope, slots={**scope.slots, **own}), slot

        def start(step: Expr) -> Code:
            inner: Code = []
            inner += self.start(*slotted(step, inner), enter)
            guarded = If(count - step, inner)
            return [guarded, CommitCopies()] if self.by_threads else [guarded]

        early = Local(places.name("early"), 0, ahead - 1)
        code.append(For(early, as_expr(ahead), start(early.expr)))
        if self.by_threads:
            code += [AwaitCopies(ahead - 1), Barrier()]
        step: Code = []
        scope, slot = slotted(counter.expr, step)
        if self.boxes:
            step.append(AwaitBoxes(self.counter(slot), (turn + counter.expr) // slots % 2))
        step += body(scope)
        if self.by_threads:
            step.append(AwaitCopies(ahead - 2))
        step.append(Barrier())
        code.append(For(counter, count, step + start(counter.expr + ahead)))
        if self.boxes:
            next_turn = index_value((turn + count) % (2 * slots), dtypes.i32)
            code.append(Assign(assign(self.turn, next_turn)))
        return code

    def start(self, scope: Scope, slot: Expr, enter: Enter) -> Code:
        code, bulk, nbytes = Code(), Code(), 0
        for copy in self.copies:
            inner = enter(copy, scope, code)
            if copy.name in self.boxes:
                bulk += self.fetch(copy, inner, slot)
                nbytes += self.places.storage.allocations[copy.name].buffer.nbytes.hi
            else:
                code += Pointwise(self.places, copy, inner).copy()
        if bulk:
            code.append(When(self.is_first, [Expect(self.counter(slot), nbytes), *bulk]))
        return code

    def fetch(self, copy: GpuStage, scope: Scope, slot: Expr) -> Code:
        number = self.boxes[copy.name]

        def strip(digits: Digits) -> Code:
            def coordinate(dim: dict[Axis, int]) -> Expr:
                return total((scope.starts[x] + along(digits, x)) * n for x, n in dim.items())

            coordinates = tuple(map(coordinate, self.all_boxes[number].dims))
            target = self.places.in_memory(copy.tiles[0], scope, (), digits)
            return [CopyBox(target, number, coordinates, self.counter(slot))]

        return self.places.unrolled(storage.strip_bits(copy, self.hardware).strips, {}, strip)
