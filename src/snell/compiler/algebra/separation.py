"""Writes a term of a row i and a step j as sums of products, whose factors each have only one.

A term that has both is *mixed*. Only mixed terms are looked into.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from snell.compiler.algebra.definitions import times
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Load, Reduce, Term, cast
from snell.ir import dtypes, reference
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, Size, Var

EXACT_POSITIONS = 1 << 24  # an f32 holds every whole number up to here


class InseparableError(Exception):
    pass


class Decay(NamedTuple):
    """2 ^ (rate * (row + step)), where the rate has neither axis."""

    rate: Term
    row: Term
    step: Term


@dataclass(frozen=True)
class Product:
    """Of its factors and decays, summed over the `inner` axes."""

    factors: tuple[Term, ...] = ()
    decays: tuple[Decay, ...] = ()
    inner: tuple[Axis, ...] = ()

    def __mul__(self, other: "Product") -> "Product":
        parts = self.factors + other.factors, self.decays + other.decays, self.inner + other.inner
        return Product(*parts)


class Separation:
    def __init__(self, row: Axis, step: Axis, definitions: Mapping[Buffer, Kernel]) -> None:
        self.row, self.step, self.definitions = row, step, definitions
        self.inner_axes = 0
        self.written_out = cache(self._written_out)

    def is_mixed(self, term: Term) -> bool:
        return self.row in term.free and self.step in term.free

    def _written_out(self, term: Term) -> Term:
        if not self.is_mixed(term):
            return term
        if isinstance(term, Load) and term.buffer in self.definitions and not term.children:
            return self.written_out(self.definitions[term.buffer].value_at(term))
        return terms.rebuild(term, {x: self.written_out(x) for x in term.children})

    def where(self, root: Term, values: Mapping[Var, Size]) -> Term:
        """The term with every test of positions settled that these values of the axes settle."""
        new: dict[Term, Term] = {}
        for term in filter(self.is_mixed, terms.walk([root], self.is_mixed)):
            new[term] = _simplified(terms.rebuild(term, new))
            if (gap := gap_of(new[term])) is not None:
                gap = gap.substitute(values)
                if gap.lo > 0 or gap.hi <= 0:
                    new[term] = Const(term.dtype, gap.lo > 0)
        return new.get(root, root)

    def products(self, term: Term) -> list[Product]:
        """Those that add up to the term. Raises InseparableError if there are none."""
        match term:
            case _ if not self.is_mixed(term):
                return [Product((term,))]
            case Apply(op=Op.MUL, args=(a, b)):
                return [x * y for x in self.products(a) for y in self.products(b)]
            case Apply(op=Op.DIV, args=(a, b)) if not self.is_mixed(b) and b.dtype.is_float:
                return self.products(times(a, Apply(b.dtype, Op.RECIP, (b,))))
            case Apply(op=Op.CAST, args=(x,), attrs=(None,)) if x.dtype.is_float:
                if term.dtype.is_float and term.dtype != dtypes.f16:  # which might have overflowed
                    return self.products(x)
            case Apply(op=Op.ADD, args=args):
                parts = [x for arg in args for x in self.products(arg)]
                if any(x.inner for x in parts):  # a sum was rounded already, so no more cancels
                    return parts
            case Reduce(combiner=Combiner.SUM, axes=axes, body=body):
                self.inner_axes += 1
                own = {x: Axis(f"inner {self.inner_axes} {x}", x.extent) for x in axes}
                body = terms.substitute(body, {old: new.expr for old, new in own.items()})
                if all(axis.extent.lo > 0 for axis in axes):
                    return [x * Product(inner=tuple(own.values())) for x in self.products(body)]
            case Apply(op=Op.EXP2, args=(x,)):
                return [Product(decays=(self.decay(x, Const(x.dtype, 1)),))]
            case Apply(op=Op.SELECT, args=(test, Const(value=-1), Const(value=1))):
                if self.is_parity(test):  # (-1)^(i - j) is (-1)^i (-1)^j
                    at_zero = ({axis: axis.expr * 0} for axis in (self.row, self.step))
                    return [Product(tuple(terms.substitute(term, x) for x in at_zero))]
        raise InseparableError

    def decay(self, exponent: Term, rate: Term) -> Decay:
        distance = position(exponent)
        if distance is not None and distance.stride(self.step) is not None:
            of_row = distance.substitute({self.step: 0})
            sides = (terms.index_value(x) for x in (of_row, distance - of_row))
            return Decay(rate, *(cast(x, exponent.dtype) for x in sides))
        match exponent:
            case Apply(op=Op.MUL, args=(a, b)):
                for x, factor in (a, b), (b, a):
                    if factor.free.isdisjoint((self.row, self.step)):
                        return self.decay(x, times(rate, factor))
            case Apply(op=Op.ADD, args=(a, b)) if not (self.is_mixed(a) or self.is_mixed(b)):
                return Decay(rate, a, b) if self.row in a.free else Decay(rate, b, a)
        raise InseparableError

    def is_parity(self, test: Term) -> bool:
        """Whether it holds just where i - j is odd, given something that has neither axis."""
        match test:
            case Apply(op=Op.AND, args=(a, b)) if a.free.isdisjoint((self.row, self.step)):
                return self.is_parity(b)
            case Apply(op=Op.CAST, args=(Apply(op=Op.AND, args=(Index() as x, Const(value=1))),)):
                return (x.expr + self.row.expr + self.step.expr) % 2 == 0
        return False


def position(term: Term) -> Expr | None:
    """The index that a number is, even if it is a float."""
    match term:
        case Const(value=value) if abs(value) <= EXACT_POSITIONS and value == int(value):
            return terms.index_of(Const(dtypes.i64, int(value)))
        case Apply(op=Op.CAST | Op.ADD | Op.MUL, args=args) if term.dtype.bits >= 32:
            a, b = position(args[0]), position(args[-1])
            if a is not None and b is not None:
                found = {Op.CAST: a, Op.ADD: a + b, Op.MUL: a * b}[Op(term.op)]
                return found if max(-found.lo, found.hi) <= EXACT_POSITIONS else None
    return terms.index_of(term)


def gap_of(test: Term) -> Expr | None:
    """What is positive just where a comparison of positions holds."""
    if isinstance(test, Apply) and test.op is Op.LESS_THAN:
        left, right = map(position, test.args)
        if left is not None and right is not None:
            return right - left + int(test.attrs[0])
    return None


def _simplified(term: Term) -> Term:
    """Constants are worked out, and what a zero multiplies needn't be read."""
    zeros = [isinstance(x, Const) and x.value == 0 for x in term.children]
    match term:
        case Apply(op=Op() as op, args=args) if all(isinstance(x, Const) for x in args):
            values = [np.array(x.value, x.dtype.numpy) for x in args if isinstance(x, Const)]
            if term.dtype.is_float or op is Op.LESS_THAN or term.dtype == dtypes.boolean:
                with np.errstate(all="ignore"):
                    result = reference.elementwise(op, term.dtype, values, term.attrs)
                return Const(term.dtype, result.item())
        case Apply(op=Op.MUL) | Reduce(combiner=Combiner.SUM) if any(zeros):
            return Const(term.dtype, 0)
        case Apply(op=Op.DIV) if zeros[0]:
            return Const(term.dtype, 0)
    return term
