"""Writes out a stage that a matrix instruction computes: its fragments, and each instruction."""

import math
from collections.abc import Sequence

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
    Multiply,
    Operand,
)
from snell.schedulers.gpu.emit.places import Array, Digits, Places, Scope, assign
from snell.schedulers.gpu.hardware import Fragment
from snell.schedulers.gpu.schedule import Bit, GpuStage
from snell.schedulers.gpu.storage import panel_bits

MATRICES = 4  # that a warp can load at once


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
        self.row = stage.product.row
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
        lesser = self.places.arrays.get(f"{self.stage.name}_lesser", sums)
        firsts, seconds = (list(dict.fromkeys(x)) for x in zip(*self.product.pairs, strict=True))
        arrays: dict[Load, Array] = {}

        def multiply(digits: Digits) -> Code:
            code: Code = []
            for pair in self.product.pairs:

                def one(digits: Digits, pair: Sequence[Load] = pair) -> Code:
                    a, b = (
                        arrays[x].at(digits) if x in arrays else self.operand(x, digits)
                        for x in pair
                    )
                    own = sums if pair == self.product.pairs[-1] else lesser
                    return [Multiply(self.row, own.at(digits), a, b)]

                code += self.places.unrolled(self.across + self.down, digits, one)
            return code

        def step(digits: Digits) -> Code:
            code: Code = []
            assert self.row.b
            arrays.update(
                {x: self.fragments(x, self.row.a, self.down, digits, code) for x in firsts}
            )
            arrays.update(
                {x: self.fragments(x, self.row.b, self.across, digits, code) for x in seconds}
            )
            return code + multiply(digits)

        if not self.row.is_asynchronous:
            return self.places.unrolled(self.deep, {}, step)
        code: Code = []
        for load in filter(self.is_held, firsts):
            arrays[load] = self.fragments(load, self.row.a, self.down + self.deep, {}, code)
        lent = tuple(dict.fromkeys(x.buffer for x in (sums, lesser, *arrays.values())))
        issued = self.places.unrolled(self.deep, {}, multiply)
        return [*code, BeginProducts(lent), *issued, CommitProducts(), AwaitProducts(lent, pending)]

    def is_held(self, load: Load) -> bool:
        schedule = self.places.schedule
        return schedule.makers[load.buffer].name in schedule.in_registers

    def is_transposed(self, load: Load) -> bool:
        return panel_bits(self.places.schedule.makers[load.buffer])[0][0][0] != self.product.k

    def fragments(
        self, load: Load, fragment: Fragment, others: list[Bit], digits: Digits, code: Code
    ) -> Array:
        """An operand's elements in the order that the instruction takes them."""
        places, stage = self.places, self.stage
        bits = stage.named(fragment.elements) + others
        array = places.declare(f"{load.buffer.name}_fragments", load.dtype, bits, code)
        if self.is_held(load):

            def move(digits: Digits) -> Code:
                return [
                    Assign(
                        assign(array.at(digits), places.tile(load.buffer, self.scope, (), digits))
                    )
                ]

            code += places.unrolled(bits, digits, move)
            return array
        # A register holds part of a matrix's row. The lanes' lowest bits pick a row to fetch, and
        # their highest pick one of the matrices.
        in_word, lanes = log2(4 // load.dtype.itemsize), stage.named(fragment.threads)
        picks, transposed = bits[in_word:][: log2(MATRICES)], self.is_transposed(load)
        rows = bits[:in_word] + lanes[:2] if transposed else lanes[2:]
        spread = (
            *rows,
            *picks,
            *[None] * (log2(MATRICES) - len(picks)),
            *stage.spread[len(lanes) :],
        )

        def fetch(digits: Digits) -> Code:
            source = places.in_memory(load.buffer, self.scope, spread, digits)
            return [LoadMatrices(array.at(digits), source, 1 << len(picks), transposed)]

        code += places.unrolled(bits[in_word + len(picks) :], digits, fetch)
        return array

    def operand(self, load: Load, digits: Digits) -> Operand:
        maker = self.places.schedule.makers[load.buffer]
        row, rows, _ = panel_bits(maker)
        group = log2(self.row.lanes)  # all of whose threads give the same address
        first = self.places.in_memory(
            load.buffer, self.scope, (*[None] * group, *self.stage.spread[group:]), digits
        )
        width = load.dtype.itemsize << len(row)
        return Operand(first, width << len(rows), 8 * width, self.is_transposed(load))
