"""A stage's loops, as levels of tiles. The sizes and the order at each level are decisions.

The root's levels are tasks, blocks of grains, grains, and its register tile. A grain holds a whole
register tile of every stage. Any other stage has a cache block, its tiles, its reduction, and its
register tile, within whatever its place leaves.
"""

import math
from collections.abc import Mapping, Sequence

from snell.compiler.kernel.terms import Axis
from snell.schedulers.cpu import space
from snell.schedulers.cpu.heuristics import memory, registers, tasks
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.cpu.tiles import Tile
from snell.schedulers.cpu.tiling import Tiler
from snell.schedulers.heuristics import RUN
from snell.schedulers.recipe import in_order
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import ROOT, Kind, Loop


class Levels:
    def __init__(
        self, tiler: Tiler, schedule: CpuSchedule, cache_blocks: Mapping[str, int]
    ) -> None:
        self.tiler, self.work, self.schedule = tiler, tiler.work, schedule
        self.cache_blocks = cache_blocks
        self.longest = {axis: axis.extent.hi for axis in schedule.kernel.all_axes}

    def loops(self, name: str, tile: Tile) -> list[Loop]:
        """Those of a stage that has its vectors and its place, outermost first."""
        stage = self.schedule[name]
        steps = {axis: stage.finest_step(axis) for axis in stage.span} | dict(tile.sizes)
        if self.tiler.is_anchor(stage):
            steps[stage.reduced[-1]] = self.unrolled_steps(stage, tile)
        if stage.name == ROOT:
            rolled = self.root_loops(stage, steps)
        else:
            rolled = self.stage_loops(stage, tile, steps)
        distinct: dict[str, Loop] = {}
        for loop in rolled:
            if loop.step < loop.axis.extent.hi or loop.step == stage.finest_step(loop.axis):
                distinct.setdefault(loop.name, loop)
        return [*distinct.values(), *_unrolled_loops(stage, tile, steps)]

    def unrolled_steps(self, stage: CpuStage, tile: Tile) -> int:
        """The elements of a sum's last axis that one trip of its loop takes."""
        axis = stage.reduced[-1]
        steps = math.ceil(axis.extent.hi / stage.finest_step(axis))
        statements = math.prod(size // stage.finest_step(x) for x, size in tile.sizes.items())
        likely = registers.unroll_counts(axis, steps, statements, self.work.hardware.loads_first)
        count = self.tiler.decide("unrolling", stage, space.unroll_counts(steps), likely)
        return count * stage.finest_step(axis)

    def stage_loops(self, stage: CpuStage, tile: Tile, steps: Sizes) -> list[Loop]:
        loops = []
        block = self.cache_blocks.get(stage.name)
        if block:
            loops.append(Loop(stage.reduced[0], math.lcm(block, steps[stage.reduced[0]])))
        order = sorted(stage.axes, key=lambda axis: (axis in tile.rows, axis == tile.vector_axis))
        if self.tiler.matters(stage) and len(order) > 1:
            _, room = self.schedule.extents(stage, self.longest)
            order = self.in_order(stage.name, order, steps, room)
        loops += [Loop(axis, steps[axis]) for axis in order]
        for n, axis in enumerate(stage.reduced):
            is_blocked = block and n == 0
            if stage.walked and not is_blocked:
                loops += self.runs(axis, steps[axis], stage.reduced[n + 1 :])
            loops.append(Loop(axis, steps[axis]))
        return loops

    def runs(self, axis: Axis, step: int, inner: Sequence[Axis]) -> list[Loop]:
        """The loop that cuts a long sum into runs, if this is the axis at which it gets long."""
        each = math.prod(x.extent.hi for x in inner)
        if each > RUN or each * axis.extent.hi <= memory.longest_sum(self.work.kernel, axis):
            return []
        power = (RUN // max(each, 1)).bit_length() - 1
        return [Loop(axis, math.lcm(step, 1 << power))]

    def root_loops(self, root: CpuStage, steps: Sizes) -> list[Loop]:
        """Each step that must keep its order streams through all of its task's vectors."""
        work, ordered = self.work, self.work.kernel.ordered
        grains, rows = self.grains(steps)
        free = [axis for axis in root.axes if axis not in ordered]
        divided = [axis for axis in free if axis in work.division.axes]
        streamed = root.vector.axis if root.vector and ordered and len(work.stages) == 1 else None
        order = sorted(root.axes, key=lambda x: (x not in divided, x in rows and not ordered))
        lengths: dict[Axis, int] = {}
        blocks: dict[Axis, int] = {}
        if tasks.is_worth_dividing(work):
            aims = self.aims({axis: grains[axis] for axis in divided}, rows, streamed)
            lengths = self.task_lengths({axis: grains[axis] for axis in free}, aims)
            blocks = self.blocks({axis: grains[axis] for axis in free}, self.longest | lengths)
        for axis in lengths.keys() & blocks.keys():
            lengths[axis] = math.ceil(lengths[axis] / blocks[axis]) * blocks[axis]

        loops, room = [], dict(self.longest)
        for axis in self.in_order("tasks", [x for x in order if x in lengths], lengths, room):
            loops.append(Loop(axis, lengths[axis], Kind.PARALLEL))
        room |= lengths
        for axis in self.in_order("blocks", [x for x in order if x in blocks], blocks, room):
            loops.append(Loop(axis, blocks[axis]))
        room |= blocks | dict.fromkeys(ordered, 0)
        order.sort(key=lambda axis: axis == streamed)
        for axis in self.in_order("grains", order, steps, room):
            loops += Loop(axis, grains[axis]), Loop(axis, steps[axis])
        return loops

    def in_order(self, level: str, likely: Sequence[Axis], steps: Sizes, room: Sizes) -> list[Axis]:
        """The place of a loop with a single step makes no difference."""
        movable = [axis for axis in likely if steps[axis] < room[axis]]
        return in_order(self.tiler.decisions, level, likely, movable)

    def grains(self, steps: Sizes) -> tuple[dict[Axis, int], set[Axis]]:
        """The root's steps that no stage's tile straddles, and the axes that give tiles rows."""
        work, grains = self.work, dict(steps)
        rows: set[Axis] = set()
        for name, tile in self.tiler.tiles.items():
            in_pass = work.passes_around[name] or not work.chunked.isdisjoint(
                self.schedule[name].axes
            )
            for axis in work.inherited[name].intersection(tile.sizes):
                size = 1 if in_pass else tile.sizes[axis]  # a pass's own tile covers what is in it
                common = math.lcm(grains[axis], size)
                if common > work.per_task:  # that would leave threads idle
                    common = math.ceil(max(grains[axis], size) / steps[axis]) * steps[axis]
                grains[axis] = common
                if axis in tile.rows:
                    rows.add(axis)
        return grains, rows

    def aims(self, grains: Sizes, rows: set[Axis], streamed: Axis | None) -> Sizes:
        """The likeliest length of a task, along each axis that tasks are likely to divide."""
        copies = [stage for stage in self.schedule.stages if stage.name not in self.work.readers]
        aims = tasks.aims(self.work, grains, rows, copies, bool(self.cache_blocks))
        if streamed in aims:
            aims[streamed] = max(aims[streamed], tasks.stream_length(self.work, streamed))
        return aims

    def task_lengths(self, grains: Sizes, aims: Sizes) -> dict[Axis, int]:
        """Of the axes that tasks divide, in whole grains."""
        lengths = {}
        for axis, grain in grains.items():
            powers, even = space.task_lengths(axis, grain), space.even_lengths(axis, grain)
            legal: list[int | str] = [*powers, *even]
            likely: list[int | str] = [space.WHOLE]
            if axis in aims:
                likely = tasks.lengths(powers, even, aims[axis])
            else:
                legal.append(space.WHOLE)
            length = self.tiler.decisions.choose(f"{axis} in a task", legal, likely)
            if isinstance(length, int):
                lengths[axis] = grain * math.ceil(length / grain) if length >= 2 * grain else grain
            elif length in even:
                lengths[axis] = even[length]
        return lengths

    def blocks(self, grains: Sizes, room: Sizes) -> dict[Axis, int]:
        """A block only reorders a task's grains, so it needs several along two axes."""
        long = [axis for axis, grain in grains.items() if grain < room[axis]]
        blocks = {}
        for axis in long if len(long) > 1 else ():
            legal = space.block_tiles(room[axis], grains[axis])
            count = self.tiler.decisions.choose(f"{axis} in a block", legal, [space.WHOLE])
            if isinstance(count, int):
                blocks[axis] = count * grains[axis]
        return blocks


def _unrolled_loops(stage: CpuStage, tile: Tile, steps: Sizes) -> list[Loop]:
    """The reduction's come first, and then the side of the tile with more copies."""
    copies = {axis: math.ceil(steps[axis] / stage.finest_step(axis)) for axis in stage.span}
    loops = []
    for axis in sorted(stage.span, key=lambda axis: (axis in stage.axes, -copies[axis])):
        if copies[axis] > 1:
            has_own_sums = axis in stage.reduced and axis == tile.vector_axis
            kind = Kind.PARTIAL if has_own_sums else Kind.UNROLLED
            loops.append(Loop(axis, stage.finest_step(axis), kind))
    return loops
