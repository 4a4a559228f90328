"""Writes out the tests of flags, by which a whole block skips work that none of it needs."""

from collections.abc import Collection
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Axis, Const, Load, Term
from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.ir.symbolic import ceil_div, minimum, product
from snell.schedulers import skipping
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit.nest import Assign, Code, Exchange
from snell.schedulers.gpu.emit.places import ZERO, Places, Scope, assign, flattened
from snell.schedulers.nest import For, If, Let, Local


def if_set(
    places: Places, flag: Term, scope: Scope, body: Code, whole: Collection[Axis] = ()
) -> Code:
    """Runs `body` if a flag is set anywhere in scope, or anywhere along the axes in `whole`."""
    for axis in whole:
        scope = replace(scope.narrowed(axis, ZERO, None), stops={**scope.stops, axis: axis.extent})
    code, lanes = Code(), places.schedule.hardware.lanes
    found = _probe(places, flag, scope, lanes, code)
    for n in range(log2(lanes) if flag.free else 0):
        code.append(_combine(found, Exchange(found.dtype, found, 1 << n), Combiner.MAX))
    is_set = Local(places.name("is_set"), 0, 1)
    return [*code, Let(is_set, found), If(is_set.expr, body)]


def _probe(places: Places, flag: Term, scope: Scope, lanes: int, code: Code) -> Load:
    """One if a thread finds the flag set. So many lanes share the places to look at."""
    along = {}
    for axis in sorted(flag.free):
        start, stop, span = scope.starts[axis], scope.stops[axis], scope.spans.get(axis)
        size = minimum(stop, span) if span else stop - start
        along[axis] = skipping.probes(flag, axis, start, size, stop)
    rounds = ceil_div(product(x.count for x in along.values()), lanes)
    counter = Local(places.name("probe"), 0, max(rounds.hi - 1, 1))
    number, at = counter.expr * lanes + places.thread.expr % lanes, {}
    for axis, probes in along.items():
        at[axis] = probes.at(number % probes.count)
        number //= probes.count
    (value,) = terms.transform(
        [terms.substitute(flag, at)], lambda x: flattened(x) if isinstance(x, Load) else x
    )
    found = _zero(places, "found", code)
    code.append(For(counter, rounds, [_combine(found, value, Combiner.MAX)]))
    return found


def _zero(places: Places, stem: str, code: Code) -> Load:
    variable = places.declare(stem, dtypes.i32, [], code).at({})
    code.append(Assign(assign(variable, Const(dtypes.i32, 0))))
    return variable


def _combine(target: Load, value: Term, combiner: Combiner) -> Assign:
    return Assign(replace(assign(target, terms.cast(value, target.dtype)), combiner=combiner))
