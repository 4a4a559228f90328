"""Index-set splitting: a concatenation is stored a part at a time.

As one formula, each of its elements would read from every part.
"""

from collections import defaultdict
from collections.abc import Iterator

from snell.compiler.kernel import heuristics, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.terms import Apply, Axis, Const, Index, Store, Term
from snell.ir.graph import Op
from snell.ir.symbolic import Expr, maximum, minimum, total


def by_parts(definition: Kernel) -> list[Kernel]:
    """For one with a single store and no reduction. Parts of one shape share a kernel's loops."""
    alike, most = defaultdict[tuple[Axis, ...], list[Store]](list), heuristics.MOST_STORES
    for part in _parts(definition):
        alike[part.axes] += part.stores
    groups = [(axes, x[n : n + most]) for axes, x in alike.items() for n in range(0, len(x), most)]
    return [Kernel(axes, tuple(stores), definition.nodes) for axes, stores in groups]


def _parts(kernel: Kernel) -> list[Kernel]:
    """Cuts an axis in two wherever the value tests `axis < step`, from the outermost test."""
    for term in reversed(kernel.terms):
        match term:
            case Apply(op=Op.SELECT, args=(Apply(args=(Index() as at, end), attrs=(False,)), *_)):
                axis, step = at.expr.atom, terms.index_of(end)
                if isinstance(axis, Axis) and step is not None and not end.free:
                    halves = _halves(kernel, term.args[0], axis, step)
                    return [part for half in halves for part in _parts(half)]
    return [kernel]


def _halves(kernel: Kernel, test: Term, axis: Axis, step: Expr) -> Iterator[Kernel]:
    step = maximum(minimum(step, axis.extent), 0)
    for holds, start, length in ((True, 0, step), (False, step, axis.extent - step)):
        known: dict[Term, Term] = {test: Const(test.dtype, holds)}
        decided = terms.transform(kernel.stores, lambda x: known.get(x, x))  # noqa: B023
        part = [] if length == 1 else [terms.fresh_axis(length, {*kernel.axes} - {axis}, "part")]
        axes = tuple(new for old in kernel.axes for new in (part if old == axis else [old]))
        place = total([start, *(x.expr for x in part)])
        yield Kernel(axes, as_stores(terms.substitute(x, {axis: place}) for x in decided))
