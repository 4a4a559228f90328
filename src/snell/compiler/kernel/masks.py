"""Finds where a mask makes the ends of a reduction pointless, so that its loop can skip them.

The mask stays in the kernel. A limit only has to be large enough, so a tile of rows can share the
largest of theirs, and a row that is masked whole still runs one step and keeps its NaN.
"""

import math
import operator
from collections.abc import Iterator
from functools import lru_cache

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Reduce, Term, cast
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr

_SINGULAR = Op.DIV, Op.MOD, Op.RECIP, Op.LOG2, Op.EXP2, Op.SQRT, Op.BITCAST
_FAR = 2**40  # beyond any extent, and safe to add to


def limits(kernel: Kernel) -> dict[Axis, Term]:
    """For each axis that has one, a value from which on no step changes any result."""
    return _bounds(kernel, True)


def starts(kernel: Kernel) -> dict[Axis, Term]:
    """And a value before which none does."""
    return _bounds(kernel, False)


@lru_cache(maxsize=256)
def _bounds(kernel: Kernel, upper: bool) -> dict[Axis, Term]:
    reductions = [term for term in kernel.terms if isinstance(term, Reduce)]
    steady = set(kernel.axes).difference(*(x.axes for x in reductions))
    for lane in filter(online.is_lane, list(reductions)):  # its running maxima count too
        reductions += [Reduce(x.dtype, Combiner.MAX, lane.axes, x) for x in online.anchors(lane)]
    found = {}
    for axis in kernel.all_axes[len(kernel.axes) :]:
        over = [online.plain(x) for x in reductions if axis in x.axes]
        for test, outcome, limit in _comparisons(over[0].body, axis, upper):
            simple = not any(isinstance(term, Reduce) for term in terms.walk([limit]))
            outcomes = (_assume(x.body, axis, test, outcome) for x in over)
            idle = (x.combiner.identity(x.dtype) for x in over)
            if simple and limit.free <= steady and all(map(operator.eq, outcomes, idle)):
                found[axis] = limit
    return found


def _pointwise(term: Term) -> list[Term]:
    return terms.walk([term], lambda x: isinstance(x, Apply))


def _comparisons(body: Term, axis: Axis, upper: bool) -> Iterator[tuple[Term, bool, Term]]:
    """Each test that has one outcome from some step of `axis` on, or before it if not `upper`,
    with the outcome and that step."""
    for test in _pointwise(body):
        if not isinstance(test, Apply) or test.op is not Op.LESS_THAN or axis not in test.free:
            continue
        for side, (moving, other) in enumerate((test.args, test.args[::-1])):
            for expr in _no_more_than(moving):
                fixed = cast(other, dtypes.i64)
                if isinstance(other, Index):
                    expr, fixed = expr - other.expr, Const(dtypes.i64, 0)
                # The moving side is the larger where expr is at least fixed, or one more than it.
                expr, stride = expr - int(test.attrs[0] != side), expr.stride(axis)
                larger = (stride == 1) == upper
                if (
                    stride in (1, -1)
                    and axis not in fixed.free
                    and (larger or isinstance(moving, Index))
                ):
                    rest = terms.index_value(axis.expr - expr * stride + int(stride == -1))
                    moved = terms.binary(Op.MUL, _clamped(fixed), stride)
                    limit = terms.binary(Op.ADD, moved, rest)
                    yield test, larger == side, limit


def _no_more_than(term: Term) -> list[Expr]:
    """An index itself, or both signs of one whose magnitude is taken."""
    match term:
        case Index(expr=expr) if term.dtype != dtypes.u64:
            return [expr]
        case Apply(op=Op.SELECT, args=(test, Index(expr=negated), Index(expr=expr) as x)):
            return [expr, negated] * (negated == -expr and test == terms.less(x, Const(x.dtype, 0)))
    return []


def _clamped(x: Term) -> Term:
    low, high = Const(x.dtype, -_FAR), Const(x.dtype, _FAR)
    x = terms.select(terms.less(x, low), low, x) if x.range[0] < -_FAR else x
    return terms.select(terms.less(high, x), high, x) if x.range[1] > _FAR else x


def _assume(body: Term, axis: Axis, test: Term, outcome: bool) -> float | None:
    """What `body` comes to, given the outcome of `test`, if the data that it hides is finite."""
    known: dict[Term, float | None] = {}
    for term in _pointwise(body):
        if term == test or isinstance(term, Const):
            known[term] = term.value if isinstance(term, Const) else outcome
        elif isinstance(term, Apply) and axis in term.free:
            known[term] = _propagate(term, [known.get(arg) for arg in term.args], axis)
    return known.get(body)


def _propagate(term: Apply, args: list[float | None], axis: Axis) -> float | None:
    """None stands for some finite value, and NaN for one that need not be finite."""
    low, op = -math.inf, term.op
    unbounded = [x for x in args if x is not None and not math.isfinite(x)]
    # Finite data can give an infinity or a NaN in these, at steps of its own.
    singular = op in _SINGULAR and axis in term.args[-1].free
    match op, args:
        case Op.SELECT, [test, a, b] if test is not None:
            return a if test else b
        case Op.LESS_THAN, [a, b] if a is not None and b is not None and a == a and b == b:
            return a <= b if term.attrs[0] else a < b
        case Op.CAST, [a] if a in (0, low) and term.dtype.is_float and term.args[0].dtype.is_float:
            return a
        case Op.EXP2, [a] if a == low:
            return 0
        case Op.ADD, _ if set(unbounded) == {low}:
            return low
        case Op.MUL | Op.DIV, [a, b] if a == low and b is not None and 0 < b < math.inf:
            return low
        case Op.MUL, [a, b] if b == low and a is not None and 0 < a < math.inf:
            return low
        case Op.ADD, _ if term.dtype == dtypes.boolean and any(args):
            return True
        case Op.CAST, [a] if a in (0, 1) and not term.dtype.is_float:
            return a
        case Op.AND, [a, b] if a and b and term.dtype == dtypes.boolean:
            return True
        case Op.AND | Op.MUL, _ if 0 in args and not unbounded:
            return 0
        case Op.DIV, [0, b] if b != 0 and not (unbounded or singular):
            return 0
    return math.nan if term.dtype.is_float and (unbounded or singular) else None
