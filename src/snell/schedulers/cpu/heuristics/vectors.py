"""Which axis a stage should vectorise, by the instructions that each of its steps would take."""

import math
from collections.abc import Sequence

from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import as_stores
from snell.compiler.kernel.layout import decodes
from snell.compiler.kernel.terms import Axis, Index, Load, Store
from snell.compiler.kernel.work import term_cost
from snell.compiler.roles import Role
from snell.schedulers.cpu import space
from snell.schedulers.cpu.access import is_lookup, is_one_vector, stride, varies
from snell.schedulers.cpu.heuristics.panels import panels_for
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.tiles import Match, Tile
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import Stage

# What a whole vector costs to read, where a plain load is 1. The small differences break ties.
WEIGHT_IN_PANELS = 0.9  # laid out once, at load time
ALREADY_IN_PANELS = 0.95
TEMPORARY_IN_PANELS = 1.1  # its writer has to follow
FROM_TILE = 1.25  # and so has another stage
EVERY_OTHER_LOAD = 3  # two loads and a shuffle
SAME_LINES = 0.5  # off a store of one lane at a time, if the lanes share their cache lines
HORIZONTAL_SUM = 8  # instructions to add up a vector's lanes, once for each result
DOT_STEP = 2  # instructions in plain code that each step of a dot product's depth is held against


def instructions(matches: Sequence[Match]) -> list[Match]:
    return sorted(matches, key=lambda match: match.row.cost / match.row.depth)


def best_instruction(work: CpuWorkload, stage: Stage, vector_axis: Axis) -> Match | None:
    return next(iter(instructions(space.instructions(work, stage, vector_axis))), None)


class VectorRanker:
    def __init__(self, work: CpuWorkload, relayout: bool) -> None:
        """With `relayout`, it supposes that operands will be laid out as they are wanted."""
        self.work, self.relayout, self.lanes = work, relayout, work.hardware.lanes
        self.written_along: dict[str, Axis | None] = {}  # the vector axis of each earlier tile

    def ranked(self, stage: Stage, sizes: Sizes) -> list[Axis | None]:
        axes = space.vector_axes(self.work, stage)
        return sorted(axes, key=lambda axis: self.cost(stage, axis, sizes))

    def cost(self, stage: Stage, axis: Axis | None, sizes: Sizes) -> float:
        """Instructions for each element."""
        accesses: list[Load | Store] = [*stage.loads, *as_stores(stage.values)]
        if axis is None:
            return stage.operations + len(accesses)
        tile = Tile(axis, match=best_instruction(self.work, stage, axis))
        cost = stage.operations + sum(self.access_cost(stage, x, tile) for x in accesses)
        cost += self.lanes * _chased(stage, axis)
        cost *= math.ceil(sizes[axis] / self.lanes) / sizes[axis]
        if tile.depth:
            cost /= tile.depth[1] / DOT_STEP
        if axis in stage.reduced:
            cost += HORIZONTAL_SUM / self.work.volume(stage.reduced)
        return cost

    def access_cost(self, stage: Stage, access: Load | Store, tile: Tile) -> float:
        if not varies(access, tile.vector_axis, self.lanes) or is_lookup(access):
            return 0
        buffer = access.buffer
        if buffer.role is Role.TILE:
            sources = [y.buffer for x in self.work.stages if x.name == buffer.name for y in x.loads]
            if tile.vector_axis in stage.axes and decodes(sources):
                return WEIGHT_IN_PANELS
            if self.written_along.get(buffer.name) in (tile.vector_axis, None):
                return FROM_TILE
        if isinstance(access, Store):
            scattered = self.lanes - SAME_LINES * _is_every_other(access, tile)
            return 1 if is_one_vector(access, tile, self.lanes) else scattered
        if self.relayout and panels_for(self.work, stage, access, tile):
            return TEMPORARY_IN_PANELS if buffer.role is Role.TEMPORARY else WEIGHT_IN_PANELS
        if buffer.role is not Role.TILE and is_one_vector(access, tile, self.lanes):
            return ALREADY_IN_PANELS if buffer.layout.is_split else 1
        cost = EVERY_OTHER_LOAD if _is_every_other(access, tile) else self.lanes
        return min(1 + cost / self.work.reuse(stage, access), cost)


def _is_every_other(access: Load | Store, tile: Tile) -> bool:
    """Whether the lanes take one of each pair of elements, as of a complex number's parts."""
    axis = tile.vector_axis
    return axis is not None and access.buffer.role is not Role.TILE and stride(access, axis) == 2


def _chased(stage: Stage, axis: Axis) -> float:
    """The work that each lane repeats for indices that come from gathers, as in a bisection."""
    indexed = [x for x in terms.walk(stage.values) if isinstance(x, Load | Index)]
    gathers = {x for x in indexed if any(axis in index.free for index in x.children)}
    total = 0.0
    for gather in gathers:
        if isinstance(gather, Load) and is_lookup(gather):
            continue
        chain = terms.walk(gather.children)
        if not gathers.isdisjoint(chain):
            total += sum(map(term_cost, chain))
    return total
