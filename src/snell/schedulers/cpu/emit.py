"""Writes a schedule out as a loop nest. No choices are left.

Each loop narrows a window on its axis. Where a step may not fill its window, the loop around a
register tile is peeled, so that whole tiles test nothing. The last one tests each copy, unless its
size is known.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.layout import SLACK, Buffer
from snell.compiler.kernel.terms import (
    Axis,
    Const,
    Loaded,
    Reduce,
    Term,
    binary,
    index_value,
)
from snell.compiler.roles import IN_PLACE
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr, as_expr, ceil_div, maximum, minimum, product
from snell.schedulers import skipping
from snell.schedulers.cpu.hardware import CACHE_LINE, SET_STRIDE
from snell.schedulers.cpu.heuristics.memory import LARGEST_ON_STACK, MOST_RUNS, SKIPPED_TRIPS
from snell.schedulers.cpu.nest import (
    Accumulate,
    Nest,
    Register,
)
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.cpu.scopes import Code, Inside, Registers, Scope, Window
from snell.schedulers.cpu.statements import Statements
from snell.schedulers.nest import Declare, For, If, Let, Local
from snell.schedulers.stages import ROOT, Kind, Loop, carries_of


def emit(schedule: CpuSchedule) -> Nest:
    return _Emitter(schedule).nest()


class _Emitter(Statements):
    def __init__(self, schedule: CpuSchedule) -> None:
        super().__init__(schedule)
        self.scratch: dict[Buffer, int] = {}
        self.scratch_bytes = 0
        self.lengths: dict[Expr, set[int]] = {}  # that a window's size may be, where those are few

    def let(self, stem: str, value: Expr, code: Code, lo: int | None = None) -> Expr:
        if value.is_constant:
            return value
        unit = math.gcd(*value.terms.values()) if lo is None else 1
        lo = value.lo // unit if lo is None else max(lo, value.lo)
        local = Local(self.name(stem), lo, value.hi // unit)
        code.append(Let(local, index_value(value // unit)))
        return local.expr * unit

    def piece(self, size: Expr, done: Expr, step: int, code: Code) -> Expr:
        """The size of the window that a loop is at, with so much `done` of its own."""
        left = self.let("size", minimum(size - done, step), code, lo=1)
        if lengths := self.possible(size):
            self.lengths[left] = {x for n in lengths for x in (min(n, step), n % step) if x}
        return left

    def possible(self, size: Expr) -> set[int] | None:
        return {size.lo} if size.is_constant else self.lengths.get(size)

    def nest(self) -> Nest:
        root = self.schedule[ROOT]
        scope = Scope({axis: Window(as_expr(0), axis.extent) for axis in root.axes}, {}, {})
        parallel = self.schedule.task_loops
        counts = [ceil_div(loop.axis.extent, loop.step) for loop in parallel]
        task = Local("task", 0, product(counts).hi - 1)
        once = self.checks(scope)
        if parallel:
            scope = self.children(root, 0, scope, once, lasting=True)

        def tasks(depth: int, scope: Scope) -> Code:
            if depth == len(parallel):
                return self.descend(root, depth, scope, None)
            code: Code = []
            loop, extent = parallel[depth], parallel[depth].axis.extent
            step = task.expr // product(counts[depth + 1 :])
            step = step % counts[depth] if depth else step
            start = self.let(str(loop.axis), step, code) * loop.step
            whole = scope.narrowed(loop.axis, start, loop.step)
            if extent % loop.step == 0:
                return code + tasks(depth + 1, whole)
            size = self.piece(extent, start, loop.step, code)
            if not _peels(root, loop):
                return code + tasks(depth + 1, scope.narrowed(loop.axis, start, size))
            rest = extent % loop.step if extent.is_constant else minimum(size, loop.step - 1)
            tail = tasks(depth + 1, scope.narrowed(loop.axis, start, rest))
            return [*code, If(size - loop.step + 1, tasks(depth + 1, whole), tail)]

        body = tasks(0, scope)
        return Nest(
            self.schedule, task, product(counts), once, body, self.scratch, self.scratch_bytes
        )

    def checks(self, scope: Scope) -> Code:
        """State is written in place, so all its indices are checked before any is used."""
        main, code = self.schedule.kernel.stores[0], Code()
        for index in terms.leaves(main) if main.buffer.role in IN_PLACE else ():
            if isinstance(index, Loaded) and not any(
                isinstance(x, Reduce) for x in self.walk(index.value)
            ):
                loops = [Loop(axis) for axis in sorted(index.value.free)]
                code += self.across(None, loops, scope, partial(self.check, index))
        return code

    def check(self, index: Loaded, scope: Scope) -> Code:
        local = Local(self.name("index"), 0, index.hi)
        return [Let(local, self.at(index_value(index.expr), scope))]

    def children(
        self, owner: CpuStage, depth: int, scope: Scope, code: Code, lasting: bool = False
    ) -> Scope:
        """Compute the stages that are placed here, and return a scope that sees their tiles."""
        for stage in self.schedule.children.get((owner.name, depth), ()):
            inner = replace(scope, copy=())
            for axis in (*sorted(self.schedule.placement(stage.name).whole), *stage.walked):
                # A tile must reach as far as the stage around it, which may serve more rows.
                stop = None if axis in stage.reduced else scope.stops.get(axis)
                stop = stop or self.extent(axis, scope, code)
                start = self.start(stage, axis, stop, scope, code)
                inner = inner.narrowed(axis, start, minimum(stop - start, axis.extent.hi))
                inner = replace(inner, stops=inner.stops | {axis: stop})
            carries = carries_of(stage, self.schedule.stages)
            for maker in () if stage.carry else carries or [stage]:
                origin = tuple(inner.windows[axis].start for axis in maker.axes)
                tiles = {
                    x: (self.allocate(maker, x, inner, code, lasting), origin) for x in maker.tiles
                }
                tiles |= {maker.carry.finished: tiles[maker.tiles[0]]} if maker.carry else {}
                scope, inner = (replace(x, tiles=x.tiles | tiles) for x in (scope, inner))
                if maker.carry or (maker.reduced and maker.revisits):
                    spatial = [loop for loop in maker.loops if loop.axis in maker.axes]
                    code += self.across(maker, spatial, inner, partial(self.clear, maker))
            computed = self.descend(stage, 0, inner, None)
            if guard := self.schedule.guard(stage):
                whole = {axis: Window(as_expr(0), axis.extent) for axis in guard.whole}
                served = replace(scope, windows=scope.windows | whole)
                computed = self.if_set(guard.flag, served, computed)
            code += computed
        return scope

    def if_set(self, flag: Term, scope: Scope, body: Code, besides: Term | None = None) -> Code:
        """Runs `body` if any element in scope has a flag, or if something holds `besides`."""
        found = Register(dtypes.u8, self.name("found"), Combiner.MAX)
        is_set = Local(self.name("is_set"), 0, 1)
        probing = self.probe(found, flag, sorted(flag.free), scope)
        probing += [Accumulate(found, (terms.cast(besides, found.dtype),))] if besides else []
        return [Declare(found), *probing, Let(is_set, found), If(is_set.expr, body)]

    def probe(self, found: Register, flag: Term, axes: Sequence[Axis], scope: Scope) -> Code:
        if not axes:
            return [Accumulate(found, (terms.cast(self.at(flag, scope), found.dtype),))]
        axis, window = axes[0], scope.windows[axes[0]]
        probes = skipping.probes(flag, axis, window.start, window.size, window.start + window.size)
        counter = Local(self.name("probe"), 0, max(probes.count.hi - 1, 1))
        inner = self.probe(found, flag, axes[1:], scope.narrowed(axis, probes.at(counter.expr), 1))
        return [For(counter, probes.count, inner)]

    def largest(self, value: Term, least: Term, scope: Scope, code: Code) -> Term:
        """Over the elements in scope."""
        found = Register(dtypes.i64, self.name("largest"), Combiner.MAX)
        code += [Declare(found), Accumulate(found, (least,))]
        loops = [Loop(x) for x in sorted(value.free)]
        code += self.across(None, loops, scope, lambda x: [Accumulate(found, (self.at(value, x),))])
        return found

    def extent(self, axis: Axis, scope: Scope, code: Code) -> Expr:
        """An axis's extent, or else the furthest that a mask lets any element in scope go."""
        if (limit := masks.limits(self.schedule.kernel).get(axis)) is None:
            return axis.extent
        furthest = self.largest(limit, Const(dtypes.i64, 1), scope, code)
        extent = index_value(axis.extent)
        stop = Local(self.name(f"{axis}_stop"), min(axis.extent.lo, 1), axis.extent.hi)
        code.append(Let(stop, terms.select(terms.less(furthest, extent), furthest, extent)))
        return stop.expr

    def start(self, stage: CpuStage, axis: Axis, stop: Expr, scope: Scope, code: Code) -> Expr:
        """A pass skips the whole vectors at its start that a mask hides from all in scope."""
        first = masks.starts(self.schedule.kernel).get(axis) if axis in stage.over else None
        if first is None or axis.extent.hi <= (unit := self.schedule.hardware.panel):
            return as_expr(0)
        back = self.largest(binary(Op.MUL, first, -1), index_value(1 - stop), scope, code)
        skipped, zero = binary(Op.DIV, back, -unit), Const(dtypes.i64, 0)
        local = Local(self.name(f"{axis}_start"), 0, axis.extent.hi // unit)
        code.append(Let(local, terms.select(terms.less(skipped, zero), zero, skipped)))
        return local.expr * unit

    def allocate(
        self, stage: CpuStage, tile: Buffer, scope: Scope, code: Code, lasting: bool
    ) -> Buffer:
        sizes = [max(scope.windows[axis].size.hi, 1) for axis in stage.axes]
        layout = self.tile_layout(stage)
        if len(layout.digits) == len(sizes) > 0:
            unit = stage.vector.lanes if stage.vector and self.writes_whole_vectors(stage) else 1
            last = layout.digits[-1][0]
            sizes[last] = math.ceil(sizes[last] / unit) * unit
            if sizes[last] * tile.dtype.itemsize % SET_STRIDE == 0:
                sizes[last] += CACHE_LINE // tile.dtype.itemsize
        shape = tuple(map(as_expr, sizes))
        would_drift = tile.dtype == dtypes.f32 and stage.runs > MOST_RUNS
        dtype = dtypes.f64 if would_drift else tile.dtype
        buffer = replace(tile, name=self.name(tile.name), shape=shape, dtype=dtype, layout=layout)
        if lasting or buffer.nbytes.hi > LARGEST_ON_STACK:
            self.scratch[buffer] = self.scratch_bytes
            self.scratch_bytes += math.ceil(buffer.nbytes.hi / CACHE_LINE) * CACHE_LINE + SLACK
        else:
            code.append(Declare(buffer))
        return buffer

    def across(
        self, stage: CpuStage | None, loops: Sequence[Loop], scope: Scope, body: Inside
    ) -> Code:
        if not loops:
            return body(scope)
        return self.loop(stage, loops[0], scope, lambda x: self.across(stage, loops[1:], x, body))

    def loop(self, stage: CpuStage | None, loop: Loop, scope: Scope, body: Inside) -> Code:
        axis, step, code = loop.axis, loop.step, Code()
        start, size = scope.windows[axis].start, scope.windows[axis].size

        def guarded(scope: Scope, start: Expr, left: Expr) -> Code:
            inner = body(scope.narrowed(axis, start, maximum(minimum(left, step), 1)))
            return inner if left.lo > 0 else [If(left, inner)]

        if not loop.rolled:
            for n in range(math.ceil(size.hi / step)):
                copy = replace(scope, copy=(*scope.copy, (loop, n)))
                code += guarded(copy, start + n * step, size - n * step)
            return code
        if size.hi < step or size == step:
            return guarded(scope, start, size)
        # Never a constant: what a loop that may be empty reads must stay inside it.
        counter = Local(self.name(str(axis)), 0, max(math.ceil(size.hi / step) - 1, 1))
        here = start + counter.expr * step
        if size % step != 0 and not _peels(stage, loop):
            left = self.piece(size, counter.expr * step, step, code)
            code += body(scope.narrowed(axis, here, left))
            return [For(counter, ceil_div(size, step), code)]
        whole = self.let("steps", size // step, code) if size % step != 0 else size // step
        code.append(For(counter, whole, body(scope.narrowed(axis, here, step))))
        rests = {n % step for n in self.possible(size) or ()}
        if size % step == 0 or rests == {0}:
            return code
        rest = self.let("rest", size % step, code, lo=0)
        if rest.is_constant or len(rests - {0}) != 1:
            return code + guarded(scope, start + whole * step, rest)
        # Only the window at the axis's end has a short last step, so no copy in it needs a test.
        return [*code, If(rest, body(scope.narrowed(axis, start + whole * step, max(rests))))]

    def live_steps(
        self, stage: CpuStage, loop: Loop, flag: Term, scope: Scope, body: Inside
    ) -> Code:
        """A loop that skips the chunks of a pass, or a few trips of a sum, where no flag is set.

        If a row that is masked whole needs a step, the last is taken when no other was.
        """
        axis, taken = loop.axis, Register(dtypes.u8, self.name("taken"), Combiner.MAX)
        one, needs_a_step = Const(taken.dtype, 1), skipping.needs_a_step(self.schedule.kernel, axis)

        def if_live(scope: Scope) -> Code:
            end = scope.windows[axis].start + scope.windows[axis].size
            is_last = terms.less(index_value(scope.stops[axis]), index_value(end + 1))
            code: Code = [Accumulate(taken, (one,))]
            if stage.over:
                code += body(self.trimmed(axis, flag, scope, code))
            else:
                code += self.loop(stage, loop, scope, body)
            is_due = binary(Op.AND, is_last, terms.less(taken, one))
            return self.if_set(flag, scope, code, is_due if needs_a_step else None)

        outer = loop if stage.over else Loop(axis, loop.step * SKIPPED_TRIPS)
        return [Declare(taken), *self.loop(stage, outer, scope, if_live)]

    def trimmed(self, axis: Axis, flag: Term, scope: Scope, code: Code) -> Scope:
        """A chunk without the register tiles at either end that have no flag. One always stays."""
        inside = (x for x in self.schedule.stages if not x.over)
        unit = math.lcm(*(x.step for stage in inside for x in stage.loops if x.axis == axis))
        window = scope.windows[axis]
        most = math.ceil(window.size.hi / unit)
        if most <= 1:
            return scope
        # The tiles up to the last live one, and those from the first live one on.
        ends = [Register(dtypes.u32, self.name(x), Combiner.MAX) for x in ("up_to", "from_on")]

        def note(scope: Scope) -> Code:
            number = (scope.windows[axis].start - window.start) // unit
            counts = (index_value(x, dtypes.u32) for x in (number + 1, most - number))
            noted: Code = [Accumulate(x, (n,)) for x, n in zip(ends, counts, strict=True)]
            return self.if_set(flag, scope, noted)

        up_to, from_on = (Local(self.name("tiles"), 0, most) for _ in ends)
        code += [*map(Declare, ends), *self.loop(None, Loop(axis, unit), scope, note)]
        code += [Let(up_to, ends[0]), Let(from_on, ends[1])]
        stop = maximum(up_to.expr, 1)
        first = self.let("first", minimum(most - from_on.expr, stop - 1), code, lo=0)
        size = self.let("tiles", stop - first, code, lo=1) * unit
        if window.size % unit != 0:
            size = self.let("size", minimum(size, window.size - first * unit), code, lo=1)
        return scope.narrowed(axis, window.start + first * unit, size)

    def descend(
        self, stage: CpuStage, depth: int, scope: Scope, registers: Registers | None
    ) -> Code:
        """A stage from its loop at `depth` inwards."""
        code: Code = []
        scope = self.children(stage, depth, scope, code)

        def proceed(registers: Registers | None) -> Code:
            if depth == len(stage.loops):
                return self.innermost(stage, scope, registers)
            loop = stage.loops[depth]
            inner = partial(self.descend, stage, depth + 1, registers=registers)
            condition = skipping.step_conditions(self.schedule.kernel).get(loop.axis)
            if condition and loop.axis in stage.walked and loop.rolled and _is_last(stage, loop):
                return self.live_steps(stage, loop, condition.flag, scope, inner)
            return self.loop(stage, loop, scope, inner)

        if stage.over or not stage.reduced or depth != stage.register_depth:
            return code + proceed(registers)
        inner = proceed(registers := {})
        if stage.condition:
            inner = self.if_set(stage.condition.flag, scope, inner)
        code += [Declare(x) for parts in registers.values() for x in parts.values()]
        spatial = [loop for loop in stage.loops[depth:] if loop.axis in stage.axes]
        if stage.is_seeded:
            code += self.across(stage, spatial, scope, lambda x: self.seed(stage, x, registers))
        if stage.vector and stage.vector.rows:
            spatial.append(Loop(stage.vector.rows, 1, Kind.UNROLLED))
        drained = self.across(stage, spatial, scope, lambda x: self.drain(stage, x, registers))
        return code + inner + drained


def _is_last(stage: CpuStage | None, loop: Loop) -> bool:
    """Whether no rolled loop inside it goes along the same axis."""
    inner = stage.loops[stage.loops.index(loop) + 1 :] if stage and loop in stage.loops else ()
    return not any(x.axis == loop.axis and x.rolled for x in inner)


def _peels(stage: CpuStage | None, loop: Loop) -> bool:
    """A pass has no register tile of its own, and each stage in it peels its own loops."""
    return _is_last(stage, loop) and not (stage and stage.over)
