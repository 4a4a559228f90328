"""Finds the masks that only data can resolve, and the work that each of them hides."""

import math
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import NamedTuple

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Apply, Axis, Const, Load, Reduce, Term, binary
from snell.compiler.roles import Role
from snell.ir.graph import Combiner, Op
from snell.schedulers.heuristics import MASK_REACH
from snell.schedulers.summaries import biases

Stored = Mapping[Buffer, Kernel]  # a definition of each value that earlier kernels have written


class Hidden(NamedTuple):
    """Wherever `live` fails, `term` may as well be `dead`."""

    term: Term
    dead: float
    live: Term


def steps(kernel: Kernel, axis: Axis, stored: Stored) -> list[Hidden]:
    """All the masks under which no reduction over an axis adds anything, as one."""
    over = masks.reductions_over(kernel, axis)
    of_each = (list(_masks(x.body, axis, stored)) for x in over)
    found = next(filter(None, of_each), [])  # a count of the visible steps may come before
    for x in (x for x in over if x.combiner is Combiner.MAX):
        if live := biases.live(_opened(x.body, stored), axis, x.axes):
            found.append(Hidden(x.body, -math.inf, live))
    found = [x for x in dict.fromkeys(found) if masks.hides(over, axis, x.term, x.dead)]
    if not found:
        return []
    live = reduce(partial(binary, Op.AND), (x.live for x in found))
    for factor in masks.step_factors(over, axis, found[0].term):  # a NaN in one must get out
        is_finite = terms.less(terms.magnitude(factor), Const(factor.dtype, math.inf))
        live = binary(Op.ADD, live, anywhere(masks.negated(is_finite), factor.free - live.free))
    return [found[0]._replace(live=live)]


def results(kernel: Kernel, axis: Axis, stored: Stored) -> Iterator[Hidden]:
    """The reductions that no store depends on, where a mask of data is dead."""
    values = [x.value for x in kernel.stores]
    for mask in (x for x in _masks(values[0], axis, stored) if terms.loads([x.live])):
        needed = _needed(kernel, axis, mask)
        for x in masks.pointwise(*values):
            if isinstance(x, Reduce) and x not in needed and mask.live.free <= x.free:
                yield Hidden(x, 0, mask.live)


def anywhere(test: Term, axes: frozenset[Axis]) -> Term:
    return Reduce(test.dtype, Combiner.MAX, tuple(sorted(axes)), test) if axes else test


def _masks(root: Term, axis: Axis, stored: Stored, reach: int = MASK_REACH) -> Iterator[Hidden]:
    """What may hide some of a term's elements along an axis, or make a stored operand zero."""
    for term in masks.pointwise(root):
        match term:
            case Apply(op=Op.SELECT, args=(test, _, _)) if axis in test.free and _is_mask(term):
                both = Hidden(test, False, test), Hidden(test, True, masks.negated(test))
                yield from (x for x in both if not masks.is_range(test, x.dead, axis))
            case Apply(op=Op.EXP2, args=(x,)) if live := biases.live(_opened(x, stored), axis):
                yield Hidden(x, -math.inf, live)
            case Load(buffer=buffer) if reach and buffer in stored and axis in term.free:
                value = stored[buffer].value_at(term)
                for mask in _masks(value, axis, stored, reach - 1):
                    if masks.outcomes([value], axis, {mask.term: mask.dead}).get(value) == 0:
                        yield Hidden(term, 0, mask.live)


def _opened(score: Term, stored: Stored) -> Term:
    """With the formulas of the stored scores that it loads, in which their masks show."""

    def visit(x: Term) -> Term:
        if isinstance(x, Load) and x.buffer in stored and len(x.free) == len(score.free):
            return stored[x.buffer].value_at(x)
        return x

    return terms.transform([score], visit)[0]


def _is_mask(select: Apply) -> bool:
    """A test of each activation, as in a ReLU, is no mask: it would seldom hide a whole block."""
    test = select.args[0]
    own = (x for x in terms.loads([test]) if x.free == select.free)
    is_gate = any(x.dtype.is_float or x.buffer.role not in (Role.INPUT, Role.WEIGHT) for x in own)
    hides_scores = any(isinstance(x, Const) and x.value == -math.inf for x in select.args)
    return not masks.reduces(test) and (hides_scores or not is_gate)


def _needed(kernel: Kernel, axis: Axis, mask: Hidden) -> set[Term]:
    """The terms that its stores still depend on where a mask is dead."""
    known = masks.outcomes([x.value for x in kernel.stores], axis, {mask.term: mask.dead})
    needed = set[Term](kernel.stores)
    for term in (x for x in reversed(kernel.terms) if x in needed):
        match term:
            case Apply(op=Op.SELECT, args=(test, a, b)) if known.get(test) is not None:
                needed.add(a if known[test] else b)
            case _ if known.get(term) not in (0, -math.inf):
                needed.update(term.children)
    return needed
