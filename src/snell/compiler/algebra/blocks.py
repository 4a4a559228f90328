"""Cuts a sum under a triangle, y[i] = Σ term(i, j) for j ≤ i, into blocks of both axes.

If the term is a product of what has i and what has j, the whole blocks before a row's own add up to
a state, which is carried from block to block. Only the block on the diagonal is summed as written.
So the work is linear in the length. With a decay, the state is measured from a running maximum, as
an online sum is, and no factor is larger than one that the original had.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from snell.compiler.algebra.definitions import Definitions, Form, below, guarded, previous, times
from snell.compiler.algebra.separation import (
    Decay,
    InseparableError,
    Product,
    Separation,
    gap_of,
)
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Const, Load, Reduce, Term, binary, cast
from snell.compiler.roles import IN_PLACE
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, Var, as_expr, ceil_div, maximum, minimum

LENGTHS = 8, 16, 32, 64, 128, 256
MOST_FACTORS = 3  # in a state's product that may be large: so many of 1e9 can't overflow


@dataclass(frozen=True)
class Triangle:
    """A sum whose `body` is zero past step `row + shift`, and is these `products` before it."""

    row: Axis
    step: Axis
    shift: Expr
    body: Term
    products: list[Product]
    is_mirrored: bool  # both axes then count from their ends


def blocks(kernel: Kernel, form: Form) -> dict[str, Form]:
    """One way for each length of a block."""
    triangle = next(_triangles(kernel, form), None)
    if triangle is None:
        return {}
    lengths = [x for x in LENGTHS if 2 * x <= triangle.row.extent.hi]
    return {f"blocks of {x}": _Blocks(kernel, triangle, x).form() for x in lengths}


def _triangles(kernel: Kernel, form: Form) -> Iterator[Triangle]:
    total = kernel.stores[0].value
    is_sum = isinstance(total, Reduce) and total.combiner is Combiner.SUM and total.dtype.is_float
    if not isinstance(total, Reduce) or not is_sum or len(total.axes) > 1:
        return
    scattered = {x.writes[0] for x in form if not x.is_definition}
    definitions = {x.writes[0]: x for x in form if x.writes[0] not in scattered}
    definitions = {buffer: x for buffer, x in definitions.items() if buffer.role not in IN_PLACE}
    (step,) = total.axes
    for row in kernel.axes if step.extent.lo > 0 else ():
        separation = Separation(row, step, definitions)
        body = separation.written_out(total.body)
        mirrored = terms.substitute(body, {x: x.extent - 1 - x.expr for x in (row, step)})
        for term in body, mirrored:
            for shift in _shifts(term, row, step):
                with suppress(InseparableError):
                    products = _products(separation, term, shift)
                    yield Triangle(row, step, shift, term, products, term is mirrored)


def _shifts(body: Term, row: Axis, step: Axis) -> Iterator[Expr]:
    """Each c for which some test is j ≤ i + c, or its opposite. The diagonal's block covers -1."""
    for gap in (x for x in map(gap_of, terms.walk([body])) if x is not None):
        for last in gap - 1, -gap:
            shift = last + step.expr - row.expr
            if shift.lo >= -1 and all(type(x) is Var for x in shift.leaves):
                yield maximum(shift, 0)


def _products(separation: Separation, body: Term, shift: Expr) -> list[Product]:
    row, step = separation.row, separation.step
    distance = Var("distance", 1, row.extent.hi + step.extent.hi).expr
    past = separation.where(body, {step: row.expr + shift + distance})
    if not (isinstance(past, Const) and past.value == 0):
        raise InseparableError
    products = separation.products(separation.where(body, {step: row.expr + shift - distance}))
    for product in products:
        large = [x for x in product.factors if step in x.free and not _is_sign(x)]
        may_overflow = any(_is_exponential(x, separation.definitions) for x in large)
        if may_overflow or len(large) > MOST_FACTORS or len(product.decays) > 1:
            raise InseparableError
    return products


def _is_sign(term: Term) -> bool:
    is_choice = isinstance(term, Apply) and term.op is Op.SELECT
    return is_choice and all(isinstance(x, Const) for x in term.children[1:])


def _is_exponential(term: Term, definitions: Mapping[Buffer, Kernel]) -> bool:
    """Such a factor may be huge where the row's is tiny, and only their product in range."""
    match term:
        case Load(buffer=buffer) if buffer in definitions:
            return _is_exponential(definitions[buffer].stores[0].value, definitions)
        case Apply(op=Op.MUL | Op.CAST, args=args):
            return any(_is_exponential(x, definitions) for x in args)
        case Apply(op=Op.DIV, args=args):
            return any(_is_exponential(x, definitions) for x in args)
        case Apply(op=Op.RECIP, args=(x,)):
            return _is_exponential(x, definitions)
    return isinstance(term, Apply) and term.op is Op.EXP2


