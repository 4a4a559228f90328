"""Finds where a mask makes the ends of a reduction pointless, so that its loop can skip them.

The mask stays in the kernel. A limit only has to be large enough, so a tile of rows can share the
largest of theirs, and a row that is masked whole still runs one step and keeps its NaN.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Reduce, Term, cast
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.ir.symbolic import Expr

_SINGULAR = Op.DIV, Op.MOD, Op.RECIP, Op.LOG2, Op.EXP2, Op.SQRT, Op.BITCAST
_FAR = 2**40  # beyond any extent, and safe to add to


def only_where(flag: Term, value: Term, share: float, otherwise: float = 0) -> Term:
    """A *hint*: `value` where `flag` is set, and elsewhere that or `otherwise`, as a device likes.

    So a reduction in a hint needn't be computed where no element nearby has the flag. `share` is
    how often it is expected to be. The flag should be a load of booleans, and little more.
    """
    return terms.apply(
        Op.SELECT, value.dtype, (flag, value, Const(value.dtype, otherwise)), (share,)
    )


def is_hint(term: Term) -> bool:
    return isinstance(term, Apply) and term.op is Op.SELECT and bool(term.attrs)


def limits(kernel: Kernel) -> dict[Axis, Term]:
    """For each axis that has one, a value from which on no step changes any result."""
    return _bounds(kernel, True)


def starts(kernel: Kernel) -> dict[Axis, Term]:
    """And a value before which none does."""
    return _bounds(kernel, False)


class _Threshold(NamedTuple):
    """A test that has one outcome for all the steps of an axis on one side of `step`."""

    test: Term
    outcome: bool
    step: Term


@lru_cache(maxsize=256)
def _bounds(kernel: Kernel, upper: bool) -> dict[Axis, Term]:
    reductions = list(kernel.reductions)
    for x in filter(online.is_online, kernel.reductions):  # the rest of its fold counts too
        reductions += online.needs(x)
    unreduced = set(kernel.axes).difference(*(x.axes for x in reductions))
    found = {}
    for axis in kernel.all_axes[len(kernel.axes) :]:
        over = [online.offline(x) for x in reductions if axis in x.axes]
        for threshold in _thresholds(over[0].body, axis, upper):
            needs_reduction = any(isinstance(x, Reduce) for x in terms.walk([threshold.step]))
            is_known_ahead = not needs_reduction and threshold.step.free <= unreduced
            if is_known_ahead and all(_adds_nothing(x, axis, threshold) for x in over):
                found[axis] = threshold.step
    return found


def _pointwise(term: Term) -> list[Term]:
    return terms.walk([term], lambda x: isinstance(x, Apply))


def _thresholds(body: Term, axis: Axis, upper: bool) -> Iterator[_Threshold]:
    """The tests that have one outcome from some step of `axis` on, or before it if not `upper`."""
    for test in _pointwise(body):
        if isinstance(test, Apply) and test.op is Op.LESS_THAN and axis in test.free:
            yield from _side_thresholds(test, axis, upper, is_right=False)
            yield from _side_thresholds(test, axis, upper, is_right=True)


def _side_thresholds(test: Apply, axis: Axis, upper: bool, is_right: bool) -> Iterator[_Threshold]:
    """Where one side of `left < right` moves with the axis, and the other stays fixed."""
    moving, other = test.args[::-1] if is_right else test.args
    (or_equal,) = test.attrs
    for position in _lower_bounds(moving):
        fixed = cast(other, dtypes.i64)
        if isinstance(other, Index):
            position, fixed = position - other.expr, Const(dtypes.i64, 0)
        # Shifted so, the moving side counts as the larger just where position >= fixed.
        position -= int(or_equal != is_right)
        stride = position.stride(axis)
        if stride not in (1, -1) or axis in fixed.free:
            continue
        ends_up_larger = (stride == 1) == upper
        if not ends_up_larger and not isinstance(moving, Index):
            continue  # a lower bound can't show that a magnitude is small
        # Solve position == fixed for the axis. Going down, the last such step comes one later.
        offset = axis.expr - position * stride + int(stride == -1)
        solved = terms.binary(Op.MUL, _clamped(fixed), stride)
        step = terms.binary(Op.ADD, solved, terms.index_value(offset))
        yield _Threshold(test, ends_up_larger == is_right, step)


def _lower_bounds(term: Term) -> list[Expr]:
    """An index itself, or both signs of one whose magnitude is taken."""
    match term:
        case Index(expr=expr) if term.dtype != dtypes.u64:
            return [expr]
        case Apply(op=Op.SELECT, args=(test, Index(expr=negated), Index(expr=expr) as x)):
            if negated == -expr and test == terms.less(x, Const(x.dtype, 0)):
                return [expr, negated]
    return []


def _clamped(x: Term) -> Term:
    low, high = Const(x.dtype, -_FAR), Const(x.dtype, _FAR)
    x = terms.select(terms.less(x, low), low, x) if x.range[0] < -_FAR else x
    return terms.select(terms.less(high, x), high, x) if x.range[1] > _FAR else x


def _adds_nothing(reduction: Reduce, axis: Axis, threshold: _Threshold) -> bool:
    """Whether the steps beyond a threshold give the identity, if the data there is finite."""
    known: dict[Term, float | None] = {}
    for term in _pointwise(reduction.body):
        if term == threshold.test:
            known[term] = threshold.outcome
        elif isinstance(term, Const):
            known[term] = term.value
        elif isinstance(term, Apply) and axis in term.free:
            known[term] = _propagate(term, [known.get(arg) for arg in term.args], axis)
    return known.get(reduction.body) == reduction.combiner.identity(reduction.dtype)


def _propagate(term: Apply, args: list[float | None], axis: Axis) -> float | None:
    """Constant propagation. None stands for some finite value, and NaN for any at all."""
    low, op = -math.inf, term.op
    unbounded = [x for x in args if x is not None and not math.isfinite(x)]
    # Finite data can give an infinity or a NaN in these, at steps of its own.
    singular = op in _SINGULAR and axis in term.args[-1].free
    match op, args:
        case Op.SELECT, [test, a, b] if test is not None:
            return a if test else b
        case Op.SELECT, [_, a, _] if is_hint(term):
            return a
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
