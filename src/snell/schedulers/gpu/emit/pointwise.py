"""Writes out what each thread does with its own elements of a stage's tile.

They go in batches: everything that a batch reads is loaded first, in vectors where it can be, so
that the loads are in flight together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import (
    Apply,
    Axis,
    Const,
    Load,
    Loaded,
    Reduce,
    Store,
    Term,
    binary,
)
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, Var, as_expr
from snell.schedulers.gpu.access import Access, Run, accesses, axes_of, log2, run
from snell.schedulers.gpu.emit.nest import (
    TRUE,
    Assign,
    Code,
    Copy,
    Fetch,
    Move,
    MultiplyAdd,
    When,
    Word,
)
from snell.schedulers.gpu.emit.places import (
    Array,
    Digits,
    Element,
    Places,
    Scope,
    along,
    assign,
    both,
)
from snell.schedulers.gpu.hardware import WORD
from snell.schedulers.gpu.heuristics import emit as heuristics
from snell.schedulers.gpu.schedule import Bit, GpuStage
from snell.schedulers.instructions import factors
from snell.schedulers.nest import If, element

EVERY_BYTE = 0x01010101


def when(test: Term, body: Code) -> Code:
    return body if test == TRUE else [When(test, body)]


@dataclass(frozen=True)
class Transfer:
    """An access that goes through an array of the thread's own."""

    access: Access
    run: Run | None

    @property
    def vector(self) -> list[Bit]:
        return [(self.run.axis, n) for n in range(log2(self.run.length))] if self.run else []

    def bits(self, batch: Sequence[Bit]) -> list[Bit]:
        axes = axes_of(self.access)
        return self.vector + [bit for bit in batch if bit[0] in axes and bit not in self.vector]

    def step(self, digits: Digits) -> dict[Var, Expr]:
        """Where an element is along the run."""
        assert self.run
        own = {bit: digits[bit] for bit in self.vector if bit in digits}
        return {self.run.step: along(own, self.run.axis)}

    def count(self, batch: Sequence[Bit]) -> int:
        """The runs in a batch."""
        return 1 << (len(self.bits(batch)) - len(self.vector))

    @property
    def nbytes(self) -> int:
        return (self.run.items if self.run else 1) * self.access.dtype.itemsize


