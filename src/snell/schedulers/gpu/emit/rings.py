"""Writes out a loop whose copies run some steps ahead of it, through a ring of buffers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Const, Load, index_value
from snell.ir import dtypes
from snell.ir.symbolic import Expr, as_expr
from snell.schedulers.gpu.boxes import Box, box_of
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.bulk import each_strip
from snell.schedulers.gpu.emit.nest import (
    Assign,
    AwaitCopies,
    AwaitCounter,
    Barrier,
    Code,
    CommitCopies,
    CopyBox,
    Expect,
    Produce,
    Release,
    Signal,
    When,
)
from snell.schedulers.gpu.emit.places import ZERO, Places, Scope, assign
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
        enter: Enter,
    ) -> None:
        """The boxes that its copies take are added to `boxes`."""
        self.places, self.ring, self.copies, self.enter = places, ring, copies, enter
        self.all_boxes, self.boxes, schedule = boxes, dict[str, int](), places.schedule
        for copy in copies if ring.bulk else ():
            if found := box_of(schedule, copy):
                self.boxes[copy.name] = len(boxes)
                boxes.append(found)
        self.by_threads = len(self.boxes) < len(copies)
        self.has_producer = bool(schedule.producers and self.boxes)
        self.first = ZERO  # the number of the loop's first step, among all that use the ring
        if self.boxes:
            name = f"{owner.name}_counters{owner.rings.index(ring)}"
            self.counters = places.storage.allocations[name].buffer
            self.set_up()

    def set_up(self) -> None:
        """A counter's rounds go on from one run of the loop to the next."""
        places, slots = self.places, [as_expr(n) for n in range(self.ring.slots)]
        self.turn = places.declare("turn", dtypes.i32, [], places.preamble).at({})
        signals = [Signal(self.full(slot), 1) for slot in slots]
        if self.has_producer:
            warps = places.schedule.threads // places.schedule.hardware.lanes
            signals += (Signal(self.free(slot), warps) for slot in slots)
        start = Assign(assign(self.turn, Const(dtypes.i32, 0)))
        places.preamble += [start, When(self.places.is_leader, signals), Barrier()]

    def full(self, slot: Expr) -> Load:
        """The counter at which a slot's copies report."""
        return terms.load(self.counters, [ZERO, slot])

    def free(self, slot: Expr) -> Load:
        """The counter at which each warp reports that it is done with a slot."""
        return terms.load(self.counters, [ZERO, slot + self.ring.slots])

    def slot(self, step: Expr) -> Expr:
        return (self.first + step) % self.ring.slots

    def parity(self, step: Expr) -> Expr:
        return (self.first + step) // self.ring.slots % 2

    def write(self, trips: loops.Trips, body: loops.BodyWriter, drain: Code) -> Code:
        """If the loop has to be `drain`ed, a slot is still being read in the step after its own."""
        places, slots, code = self.places, self.ring.slots, Code()
        counter = Local(places.name(str(trips.loop.axis)), 0, max(trips.most - 1, 1))
        if self.boxes:
            local = Local(places.name("turn"), 0, 2 * slots - 1)
            code.append(Let(local, self.turn))
            self.first = local.expr
        write = self.with_producer if self.has_producer else self.in_lockstep
        code += write(trips, counter, body, drain)
        if self.boxes:
            next_turn = index_value((self.first + trips.count) % (2 * slots), dtypes.i32)
            code.append(Assign(assign(self.turn, next_turn)))
        return code

    def in_lockstep(
        self, trips: loops.Trips, counter: Local, body: loops.BodyWriter, drain: Code
    ) -> Code:
        """Each step ends with one barrier. After it, no thread still reads the oldest slot, so the
        next copies go there."""
        ahead = self.ring.slots - bool(drain)

        def start(step: Expr) -> Code:
            inner: Code = []
            inner += self.start(*self.slotted(trips, step, inner))
            guarded = If(trips.count - step, inner)
            return [guarded, CommitCopies()] if self.by_threads else [guarded]

        early = Local(self.places.name("early"), 0, ahead - 1)
        code: Code = [For(early, as_expr(ahead), start(early.expr))]
        if self.by_threads:
            code += [AwaitCopies(ahead - 1), Barrier()]
        step: Code = []
        scope, slot = self.slotted(trips, counter.expr, step)
        if self.boxes:
            step.append(AwaitCounter(self.full(slot), self.parity(counter.expr)))
        step += body(scope)
        if self.by_threads:
            step.append(AwaitCopies(ahead - 2))
        step.append(Barrier())
        code.append(For(counter, trips.count, step + start(counter.expr + ahead)))
        return [*code, *drain, Barrier()] if drain else code

    def with_producer(
        self, trips: loops.Trips, counter: Local, body: loops.BodyWriter, drain: Code
    ) -> Code:
        """Warps never meet. The producer refills a slot once each of them has released it."""
        step: Code = []
        scope, slot = self.slotted(trips, counter.expr, step)
        parity = self.parity(counter.expr)
        # A counter that has just been set up counts as having finished an odd round.
        is_free = When(self.places.is_leader, [AwaitCounter(self.free(slot), 1 - parity)])
        step += [
            Produce([is_free, *self.start(scope, slot)]),
            AwaitCounter(self.full(slot), parity),
        ]
        step += body(scope)
        if not drain:
            return [For(counter, trips.count, [*step, self.release(slot)])]

        def release_before(step: Expr) -> If[Release]:
            return If(step, [self.release(self.slot(step + self.ring.slots - 1))])

        loop = For(counter, trips.count, [*step, release_before(counter.expr)])
        return [loop, *drain, release_before(trips.count)]

    def release(self, slot: Expr) -> Release:
        readers = (x for copy in self.copies for x, _ in self.places.schedule.users[copy.name])
        return Release(self.free(slot), not all(x.is_asynchronous for x in readers))

    def slotted(self, trips: loops.Trips, step: Expr, code: Code) -> tuple[Scope, Expr]:
        slot = self.places.let("slot", self.slot(step), code)
        scope = trips.scope(step, code)
        own = {copy.name: slot for copy in self.copies}
        return replace(scope, slots={**scope.slots, **own}), slot

    def start(self, scope: Scope, slot: Expr) -> Code:
        code, bulk, nbytes = Code(), Code(), 0
        for copy in self.copies:
            inner = self.enter(copy, scope, code)
            if copy.name in self.boxes:
                bulk += self.fetch(copy, inner, slot)
                nbytes += self.places.storage.allocations[copy.name].buffer.nbytes.hi
            else:
                code += Pointwise(self.places, copy, inner).copy()
        if bulk:
            code.append(When(self.places.is_leader, [Expect(self.full(slot), nbytes), *bulk]))
        return code

    def fetch(self, copy: GpuStage, scope: Scope, slot: Expr) -> Code:
        number = self.boxes[copy.name]

        def strip(target: Load, coordinates: tuple[Expr, ...]) -> CopyBox:
            return CopyBox(target, number, coordinates, self.full(slot))

        return each_strip(self.places, copy, self.all_boxes[number], scope, strip)
