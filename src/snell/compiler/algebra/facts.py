"""What a term's structure shows about its values: the facts that guard the rules."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Const, Reduce, Term
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op

DATA_BITS = 30.0  # the rules' promise holds for data of up to 1e9


class Facts:
    def __init__(self, order: Sequence[Term]) -> None:
        """`order` has children first."""
        self.maxima: dict[Term, frozenset[Term]] = {}  # that are inside each term
        self.non_negative, self.nonzero = set[Term](), set[Term]()
        self.norms = set[Term]()  # made from a sum in which nothing cancels
        for term in order:
            combiner = term.combiner if isinstance(term, Reduce) else None
            inside = frozenset[Term]().union(*(self.maxima[x] for x in term.children))
            self.maxima[term] = inside | {term} if combiner is Combiner.MAX else inside
            if not self._is_non_negative(term):
                continue
            self.non_negative.add(term)
            of_norm = isinstance(term, Apply) and not self.norms.isdisjoint(term.args)
            if combiner is Combiner.SUM or of_norm:
                self.norms.add(term)
            if self._is_nonzero(term):
                self.nonzero.add(term)

    def reciprocal_bits(self, term: Term) -> float | None:
        """log2 of the largest that 1 / term can be, if it is safe to divide by."""
        if isinstance(term, Const) and term.value > 2**-DATA_BITS:
            return -math.log2(term.value)
        return DATA_BITS if term in self.norms and term in self.nonzero else None

    def _is_non_negative(self, term: Term) -> bool:
        match term:
            case Const(value=value):
                return value >= 0
            case Apply(op=Op.MUL, args=(a, b)) if a == b:
                return True
            case Apply(op=op) if op in (Op.EXP2, Op.SQRT) or terms.magnitude_of(term):
                return True
            case Apply(op=Op.SIN | Op.LOG2 | Op.BITCAST):
                return False
            case Apply() | Reduce() if term.dtype.is_float:
                return self.non_negative.issuperset(term.children)
        return not term.dtype.is_float and term.range[0] >= 0

    def _is_nonzero(self, term: Term) -> bool:
        """Of what is never negative. A sum of weights that are measured from their maximum isn't
        zero either, so those weights count too."""
        match term:
            case Const(value=value):
                return value > 0
            case Apply(op=Op.EXP2):
                return bool(self.maxima[term])
            case Apply(op=Op.ADD, args=args):
                return not self.nonzero.isdisjoint(args)
            case Apply(op=Op.SELECT, args=(_, a, b)):
                return self.nonzero.issuperset((a, b)) or not self.nonzero.isdisjoint(floors(term))
        return bool(term.children) and self.nonzero.issuperset(term.children)


def given_bits(term: Term) -> float | None:
    """log2 of the largest that a term can be, unless the rules work that out from its children."""
    if isinstance(term, Const):
        return math.inf if math.isnan(term.value) else math.log2(max(abs(term.value), 1))
    if not term.dtype.is_float:
        return min(term.dtype.bits - 1, DATA_BITS)
    return None if isinstance(term, Apply | Reduce) else DATA_BITS


def floors(term: Term) -> Sequence[Term]:
    """The arguments that a term is no less than, wherever the data is finite."""
    if not isinstance(term, Apply) or term.op is not Op.SELECT:
        return ()
    test, a, b = term.args
    outcome = _outcome(test)
    if outcome is not None:
        return [a if outcome else b]
    is_maximum = isinstance(test, Apply) and test.op is Op.LESS_THAN and test.args == (b, a)
    return (b, a) if is_maximum else ()


class ZeroGuard(NamedTuple):
    value: Term
    keeps_nan: bool  # whether a NaN in it counts as positive


def zero_guard(term: Term) -> ZeroGuard | None:
    """If the term chooses zero where some value is zero, and not where that is positive."""
    if not isinstance(term, Apply) or term.op is not Op.SELECT or not term.dtype.is_float:
        return None
    test, _, otherwise = term.args
    inside = terms.walk([test], lambda x: x.dtype == dtypes.boolean)
    values = {x for x in inside if x.dtype != dtypes.boolean} - {Const(term.dtype, 0)}
    if len(values) != 1:
        return None
    (value,), kept = values, otherwise == Const(term.dtype, 0)
    outcomes = [_outcome(test, {value: Const(term.dtype, x)}) for x in (0, 1, math.nan)]
    return ZeroGuard(value, outcomes[2] == kept) if outcomes[:2] == [not kept, kept] else None


def _outcome(test: Term, given: Mapping[Term, Term] = {}) -> bool | None:
    """That of a test, if it is the same for all finite data, besides what is `given`."""
    match test:
        case Apply(op=Op.LESS_THAN, args=(x, Const(value=True))) if x.dtype == dtypes.boolean:
            negated = _outcome(x, given)
            return None if negated is None else not negated
        case Apply(op=Op.LESS_THAN, args=(a, b), attrs=(or_equal,)):
            a, b = given.get(a, a), given.get(b, b)
            if isinstance(a, Const) and isinstance(b, Const):
                return a.value <= b.value if or_equal else a.value < b.value
            if a == b:
                return bool(or_equal)
            low, high = (x.value if isinstance(x, Const) else 0 for x in (a, b))
            return low < high if math.isinf(high - low) else None
        case Apply(op=Op.AND | Op.ADD as op, args=args):
            outcomes = {_outcome(arg, given) for arg in args}
            decisive = op is Op.ADD  # True settles an or, and False an and
            if decisive in outcomes:
                return decisive
            return None if None in outcomes else not decisive
    return None
