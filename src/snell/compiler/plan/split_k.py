"""Splits a long reduction into parts that threads can share, and a kernel that merges them.

A lane's parts each have a maximum of their own, and its transport brings them to the common one.
"""

import math
from dataclasses import replace
from functools import partial, reduce

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.terms import Axis, Reduce, Store, Term
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, as_expr
from snell.schedulers.workload import typical_size

SHORTEST_PART = 64


def divisible(kernel: Kernel) -> tuple[Reduce, Axis, list[Reduce]] | None:
    """The largest reduction that no other holds, its longest axis, and all such reductions."""
    outer = [x for x in kernel.terms if isinstance(x, Reduce) and x.free <= set(kernel.axes)]
    if not outer or not kernel.is_definition or kernel.can_fail:
        return None
    main = max(outer, key=lambda x: math.prod(typical_size(a.extent) for a in x.free.union(x.axes)))
    return main, max(main.axes, key=lambda x: x.extent.hi), outer


def divide(kernel: Kernel, parts: int) -> list[Kernel] | None:
    """None if the kernel has no reduction that can be divided into about so many parts."""
    if (reductions := divisible(kernel)) is None:
        return None
    main, axis, outer = reductions
    group = [x for x in outer if x.axes == main.axes and x.free <= main.free]
    group = [x for x in group if set(group).isdisjoint(terms.walk([x.body]))]
    tops = (online.lane(Combiner.MAX, x.axes, a) for x in group for a in online.anchors(x))
    group = sorted(dict.fromkeys([*group, *tops]), key=lambda x: x != main)
    parts = min(parts, typical_size(axis.extent) // SHORTEST_PART)
    if parts < 2 or main not in group:
        return None
    length = axis.extent // (parts * SHORTEST_PART) * SHORTEST_PART
    pieces = [(parts, length, as_expr(0)), (1, axis.extent - length * parts, length * parts)]

    kernels, found = list[Kernel](), {x: list[tuple[Axis, Term]]() for x in group}
    for count, length, start in (x for x in pieces if x[1].hi > 0):
        part, stores = Axis(f"part{len(kernels)}", count), list[Store]()
        for reduction in group:
            axes = [part] * (count > 1) + [x for x in kernel.axes if x in reduction.free]
            value = _stretch(reduction, axis, start + part.expr * length * (count > 1), length)
            name = f"{kernel.writes[0].name} part {len(kernels)}.{len(stores)}"
            stores.append(terms.fill(name, axes, value))
            found[reduction].append((part, stores[-1].read))
        axes = [x for x in (part, *kernel.axes) if x in stores[0].free]
        kernels.append(replace(kernel, axes=tuple(axes), stores=tuple(stores)))

    def merged(reduction: Reduce) -> Term:
        tops = {x: online.lane(Combiner.MAX, main.axes, x) for x in online.anchors(reduction)}
        totals, new = [], {x: merged(top) for x, top in tops.items()}
        for n, (part, value) in enumerate(found[reduction]):
            if tops:
                old = {x: found[top][n][1] for x, top in tops.items()}
                transport = reduction.body.children[1]
                moved = online.anchored(transport, old.__getitem__, new.__getitem__)
                value = terms.binary(Op.MUL, value, moved)
            over_parts = Reduce(value.dtype, reduction.combiner, (part,), value)
            totals.append(over_parts if part in value.free else value)
        return reduce(partial(terms.combine, reduction.combiner), totals)

    new: dict[Term, Term] = {x: merged(x) for x in group}
    for term in terms.walk(kernel.stores, lambda x: x not in new):
        new.setdefault(term, terms.rebuild(term, new))
    kernels.append(replace(kernel, stores=as_stores(new[x] for x in kernel.stores)))
    return [replace(x, rules=x.rules | {"divide"}) for x in kernels]


def _stretch(reduction: Reduce, axis: Axis, first: Expr, length: Expr) -> Reduce:
    """The reduction over only `length` steps of an axis."""
    step = Axis(f"{axis}_part", length)
    body = terms.substitute(reduction.body, {axis: first + step.expr})
    axes = tuple(step if x == axis else x for x in reduction.axes)
    return replace(reduction, axes=axes, body=body)
