"""Which axis a stage should vectorise, by the instructions that each of its steps would take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from snell.compiler.estimates import typical_size
from snell.compiler.kernel.kernel import as_stores
from snell.compiler.kernel.layout import decodes
from snell.compiler.kernel.terms import Axis, Load, Store
from snell.compiler.roles import Role
from snell.ir.symbolic import product
from snell.schedulers.cpu import space
from snell.schedulers.cpu.access import (
    is_dense,
    is_lookup,
    is_one_vector,
    is_window,
    stride,
    unclamped,
    varies,
)
from snell.schedulers.cpu.heuristics.panels import panels_for
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.tiles import Match, Tile
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import ROOT, Stage, remembered

# What a whole vector costs to read, where a plain load is 1. The small differences break ties.
WEIGHT_IN_PANELS = 0.9  # laid out once, at load time
ALREADY_IN_PANELS = 0.95
TEMPORARY_IN_PANELS = 1.1  # its writer has to follow
FROM_TILE = 1.25  # and so has another stage
EVERY_OTHER_LOAD = 3  # two loads and a shuffle
SAME_LINES = 0.5  # off a store of one lane at a time, if the lanes share their cache lines
HORIZONTAL_SUM = 8  # instructions to add up a vector's lanes, once for each result
LIGHT_BODY = 8  # operations in a stage whose time goes to moving its elements
HEAVY_BODY = 16  # and in one whose time goes to arithmetic
LINE_OF_RESULTS = 16  # that a transposing stage stores side by side, to fill a cache line
MOST_SQUARES = 9  # that one trip of a copy transposes. More would take long to compile
SHARE_OF_MANY = 1 / 10  # of a kernel's vector work, which as scalar code would take about as long
MANY_STAGES = 4  # that are minor, and together may take longer than they are estimated to
TRANSPOSING = 1.02  # times a sum's cost, with its results transposed
LIKELY_AXES = 2  # for the vectors of a stage that has no register tile
DOT_STEP = 2  # instructions in plain code that each step of a dot product's depth is held against


def instructions(matches: Sequence[Match]) -> list[Match]:
    """How fast a matrix instruction is differs widely from CPU to CPU, so it has to win a trial."""
    ranked = sorted(matches, key=lambda match: match.row.cost / match.row.products)
    first = [x for x in ranked if x.row.height == 1][:1]
    return [*first, *(x for x in ranked if x not in first)]


def best_instruction(work: CpuWorkload, stage: Stage, vector_axis: Axis) -> Match | None:
    return next(iter(instructions(space.instructions(work, stage, vector_axis))), None)


def multiplies_a_weight(work: CpuWorkload, stage: Stage) -> bool:
    """Whether it is a product with a matrix of weights. However small it is, it needs a register
    tile, or it would read those a lane at a time."""
    weights = (x.free for x in stage.loads if x.buffer.role is Role.WEIGHT)
    columns = (axis for axes in weights if axes > set(stage.reduced) for axis in axes)
    return any(best_instruction(work, stage, axis) for axis in columns if axis in stage.axes)


@remembered
def minor_vectors(work: CpuWorkload) -> list[bool]:
    """Whether minor stages should compute several steps at once. Many can add up to much."""
    small = [x for x in work.stages if not x.reduced and work.is_minor(x)]
    adds_up = sum(map(work.compute, small)) >= SHARE_OF_MANY * sum(map(work.compute, work.stages))
    return [adds_up, not adds_up] if len(small) >= MANY_STAGES else [adds_up]


def transposed_axis(stage: Stage, vector_axis: Axis, sizes: Sizes, lanes: int) -> Axis | None:
    """One along which an operand lies side by side, if its lanes don't. Only a stage that does
    little else gains enough from that to pay for the code."""
    found = (_lies_along(stage, load, vector_axis, sizes, lanes) for load in stage.loads)
    return next((axis for axis in found if axis), None)


def _lies_along(
    stage: Stage, load: Load, vector_axis: Axis, sizes: Sizes, lanes: int
) -> Axis | None:
    if not _can_turn(stage, load, vector_axis, sizes, lanes):
        return None
    others = (axis for axis in stage.axes if axis in load.free and sizes[axis] >= lanes)
    inside = replace(load, index=tuple(map(unclamped, load.index)))
    return next((axis for axis in others if is_one_vector(inside, Tile(axis), lanes)), None)


def turned_squares(stage: Stage, vector_axis: Axis, sizes: Sizes, lanes: int) -> Sizes:
    """The steps of a copy's other axes that make whole squares with its lanes, if there are any.
    Short axes, such as a window's, lie in one run with the long axis before them."""
    if len(stage.loads) != 1:
        return {}
    (load,), run = stage.loads, list[tuple[Axis, int]]()
    if not _can_turn(stage, load, vector_axis, sizes, lanes):
        return {}
    for axis in sorted(load.free - {vector_axis}, key=lambda axis: (stride(load, axis), axis)):
        run.insert(0, (axis, min(sizes[axis], lanes)))
        if sizes[axis] >= lanes:
            is_small = math.prod(steps for _, steps in run) <= MOST_SQUARES * lanes
            return dict(run) if is_small and is_dense(load, load.buffer.layout, tuple(run)) else {}
    return {}


def squares_of_results(sides: Sequence[Axis]) -> list[bool]:
    """Whole squares always gain. Those at the end of an axis are read a lane at a time, and if its
    length is a dim, that may be all of them."""
    is_fixed = all(axis.extent.is_constant for axis in sides)
    return [is_fixed, not is_fixed]


