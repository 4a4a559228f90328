"""Deals a kernel's tasks out to its blocks, and writes what a block checks before the first."""

import math
from dataclasses import replace

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.terms import Index, Loaded, Reduce, index_value
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.symbolic import Expr, as_expr, ceil_div, minimum, product
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.nest import Assign, Barrier, Code, NoFault
from snell.schedulers.gpu.emit.places import ZERO, Element, Places, Scope, assign
from snell.schedulers.gpu.heuristics import emit as heuristics
from snell.schedulers.nest import For, If, Let, Local
from snell.schedulers.stages import ROOT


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
            most = max(most, 1)
        self.rounds = math.ceil(max(self.tasks.hi, 1) / most)
        self.is_masked = bool(masks.limits(schedule.kernel))  # and so its tasks differ in length
        if self.rounds > 1 and (self.is_masked or not self.tasks.is_constant):
            self.blocks = most
        else:  # each block has as many
            self.blocks = math.ceil(max(self.tasks.hi, 1) / self.rounds)
        self.block = Local("block", 0, self.blocks - 1)
        self.whole = Scope(dict.fromkeys(root.axes, ZERO), {a: a.extent for a in root.axes})
        self.counter = Local(places.name("round"), 0, self.rounds - 1)
        self.turn = self.counter.expr
        self.turns = minimum(ceil_div(self.tasks - self.block.expr, self.blocks), self.rounds)

    def if_busy(self, code: Code) -> Code:
        """Sizes may leave a block with no task."""
        return code if self.tasks.lo >= self.blocks else [If(self.tasks - self.block.expr, code)]

    def each(self, scope: Scope, body: loops.BodyWriter) -> Code:
        """A busy block's tasks."""
        code = Code()
        task = self.at_turn(self.turn, scope, code)
        code += body(replace(task, task=task.starts))
        return [For(self.counter, self.turns, code)] if self.rounds > 1 else code

    def at_turn(self, turn: Expr, scope: Scope, code: Code) -> Scope:
        number = Local(self.places.name("task"), 0, max(self.tasks.hi - 1, 1))
        code.append(Let(number, index_value(self.task(turn))))
        for loop, step in zip(self.loops, self.steps(number.expr), strict=True):
            scope = loops.at_step(loop, scope, self.places.let(str(loop.axis), step, code))
        return scope

    def task(self, turn: Expr) -> Expr:
        """Under a mask, those that go furthest start first. The blocks then take them
        back and forth, which evens their shares out. A round that isn't full goes forth."""
        block = self.block.expr
        if not self.is_masked:
            return turn * self.blocks + block
        if self.rounds > 1:
            goes_back = (self.tasks // self.blocks + turn) % 2
            block += goes_back * (self.blocks - 1 - block * 2)
        task = turn * self.blocks + block
        return task if self.goes_less_far() else self.tasks - 1 - task

    def goes_less_far(self) -> bool:
        """Whether later tasks do, as the parts of a split reduction do. Later rows go further."""
        limits = terms.walk(masks.limits(self.schedule.kernel).values())
        indices = [x.expr for x in limits if isinstance(x, Index)]
        return any((x.stride(loop.axis) or 0) < 0 for x in indices for loop in self.loops)

    def steps(self, task: Expr) -> list[Expr]:
        """Of each of the tasks' loops."""
        counts, band = self.counts, self.schedule.band
        if band:
            counts = [counts[-1] // band, *counts[:-1], as_expr(band)]
        steps = [task // product(counts[n + 1 :]) % count for n, count in enumerate(counts)]
        return [*steps[1:-1], steps[0] * band + steps[-1]] if band else steps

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
