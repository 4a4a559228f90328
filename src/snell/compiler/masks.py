"""Finds where a mask makes the rest of a reduction pointless, so that its loop can stop there.

The mask stays in the kernel. A limit only has to be large enough, so a tile of rows can share the
largest of theirs, and a row that is masked whole still runs one step and keeps its NaN.
"""

import math
from collections.abc import Iterator

from snell.compiler import terms
from snell.compiler.kernel import Kernel
from snell.compiler.terms import Apply, Axis, Const, Index, Reduce, Term, cast
from snell.ir import dtypes
from snell.ir.graph import Op

_FAR = 2**40  # beyond any extent, and safe to add to


def limits(kernel: Kernel) -> dict[Axis, Term]:
    """For each axis that has one, a value from which on no step changes any result."""
    reductions = [term for term in kernel.terms if isinstance(term, Reduce)]
    steady = set(kernel.axes).difference(*(x.axes for x in reductions))
    found = {}
    for axis in kernel.all_axes[len(kernel.axes) :]:
        over = [x for x in reductions if axis in x.axes]
        for test, beyond, limit in _comparisons(over[0].body, axis):
            simple = not any(isinstance(term, Reduce) for term in terms.walk([limit]))
            idle = (_assume(x.body, test, beyond) == x.combiner.identity(x.dtype) for x in over)
            if simple and limit.free <= steady and all(idle):
                found[axis] = limit
    return found


def _pointwise(term: Term) -> list[Term]:
    return terms.walk([term], lambda x: isinstance(x, Apply))


def _comparisons(body: Term, axis: Axis) -> Iterator[tuple[Term, bool, Term]]:
    """Each test that has one outcome from some step of `axis` on, the outcome, and that step."""
    for test in _pointwise(body):
        if isinstance(test, Apply) and test.op is Op.LESS_THAN and axis in test.free:
            for side, (moving, other) in enumerate((test.args, test.args[::-1])):
                if not isinstance(moving, Index) or moving.dtype == dtypes.u64:
                    continue
                expr, fixed = moving.expr, cast(other, dtypes.i64)
                if isinstance(other, Index):
                    expr, fixed = expr - other.expr, Const(dtypes.i64, 0)
                if expr.stride(axis) == 1 and axis not in fixed.free:
                    rest = axis.expr - expr + int(test.attrs[0] != side)
                    limit = terms.binary(Op.ADD, _clamped(fixed), terms.index_value(rest))
                    yield test, bool(side), limit


def _clamped(x: Term) -> Term:
    low, high = Const(x.dtype, -_FAR), Const(x.dtype, _FAR)
    x = terms.select(terms.less(x, low), low, x) if x.range[0] < -_FAR else x
    return terms.select(terms.less(high, x), high, x) if x.range[1] > _FAR else x


def _assume(body: Term, test: Term, outcome: bool) -> float | None:
    """What `body` comes to, given the outcome of `test`, if what the mask hides is finite."""
    known: dict[Term, float | None] = {}
    for term in _pointwise(body):
        if term == test or isinstance(term, Const):
            known[term] = term.value if isinstance(term, Const) else outcome
        elif isinstance(term, Apply):
            known[term] = _propagate(term, [known.get(arg) for arg in term.args])
    return known.get(body)


def _propagate(term: Apply, args: list[float | None]) -> float | None:
    low = -math.inf
    match term.op, args:
        case Op.SELECT, [test, a, b] if test is not None:
            return a if test else b
        case Op.LESS_THAN, [a, b] if a is not None and b is not None:
            return a <= b if term.attrs[0] else a < b
        case Op.CAST, [a] if term.dtype.is_float and term.args[0].dtype.is_float:
            return a if a in (0, low) else None
        case (Op.AND | Op.MUL, [0, _] | [_, 0]) | (Op.DIV, [0, _]):
            return 0 if low not in args else None
        case (Op.MUL, [a, b]) | (Op.DIV, [b, a]) if a is not None and b is not None:
            return (
                low if (b == low and a > 0) or (term.op is Op.MUL and a == low and b > 0) else None
            )
        case Op.ADD, _ if low in args:
            return low
        case Op.EXP2, [a] if a == low:
            return 0
    return None