def _can_turn(stage: Stage, load: Load, vector_axis: Axis, sizes: Sizes, lanes: int) -> bool:
    if stage.reduced or stage.operations > LIGHT_BODY or sizes[vector_axis] < lanes:
        return False
    is_plain = not (load.children or load.dtype.is_field or load.buffer.role is Role.TILE)
    return is_plain and not is_one_vector(load, Tile(vector_axis), lanes)


class VectorRanker:
    def __init__(self, work: CpuWorkload, relayout: bool) -> None:
        """With `relayout`, it supposes that operands will be laid out as they are wanted."""
        self.work, self.relayout, self.lanes = work, relayout, work.hardware.lanes
        self.written_along: dict[str, Axis | None] = {}  # the vector axis of each earlier tile

    def ranked(self, stage: Stage, sizes: Sizes) -> list[Axis | None]:
        axes = space.vector_axes(self.work, stage)
        return sorted(axes, key=lambda axis: self.cost(stage, axis, sizes))

    def as_stored(self, stage: Stage, ranked: Sequence[Axis | None]) -> list[Axis | None]:
        """If an axis along which a reduction's results are stored is about as good as the best, it
        comes first. Any other would have them transposed."""
        stores, sizes = as_stores(self.work.stages[-1].values), self.work.sizes
        enough = self.cost(stage, ranked[0], sizes) * TRANSPOSING
        for axis in (x for x in ranked if x in stage.axes and x in stores[0].free):
            is_stored = is_one_vector(stores[0], Tile(axis), self.lanes)
            if is_stored and ranked[0] in stage.axes and self.cost(stage, axis, sizes) < enough:
                return [axis, *ranked]
        return list(ranked)

    def cost(self, stage: Stage, axis: Axis | None, sizes: Sizes) -> float:
        """Instructions for each element."""
        accesses: list[Load | Store] = [*stage.loads, *as_stores(stage.values)]
        if axis is None:
            return stage.operations + len(accesses)
        tile = Tile(axis, match=best_instruction(self.work, stage, axis))
        if self.scatters_in_order(stage, tile):
            return math.inf
        costs = {x: self.access_cost(stage, x, tile, sizes) for x in accesses}
        cost = stage.operations + sum(costs.values()) - _merged_weights(stage, costs)
        cost *= math.ceil(sizes[axis] / self.lanes) / sizes[axis]
        if tile.depth:
            cost /= tile.depth[1] / DOT_STEP
        if axis in stage.reduced:
            cost += HORIZONTAL_SUM / self.work.volume(stage.reduced)
        return cost

    def scatters_in_order(self, stage: Stage, tile: Tile) -> bool:
        """Whether each lane of a scan or a scatter would read and write a row of its own, an
        element at a time. Scalar code does that as fast, with fewer rows in the cache at once."""
        kernel = self.work.kernel
        if stage.name != ROOT or not kernel.ordered or stage.operations > HEAVY_BODY:
            return False
        operands = (x for x in stage.loads if x.buffer not in kernel.writes)
        moving: list[Load | Store] = [x for x in operands if x.free == {*stage.axes}]
        moving.append(kernel.stores[0])
        return not any(is_one_vector(x, tile, self.lanes) for x in moving)

    def turning_cost(self, stage: Stage, load: Load, tile: Tile) -> float:
        """For each read of a window's operand, if its writer has to store a lane at a time."""
        if not is_window(load, stage.span) or is_one_vector(load, tile, self.lanes):
            return 0
        elements = typical_size(product(load.buffer.shape))
        return self.lanes * elements / self.work.volume(stage.span)

    def access_cost(self, stage: Stage, access: Load | Store, tile: Tile, sizes: Sizes) -> float:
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
            if buffer.role is not Role.TEMPORARY:
                return WEIGHT_IN_PANELS
            return TEMPORARY_IN_PANELS + self.turning_cost(stage, access, tile)
        if buffer.role is not Role.TILE and is_one_vector(access, tile, self.lanes):
            return ALREADY_IN_PANELS if buffer.layout.is_split else 1
        cost = EVERY_OTHER_LOAD if _is_every_other(access, tile) else self.lanes
        axis = tile.vector_axis
        if axis and _lies_along(stage, access, axis, sizes, self.lanes):
            cost = min(cost, self.lanes.bit_length())  # a load, and a shuffle for each halving
        return min(1 + cost / self.work.reuse(stage, access), cost)


def _merged_weights(stage: Stage, costs: Mapping[Load | Store, float]) -> float:
    """What is saved where weights in panels are decoded together, into one operand."""
    weights = [x for x in stage.loads if costs[x] in (WEIGHT_IN_PANELS, ALREADY_IN_PANELS)]
    is_coded = stage.reduced and weights and decodes([x.buffer for x in weights])
    return WEIGHT_IN_PANELS * (len(weights) - len({x.free for x in weights})) if is_coded else 0


def paired_axis(stage: Stage, tile: Tile) -> Axis | None:
    """One of two steps, whose results lie between each other's lanes."""
    for store in (x for x in as_stores(stage.values) if _is_every_other(x, tile)):
        for axis in stage.axes:
            if axis.extent == 2 and stride(store, axis) == 1:
                return axis
    return None


def _is_every_other(access: Load | Store, tile: Tile) -> bool:
    """Whether the lanes take one of each pair of elements, as of a complex number's parts."""
    axis = tile.vector_axis
    return axis is not None and access.buffer.role is not Role.TILE and stride(access, axis) == 2
