"""Turns decisions into a schedule for a CPU, by rewrites from the naive loop nest."""

from dataclasses import replace

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.terms import Axis, Load
from snell.schedulers.cpu import rewrites, space
from snell.schedulers.cpu.heuristics import memory, registers, vectors
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.levels import Levels
from snell.schedulers.cpu.plain_tiles import plain_tile
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.cpu.tiles import Tile
from snell.schedulers.cpu.tiling import Tiler
from snell.schedulers.recipe import Recipe
from snell.schedulers.rewrites import parallelise, split
from snell.schedulers.schedule import Rewrite
from snell.schedulers.stages import ROOT, Kind, Stage

_MARKS: dict[Kind, Rewrite] = {
    Kind.UNROLLED: rewrites.unroll,
    Kind.PARTIAL: rewrites.split_reduction,
    Kind.PARALLEL: parallelise,
}


class CpuRecipe(Recipe[CpuSchedule]):
    def __init__(self, work: CpuWorkload, decisions: Decisions) -> None:
        super().__init__(CpuSchedule.naive(work.kernel, work.hardware), decisions)
        self.work, self.lanes = work, work.hardware.lanes
        self.tiler = Tiler(work, decisions)
        self.decide = self.tiler.decide
        self.cache_blocks: dict[str, int] = {}  # of the stages that have one, in steps

    def build(self) -> CpuSchedule:
        tiles = self.tiler.tiles
        for anchor in self.tiler.anchors:
            self.prepare(anchor, tiles[anchor.name])
        for follower in self.tiler.followers:
            self.decode_scales(follower, tiles[follower.name])
        for name in self.readers_first():
            if name != ROOT:
                self.place(self.schedule[name])
            stage = self.schedule[name]
            if stage.values and not self.tiler.is_anchor(stage):
                self.prefetch_streams(stage)
            if not stage.over:
                self.shape(stage, tiles.get(name) or plain_tile(self.tiler, self.schedule, stage))
            elif tiles[name].sizes[stage.over[-1]] > 1:
                self.do(
                    rewrites.chunk, name, stage.over[-1].name, tiles[name].sizes[stage.over[-1]]
                )
        may_stream = memory.outgrows_the_caches(self.work.kernel)
        if may_stream and self.decisions.choose("streaming stores", space.streaming(self.schedule)):
            self.do(rewrites.stream, ROOT)
        self.schedule.verify()
        return self.schedule

    # Operands

    def prepare(self, stage: Stage, tile: Tile) -> None:
        """Bring a stage's operands into the form that its instruction wants."""
        if tile.match and tile.match.offset:
            self.do(rewrites.offset, stage.name, int(tile.match.swapped), tile.match.offset)
        if stage.name in self.tiler.transposed:
            self.do(rewrites.store_vectors, stage.name)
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
        is_copied = self.decide(f"copy of {operand}", stage, legal, likely)
        counts = space.panel_parts(work, load, tile)
        wanted = memory.panel_parts(work, stage, load, counts)
        parts = self.decide(f"next panel of {operand}", stage, counts, wanted)
        if parts > 1:
            number, rows = current.loads.index(load), tile.rows[0].name
            self.do(rewrites.prefetch_panel, stage.name, number, rows, parts)
        if is_copied:
            narrow = [0] if tile.depth and load.dtype.is_float else []  # as its row takes it
            self.do(rewrites.stage_tile, stage.name, current.loads.index(load), *narrow)
            return
        distances = space.prefetch_distances(load, tile)
        if memory.is_listed(work, stage, load):
            ahead = self.decide("prefetch", stage, distances, memory.LISTED_DISTANCES)
        elif memory.is_streamed(work, stage, load, tile):  # all of a stage's streams keep pace
            is_fetched = parts > 1 and tile.rows[0].extent.is_constant  # fewer rows skip parts
            near = [0] if is_fetched else memory.prefetch_distances(work, stage, load, tile)
            ahead = self.decide("prefetch", stage, distances, near)
        else:
            ahead = self.decide(f"prefetch of {operand}", stage, distances, [0])
        if ahead:
            self.do(rewrites.prefetch, stage.name, load.buffer.name, ahead)

    def decode_scales(self, stage: Stage, tile: Tile) -> None:
        """In a sum of scaled sums, scales that are stored as integers may be decoded once too."""
        for number, load in enumerate(stage.loads):
            if memory.is_coded_scale(stage, load, tile):
                current = self.schedule[stage.name]
                legal = space.copies(self.work, load, current)
                likely = memory.decodings(self.work, stage, load)
                if self.decide(f"copy of operand {number}", stage, legal, likely):
                    self.do(rewrites.stage_tile, stage.name, current.loads.index(load))

    def prefetch_streams(self, stage: Stage) -> None:
        """Prefetch for a stage that has no register tile. All of its streams keep pace."""
        if not (streams := memory.plain_streams(self.work, stage)):
            return
        legal, likely = space.PREFETCH_DISTANCES, memory.PLAIN_DISTANCES
        if ahead := self.decide(f"prefetch in {stage.name}", stage, legal, likely):
            for name in dict.fromkeys(load.buffer.name for load in streams):
                self.do(rewrites.prefetch, stage.name, name, ahead)

    # Places

    def place(self, stage: Stage) -> None:
        tile = self.tiler.tiles.get(stage.name)
        if tile is None:
            axis = self.tiler.ranker.written_along.get(stage.name)
            is_vector = axis and self.wants_vectors(stage)
            tile = Tile(
                axis, {axis: registers.FEW_VECTORS * self.lanes} if axis and is_vector else {}
            )
        is_blocked = stage.name in self.cache_blocks
        options = self.schedule.options(stage)
        ranked = memory.places(self.schedule, stage, options, tile, self.work.sizes, is_blocked)
        is_open = stage.values and self.tiler.matters(stage)
        self.move(stage, self.choose_place(stage, ranked) if is_open else ranked[0], options)

    def wants_vectors(self, stage: Stage) -> bool:
        """Minor stages decide together, since one alone would gain too little to be seen."""
        if not self.work.is_minor(stage):
            return True
        if stage.reduced:
            return False
        likely = vectors.minor_vectors(self.work)
        return self.decisions.choose("vectors in minor stages", [False, True], likely)

    # Loops

    def shape(self, stage: CpuStage, tile: Tile) -> None:
        """Rewrite a stage's naive loops into those that its tile calls for."""
        name = stage.name
        if tile.is_as_read:
            self.do(rewrites.vectorise_as_read, name)
        elif tile.vector_axis:
            width = self.width(tile.vector_axis, tile)
            if width < self.lanes:
                tile = replace(tile, sizes={**tile.sizes, tile.vector_axis: width})
            self.vectorise(stage, tile, width)
        loops = Levels(self.tiler, self.schedule, self.cache_blocks).loops(name, tile)
        vectorised = self.schedule[name]
        for loop in sorted(loops, key=lambda loop: loop.step):
            if loop.step > vectorised.finest_step(loop.axis):
                self.do(split, name, loop.axis.name, loop.step)
        self.nest(name, [loop.name for loop in loops])
        for kind, rewrite in _MARKS.items():
            if marked := [loop.name for loop in loops if loop.kind is kind]:
                self.do(rewrite, name, *marked)

    def width(self, axis: Axis, tile: Tile) -> int:
        """A short axis may have narrower vectors, so that none has idle lanes."""
        legal = space.vector_widths(axis, tile, self.lanes)
        return self.decisions.choose(f"lanes along {axis}", legal) if legal[1:] else self.lanes

    def vectorise(self, stage: CpuStage, tile: Tile, width: int) -> None:
        assert tile.vector_axis
        self.do(rewrites.vectorise, stage.name, tile.vector_axis.name, width)
        match = tile.match or vectors.best_instruction(self.work, stage, tile.vector_axis)
        if match and (tile.match or match.row.depth == 1) and match.row.fits(width):
            how = match.row.name, match.over.name, int(match.swapped)
            rows = [axis.name for axis in tile.rows if match.row.height > 1]
            self.do(rewrites.use, stage.name, *how, *rows)
