"""Writes out what each thread does with its own elements of a stage's tile.

They go in batches: everything that a batch reads is loaded first, in vectors where it can be, so
that the loads are in flight together.
"""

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
from snell.schedulers.gpu.emit.nest import TRUE, Accumulate, Assign, Code, Copy, Move, When, Word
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
from snell.schedulers.gpu.hardware import VECTOR
from snell.schedulers.gpu.schedule import Bit, GpuStage
from snell.schedulers.instructions import factors
from snell.schedulers.nest import If, element

BATCH, CROWDED_BATCH = 48, 16  # registers for what is loaded ahead; with a large tile live
WORTH_UNSWITCHING = 5  # bits of a register's number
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
        return {
            self.run.step: along({x: digits[x] for x in self.vector if x in digits}, self.run.axis)
        }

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
        if access.buffer.role is not Role.TILE:
            whole = run(self.schedule.kernel, access, 2 * VECTOR)
            most = self.contiguous(whole.axis) if whole else 1
            return Transfer(access, run(self.schedule.kernel, access, most) if most > 1 else None)
        maker = self.schedule.makers[access.buffer]
        buffer = self.places.storage.homes[maker.tiles[0].name].buffer
        sizes = [size.lo for size in buffer.layout.sizes(buffer.shape)]
        digits = [
            (maker.axes[d], n)
            for (d, _), n in zip(buffer.layout.digits, sizes, strict=True)
            if n > 1
        ]
        if not digits:
            return Transfer(access, None)
        axis, size = digits[-1]
        length = min(self.contiguous(axis), size & -size, VECTOR // access.dtype.itemsize)
        step = Var("step", 0, length - 1)
        return Transfer(
            access, Run(axis, length, step, step.expr, as_expr(0)) if length > 1 else None
        )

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
        chunk = Array(array.buffer, array.bits[len(transfer.vector) :]).number(digits)
        place = chunk * vector.items + vector.place.substitute(step)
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
        kernel, self.arrays = self.schedule.kernel, {}
        loads = [x for x in accesses(values) if isinstance(x, Load) and self.is_memory(x)]
        loads = [x for x in loads if x.buffer not in kernel.writes]
        reads = [self.transfer(x) for x in loads]
        reads = [x for x in reads if x.run or x.access.buffer.role is not Role.TILE]
        reads = [x for x in reads if x.run or not x.access.buffer.layout.packed]
        plain = (x for x in written if not (isinstance(x, Store) and x.combiner))
        writes = [x for x in map(self.transfer, plain) if x.run and not kernel.is_recurrence]
        batch = list(dict.fromkeys([*apart, *(bit for x in reads + writes for bit in x.vector)]))
        most = CROWDED_BATCH if len(self.stage.registers(self.stage.axes)) > 5 else BATCH
        for bit in sorted(self.registers, key=lambda bit: bit[0] in self.stage.reduced):
            words = sum(
                max(x.nbytes // 4, 1) << len(x.bits([*batch, bit])) - len(x.vector) for x in reads
            )
            if bit not in batch and words <= most and (reads or not writes):
                batch.append(bit)
        outer = sorted(
            (x for x in self.registers if x not in batch), key=lambda x: x[0] in self.stage.reduced
        )
        if kernel.ordered and not self.stage.tiles:  # its steps must come in their own order
            batch = [bit for bit in self.registers if bit in batch]

        def one(digits: Digits) -> Code:
            code: Code = []
            for transfer in reads + writes:
                bits, name = transfer.bits(batch), transfer.access.buffer.name
                count = transfer.nbytes // transfer.access.dtype.itemsize << len(bits) - len(
                    transfer.vector
                )
                array = self.places.declare(
                    f"{name}_held", transfer.access.dtype, bits, code, count
                )
                self.arrays[transfer.access] = transfer, array
            code += (x for transfer in reads for x in self.move(transfer, digits, inward=True))
            code += self.places.unrolled([x for x in batch if x not in apart], digits, body)
            return code + [
                x for transfer in writes for x in self.move(transfer, digits, inward=False)
            ]

        return self.places.unrolled(outer, {}, one)

    def move(self, transfer: Transfer, digits: Digits, inward: bool) -> Code:
        array = self.arrays[transfer.access][1]

        def one(digits: Digits) -> Code:
            ours, theirs = self.held(transfer, array, digits)[0], self.address(transfer, digits)
            real = self.element(digits).real(axes_of(transfer.access))
            if not inward:
                is_tile = transfer.access.buffer.role is Role.TILE
                return when(TRUE if is_tile else real, [Move(theirs, ours, transfer.nbytes)])
            return [
                Move(ours, theirs, transfer.nbytes, real)
                if transfer.run
                else Assign(assign(ours, theirs), real)
            ]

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
        tests = (x for x in terms.walk(values) if isinstance(x, Apply) and x.op is Op.LESS_THAN)
        for test in tests if len(self.registers) >= WORTH_UNSWITCHING else ():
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
        for axis in test.free:
            if (stride := gap.stride(axis)) is None or any(
                isinstance(x, Loaded) for x in gap.leaves
            ):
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
        summed = (
            [a for x, _ in self.schedule.users[stage.name] if x.product for a in x.reduced]
            if stage.panels
            else []
        )

        def body(digits: Digits) -> Code:
            code, here = Code(), self.element(digits)
            for store in stores:
                value, real = (
                    known(digits) if known else self.value(store.value, digits),
                    here.real(stage.axes),
                )
                value = terms.select(here.real(summed), value, Const(value.dtype, 0))
                if store in self.arrays:
                    code.append(Assign(assign(self.arrays[store][1].at(digits), value), real))
                elif tiles:
                    target = places.tile(store.buffer, self.scope, stage.spread, digits)
                    code.append(Assign(assign(target, value), real))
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
        return when(both(is_first, places.sound) if is_state else is_first, code)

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
                code += (Accumulate(target, row, (x, y), real) for x in a for y in b)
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
        if not (transfer and array and transfer.run and transfer.vector[:2] == deep):
            return None
        vector, steps = transfer.run, [{transfer.run.step: n} for n in range(4)]
        if any(
            (vector.place.evaluate(x), vector.field.evaluate(x)) != (n, 0)
            for n, x in enumerate(steps)
        ):
            return None
        word = Word(dtypes.u32, self.held(transfer, array, digits)[0])
        if not source.dtype.is_field:
            return word
        field = terms.index_value(vector.field.substitute(transfer.step(digits)), dtypes.i32)
        half = terms.select(terms.less(field, Const(dtypes.i32, 1)), word, binary(Op.DIV, word, 16))
        return binary(Op.AND, half, source.dtype.range[1] * EVERY_BYTE)


def _offset_bytes(factor: Term) -> tuple[Term, int]:
    """A factor as signed bytes and a small constant to add, if that is what it is."""
    source, offset = factor, 0
    while True:
        match source:
            case Apply(op=Op.CAST, args=(x,)) if not x.dtype.is_float and source.dtype.holds(
                x.range
            ):
                source = x
            case Apply(op=Op.ADD, args=(x, Const(value=value))) if (
                source.range != source.dtype.range
            ):
                source, offset = x, offset + int(value)
            case _:
                fits = source.dtype.itemsize == 1 and dtypes.i8.holds(source.range)
                return (source, offset) if fits and abs(offset) < 128 else (factor, 0)
