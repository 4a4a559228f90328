"""Deals a kernel's tasks out to its blocks, and writes what a block does before the first."""

import math
from typing import NamedTuple

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.terms import Axis, Load, Loaded, Reduce, index_value
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.symbolic import Expr, as_expr, ceil_div, minimum, product
from snell.schedulers.gpu.access import axes_of, in_memory, offset
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.nest import Assign, Barrier, Code, NoFault, PrefetchRange
from snell.schedulers.gpu.emit.places import ZERO, Element, Places, Scope, assign, below
from snell.schedulers.gpu.emit.pointwise import when
from snell.schedulers.gpu.heuristics import emit as heuristics
from snell.schedulers.nest import For, If, Let, Local
from snell.schedulers.stages import ROOT


class _Range(NamedTuple):
    """The part of a weight that one task reads."""

    load: Load
    followed: dict[Axis, int]  # the task's steps, along the axes that its stage has
    nbytes: int


class Grid:
    def __init__(self, places: Places) -> None:
        self.places, self.schedule, schedule = places, places.schedule, places.schedule
        root, units = schedule[ROOT], schedule.hardware.threads
        self.loops = schedule.task_loops
        self.counts = [ceil_div(loop.axis.extent, loop.step) for loop in self.loops]
        self.tasks = product(self.counts)
        most = schedule.blocks or schedule.hardware.most_blocks or heuristics.BLOCKS * units
        if scratch := places.storage.scratch_bytes:
            most = min(most, heuristics.SCRATCH_BLOCKS * units, heuristics.MOST_SCRATCH // scratch)
        self.rounds = math.ceil(max(self.tasks.hi, 1) / max(most, 1))
        self.is_masked = bool(masks.limits(schedule.kernel))  # and so its tasks differ in length
        if self.rounds > 1 and (self.is_masked or not self.tasks.is_constant):
            self.blocks = most
        else:  # each block has as many
            self.blocks = math.ceil(max(self.tasks.hi, 1) / self.rounds)
        self.block = Local("block", 0, self.blocks - 1)
        self.whole = Scope(dict.fromkeys(root.axes, ZERO), {a: a.extent for a in root.axes})

    def if_busy(self, code: Code) -> Code:
        """Sizes may leave a block with no task."""
        return code if self.tasks.lo >= self.blocks else [If(self.tasks - self.block.expr, code)]

    def each(self, scope: Scope, body: loops.BodyWriter, rounds: int | None = None) -> Code:
        """A busy block's tasks, or only the first few."""
        places, code, rounds = self.places, Code(), min(rounds or self.rounds, self.rounds)
        turn = Local(places.name("round"), 0, rounds - 1)
        number = Local(places.name("task"), 0, max(self.tasks.hi - 1, 1))
        code.append(Let(number, index_value(self.task(turn.expr))))
        for loop, step in zip(self.loops, self.steps(number.expr), strict=True):
            scope = loops.at_step(loop, scope, places.let(str(loop.axis), step, code))
        count = minimum(ceil_div(self.tasks - self.block.expr, self.blocks), rounds)
        return [For(turn, count, code + body(scope))] if rounds > 1 else code + body(scope)

    def task(self, turn: Expr) -> Expr:
        """Under a mask the last rows go furthest, so they start first. The blocks then take them
        back and forth, which evens their shares out. A round that isn't full goes forth."""
        block = self.block.expr
        if not self.is_masked:
            return turn * self.blocks + block
        if self.rounds > 1:
            goes_back = (self.tasks // self.blocks + turn) % 2
            block += goes_back * (self.blocks - 1 - block * 2)
        return self.tasks - 1 - turn * self.blocks - block

    def steps(self, task: Expr) -> list[Expr]:
        """Of each of the tasks' loops."""
        counts, band = self.counts, self.schedule.band
        if band:
            counts = [counts[-1] // band, *counts[:-1], as_expr(band)]
        steps = [task // product(counts[n + 1 :]) % count for n, count in enumerate(counts)]
        return [*steps[1:-1], steps[0] * band + steps[-1]] if band else steps

    def prefetches(self) -> Code:
        """Asks for the first bytes that the block will read of the weights, in equal shares."""
        ranges = self.weight_ranges() if self.schedule.prefetch else []
        if not ranges:
            return []
        tasks = self.schedule.prefetch / sum(x.nbytes for x in ranges)  # that this many bytes cover

        def ask(scope: Scope) -> Code:
            return [x for wanted in ranges for x in self.prefetch(wanted, min(tasks, 1), scope)]

        return self.if_busy(self.each(self.whole, ask, max(int(tasks), 1)))

    def weight_ranges(self) -> list[_Range]:
        found = {}
        for stage in self.schedule.stages:
            followed = {loop.axis: loop.step for loop in self.loops if loop.axis in stage.axes}
            for load in (x for x in in_memory(stage.values) if isinstance(x, Load)):
                if nbytes := _contiguous_bytes(load, followed):
                    found[load] = _Range(load, followed, nbytes)
        return list(found.values())

    def prefetch(self, wanted: _Range, share: float, scope: Scope) -> Code:
        """Each of the first few threads asks for one piece, if the pieces are aligned."""
        (load, followed, nbytes), thread = wanted, self.places.thread.expr
        item, piece = load.dtype.itemsize, min(nbytes, heuristics.PREFETCH_PIECE)
        first = offset(load, {x: scope.starts[x] if x in followed else 0 for x in load.free})
        alignment = self.schedule.hardware.vector_bytes
        if not all(x % alignment == 0 for x in (load.buffer.nbytes, first * item, piece)):
            return []
        at = minimum(first + thread * (piece // item), (load.buffer.nbytes - piece) // item)
        is_asked = below(thread, math.ceil(nbytes * share / piece))
        return when(is_asked, [PrefetchRange(terms.load(load.buffer, [at]), piece)])

    def checks(self) -> Code:
        """State is written in place, so nothing may have failed, nor any of its own indices."""
        places, main, code = self.places, self.schedule.kernel.stores[0], Code()
        if main.buffer.role is not Role.STATE:
            return code
        for index in (x for x in terms.leaves(main) if isinstance(x, Loaded)):

            def check(here: Element, index: Loaded = index) -> Code:
                code: Code = []
                found = places.declare("index", dtypes.i64, [], code)
                value = here.value(index_value(index.expr))
                return [*code, Assign(assign(found.at({}), value), here.real(here.stage.axes))]

            if not any(isinstance(x, Reduce) for x in terms.walk([index.value])):
                axes = sorted(index.value.free)
                code += loops.strided(places, axes, self.whole, self.schedule.threads, check)
        if code:
            code.append(Barrier())
        places.may_write_state = places.declare("valid", dtypes.boolean, [], code).at({})
        return [*code, Assign(assign(places.may_write_state, NoFault(dtypes.boolean)))]


def _contiguous_bytes(load: Load, task: dict[Axis, int]) -> int:
    """The bytes that a task reads of a weight, if they are its own and lie side by side."""
    axes = axes_of(load)
    is_fixed = not load.children and all(axis.extent.is_constant for axis in axes)
    if load.buffer.role is not Role.WEIGHT or not is_fixed or axes.isdisjoint(task):
        return 0
    sizes = {axis: min(task.get(axis, axis.extent.hi), axis.extent.hi) for axis in axes}
    first, last = (offset(load, {a: (n - 1) * end for a, n in sizes.items()}) for end in (0, 1))
    length = (last - first + 1).hi
    return length * load.dtype.itemsize if 0 < length <= math.prod(sizes.values()) else 0
