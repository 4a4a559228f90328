"""Deals a kernel's tasks out to its blocks, and writes what a block does before the first."""

import math

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.terms import Axis, Load, Loaded, Reduce, index_value
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.symbolic import ceil_div, minimum, product
from snell.schedulers.gpu.access import axes_of, in_memory, offset
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.nest import Assign, Barrier, Code, Prefetch, Sound
from snell.schedulers.gpu.emit.places import ZERO, Element, Places, Scope, assign, below
from snell.schedulers.gpu.emit.pointwise import when
from snell.schedulers.gpu.hardware import VECTOR
from snell.schedulers.nest import For, If, Let, Local
from snell.schedulers.stages import ROOT, Kind

BLOCKS = 32  # for each multiprocessor, at most
MOST_SCRATCH = 256 << 20  # bytes for all blocks
PIECE = 4096  # bytes that one thread prefetches


class Grid:
    def __init__(self, places: Places) -> None:
        self.places, self.schedule, schedule = places, places.schedule, places.schedule
        root, units = schedule[ROOT], schedule.hardware.threads
        self.loops = [loop for loop in root.loops if loop.kind is Kind.PARALLEL]
        self.counts = [ceil_div(loop.axis.extent, loop.step) for loop in self.loops]
        self.tasks = product(self.counts)
        most = schedule.blocks or schedule.hardware.most_blocks or BLOCKS * units
        if scratch := places.storage.scratch_bytes:
            most = min(most, 2 * units, MOST_SCRATCH // scratch)
        self.rounds = math.ceil(max(self.tasks.hi, 1) / max(most, 1))
        self.blocks = math.ceil(max(self.tasks.hi, 1) / self.rounds)
        self.block = Local("block", 0, self.blocks - 1)
        self.whole = Scope(dict.fromkeys(root.axes, ZERO), {a: a.extent for a in root.axes})

    def if_busy(self, code: Code) -> Code:
        """Sizes may leave a block with no task."""
        return code if self.tasks.lo >= self.blocks else [If(self.tasks - self.block.expr, code)]

    def each(self, scope: Scope, body: loops.Body, rounds: int | None = None) -> Code:
        """A busy block's tasks, or only the first few."""
        places, code, rounds = self.places, Code(), min(rounds or self.rounds, self.rounds)
        turn = Local(places.name("round"), 0, rounds - 1)
        task = self.block.expr + turn.expr * self.blocks
        if masks.limits(self.schedule.kernel):  # the last rows go furthest, so they start first
            task = self.tasks - 1 - task
        code.append(
            Let(
                number := Local(places.name("task"), 0, max(self.tasks.hi - 1, 1)),
                index_value(task),
            )
        )
        for depth, loop in enumerate(self.loops):
            step = number.expr // product(self.counts[depth + 1 :]) % self.counts[depth]
            scope = loops.at_step(loop, scope, places.let(str(loop.axis), step, code))
        count = minimum(ceil_div(self.tasks - self.block.expr, self.blocks), rounds)
        return [For(turn, count, code + body(scope))] if rounds > 1 else code + body(scope)

    def prefetches(self) -> Code:
        """Asks for the first bytes that the block will read of the weights, in equal shares."""
        steps, stretches = {loop.axis: loop.step for loop in self.loops}, {}
        for stage in self.schedule.stages if self.schedule.prefetch else ():
            followed = {axis: n for axis, n in steps.items() if axis in stage.axes}
            for load in (x for x in in_memory(stage.values) if isinstance(x, Load)):
                if nbytes := _stretch(load, followed):
                    stretches[load] = followed, nbytes
        if not stretches:
            return []
        share = self.schedule.prefetch / sum(nbytes for _, nbytes in stretches.values())

        def ask(scope: Scope) -> Code:
            code, thread = Code(), self.places.thread.expr
            for load, (followed, nbytes) in stretches.items():
                item, size = load.dtype.itemsize, min(nbytes, PIECE)
                first = offset(
                    load, {a: scope.starts[a] if a in followed else 0 for a in load.free}
                )
                if all(x % VECTOR == 0 for x in (load.buffer.nbytes, first * item, size)):
                    at = minimum(
                        first + thread * (size // item), (load.buffer.nbytes - size) // item
                    )
                    is_asked = below(thread, math.ceil(nbytes * min(share, 1) / size))
                    code += when(is_asked, [Prefetch(terms.load(load.buffer, [at]), size)])
            return code

        return self.if_busy(self.each(self.whole, ask, max(int(share), 1)))

    def checks(self) -> Code:
        """State is written in place, so nothing may have failed, nor any of its own indices."""
        places, main, code = self.places, self.schedule.kernel.stores[0], Code()
        if main.buffer.role is not Role.STATE:
            return code
        for index in (x for x in terms.leaves(main) if isinstance(x, Loaded)):

            def check(here: Element, index: Loaded = index) -> Code:
                found = places.declare("index", dtypes.i64, [], code := Code())
                value = here.value(index_value(index.expr))
                return [*code, Assign(assign(found.at({}), value), here.real(here.stage.axes))]

            if not any(isinstance(x, Reduce) for x in terms.walk([index.value])):
                axes = sorted(index.value.free)
                code += loops.strided(places, axes, self.whole, self.schedule.threads, check)
        code += [Barrier()] * bool(code)
        places.sound = places.declare("sound", dtypes.boolean, [], code).at({})
        return [*code, Assign(assign(places.sound, Sound(dtypes.boolean)))]


def _stretch(load: Load, task: dict[Axis, int]) -> int:
    """The bytes that a task reads of a weight, if they are its own and lie side by side."""
    axes = axes_of(load)
    is_fixed = not load.children and all(axis.extent.is_constant for axis in axes)
    if load.buffer.role is not Role.WEIGHT or not is_fixed or axes.isdisjoint(task):
        return 0
    sizes = {axis: min(task.get(axis, axis.extent.hi), axis.extent.hi) for axis in axes}
    first, last = (offset(load, {a: (n - 1) * end for a, n in sizes.items()}) for end in (0, 1))
    length = (last - first + 1).hi
    return length * load.dtype.itemsize if 0 < length <= math.prod(sizes.values()) else 0