class _Blocks:
    def __init__(self, kernel: Kernel, triangle: Triangle, length: int) -> None:
        self.triangle, self.length, self.dtype = triangle, length, triangle.body.dtype
        row, step = triangle.row, triangle.step
        # Rows count from `shift` before their first, so that the diagonal's blocks are square.
        self.block = Axis("block", ceil_div(row.extent + triangle.shift, length))
        self.row, self.step = Axis("row in block", length), Axis("step in block", length)
        own_row, own_step = (self.block.expr * length + x.expr for x in (self.row, self.step))
        self.is_real = below(own_step, step.extent)
        self.values = {
            row: maximum(minimum(own_row - triangle.shift, row.extent - 1), 0),
            step: minimum(own_step, step.extent - 1),
        }
        inner = [axis for product in triangle.products for axis in product.inner]
        at = kernel.axes.index(row)
        order = [*kernel.axes[:at], self.block, self.row, self.step, *inner, *kernel.axes[at + 1 :]]
        self.new = Definitions(kernel, f"blocks of {length}", order)

    def form(self) -> Form:
        triangle, row = self.triangle, self.triangle.row
        earlier = reduce(partial(binary, Op.ADD), map(self.earlier, triangle.products))
        earlier = terms.select(below(as_expr(0), self.block.expr), earlier, Const(self.dtype, 0))
        results = self.new.define(binary(Op.ADD, earlier, self.diagonal()))
        place = (row.extent - 1 - row.expr if triangle.is_mirrored else row.expr) + triangle.shift
        places = {self.block: place // self.length, self.row: place % self.length}
        return self.new.giving(terms.substitute(results, places))

    def blocked(self, term: Term) -> Term:
        """In the blocks' axes, with a definition for each reduction."""

        def cut(term: Term) -> Term:
            return self.new.define(term) if isinstance(term, Reduce) else term

        return terms.transform([terms.substitute(term, self.values)], cut)[0]

    def real(self, term: Term) -> Term:
        """The last block may reach past the last step."""
        return terms.select(self.is_real, term, Const(term.dtype, 0))

    def diagonal(self) -> Term:
        body = self.blocked(self.triangle.body)
        is_product = isinstance(body, Apply) and body.op is Op.MUL
        weights, *others = sorted(body.children if is_product else [body], key=self.lacks_row)
        products = times(self.new.define(self.real(weights)), *others)
        total = self.new.sum([self.step], products)
        if not others or not self.lacks_row(others[0]):
            return total
        # A later step's weight is zero, which a NaN would survive. So those are then left out.
        is_seen = binary(Op.AND, self.is_real, below(self.step.expr, self.row.expr + 1))
        seen = terms.select(is_seen, products, Const(self.dtype, 0))
        careful = Reduce(self.dtype, Combiner.SUM, (self.step,), seen)
        within = [self.step, *sorted(others[0].free - weights.free - {self.step})]
        return guarded(self.new.has_non_finite(within, others[0]), careful, total)

    def lacks_row(self, term: Term) -> bool:
        return self.row not in term.free

    def earlier(self, product: Product) -> Term:
        """What the whole blocks before its own give each row."""
        factors = [cast(self.blocked(x), self.dtype) for x in product.factors]
        of_rows = [x for x in factors if self.step not in x.free]
        of_steps = [x for x in factors if self.step in x.free] or [Const(self.dtype, 1)]
        shrinking = []
        for decay in product.decays:
            of_row, of_step, of_block = self.anchored(decay)
            of_rows, of_steps, shrinking = [*of_rows, of_row], [*of_steps, of_step], [of_block]

        def carried(so_far: Term, new: Term) -> Term:
            return binary(Op.ADD, times(so_far, *shrinking), new)

        first, *rest = _grouped(of_steps)
        state = self.new.sum([self.step], times(self.real(first), *rest))
        total = previous(self.new.running(self.block, state, carried), self.block)
        for axis in reversed(product.inner):
            total = self.new.sum(
                [axis], times(*_grouped(x for x in of_rows if axis in x.free), total)
            )
            of_rows = [x for x in of_rows if axis not in x.free]
        return times(total, *of_rows)

    def anchored(self, decay: Decay) -> tuple[Term, Term, Term]:
        """Its factors from an anchor to a row, from a step to an anchor, and between anchors."""
        dtype, limits = decay.rate.dtype, np.finfo(decay.rate.dtype.numpy)
        lowest, highest = Const(dtype, float(limits.min)), Const(dtype, float(limits.max))
        sign = terms.select(
            terms.less(decay.rate, Const(dtype, 0)), Const(dtype, -1), Const(dtype, 1)
        )
        rate = times(decay.rate, sign)
        rate = terms.select(terms.less(highest, rate), highest, rate)
        row, step = (times(self.blocked(x), sign) for x in (decay.row, decay.step))
        top = self.new.define(Reduce(dtype, Combiner.MAX, (self.step,), step))
        top = self.new.define(terms.combine(Combiner.MAX, top, lowest))  # -inf - -inf is NaN
        anchor = self.new.running(self.block, top, partial(terms.combine, Combiner.MAX))

        def factor(a: Term, b: Term) -> Term:
            power = Apply(dtype, Op.EXP2, (times(binary(Op.ADD, a, b), rate),))
            return self.new.define(cast(power, self.dtype))

        before, back = previous(anchor, self.block), binary(Op.MUL, anchor, -1)
        return factor(row, before), factor(step, back), factor(before, back)


def _grouped(factors: Iterable[Term]) -> list[Term]:
    """Those with the same axes multiplied together, and those with the fewest first."""
    groups = defaultdict[frozenset[Axis], list[Term]](list)
    for factor in factors:
        groups[factor.free].append(factor)
    return [times(*groups[axes]) for axes in sorted(groups, key=len)]
