"""Writes out the start and the end of a reduction, and the runs of a long sum.

At its end, the parts of each result are merged: first those in a warp's lanes, and then the warps'.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Const, Load, Reduce, Term
from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.ir.symbolic import as_expr, ceil_div, minimum
from snell.schedulers.gpu import storage
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.nest import Assign, Code, Exchange
from snell.schedulers.gpu.emit.places import (
    Array,
    Digits,
    Element,
    Places,
    Scope,
    assign,
    below,
    gather,
)
from snell.schedulers.gpu.emit.pointwise import Pointwise, when
from snell.schedulers.gpu.emit.products import accumulators, corrected
from snell.schedulers.gpu.schedule import Bit, GpuStage, Spread, restricted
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
    """Results that go through memory anyway are dealt out, so that no thread merges them all."""
    schedule, code = places.schedule, Code()
    warps = storage.merging(stage, schedule.hardware.lanes)
    is_held = stage.name in schedule.in_registers
    if lesser := places.arrays.get(f"{stage.name}_lesser"):

        def correct(digits: Digits) -> Code:
            return [Assign(assign(sums.at(digits), corrected(sums.at(digits), lesser.at(digits))))]

        code += places.unrolled(sums.bits, {}, correct)
    dealt, own = stage, sums
    for lane, bit in enumerate(stage.spread[: log2(schedule.hardware.lanes)]):
        if not (bit and bit[0] in stage.reduced):
            continue
        if own.bits and (warps or not is_held):
            dealt = replace(dealt, spread=_with(dealt.spread, lane, own.bits[-1]))
            own = _halved(places, stage, own, lane, code)
        else:
            code += _exchanged(places, stage, own, lane)
    if warps:
        parts = _Parts(places, dealt, own, warps)
        code += parts.leave()
        if is_held:
            return code + parts.merge(stage, sums)
        dealt = replace(stage, spread=parts.spread)
        own = places.declare(
            f"{stage.name}_all", own.buffer.dtype, dealt.registers(stage.axes), code
        )
        code += when(places.is_first(dealt.spread, lambda bit: not bit), parts.merge(dealt, own))
    if is_held:
        return code
    return code + Pointwise(places, dealt, scope, finished=True).compute(stage.values, own.at)


def _with(spread: Spread, number: int, bit: Bit) -> Spread:
    return *spread[:number], bit, *spread[number + 1 :]


def _exchanged(places: Places, stage: GpuStage, sums: Array, lane: int) -> Code:
    """Two lanes that differ in one bit both get all the totals."""

    def one(digits: Digits) -> Code:
        own = sums.at(digits)
        return [_combine(stage, own, Exchange(own.dtype, own, 1 << lane))]

    return places.unrolled(sums.bits, {}, one)


def _halved(places: Places, stage: GpuStage, sums: Array, lane: int, code: Code) -> Array:
    """Two lanes that differ in one bit each get half of the totals, by half as many exchanges."""
    *others, last = sums.bits
    half = places.declare(f"{stage.name}_half", sums.buffer.dtype, others, code)
    is_lower = below(places.thread.expr // (1 << lane) % 2, 1)

    def one(digits: Digits) -> Code:
        lower, upper = (sums.at({**digits, last: (as_expr(n), 0)}) for n in (0, 1))
        sent = Exchange(lower.dtype, terms.select(is_lower, upper, lower), 1 << lane)
        kept = Assign(assign(half.at(digits), terms.select(is_lower, lower, upper)))
        return [kept, _combine(stage, half.at(digits), sent)]

    code += places.unrolled(others, {}, one)
    return half


class _Parts:
    """Each warp's part of each result, in shared memory."""

    def __init__(self, places: Places, stage: GpuStage, sums: Array, warps: list[Bit]) -> None:
        self.places, self.stage, self.sums, self.warps = places, stage, sums, warps
        self.buffer = places.storage.allocations[f"{stage.name}_parts"].buffer
        self.results = [*(x for x in stage.spread if x and x[0] in stage.axes), *sums.bits]
        self.weights = [(bit, 1 << n) for n, bit in enumerate([*self.results, *warps])]

    @property
    def spread(self) -> Spread:
        """In which as many threads as can be have results of their own."""
        count = len(self.stage.spread)
        return (*self.results, *[None] * count)[:count]

    def at(self, spread: Spread, digits: Digits) -> Load:
        own = self.places.own(self.buffer.name, gather(self.places.threads(spread), self.weights))
        return terms.load(self.buffer, [own, gather(digits, self.weights)])

    def leave(self) -> Code:
        places, spread = self.places, self.stage.spread

        def one(digits: Digits) -> Code:
            return [Assign(assign(self.at(spread, digits), self.sums.at(digits)))]

        is_first = places.is_first(spread, lambda bit: bit not in self.results + self.warps)
        return when(is_first, places.unrolled(self.sums.bits, {}, one))

    def merge(self, stage: GpuStage, sums: Array) -> Code:
        """Into the `sums` of a stage, however that is spread."""
        spread = restricted(stage.spread, stage.axes)

        def take(digits: Digits) -> Code:
            return [_combine(stage, sums.at(digits), self.at(spread, digits))]

        def one(digits: Digits) -> Code:
            start = Assign(assign(sums.at(digits), _identity(stage)))
            return [start, *self.places.unrolled(self.warps, digits, take)]

        return self.places.unrolled(sums.bits, {}, one)
