"""Turns decisions into a schedule for a CPU, by rewrites from the naive loop nest."""

import math
from collections.abc import Sequence

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.terms import Axis, Load
from snell.schedulers.cpu import rewrites, space
from snell.schedulers.cpu.heuristics import memory, registers, tasks, vectors
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.cpu.tiles import Tile
from snell.schedulers.cpu.tiling import Tiler
from snell.schedulers.heuristics import RUN
from snell.schedulers.recipe import Recipe, decision
from snell.schedulers.rewrites import parallelise, split
from snell.schedulers.schedule import Rewrite, Sizes
from snell.schedulers.stages import ROOT, Kind, Loop, Stage

_MARKS: dict[Kind, Rewrite] = {
    Kind.UNROLLED: rewrites.unroll,
    Kind.PARTIAL: rewrites.split_reduction,
    Kind.PARALLEL: parallelise,
}


class CpuRecipe(Recipe[CpuSchedule]):
    def __init__(self, work: CpuWorkload, decisions: Decisions) -> None:
        super().__init__(
            CpuSchedule(work.kernel, work.hardware, tuple(map(CpuStage.of, work.stages)))
        )
        self.work, self.lanes = work, work.hardware.lanes
        self.tiler = Tiler(work, decisions)
        self.decide, self.choose = self.tiler.decide, decisions.choose
        self.cache_blocks: dict[str, int] = {}  # of the stages that have one, in steps

    def build(self) -> CpuSchedule:
        tiles = self.tiler.tiles
        for anchor in self.tiler.anchors:
            self.prepare(anchor, tiles[anchor.name])
        for name in self.readers_first():
            if name != ROOT:
                self.place(self.schedule[name])
            stage = self.schedule[name]
            if not stage.over:
                self.shape(stage, tiles.get(name) or self.plain_tile(stage))
            elif tiles[name].sizes[stage.over[-1]] > 1:
                self.do(
                    rewrites.chunk, name, stage.over[-1].name, tiles[name].sizes[stage.over[-1]]
                )
        self.schedule.verify()
        return self.schedule

    # Operands

    def prepare(self, stage: Stage, tile: Tile) -> None:
        """Bring a stage's operands into the form that its instruction wants."""
        if tile.match and tile.match.offset:
            self.do(rewrites.offset, stage.name, int(tile.match.swapped), tile.match.offset)
        legal = space.cache_blocks(self.work, stage, tile)
        likely = memory.cache_blocks(self.work, stage, tile) if len(legal) > 1 else legal
        if steps := self.decide("cache block", stage, legal, likely):
            self.cache_blocks[stage.name] = steps
        for number, load in enumerate(stage.loads):
            if space.is_operand(load):
                self.fetch(stage, tile, f"operand {number}", load)

    def fetch(self, stage: Stage, tile: Tile, operand: str, load: Load) -> None:
        """Copy an operand to a tile, or prefetch it, or leave it as it is."""
        work, current = self.work, self.schedule[stage.name]
        legal, likely = space.copies(work, load, current), memory.copies(work, stage, load, tile)
        if self.decide(f"copy of {operand}", stage, legal, likely):
            narrow = [0] if tile.depth and load.dtype.is_float else []  # as its row takes it
            self.do(rewrites.stage_tile, stage.name, current.loads.index(load), *narrow)
            return
        counts = space.panel_parts(work, load, tile)
        wanted = memory.panel_parts(work, stage, load, counts)
        parts = self.decide(f"next panel of {operand}", stage, counts, wanted)
        if parts > 1:
            number, rows = current.loads.index(load), tile.rows[0].name
            self.do(rewrites.prefetch_panel, stage.name, number, rows, parts)
        distances = space.prefetch_distances(load, tile)
        if memory.is_listed(work, stage, load):
            ahead = self.decide("prefetch", stage, distances, memory.LISTED_DISTANCES)
        elif memory.is_streamed(work, stage, load, tile):  # all of a stage's streams keep pace
            near = [0] if parts > 1 else memory.prefetch_distances(work, tile)
            ahead = self.decide("prefetch", stage, distances, near)
        else:
            ahead = self.decide(f"prefetch of {operand}", stage, distances, [0])
        if ahead:
            self.do(rewrites.prefetch, stage.name, load.buffer.name, ahead)

    # Places and tiles

    def place(self, stage: Stage) -> None:
        tile = self.tiler.tiles.get(stage.name)
        if tile is None:
            axis = self.tiler.ranker.written_along.get(stage.name)
            is_vector = axis and vectors.is_worth_vectors(self.work, stage)
            tile = Tile(
                axis, {axis: registers.FEW_VECTORS * self.lanes} if axis and is_vector else {}
            )
        is_blocked = stage.name in self.cache_blocks
        self.move(stage, memory.place(self.schedule, stage, tile, self.work.sizes, is_blocked))

    def plain_tile(self, stage: Stage) -> Tile:
        """For a stage with no operand to keep in registers: a few vectors at a time."""
        work = self.work
        sizes = work.sizes if stage.name == ROOT else self.schedule.extents(stage, work.sizes)[1]
        if work.is_rare(stage):  # all that it usually does is clear a tile for its reader
            vector = self.schedule.readers[stage.name][0].vector
            return Tile(vector.axis if vector and vector.axis in stage.axes else None)
        if stage.name != ROOT and (turned := self.turned_tile(stage, sizes)):
            return turned
        axis = self.tiler.ranker.ranked(stage, sizes)[0]
        if axis is None:
            return self.with_rows(stage, Tile(None), sizes)
        # Vectors in a root that does little would make each reduction work on several rows.
        is_reduced_beneath = any(x.reduced and axis in work.inherited[x.name] for x in work.stages)
        if stage.name == ROOT and work.is_minor(stage) and is_reduced_beneath:
            return Tile(None)
        most = math.ceil(sizes[axis] / self.lanes)
        is_turned = vectors.transposed_axis(stage, axis, sizes, self.lanes) is not None
        legal, likely = space.unroll_counts(most), registers.vector_counts(stage, most, is_turned)
        count = self.decide(f"vectors in {stage.name}", stage, legal, likely)
        return self.with_rows(stage, Tile(axis, {axis: count * self.lanes}), sizes)

    def turned_tile(self, stage: Stage, sizes: Sizes) -> Tile | None:
        """A copy that is read across its source's rows stores an element at a time, unless it
        takes its reader's lanes, and transposes squares in registers."""
        vector = self.schedule.readers[stage.name][0].vector
        if not vector or vector.axis not in stage.axes:
            return None
        if vector.instruction and vector.instruction.depth > 1:  # its lanes hold several steps
            return None
        steps = vectors.turned_squares(stage, vector.axis, sizes, self.lanes)
        if not steps:
            return None
        # A record that counts the plain copy's vectors was timed with that copy.
        was_plain = decision(f"vectors in {stage.name}", stage) in self.tiler.decisions.recorded
        likely = [not was_plain, was_plain]
        is_turned = self.decide(f"squares in {stage.name}", stage, [True, False], likely)
        turned = Tile(vector.axis, {vector.axis: self.lanes, **steps}, rows=tuple(steps))
        return turned if is_turned else None

    def with_rows(self, stage: Stage, tile: Tile, sizes: Sizes) -> Tile:
        """Unrolls a second axis: one along which an operand lies, so that squares of it are
        transposed in registers, one whose two results are interleaved there, or one whose steps
        can overlap while each waits for its carry."""
        work, axis, likely = self.work, None, registers.transposed_rows(self.lanes)
        if paired := vectors.paired_axis(stage, tile):
            axis, likely = paired, [2]
        elif tile.vector_axis:
            axis = vectors.transposed_axis(stage, tile.vector_axis, sizes, self.lanes)
        elif stage.name == ROOT and work.kernel.is_recurrence:
            axis = next((x for x in reversed(stage.axes) if x not in work.kernel.ordered), None)
            likely = registers.overlapped_rows(work, axis) if axis else []
        if axis is None or axis not in space.vector_axes(work, stage):
            return tile
        rows = self.decide(f"rows in {stage.name}", stage, space.row_counts(axis), likely)
        return Tile(tile.vector_axis, {**tile.sizes, axis: rows})

    # Loops

    def shape(self, stage: CpuStage, tile: Tile) -> None:
        """Rewrite a stage's naive loops into those that its tile calls for."""
        name = stage.name
        if tile.vector_axis:
            self.do(rewrites.vectorise, name, tile.vector_axis.name, self.lanes)
            match = tile.match or vectors.best_instruction(self.work, stage, tile.vector_axis)
            if match and (tile.match or match.row.depth == 1):
                self.do(rewrites.use, name, match.row.name, match.over.name, int(match.swapped))
        vectorised = self.schedule[name]
        loops = self.loops(vectorised, tile)
        for loop in sorted(loops, key=lambda loop: loop.step):
            if loop.step > vectorised.finest_step(loop.axis):
                self.do(split, name, loop.axis.name, loop.step)
        self.nest(name, [loop.name for loop in loops])
        for kind, rewrite in _MARKS.items():
            if marked := [loop.name for loop in loops if loop.kind is kind]:
                self.do(rewrite, name, *marked)

    def loops(self, stage: CpuStage, tile: Tile) -> list[Loop]:
        """Tasks, then a cache block, then tiles, then the reduction, then the register tile."""
        steps = {axis: stage.finest_step(axis) for axis in stage.span} | dict(tile.sizes)
        if any(stage.name == anchor.name for anchor in self.tiler.anchors):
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
        likely = registers.unroll_counts(axis, steps, statements)
        count = self.decide("unrolling", stage, space.unroll_counts(steps), likely)
        return count * stage.finest_step(axis)

    def stage_loops(self, stage: CpuStage, tile: Tile, steps: Sizes) -> list[Loop]:
        loops = []
        block = self.cache_blocks.get(stage.name)
        if block:
            loops.append(Loop(stage.reduced[0], math.lcm(block, steps[stage.reduced[0]])))
        order = sorted(stage.axes, key=lambda axis: (axis in tile.rows, axis == tile.vector_axis))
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
        """Tasks; then grains, which hold a whole tile of every stage; then the root's own tile.
        Each step that must keep its order streams through all of its task's vectors."""
        work, ordered = self.work, self.work.kernel.ordered
        grains, rows = self.grains(steps)
        divided = [x for x in root.axes if x in work.division.axes and x not in ordered]
        streamed = root.vector.axis if root.vector and ordered and len(work.stages) == 1 else None
        loops = []
        order = sorted(root.axes, key=lambda x: (x not in divided, x in rows and not ordered))
        if tasks.is_worth_dividing(work):
            lengths = self.task_lengths({axis: grains[axis] for axis in divided}, rows, streamed)
            loops += [Loop(axis, lengths[axis], Kind.PARALLEL) for axis in order if axis in divided]
        for axis in sorted(order, key=lambda axis: axis == streamed):
            loops += Loop(axis, grains[axis]), Loop(axis, steps[axis])
        return loops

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

    def task_lengths(
        self, grains: Sizes, rows: set[Axis], streamed: Axis | None
    ) -> dict[Axis, int]:
        original = {stage.name for stage in self.work.stages}
        copies = [stage for stage in self.schedule.stages if stage.name not in original]
        aims = tasks.aims(self.work, grains, rows, copies, bool(self.cache_blocks))
        if streamed in aims:
            aims[streamed] = max(aims[streamed], tasks.stream_length(self.work, streamed))
        lengths = {}
        for axis, grain in grains.items():
            legal = space.task_lengths(axis, grain)
            length = self.choose(f"{axis} in a task", legal, tasks.lengths(legal, aims[axis]))
            lengths[axis] = grain * math.ceil(length / grain) if length >= 2 * grain else grain
        return lengths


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
