"""Writes out the tests of flags, by which a whole block skips work that none of it needs."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Axis, Const, Load, Term, binary, index_value
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import ceil_div, maximum, minimum, product
from snell.schedulers import skipping
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.loops import Trips
from snell.schedulers.gpu.emit.nest import Assign, Barrier, Code, Exchange, When
from snell.schedulers.gpu.emit.places import ZERO, Places, Scope, assign, below, both, flattened
from snell.schedulers.gpu.schedule import GpuStage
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


def live_trips(stage: GpuStage, trips: Trips, write: Callable[[Trips], Code]) -> Code:
    """A loop that takes only the steps in which a mask's summary has a flag set.

    Each thread probes one step, and the live ones are listed in shared memory. So the loop has no
    gaps, and its copies can run ahead.
    """
    places, axis, code = trips.places, trips.loop.axis, Code()
    threads = places.schedule.threads
    rounds = Local(places.name("round"), 0, max(math.ceil(trips.most / threads) - 1, 1))
    first = rounds.expr * threads if trips.most > threads else ZERO
    outer = trips.outer.narrowed(axis, trips.outer.starts[axis] + first * trips.loop.step, None)
    count, most = minimum(trips.count - first, threads), min(trips.most, threads)
    live = _listed(stage, replace(trips, outer=outer, count=count, most=most), code)
    code += write(live)
    return [For(rounds, ceil_div(trips.count, threads), code)] if trips.most > threads else code


def _listed(stage: GpuStage, trips: Trips, code: Code) -> Trips:
    """The live ones among no more trips than there are threads, or the first if one is needed."""
    places, thread = trips.places, trips.places.thread.expr
    kernel, axis = places.schedule.kernel, trips.loop.axis
    flag, least = skipping.step_conditions(kernel)[axis].flag, skipping.needs_a_step(kernel, axis)
    flags, listed = (
        places.storage.allocations[f"{stage.name}_{x}"].buffer for x in ("flags", "live")
    )
    own = loops.at_step(trips.loop, trips.outer, thread)
    found = _probe(places, flag, own, 1, code)
    code += [Assign(assign(terms.load(flags, [thread, ZERO]), found)), Barrier()]

    before, total = _zero(places, "before", code), _zero(places, "total", code)
    other = Local(places.name("other"), 0, max(trips.most - 1, 1))
    theirs, zero = terms.load(flags, [ZERO, other.expr]), Const(dtypes.i32, 0)
    earlier = terms.select(below(other.expr, thread), theirs, zero)
    counting = [_combine(total, theirs, Combiner.SUM), _combine(before, earlier, Combiner.SUM)]
    code.append(For(other, trips.count, counting))

    is_only = both(below(thread, 1), terms.less(total, Const(dtypes.i32, least)))
    is_taken = both(below(thread, trips.count), binary(Op.ADD, terms.less(zero, found), is_only))
    place, length = (Local(places.name(x), 0, trips.most) for x in ("place", "length"))
    entry = Assign(assign(terms.load(listed, [place.expr, ZERO]), index_value(thread, dtypes.i32)))
    code += [Let(place, before), Let(length, total), When(is_taken, [entry]), Barrier()]
    return replace(
        trips, count=minimum(maximum(length.expr, int(least)), trips.count), listed=listed
    )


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
