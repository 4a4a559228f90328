"""Works outward from the instruction: each stage's vector axis, and its register tile."""

import math
from collections.abc import Iterable
from typing import TypeVar

from snell.compiler.decisions import Decisions, FirstOptions
from snell.compiler.kernel.kernel import as_stores
from snell.compiler.kernel.terms import Axis
from snell.schedulers.cpu import space
from snell.schedulers.cpu.access import is_one_vector
from snell.schedulers.cpu.heuristics import memory, registers, vectors
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.tiles import Frame, Match, Tile
from snell.schedulers.recipe import decision
from snell.schedulers.stages import ROOT, Stage, remembered

T = TypeVar("T")

Shapes = list[tuple[int, int]]


@remembered
def _shapes(frame: Frame, panel: int, loads_first: bool) -> tuple[Shapes, Shapes]:
    """Of a register tile: the legal ones, and the likely."""
    legal = space.register_tiles(frame)
    return legal, registers.tiles(legal, frame, panel, loads_first)


class Tiler:
    """With `relayout`, it supposes that operands will be laid out as it would like."""

    def __init__(
        self, work: CpuWorkload, decisions: Decisions | None = None, relayout: bool = False
    ) -> None:
        self.work, self.hardware = work, work.hardware
        self.decisions = decisions or FirstOptions()
        self.ranker = vectors.VectorRanker(work, relayout)
        self.tiles: dict[str, Tile] = {}  # of the stages that need one; the rest take what is left
        self.anchors: list[Stage] = []  # the heavy reductions, whose tiles are their own choice
        self.followers: list[Stage] = []  # that take the results of those from their registers
        self.transposed: set[str] = set()  # those of them whose readers take squares of their tiles
        for stage in work.stages:
            vector_axis = self.tile(stage)
            self.ranker.written_along[stage.name] = (
                vector_axis if vector_axis in stage.axes else None
            )

    def decide(self, what: str, stage: Stage, legal: Iterable[T], likely: Iterable[T]) -> T:
        return self.decisions.choose(decision(what, stage), legal, likely)

    def is_anchor(self, stage: Stage) -> bool:
        """By its name, since a schedule's stages aren't those of the workload."""
        return any(stage.name == anchor.name for anchor in self.anchors)

    def matters(self, stage: Stage) -> bool:
        """Whether it does enough for its own decisions to be worth trials. A copy of an operand
        does, since its time isn't in its arithmetic."""
        return stage.name not in self.work.readers or not self.work.is_minor(stage)

    def tile(self, stage: Stage) -> Axis | None:
        """Give a stage a tile if it needs one, and return its vector axis."""
        work = self.work
        if stage.over:
            self.tiles[stage.name] = self.chunk(stage)
            return None
        if work.is_rare(stage):
            return None
        if followed := self.followed(stage):
            self.tiles[stage.name] = followed
            self.followers.append(stage)
            return followed.vector_axis
        ranked = self.ranker.ranked(stage, work.sizes)
        if not stage.reduced:
            return ranked[0]
        if work.is_minor(stage) and not vectors.multiplies_a_weight(work, stage):
            return ranked[0]
        if not isinstance(self.decisions, FirstOptions):  # else layouts are still to be settled
            ranked = self.ranker.as_stored(stage, ranked)
        axis = self.decide("vector axis", stage, space.vector_axes(work, stage), ranked)
        if axis and (axis in stage.axes or work.reuse_axes(stage)):
            self.tiles[stage.name] = self.register_tile(stage, axis)
            self.anchors.append(stage)
        return axis

    def followed(self, stage: Stage) -> Tile | None:
        """A stage whose steps are those of one that it reads can take them from its registers."""
        work = self.work
        tiled = [x for x in work.stages if x.name in self.tiles and not x.over]
        feeders = [
            x for x in tiled if work.readers[x.name] == [stage] and {*x.axes} == {*stage.span}
        ]
        if not feeders or (stage.name == ROOT and work.kernel.ordered):
            return None
        feeder = max(feeders, key=work.compute)
        tile = self.tiles[feeder.name]
        plain, lanes = Tile(tile.vector_axis), self.hardware.lanes
        if not all(is_one_vector(store, plain, lanes) for store in as_stores(stage.values)):
            own = self.ranker.ranked(stage, work.sizes)[0]  # so that it writes whole lines
            tile = self.across(stage, feeder, own) if own else tile
        sizes = {axis: size for axis, size in tile.sizes.items() if axis in stage.span}
        return Tile(tile.vector_axis if tile.vector_axis in sizes else None, sizes, tile.rows)

    def across(self, stage: Stage, feeder: Stage, axis: Axis) -> Tile:
        """For a stage whose vectors go along another axis than its feeder's. Either the feeder
        stores a lane at a time, or squares of its results are transposed in registers."""
        theirs, lanes = self.tiles[feeder.name].vector_axis, self.hardware.lanes
        if theirs and self.is_anchor(feeder) and space.has_squares(feeder, axis, theirs, lanes):
            likely = vectors.squares_of_results([axis, theirs])
            if self.decide(f"squares in {stage.name}", stage, [False, True], likely):
                self.transposed.add(feeder.name)
                return Tile(axis, {axis: max(lanes, vectors.LINE_OF_RESULTS), theirs: lanes})
        return Tile(axis, {axis: self.hardware.panel})

    def register_tile(self, stage: Stage, vector_axis: Axis) -> Tile:
        work, lanes = self.work, self.hardware.lanes
        legal = space.instructions(work, stage, vector_axis)
        match = (
            self.decide("instruction", stage, legal, vectors.instructions(legal)) if legal else None
        )
        if vector_axis in stage.axes:
            across, column = vector_axis, lanes
            sharing = registers.row_axes(work, stage, vector_axis)
        else:  # each result has a whole vector of partial sums
            across, *sharing = work.reuse_axes(stage)
            column = 1
        height, axes = match.row.height if match else 1, space.row_axes(stage, across)
        if match and height > 1:
            axes = [*space.matrix_axes(stage, vector_axis, match.swapped)]
        row_axis = self.decide("row axis", stage, axes, sharing or [None])
        row_axes = [row_axis] if row_axis else []
        is_brief = registers.is_brief(work, stage, match)
        frame = Frame(
            math.ceil(work.volume(row_axes) / height),
            work.sizes[across],
            column,
            self.accumulators(stage, match),
            match,
            is_brief,
            memory.stream_width(work, stage, Tile(vector_axis, match=match), is_brief),
        )
        shapes = _shapes(frame, self.hardware.panel, self.hardware.loads_first)
        rows, columns = self.decide("tile", stage, *shapes)
        sizes = {vector_axis: lanes, across: columns * column}
        sizes |= dict.fromkeys(row_axes, rows * height)
        return Tile(vector_axis, sizes, tuple(row_axes), match)

    def accumulators(self, stage: Stage, match: Match | None) -> int:
        """The most that there are registers for."""
        if match and match.row.accumulators:
            return match.row.accumulators
        words = max(stage.values[0].dtype.itemsize // 4, 1)  # registers in one row of one
        temporaries = match.row.temporaries if match else registers.PLAIN_TEMPORARIES
        free = self.hardware.registers // words - temporaries - 1  # one holds an operand
        return free // (match.row.height if match else 1)

    def chunk(self, stage: Stage) -> Tile:
        """What a pass takes at once: whole register tiles, and all that shares their work."""
        inside = [x for x in self.work.stages if x.values and set(stage.over) & set(x.span)]
        tiles = [self.tiles[x.name] for x in inside if x.name in self.tiles]
        tiles = [tile for tile in tiles if tile.rows] or tiles
        sizes = {}
        for axis in stage.span:
            unit = max((tile.sizes.get(axis, 1) for tile in tiles), default=1)
            if axis == stage.over[-1]:
                steps = registers.CHUNK_STEPS if tiles else registers.ROW_CHUNK_STEPS
                wanted = self.decide("steps in a chunk", stage, space.CHUNK_STEPS, steps)
            elif any(x.walked and axis not in x.span for x in inside):  # or that sum would repeat
                wanted = self.work.sizes[axis] + unit // 2
            elif unit > 1:
                likely = registers.chunk_rows(self.work)
                wanted = self.decide("rows in a chunk", stage, space.CHUNK_ROWS, likely)
            else:
                wanted = 1
            count = min(round(wanted / unit), math.ceil(axis.extent.hi / unit))
            sizes[axis] = max(count, 1) * unit
        return Tile(None, sizes)
