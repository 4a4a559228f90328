"""Instructions as data, and the sums that they can compute."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Reduce, Term
from snell.ir.dtypes import DType, Range
from snell.ir.graph import Combiner, Op


@dataclass(frozen=True)
class Instruction:
    """A row of an instruction table. It computes this loop nest:

        for lane < lanes: for k < depth: acc[lane] += a[lane, k] * b[lane, k]

    Each operand is a vector of `lanes * depth` elements, with k running fastest.
    A row fits any integer operands whose ranges its `operands` hold, whatever their own dtypes.

    A row with several `words`, or with a `height` as a matrix instruction has, computes this:

        for row < height: for word < words: for lane < lanes: for k < depth:
            acc[row, lane] += a[word, lane, k] * b[row, word, k]

    Its operands are addresses, with {a_stride} bytes between words and {b_stride} between rows.
    `finish` gives one {row} of its accumulator.
    """

    name: str
    text: str  # a C expression for the new accumulator, from {acc}, {a} and {b}
    operands: tuple[DType, DType]
    result: DType
    lanes: int  # must be the instruction set's, or the row is never used
    depth: int = 1  # products that each lane adds at once
    cost: float = 1  # machine instructions issued
    temporaries: int = 0  # vector registers needed besides operands and accumulators
    accumulator: DType | None = None  # if it isn't the result's type; `finish` then converts it
    finish: str = "{acc}"
    magnitude: int | None = None  # exact only while |b| is at most this,
    product: int | None = None  # and |a * b|,
    total: int | None = None  # and the sum of |a * b| over the whole reduction
    any_width: bool = False  # whether its text also holds for fewer lanes

    height: int = 1
    words: int = 1
    accumulators: int = 0  # that it can have at once, if they aren't in vector registers

    @property
    def steps(self) -> int:
        """Of the sum, that it takes at once."""
        return self.depth * self.words

    @property
    def takes_addresses(self) -> bool:
        return self.products > self.depth

    @property
    def products(self) -> int:
        """For each lane."""
        return self.steps * self.height

    def fits(self, lanes: int) -> bool:
        return lanes == self.lanes or (self.any_width and lanes < self.lanes)

    def exact(self, a: Range, b: Range, terms: int) -> bool:
        """Whether summing so many products of integers in these ranges loses nothing."""
        largest_a, largest_b = (max(-low, high) for low, high in (a, b))
        largest = largest_a * largest_b
        limits = (largest_b, self.magnitude), (largest, self.product), (largest * terms, self.total)
        fits = self.operands[0].holds(a) and self.operands[1].holds(b)
        return fits and all(limit is None or value <= limit for value, limit in limits)


def factors(value: Term) -> tuple[Term, ...]:
    """The two factors, if `value` is a sum of products."""
    match value:
        case Reduce(combiner=Combiner.SUM, body=Apply(op=Op.MUL, args=args)):
            return args
    return ()


def computes(row: Instruction, value: Term, operands: Iterable[Term]) -> bool:
    """Whether a row can add up the products of `value` exactly, with its factors in this order."""
    if value.dtype != row.result:
        return False
    if value.dtype.is_float or not isinstance(value, Reduce):
        return True
    a, b = operands
    return row.exact(a.range, b.range, math.prod(axis.extent.hi for axis in value.axes))


def operand(factor: Term, dtype: DType) -> Term:
    """A factor as a row takes it: one that was widened from that dtype goes as it was."""
    is_widened = isinstance(factor, Apply) and factor.op is Op.CAST and factor.dtype.is_float
    if is_widened and factor.children[0].dtype == dtype and factor.dtype != dtype:
        return factor.children[0]
    return terms.cast(factor, dtype)


def takes_whole(row: Instruction, pair: Iterable[Term]) -> bool:
    """Whether no float would have to be rounded to become one of a row's operands."""
    pairs = zip(pair, row.operands, strict=True)
    return all(not x.dtype.is_float or operand(x, to) in (x, *x.children) for x, to in pairs)


def matrix_rows(axes: Iterable[Axis], a: Term, columns: Axis) -> list[Axis]:
    """Those of a result's axes along which a matrix instruction could have its rows."""
    return [axis for axis in axes if axis != columns and axis not in a.free]


def can_deepen(kernel: Kernel, axis: Axis, depth: int) -> bool:
    """Whether every step of `axis` is sure to have `depth` elements."""
    if depth == 1:
        return True
    is_chunked = any(axis in x.body.free - x.free for x in kernel.reductions if online.is_online(x))
    return axis.extent % depth == 0 and not is_chunked and axis not in masks.limits(kernel)
