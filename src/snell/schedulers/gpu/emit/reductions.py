"""Writes out the start and the end of a reduction, and the runs of a long sum.

At its end, every thread that has part of an element gets the whole: first from the other lanes,
and then from the other warps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Const, Load, Reduce, Term
from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.ir.symbolic import ceil_div, minimum
from snell.schedulers.gpu import storage
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.nest import Assign, Code, Exchange
from snell.schedulers.gpu.emit.places import Array, Digits, Element, Places, Scope, assign, gather
from snell.schedulers.gpu.emit.pointwise import Pointwise, when
from snell.schedulers.gpu.emit.products import accumulators, corrected
from snell.schedulers.gpu.schedule import Bit, GpuStage
from snell.schedulers.heuristics import LONGEST_SUM, RUN
from snell.schedulers.nest import For, Local


def _reduction(stage: GpuStage) -> Reduce:
    (value,) = stage.values
    assert isinstance(value, Reduce)
    return value


def _identity(stage: GpuStage) -> Const:
    value = _reduction(stage)
    return Const(value.dtype, value.combiner.identity(value.dtype))


def _combine(stage: GpuStage, target: Load, other: Term) -> Assign:
    return Assign(replace(assign(target, other), combiner=_reduction(stage).combiner))


def begin(places: Places, stage: GpuStage, scope: Scope, code: Code) -> Array:
    """The accumulators, which are the stage's tile if that is in registers."""
    dtype, bits = stage.values[0].dtype, accumulators(stage)
    sums = places.arrays.get(stage.name) or places.declare(f"{stage.name}_sums", dtype, bits, code)
    starts = [(sums, stage.seed or _identity(stage))]
    if stage.product and len(stage.product.pairs) > 1:
        name = f"{stage.name}_lesser"
        places.arrays[name] = places.declare(name, dtype, bits, code)
        starts.append((places.arrays[name], _identity(stage)))

    def one(digits: Digits) -> Code:
        here = Element(places, stage, scope, digits)
        return [Assign(assign(array.at(digits), here.value(first))) for array, first in starts]

    code += places.unrolled(bits, {}, one)
    return sums


def run_length(stage: GpuStage, depth: int, scope: Scope) -> int:
    """The steps of a loop after which a thread starts a new sum, or zero if it never need.

    Rounding errors grow with the steps, so each loop that makes a sum long cuts it into runs.
    """
    value = _reduction(stage)
    if value.combiner is not Combiner.SUM or value.dtype != dtypes.f32 or stage.product:
        return 0
    trips = []
    for loop in stage.loops[depth:]:
        trips.append(loops.steps(loop, scope)[1] if loop.axis in stage.walked else 1)
        scope = loops.at_step(loop, scope, 0)
    each = math.prod(trips[1:]) << len(stage.registers(stage.reduced))
    return max(RUN // each, 1) if trips[0] > 1 and trips[0] * each > LONGEST_SUM else 0


def in_runs(
    trips: loops.Trips,
    stage: GpuStage,
    sums: Array,
    length: int,
    body: Callable[[Scope, Array], Code],
) -> Code:
    """A loop in which each run of `length` steps has accumulators of its own."""
    places, loop, count, most = trips.places, trips.loop, trips.count, trips.most
    length = max(length, math.isqrt(most) * (most > RUN * length))  # or the runs would be too many
    run = Local(places.name("run"), 0, max(math.ceil(most / length) - 1, 1))
    step = Local(places.name(str(loop.axis)), 0, max(length - 1, 1))
    code = Code()
    part = places.declare(f"{stage.name}_run", sums.buffer.dtype, sums.bits, code)
    code += places.unrolled(sums.bits, {}, lambda x: [Assign(assign(part.at(x), _identity(stage)))])
    inner = Code()
    inner += body(trips.scope(run.expr * length + step.expr, inner), part)
    code.append(For(step, minimum(count - run.expr * length, length), inner))
    code += places.unrolled(sums.bits, {}, lambda x: [_combine(stage, sums.at(x), part.at(x))])
    return [For(run, ceil_div(count, length), code)]


def finish(places: Places, stage: GpuStage, scope: Scope, sums: Array) -> Code:
    lanes, lesser = places.schedule.hardware.lanes, places.arrays.get(f"{stage.name}_lesser")
    spread = stage.spread[: log2(lanes)]
    masks = [1 << n for n, bit in enumerate(spread) if bit and bit[0] in stage.reduced]

    def one(digits: Digits) -> Code:
        own = sums.at(digits)
        if lesser:
            return [Assign(assign(own, corrected(own, lesser.at(digits))))]
        return [_combine(stage, own, Exchange(own.dtype, own, mask)) for mask in masks]

    code = places.unrolled(sums.bits, {}, one) if masks or lesser else []
    if warps := storage.merging(stage, lanes):
        code += _across_warps(places, stage, sums, warps)
    if stage.name in places.schedule.in_registers:
        return code
    return code + Pointwise(places, stage, scope, finished=True).compute(stage.values, sums.at)


def _across_warps(places: Places, stage: GpuStage, sums: Array, warps: list[Bit]) -> Code:
    parts = places.storage.allocations[f"{stage.name}_parts"].buffer
    threads = places.threads(stage.spread)
    order = [*(x for x in stage.spread if x and x[0] in stage.axes), *sums.bits, *warps]
    weights = [(bit, 1 << n) for n, bit in enumerate(order)]

    def part(digits: Digits, whose: Sequence[tuple[Bit, int]]) -> Load:
        own = places.own(parts.name, gather(threads, whose))
        return terms.load(parts, [own, gather(digits, weights)])

    def leave(digits: Digits) -> Code:
        return [Assign(assign(part(digits, weights), sums.at(digits)))]

    def take(digits: Digits) -> Code:
        return [_combine(stage, sums.at(digits), part(digits, weights[: -len(warps)]))]

    def merge(digits: Digits) -> Code:
        return [
            Assign(assign(sums.at(digits), _identity(stage))),
            *places.unrolled(warps, digits, take),
        ]

    is_first = places.is_first(stage.spread, lambda bit: bit not in order)
    code = when(is_first, places.unrolled(sums.bits, {}, leave))
    merged = places.unrolled(sums.bits, {}, merge)
    if stage.name in places.schedule.in_registers:
        return code + merged
    return code + when(places.is_first(stage.spread, lambda bit: bit in warps), merged)