class Pointwise:
    def __init__(
        self, places: Places, stage: GpuStage, scope: Scope, finished: bool = False
    ) -> None:
        """Once a reduction is `finished`, only the axes of its results are left."""
        self.places, self.stage, self.scope, self.schedule = places, stage, scope, places.schedule
        self.registers = stage.registers((stage.axes if finished else stage.span)[::-1])
        self.arrays: dict[Term, tuple[Transfer, Array]] = {}

    def element(self, digits: Digits) -> Element:
        return Element(self.places, self.stage, self.scope, digits)

    def transfer(self, access: Access) -> Transfer:
        is_tile = access.buffer.role is Role.TILE
        return Transfer(access, self.tile_run(access) if is_tile else self.global_run(access))

    def global_run(self, access: Access) -> Run | None:
        kernel, vector_bytes = self.schedule.kernel, self.schedule.hardware.vector_bytes
        longest = run(kernel, access, vector_bytes)
        most = self.contiguous(longest.axis) if longest else 1
        return run(kernel, access, vector_bytes, most) if most > 1 else None

    def tile_run(self, access: Access) -> Run | None:
        maker = self.schedule.makers[access.buffer]
        buffer = self.places.storage.allocations[maker.tiles[0].name].buffer
        digits = zip(buffer.layout.digits, buffer.layout.sizes(buffer.shape), strict=True)
        slowest_first = [(maker.axes[dim], size.lo) for (dim, _), size in digits if size.lo > 1]
        if not slowest_first:
            return None
        axis, size = slowest_first[-1]
        vector = self.schedule.hardware.vector_bytes // access.dtype.itemsize
        length = math.gcd(self.contiguous(axis), size, vector)
        step = Var("step", 0, length - 1)
        return Run(axis, length, step, step.expr, as_expr(0)) if length > 1 else None

    def contiguous(self, axis: Axis) -> int:
        """How many neighbours along an axis each thread has."""
        length = 1
        while (axis, log2(length)) in self.registers:
            length *= 2
        return length

    def is_memory(self, access: Access) -> bool:
        maker = self.schedule.makers.get(access.buffer)
        return not maker or maker.name not in self.schedule.in_registers

    def address(self, transfer: Transfer, digits: Digits) -> Load:
        access, vector = transfer.access, transfer.run
        if access.buffer.role is Role.TILE:
            return self.places.in_memory(access.buffer, self.scope, self.stage.spread, digits)
        return self.element(digits).address(
            access, (vector.axis, vector.length) if vector else None
        )

    def held(self, transfer: Transfer, array: Array, digits: Digits) -> tuple[Load, Term]:
        """The item of the array that has an element, and the element."""
        vector = transfer.run
        if vector is None or vector.items == vector.length:
            return array.at(digits), array.at(digits)
        step = transfer.step(digits)
        number = Array(array.buffer, array.bits[len(transfer.vector) :]).number(digits)
        place = number * vector.items + vector.place.substitute(step)
        field, packed = vector.field.substitute(step), transfer.access.buffer.layout.packed
        return terms.load(array.buffer, [place]), element(array.buffer, place, field, packed)

    def batches(
        self,
        values: Sequence[Term],
        written: Sequence[Access],
        body: Callable[[Digits], Code],
        apart: Sequence[Bit] = (),
    ) -> Code:
        """Runs `body` for each element, or for each group of those that differ in `apart`."""
        self.arrays = {}
        reads, writes = self.reads(values), self.writes(written)
        batch = self.batch(reads, writes, apart)
        outer = [bit for bit in self.results_first() if bit not in batch]

        def one(digits: Digits) -> Code:
            code: Code = []
            for transfer in reads:
                code += self.fetch(transfer, batch, digits)
            for transfer in writes:
                self.hold(transfer, batch, code)
            code += self.places.unrolled([x for x in batch if x not in apart], digits, body)
            for transfer in writes:
                code += self.move(transfer, digits, inward=False)
            return code

        return self.places.unrolled(outer, {}, one)

    def hold(self, transfer: Transfer, batch: Sequence[Bit], code: Code) -> Array:
        access, bits = transfer.access, transfer.bits(batch)
        items = transfer.count(batch) * transfer.nbytes // access.dtype.itemsize
        array = self.places.declare(f"{access.buffer.name}_held", access.dtype, bits, code, items)
        self.arrays[access] = transfer, array
        return array

    def fetch(self, transfer: Transfer, batch: Sequence[Bit], digits: Digits) -> Code:
        code, load = Code(), transfer.access
        array = self.hold(transfer, batch, code)
        moves = self.move(transfer, digits, inward=True)
        sources = [x.buffer for x in terms.loads([load])]
        may_change = any(x.role is Role.TILE or x in self.schedule.kernel.writes for x in sources)
        if may_change or load.buffer.name in self.scope.windows:
            return code + moves
        assert isinstance(load, Load)
        return [Fetch(array.buffer, load, moves)]

    def is_last_use(self, load: Access) -> bool:
        """Whether it is a weight of which each task has its own part."""
        tasks = {x.axis for x in self.schedule.task_loops if x.step < x.axis.extent.hi}
        is_in_memory = (
            load.buffer.role is Role.WEIGHT and load.buffer.name not in self.scope.windows
        )
        return is_in_memory and bool(tasks) and tasks <= load.free

    def reads(self, values: Sequence[Term]) -> list[Transfer]:
        """What is loaded ahead: any vector, and whole elements of global memory."""
        found = []
        for load in (x for x in accesses(values) if isinstance(x, Load) and self.is_memory(x)):
            if load.buffer in self.schedule.kernel.writes:
                continue
            transfer = self.transfer(load)
            if transfer.run or not (load.buffer.role is Role.TILE or load.buffer.layout.packed):
                found.append(transfer)
        return found

    def writes(self, written: Sequence[Access]) -> list[Transfer]:
        """What is stored in vectors, at the end of a batch."""
        if self.schedule.kernel.is_recurrence:
            return []
        plain = (x for x in written if not (isinstance(x, Store) and x.combiner))
        return [transfer for transfer in map(self.transfer, plain) if transfer.run]

    def results_first(self) -> list[Bit]:
        return sorted(self.registers, key=lambda bit: bit[0] in self.stage.reduced)

    def batch(
        self, reads: list[Transfer], writes: list[Transfer], apart: Sequence[Bit]
    ) -> list[Bit]:
        """The bits in which a batch's elements differ: whole vectors, and what else there is room
        to load ahead."""
        vectors = (bit for transfer in reads + writes for bit in transfer.vector)
        batch = list(dict.fromkeys([*apart, *vectors]))
        results = 1 << len(self.stage.registers(self.stage.axes))
        is_crowded = results > heuristics.CROWDED_RESULTS
        most = heuristics.CROWDED_BATCH if is_crowded else heuristics.BATCH
        for bit in self.results_first():
            words = sum(max(x.nbytes // WORD, 1) * x.count([*batch, bit]) for x in reads)
            if bit not in batch and words <= most and (reads or not writes):
                batch.append(bit)
        if self.schedule.kernel.ordered and not self.stage.tiles:  # steps keep their own order
            return [bit for bit in self.registers if bit in batch]
        return batch

    def move(self, transfer: Transfer, digits: Digits, inward: bool) -> Code:
        array = self.arrays[transfer.access][1]

        def one(digits: Digits) -> Code:
            ours, theirs = self.held(transfer, array, digits)[0], self.address(transfer, digits)
            real = self.element(digits).real(axes_of(transfer.access))
            if not inward:
                is_tile = transfer.access.buffer.role is Role.TILE
                return when(TRUE if is_tile else real, [Move(theirs, ours, transfer.nbytes)])
            if transfer.run:
                return [
                    Move(ours, theirs, transfer.nbytes, real, self.is_last_use(transfer.access))
                ]
            return [Assign(assign(ours, theirs), real)]

        return self.places.unrolled(array.bits[len(transfer.vector) :], digits, one)

    def value(self, term: Term, digits: Digits) -> Term:
        fetched: dict[Term, Term] = {
            x: self.held(*found, digits)[1]
            for x, found in self.arrays.items()
            if isinstance(x, Load)
        }
        return self.element(digits).value(term, fetched)

    # Stages

    def unswitched(self) -> Code:
        """A stage's values. A tile in which a test of indices holds throughout doesn't make it."""
        values = self.stage.values
        if 1 << len(self.registers) < heuristics.WORTH_UNSWITCHING:
            return self.compute(values)
        tests = (x for x in terms.walk(values) if isinstance(x, Apply) and x.op is Op.LESS_THAN)
        for test in tests:
            if (margin := self.margin(test)) is not None:
                plain = self.stage.reading(test, TRUE).values
                return [If(margin, self.compute(plain), self.compute(values))]
        return self.compute(values)

    def margin(self, test: Apply) -> Expr | None:
        """Positive if a comparison of two sums of axes holds for every element of the tile."""
        left, right = map(terms.index_of, test.args)
        if left is None or right is None or not test.free:
            return None
        gap, worst = right - left + int(test.attrs[0]), dict[Var, Expr]()
        if any(isinstance(x, Loaded) for x in gap.leaves):
            return None
        for axis in test.free:
            if (stride := gap.stride(axis)) is None:
                return None
            worst[axis] = self.scope.starts[axis] + (self.stage.steps[axis] - 1) * (stride < 0)
        return gap.substitute(worst)

    def compute(
        self, values: Sequence[Term], known: Callable[[Digits], Term] | None = None
    ) -> Code:
        """Stores each value, or else what is `known` of it, and leaves the rest in its tile."""
        stage, places = self.stage, self.places
        tiles = [
            terms.store(x, (a.expr for a in stage.axes), v)
            for x, v in zip(stage.tiles, values, strict=False)
        ]
        stores = [x for x in tiles or values if isinstance(x, Store)]
        # An instruction sums an operand's padding too, so that must be zero.
        uses = self.schedule.users[stage.name] if stage.shared_layout else []
        summed = [axis for reader, _ in uses if reader.product for axis in reader.reduced]
        # A pass weighs its terms against the largest so far, beside which such a weight is nothing.
        may_flush = bool(self.schedule.links.passes_around[stage.name])

        def body(digits: Digits) -> Code:
            code, here = Code(), self.element(digits)
            for store in stores:
                value = known(digits) if known else self.value(store.value, digits)
                real = here.real(stage.axes)
                value = terms.select(here.real(summed), value, Const(value.dtype, 0))
                if store in self.arrays:
                    target = self.arrays[store][1].at(digits)
                    code.append(Assign(assign(target, value), real, may_flush))
                elif tiles:
                    target = places.tile(store.buffer, self.scope, stage.spread, digits)
                    code.append(Assign(assign(target, value), real, may_flush))
                else:
                    placed = assign(here.address(store, None), value)
                    code += when(real, [Assign(replace(placed, combiner=store.combiner))])
            return code

        in_memory = [x for x in stores if self.is_memory(x)]
        code = self.batches([] if known else [x.value for x in stores], in_memory, body)
        if not in_memory:
            return code
        is_first = places.is_first(stage.spread, lambda bit: not bit or bit[0] not in stage.axes)
        is_state = any(x.buffer.role is Role.STATE for x in stores)
        return when(both(is_first, places.may_write_state) if is_state else is_first, code)

    def copy(self) -> Code:
        """Starts a copy stage's loads, which go straight to shared memory."""
        (source,), stage = accesses(self.stage.values)[:1], self.stage
        transfer = self.transfer(source)

        def one(digits: Digits) -> Code:
            target = self.places.in_memory(stage.tiles[0], self.scope, stage.spread, digits)
            real = self.element(digits).real(stage.axes)
            return [Copy(target, self.address(transfer, digits), transfer.nbytes, real)]

        code = self.places.unrolled(
            [x for x in self.registers if x not in transfer.vector], {}, one
        )
        return when(self.places.is_first(stage.spread, lambda bit: not bit), code)

    def accumulate(self, sums: Array) -> Code:
        (value,), stage = self.stage.values, self.stage
        assert isinstance(value, Reduce)
        row, axis = stage.instruction or (None, None)
        deep = [(axis, n) for n in range(log2(row.depth))] if row and axis else []

        def body(digits: Digits) -> Code:
            here, target, code = self.element(digits), sums.at(digits), Code()
            real = here.real(stage.axes)
            if row is None:
                store = assign(target, self.value(value.body, digits))
                code.append(Assign(replace(store, combiner=value.combiner), real))
            else:
                a, b = (self.operands(x, deep, digits, code) for x in factors(value))
                code += (MultiplyAdd(target, row, (x, y), real) for x in a for y in b)
            return when(here.real(stage.reduced), code)

        return self.batches([value.body], [], body, deep)

    def operands(self, factor: Term, deep: list[Bit], digits: Digits, code: Code) -> list[Term]:
        """A factor; or for a deep instruction, words whose bytes add up to four of its steps."""
        if not deep:
            return [self.value(factor, digits)]
        source, offset = _offset_bytes(factor)
        if source.dtype.itemsize == 1 and (word := self.word(source, deep, digits)):
            return [word, Const(dtypes.u32, offset % 256 * EVERY_BYTE)] if offset else [word]
        packed = self.places.declare("bytes", dtypes.i8, deep, code)

        def fill(digits: Digits) -> Code:
            store = assign(packed.at(digits), terms.cast(self.value(factor, digits), dtypes.i8))
            return [Assign(store, self.element(digits).real(self.stage.axes))]

        code += self.places.unrolled(deep, digits, fill)
        return [Word(dtypes.u32, packed.at({}))]

    def word(self, source: Term, deep: list[Bit], digits: Digits) -> Term | None:
        """Four steps of a load, if they came in as the bytes of one word."""
        transfer, array = self.arrays.get(source, (None, None))
        if not (transfer and array and transfer.run and transfer.vector[: log2(WORD)] == deep):
            return None
        vector = transfer.run
        for n in range(WORD):
            step = {vector.step: n}
            if vector.place.evaluate(step) != n or vector.field.evaluate(step) != 0:
                return None
        word = Word(dtypes.u32, self.held(transfer, array, digits)[0])
        if not source.dtype.is_field:
            return word
        field = terms.index_value(vector.field.substitute(transfer.step(digits)), dtypes.i32)
        half = terms.select(terms.less(field, Const(dtypes.i32, 1)), word, binary(Op.DIV, word, 16))
        return binary(Op.AND, half, source.dtype.range[1] * EVERY_BYTE)


def _holds(cast: Term, argument: Term) -> bool:
    return not argument.dtype.is_float and cast.dtype.holds(argument.range)


def _offset_bytes(factor: Term) -> tuple[Term, int]:
    """A factor as signed bytes and a small constant to add, if that is what it is."""
    source, offset = factor, 0
    while True:
        match source:
            case Apply(op=Op.CAST, args=(x,)) if _holds(source, x):
                source = x
            case Apply(op=Op.ADD, args=(x, Const(value=value))) if (
                source.range != source.dtype.range
            ):
                source, offset = x, offset + int(value)
            case _:
                fits = source.dtype.itemsize == 1 and dtypes.i8.holds(source.range)
                return (source, offset) if fits and abs(offset) < 128 else (factor, 0)
