"""Index-set splitting: a concatenation or a padding is stored a part at a time.

As one formula, each of its elements would read from every part, at an index that is clamped.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from snell.compiler.kernel import heuristics, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Store, Term
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, Var, maximum, minimum, total


class Cut(NamedTuple):
    """A test whose result changes at one step of an axis."""

    test: Term
    axis: Axis
    step: Expr
    holds_before: bool = True


def at_join(kernel: Kernel) -> Cut | None:
    """The outermost choice by `axis < step`."""
    for term in reversed(kernel.terms):
        match term:
            case Apply(op=Op.SELECT, args=(Apply(args=(Index() as at, end), attrs=(False,)), *_)):
                axis, step = at.expr.atom, terms.index_of(end)
                if isinstance(axis, Axis) and step is not None and not end.free:
                    return Cut(term.args[0], axis, step)
    return None


def at_margin(kernel: Kernel) -> Cut | None:
    """Beyond which all of its elements are one constant."""
    match kernel.stores[0].value:
        case Apply(op=Op.SELECT, args=(test, _, Const())):
            while isinstance(test, Apply) and test.op is Op.AND:
                test = test.args[0]
            return _as_cut(test)
    return None


def _as_cut(test: Term) -> Cut | None:
    if not isinstance(test, Apply) or (test.op, test.attrs) != (Op.LESS_THAN, (False,)):
        return None
    less, more = map(terms.index_of, test.args)
    if less is None or more is None or len(test.free) != 1:
        return None
    (axis,), gap = test.free, more - less
    if gap.stride(axis) not in (1, -1) or any(type(x) is not Var for x in gap.leaves - {axis}):
        return None
    first = gap.substitute({axis: 0})
    return Cut(test, axis, first) if gap.stride(axis) == -1 else Cut(test, axis, 1 - first, False)


def by_parts(definition: Kernel, find: Callable[[Kernel], Cut | None] = at_join) -> list[Kernel]:
    """For one with a single store and no reduction. Parts of one shape share a kernel's loops."""
    alike, most = defaultdict[tuple[Axis, ...], list[Store]](list), heuristics.MOST_STORES
    for part in _parts(definition, find):
        alike[part.axes] += part.stores
    groups = [(axes, x[n : n + most]) for axes, x in alike.items() for n in range(0, len(x), most)]
    return [Kernel(axes, tuple(stores), definition.nodes) for axes, stores in groups]


def _parts(kernel: Kernel, find: Callable[[Kernel], Cut | None]) -> list[Kernel]:
    cut = find(kernel)
    return [x for half in _halves(kernel, cut) for x in _parts(half, find)] if cut else [kernel]


def _halves(kernel: Kernel, cut: Cut) -> Iterator[Kernel]:
    test, axis = cut.test, cut.axis
    step = maximum(minimum(cut.step, axis.extent), 0)
    for is_before, start, length in ((True, 0, step), (False, step, axis.extent - step)):
        known: dict[Term, Term] = {test: Const(test.dtype, is_before == cut.holds_before)}
        decided = terms.transform(kernel.stores, lambda x: known.get(x, x))  # noqa: B023
        part = [] if length == 1 else [terms.fresh_axis(length, {*kernel.axes} - {axis}, "part")]
        axes = tuple(new for old in kernel.axes for new in (part if old == axis else [old]))
        place = total([start, *(x.expr for x in part)])
        yield Kernel(axes, as_stores(terms.substitute(x, {axis: place}) for x in decided))
