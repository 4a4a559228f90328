"""Split-K: a long reduction becomes parts that run side by side, and a kernel that merges them.

The parts of a fold each have a state of their own, and are transported to the merged one.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.terms import Axis, Reduce, Store, Term
from snell.ir.symbolic import Expr, as_expr

SHORTEST_PART = 64  # steps. Every part but the last is a multiple of it, so that tiles fill it


class Splittable(NamedTuple):
    main: Reduce  # the largest of `outermost`
    axis: Axis  # its longest
    outermost: list[Reduce]  # the reductions that don't depend on another's axes


def splittable(kernel: Kernel) -> Splittable | None:
    outermost = [x for x in kernel.reductions if x.free <= set(kernel.axes)]
    if not outermost or not kernel.is_definition:
        return None
    main = max(outermost, key=lambda x: math.prod(typical_size(axis.extent) for axis in x.span))
    axis = max(main.axes, key=lambda axis: axis.extent.hi)
    # Unless it is a fold, a part that is masked whole takes a step, and would check its indices.
    is_fold = all(online.is_online(x) for x in kernel.reductions if axis in x.axes)
    return Splittable(main, axis, outermost) if is_fold or not kernel.can_fail else None


def split_k(kernel: Kernel, parts: int) -> list[Kernel] | None:
    """None if the kernel has no reduction that can be split into about so many parts."""
    found = splittable(kernel)
    if found is None:
        return None
    axis, group = found.axis, _split_together(found)
    parts = min(parts, typical_size(axis.extent) // SHORTEST_PART)
    if parts < 2 or found.main not in group:
        return None

    # One kernel does the parts of equal length, and another does what they leave.
    even = axis.extent // (parts * SHORTEST_PART) * SHORTEST_PART
    shares = (parts, even, as_expr(0)), (1, axis.extent - even * parts, even * parts)
    kernels: list[Kernel] = []
    states: dict[Axis, dict[Reduce, Term]] = {}  # that each kernel stores, by its axis of parts
    for count, length, start in shares:
        if length.hi <= 0:
            continue
        part = Axis(f"part{len(kernels)}", count)
        leading = [part] if count > 1 else []
        first_step = start + part.expr * length if count > 1 else start
        stores: list[Store] = []
        for reduction in group:
            name = f"{kernel.writes[0].name} part {len(kernels)}.{len(stores)}"
            axes = leading + [x for x in kernel.axes if x in reduction.free]
            stores.append(terms.fill(name, axes, _restricted(reduction, axis, first_step, length)))
        states[part] = {x: store.read for x, store in zip(group, stores, strict=True)}
        axes = [x for x in (part, *kernel.axes) if x in stores[0].free]
        kernels.append(replace(kernel, axes=tuple(axes), stores=tuple(stores)))

    new: dict[Term, Term] = {x: _merged(x, states) for x in group}
    for term in terms.walk(kernel.stores, lambda x: x not in new):
        new.setdefault(term, terms.rebuild(term, new))
    kernels.append(replace(kernel, stores=as_stores(new[x] for x in kernel.stores)))
    return [replace(x, rules=x.rules | {"split_k"}) for x in kernels]


def _split_together(found: Splittable) -> list[Reduce]:
    """The reductions that can share the main one's loops, with what they need. It comes first."""
    main = found.main
    alike = [x for x in found.outermost if x.axes == main.axes and x.free <= main.free]
    independent = [x for x in alike if set(alike).isdisjoint(terms.walk([x.body]))]
    needed = [other for x in independent for other in online.needs(x)]
    return sorted(dict.fromkeys([*independent, *needed]), key=lambda x: x != main)


def _restricted(reduction: Reduce, axis: Axis, first: Expr, length: Expr) -> Reduce:
    """The reduction over only `length` steps of an axis."""
    step = Axis(f"{axis}_part", length)
    body = terms.substitute(reduction.body, {axis: first + step.expr})
    axes = tuple(step if x == axis else x for x in reduction.axes)
    return replace(reduction, axes=axes, body=body)


def _merged(reduction: Reduce, states: dict[Axis, dict[Reduce, Term]]) -> Term:
    totals = []
    for part, state in states.items():
        value = state[reduction]
        if online.is_online(reduction):
            value = online.transported(reduction, state.__getitem__, lambda x: _merged(x, states))
        if part in value.free:
            value = Reduce(value.dtype, reduction.combiner, (part,), value)
        totals.append(value)
    return reduce(partial(terms.combine, reduction.combiner), totals)
