"""Linearity: takes nested sums in a cheaper order, and takes common factors out of added ones.

A term is written out as sums of products, through the definitions that it reads, and then put
together again. It isn't in the e-graph, which every order of the terms and factors would flood.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from snell.compiler.algebra import heuristics
from snell.compiler.algebra.definitions import (
    Definitions,
    Form,
    is_known_at_load_time,
    times,
    without_dead,
)
from snell.compiler.algebra.facts import DATA_BITS, given_bits
from snell.compiler.estimates import typical_size
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Const, Load, Reduce, Term, cast
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op

RULES = {"exchange": Combiner.SUM, "factor": Op.ADD}  # and the kind of term that each starts from
SAFE_BITS = 100  # in a product. They leave an f32 room for the length of its sum
_SAME_RANGE = {dtypes.f32, dtypes.bf16}


@dataclass(frozen=True)
class _Product:
    """Of its factors, summed over its axes."""

    factors: tuple[Term, ...]
    axes: tuple[Axis, ...] = ()
    opened: frozenset[Buffer] = frozenset()  # the definitions that are written out in it

    def __mul__(self, other: "_Product") -> "_Product":
        opened = self.opened | other.opened
        return _Product(self.factors + other.factors, self.axes + other.axes, opened)


def linearised(form: Form) -> Form:
    """Opening a definition only pays if all its readers then do without it."""
    closed = {x.writes[0] for x in form if not x.is_definition}
    while True:
        rewriter = _Rewriter(closed)
        kernels = [new for kernel in form for new in rewriter.rewritten(kernel)]
        if tuple(kernels) == form:
            return form
        result = without_dead(kernels)
        still_read = rewriter.opened.intersection(x.writes[0] for x in result)
        if not still_read:
            return min(form, result, key=lambda way: sum(_work(x.stores[0].value) for x in way))
        closed |= still_read


class _Rewriter:
    def __init__(self, closed: set[Buffer]) -> None:
        self.closed, self.opened = closed, set[Buffer]()
        self.sources: dict[Buffer, Kernel] = {}  # the definitions so far that may be opened
        self.exponentials = set[Buffer]()  # which may be any size

    def rewritten(self, kernel: Kernel) -> Form:
        rules = set[str]()

        def visit(term: Term) -> Term:
            names = [name for name in RULES if RULES[name] is _kind(term)]
            cheaper = names and self.cheaper(term)
            rules.update(names if cheaper else ())
            return cheaper or term

        changed = kernel.transformed(visit) if kernel.is_definition else kernel
        found = _cut(changed, rules) if rules else (kernel,)
        for each in found:
            buffer, value = each.writes[0], each.stores[0].value
            if self.bits(value) == math.inf:
                self.exponentials.add(buffer)
            is_own = buffer.role in (Role.TEMPORARY, Role.WEIGHT) and buffer not in self.closed
            if is_own and any(x.axes for x in self.products(value, value.free)):
                self.sources[buffer] = each
        return found

    def cheaper(self, term: Term) -> Term | None:
        products = self.products(term, term.free)
        if sum(len(x.axes) for x in products) < 2:
            return None
        opened = _opened(products)
        before = _work(term) + sum(_work(self.sources[x].stores[0].value) for x in opened)
        new = cast(self.total(products, is_operand=False), term.dtype)
        if before < heuristics.WORTH_REWRITING or _work(new) >= heuristics.CLEAR_GAIN * before:
            return None
        given = {x for product in products for x in product.factors}
        operands = {x for each in terms.walk([new]) if _kind(each) is Op.MUL for x in each.children}
        if any(self.bits(x) == math.inf for x in operands - given):  # no dtype is sure to hold it
            return None
        self.opened |= opened
        return new

    def products(self, term: Term, taken: frozenset[Axis]) -> list[_Product]:
        """Those that add up to the term. Their axes are named alike, but apart from `taken`."""
        whole = [_Product((term,))]
        match term:
            case _ if not term.dtype.is_float:
                return whole
            case Load(buffer=buffer) if buffer in self.sources and not term.children:
                inside = self.products(self.sources[buffer].value_at(term), taken)
                return [replace(x, opened=x.opened | {buffer}) for x in inside]
            case Reduce(combiner=Combiner.SUM) if all(x.extent.lo > 0 for x in term.axes):
                own: dict[Axis, Axis] = {}
                for axis in term.axes:
                    own[axis] = terms.fresh_axis(axis.extent, [*taken, *own.values()], "s")
                body = terms.substitute(term.body, {old: new.expr for old, new in own.items()})
                over = _Product((), tuple(own.values()))
                return [over * x for x in self.products(body, taken.union(over.axes))]
            case Apply(op=Op.CAST, args=(x,), attrs=(None,)) if {
                x.dtype,
                term.dtype,
            } == _SAME_RANGE:
                inside = self.products(x, taken)
                return inside if any(each.axes for each in inside) else whole
            case Apply(op=Op.DIV, args=(x, Const(value=value))) if abs(value) > 2**-DATA_BITS:
                return self.products(times(x, Const(x.dtype, 1 / value)), taken)
            case Apply(op=Op.MUL, args=(a, b)):
                left = self.products(a, taken)
                right = self.products(b, taken.union(*(x.axes for x in left)))
                # A square, or a product of two differences, would cancel if it were expanded.
                if not _opened(left) & _opened(right) and 1 in (len(left), len(right)):
                    return [x * y for x in left for y in right]
            case Apply(op=Op.ADD, args=(a, b)):
                left, right = self.products(a, taken), self.products(b, taken)
                # Where each element holds a sum that was rounded, no more cancels than did.
                sums = [arg for arg, side in ((a, left), (b, right)) if any(x.axes for x in side)]
                if any(x.free == term.free for x in sums) and not _opened(left) & _opened(right):
                    return left + right
        return whole

    def total(self, products: Sequence[_Product], is_operand: bool) -> Term:
        """With the factor that most of them have taken out, if that is cheaper."""
        apart = _joined(Op.ADD, [self.contracted(x, is_operand) for x in products])
        summed = Counter(
            x for p in products for x in dict.fromkeys(p.factors) if x.free & {*p.axes}
        )
        common = max(summed, key=summed.__getitem__, default=apart)
        if summed[common] < 2:
            return apart
        sharing = [x for x in products if common in x.factors]
        rest = self.total([_without(x, common) for x in sharing], is_operand=True)
        factored = _Product((common, rest), tuple(x for x in sharing[0].axes if x in common.free))
        together = self.total([factored, *(x for x in products if x not in sharing)], is_operand)
        return min(apart, together, key=_work)

    def contracted(self, product: _Product, is_operand: bool) -> Term:
        """Sums over one group of axes after another, the cheapest first."""
        free = _free(product.factors)
        counts = [terms.index_value(x.extent) for x in product.axes if x not in free]
        factors = [*product.factors, *counts]
        axes = [x for x in product.axes if x in free]

        def step(axis: Axis) -> Reduce:
            inside = [x for x in factors if axis in x.free]
            outside = _free(x for x in factors if x not in inside)
            over = tuple(x for x in axes if x in _free(inside) - outside)
            body = self.product(inside, is_operand or len(inside) < len(factors))
            return Reduce(body.dtype, Combiner.SUM, over, body)

        while axes:
            first = min(axes, key=lambda axis: _urgency(step(axis)))
            total = step(first)
            place = [first in x.free for x in factors].index(True)
            factors = [x for x in factors if first not in x.free]
            factors.insert(place, total)
            axes = [x for x in axes if x not in total.axes]
        return self.product(factors or [Const(dtypes.f32, 1)], is_operand)

    def product(self, factors: Sequence[Term], is_operand: bool) -> Term:
        """The smallest first. It is taken in f64 if it could overflow where the whole doesn't."""
        is_huge = is_operand and sum(map(self.bits, factors)) > SAFE_BITS
        ordered = sorted(factors, key=lambda x: _volume(x.free)) if len(factors) > 2 else factors
        return _joined(Op.MUL, [cast(x, dtypes.f64) if is_huge else x for x in ordered])

    def bits(self, term: Term) -> float:
        """log2 of its largest size. What is stored counts as data, unless it is an exponential."""
        match term:
            case Apply(op=Op.MUL):
                return sum(map(self.bits, term.children))
            case Apply(op=Op.ADD | Op.CAST) | Reduce():
                return max(map(self.bits, term.children))
            case Apply(op=Op.SELECT, args=(_, x, Const(value=0)) | (_, Const(value=0), x)):
                return self.bits(x)
            case Apply(op=Op.EXP2):
                return math.inf
            case Load(buffer=buffer) if buffer in self.exponentials:
                return math.inf
            case Const():
                return given_bits(term) or 0
        return DATA_BITS


