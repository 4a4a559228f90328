"""Writes out a stage that a matrix instruction computes: its fragments, and each instruction."""

import math
from functools import partial

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Const, Load, Term
from snell.ir.graph import Op
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit.nest import (
    Assign,
    AwaitProducts,
    BeginProducts,
    Code,
    CommitProducts,
    LoadMatrices,
    MatrixMultiply,
    Operand,
)
from snell.schedulers.gpu.emit.places import Array, Digits, Places, Scope, assign
from snell.schedulers.gpu.hardware import WORD, Fragment, MatrixLoads
from snell.schedulers.gpu.schedule import Bit, GpuStage
from snell.schedulers.gpu.storage import StripBits, strip_bits


def accumulators(stage: GpuStage) -> list[Bit]:
    """The order of a stage's own elements. An instruction's results are neighbours."""
    first = stage.named(stage.product.row.c.elements) if stage.product else []
    return first + [bit for bit in stage.registers(stage.axes[::-1]) if bit not in first]


def corrected(first: Term, lesser: Term) -> Term:
    """A sum whose factors were cut into pieces. The first pieces alone decide on an infinity or a
    NaN, where a lesser piece that is zero would turn the one into the other."""
    is_finite = terms.less(terms.magnitude(first), Const(first.dtype, math.inf))
    return terms.select(is_finite, terms.binary(Op.ADD, first, lesser), first)


class Products:
    def __init__(self, places: Places, stage: GpuStage, scope: Scope) -> None:
        assert stage.product
        self.places, self.stage, self.scope, self.product = places, stage, scope, stage.product
        self.row, self.hardware = stage.product.row, places.schedule.hardware
        sizes = (self.row.rows, self.row.columns, self.row.depth)
        sides = (self.product.m, self.product.n, (self.product.k,))
        # The bits that tell one instruction from the next.
        self.down, self.across, self.deep = (
            [bit for bit in stage.bits(axes)[log2(size) :] if bit not in stage.spread]
            for axes, size in zip(sides, sizes, strict=True)
        )

    def write(self, sums: Array, pending: int) -> Code:
        """An asynchronous instruction may leave so many of its steps `pending`.

        The products of lesser pieces have sums of their own: see `corrected`."""
        places, row, pairs = self.places, self.row, self.product.pairs
        lesser = places.arrays.get(f"{self.stage.name}_lesser", sums)
        firsts, seconds = (list(dict.fromkeys(x)) for x in zip(*pairs, strict=True))
        arrays: dict[Load, Array] = {}

        def instruction(pair: tuple[Load, Load], digits: Digits) -> Code:
            a, b = (arrays[x].at(digits) if x in arrays else self.operand(x, digits) for x in pair)
            own = sums if pair == pairs[-1] else lesser
            return [MatrixMultiply(row, own.at(digits), a, b)]

        def multiply(digits: Digits) -> Code:
            code: Code = []
            for pair in pairs:
                code += places.unrolled(self.across + self.down, digits, partial(instruction, pair))
            return code

        def step(digits: Digits) -> Code:
            assert row.b
            code: Code = []
            for load in firsts:
                arrays[load] = self.fragments(load, row.a, self.down, digits, code)
            for load in seconds:
                arrays[load] = self.fragments(load, row.b, self.across, digits, code)
            return code + multiply(digits)

        if not row.is_asynchronous:
            return places.unrolled(self.deep, {}, step)
        code: Code = []
        for load in filter(self.is_held, firsts):
            arrays[load] = self.fragments(load, row.a, self.down + self.deep, {}, code)
        lent = tuple(dict.fromkeys(x.buffer for x in (sums, lesser, *arrays.values())))
        issued = places.unrolled(self.deep, {}, multiply)
        return [*code, BeginProducts(lent), *issued, CommitProducts(), AwaitProducts(lent, pending)]

    def is_held(self, load: Load) -> bool:
        schedule = self.places.schedule
        return schedule.makers[load.buffer].name in schedule.in_registers

    def strips(self, load: Load) -> StripBits:
        return strip_bits(self.places.schedule.makers[load.buffer], self.hardware)

    def is_transposed(self, load: Load) -> bool:
        fastest, _ = self.strips(load).row[0]
        return fastest != self.product.k

    def fragments(
        self, load: Load, fragment: Fragment, others: list[Bit], digits: Digits, code: Code
    ) -> Array:
        """An operand's elements in the order that the instruction takes them."""
        places, stage, loads = self.places, self.stage, self.hardware.matrix_loads
        bits, lanes = stage.named(fragment.elements) + others, stage.named(fragment.threads)
        array = places.declare(f"{load.buffer.name}_fragments", load.dtype, bits, code)
        if loads and not self.is_held(load):
            code += self.load_matrices(loads, load, array, lanes, digits)
            return array
        holders = (*lanes, *stage.spread[len(lanes) :])

        def move(digits: Digits) -> Code:
            element = places.tile(load.buffer, self.scope, holders, digits)
            return [Assign(assign(array.at(digits), element))]

        code += places.unrolled(bits, digits, move)
        return array

    def load_matrices(
        self, loads: MatrixLoads, load: Load, array: Array, lanes: list[Bit], digits: Digits
    ) -> Code:
        """A register holds part of a matrix's row. The lanes' lowest bits pick a row to fetch, and
        their highest pick one of the matrices."""
        bits, is_transposed = list(array.bits), self.is_transposed(load)
        in_word, in_row = log2(WORD // load.dtype.itemsize), log2(loads.row_bytes // WORD)
        rows = bits[:in_word] + lanes[:in_row] if is_transposed else lanes[in_row:]
        matrices = bits[in_word:][: log2(loads.most)]
        unused = [None] * (log2(loads.most) - len(matrices))
        spread = (*rows, *matrices, *unused, *self.stage.spread[len(lanes) :])

        def fetch(digits: Digits) -> Code:
            source = self.places.in_memory(load.buffer, self.scope, spread, digits)
            return [LoadMatrices(array.at(digits), source, 1 << len(matrices), is_transposed)]

        return self.places.unrolled(bits[in_word + len(matrices) :], digits, fetch)

    def operand(self, load: Load, digits: Digits) -> Operand:
        group = log2(self.row.lanes)  # all of whose threads give the same address
        spread = (*[None] * group, *self.stage.spread[group:])
        bits = self.strips(load)
        row_bytes = load.dtype.itemsize << len(bits.row)
        return Operand(
            first=self.places.in_memory(load.buffer, self.scope, spread, digits),
            strip_stride=row_bytes << len(bits.rows),
            group_stride=row_bytes * self.hardware.swizzle_rows,
            transposed=self.is_transposed(load),
        )
