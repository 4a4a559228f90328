"""Finds where a mask makes the ends of a reduction pointless, so that its loop can skip them.

The mask stays in the kernel. A limit only has to be large enough, so a tile of rows can share the
largest of theirs, and a row that is masked whole still runs one step and keeps its NaN.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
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

Outcomes = Mapping[Term, float | None]  # None stands for some finite value, and NaN for any at all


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
    unreduced = set(kernel.axes).difference(*(x.axes for x in kernel.reductions))
    found = {}
    for axis in kernel.all_axes[len(kernel.axes) :]:
        over = reductions_over(kernel, axis)
        for threshold in _thresholds(over[0].body, axis, upper):
            is_known_ahead = not reduces(threshold.step) and threshold.step.free <= unreduced
            if is_known_ahead and _add_nothing(over, axis, {threshold.test: threshold.outcome}):
                found[axis] = threshold.step
    return found


def reductions_over(kernel: Kernel, axis: Axis) -> list[Reduce]:
    """As ordinary reductions."""
    reductions = list(kernel.reductions)
    for x in filter(online.is_online, kernel.reductions):  # the rest of its fold counts too
        reductions += online.needs(x)
    return [online.offline(x) for x in reductions if axis in x.axes]


def hides(over: Sequence[Reduce], axis: Axis, mask: Term, dead: float) -> bool:
    """Whether the steps at which a mask is `dead` add nothing, if the `step_factors` are finite."""
    return _add_nothing(over, axis, {**dict.fromkeys(step_factors(over, axis, mask)), mask: dead})


def step_factors(over: Sequence[Reduce], axis: Axis, mask: Term) -> list[Term]:
    """What may be infinite at some steps for all of a mask's rows, as 1 / total[step] may."""
    inside = (x for x in pointwise(*(x.body for x in over)) if not mask.free <= x.free)
    return [x for x in inside if _is_singular(x, axis) and x.dtype.is_float and not reduces(x)]


def is_range(test: Term, dead: float, axis: Axis) -> bool:
    """Whether a test only bounds an axis, for which `limits` and `starts` need no data."""
    both = (x for upper in (True, False) for x in _thresholds(test, axis, upper))
    bounds = {x.test for x in both if outcomes([test], axis, {x.test: x.outcome}).get(test) == dead}
    others = terms.walk([test], lambda x: isinstance(x, Apply) and x not in bounds)
    return all(isinstance(x, Apply) or axis not in x.free for x in others)


def negated(test: Term) -> Term:
    return terms.less(test, Const(test.dtype, True))


def reduces(term: Term) -> bool:
    return any(isinstance(x, Reduce) for x in terms.walk([term]))


def pointwise(*roots: Term) -> list[Term]:
    return terms.walk(roots, lambda x: isinstance(x, Apply))


def _thresholds(body: Term, axis: Axis, upper: bool) -> Iterator[_Threshold]:
    """The tests that have one outcome from some step of `axis` on, or before it if not `upper`."""
    for test in pointwise(body):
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


def _add_nothing(over: Sequence[Reduce], axis: Axis, assumed: Outcomes) -> bool:
    """Whether such steps give each reduction its identity, if the data there is finite."""
    known = outcomes([x.body for x in over], axis, assumed)
    return all(known.get(x.body) == x.combiner.identity(x.dtype) for x in over)


def outcomes(roots: Sequence[Term], axis: Axis, assumed: Outcomes) -> Outcomes:
    """What follows for the terms that vary along an axis, from the values of some."""
    known = dict(assumed)
    for term in (x for x in pointwise(*roots) if x not in assumed):
        if isinstance(term, Const):
            known[term] = term.value
        elif isinstance(term, Apply) and axis in term.free:
            known[term] = _propagate(term, [known.get(arg) for arg in term.args], axis)
    return known


def _is_singular(term: Term, axis: Axis) -> bool:
    """Whether finite data can make it an infinity or a NaN, at steps of its own."""
    return isinstance(term, Apply) and term.op in _SINGULAR and axis in term.args[-1].free


def _propagate(term: Apply, args: list[float | None], axis: Axis) -> float | None:
    """Constant propagation."""
    low, op, singular = -math.inf, term.op, _is_singular(term, axis)
    unbounded = [x for x in args if x is not None and not math.isfinite(x)]
    match op, args:
        case Op.SELECT, [test, a, b] if test is not None:
            return a if test else b
        case Op.SELECT, [_, a, b] if a == b == low or is_hint(term):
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