def _kind(term: Term) -> object:
    return term.combiner if isinstance(term, Reduce) else isinstance(term, Apply) and term.op


def _opened(products: Iterable[_Product]) -> frozenset[Buffer]:
    return frozenset[Buffer]().union(*(x.opened for x in products))


def _free(factors: Iterable[Term]) -> frozenset[Axis]:
    return frozenset[Axis]().union(*(x.free for x in factors))


def _without(product: _Product, factor: Term) -> _Product:
    at = product.factors.index(factor)
    axes = tuple(x for x in product.axes if x not in factor.free)
    return _Product(product.factors[:at] + product.factors[at + 1 :], axes)


def _joined(op: Op, operands: Sequence[Term]) -> Term:
    dtype = dtypes.f64 if any(x.dtype == dtypes.f64 for x in operands) else dtypes.f32
    return reduce(partial(terms.binary, op), (cast(x, dtype) for x in operands))


def _volume(axes: Iterable[Axis]) -> int:
    return math.prod(typical_size(axis.extent) for axis in axes)


def _urgency(total: Reduce) -> int:
    return _volume(total.span) + heuristics.RESULT_COST * _volume(total.free)


def _work(root: Term) -> int:
    """The additions that each call makes."""
    adds = (x for x in terms.walk([root]) if _kind(x) in (Combiner.SUM, Op.ADD))
    each = (x for x in adds if not is_known_at_load_time(x))
    return sum(_volume(x.span if isinstance(x, Reduce) else x.free) for x in each)


def _cut(kernel: Kernel, rules: set[str]) -> Form:
    """With a definition for each sum, and for each operand that one would compute many times."""
    new = Definitions(replace(kernel, rules=frozenset(rules)), min(rules), kernel.axes)
    value = kernel.stores[0].value

    def visit(term: Term) -> Term:
        if not isinstance(term, Reduce):
            return term
        computed = (x for x in term.body.children if _kind(x) in (Op.ADD, Op.MUL))
        stored = {x: new.define(x) for x in computed if x.free < term.span}
        return new.define(replace(term, body=terms.rebuild(term.body, stored)))

    return new.giving(terms.transform([value], visit)[0])
