"""Works outward from the instruction: each stage's lanes and register tile, and the layouts that
these ask of its operands."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import as_stores
from snell.compiler.kernel.layout import RESIDENT, Layout, Role, decodes
from snell.compiler.kernel.terms import Axis, Index, Load, Loaded, Store, Term
from snell.ir.graph import Op
from snell.ir.symbolic import Size, Var, product
from snell.schedulers import stages
from snell.schedulers.hardware import Choose, Instruction
from snell.schedulers.rewrites import can_deepen, computes, factors
from snell.schedulers.stages import Stage
from snell.schedulers.workload import BLOCK, Workload, typical_size

MOST_ROWS = 8
IN_FLIGHT = 8  # independent accumulators that keep a multiply-add unit busy


def first(_: str, options: Sequence[Any]) -> Any:
    return options[0]


@dataclass(frozen=True)
class Match:
    """How a row of the instruction table computes a stage."""

    row: Instruction
    over: Axis
    swapped: bool
    offset: int  # added to the factor that becomes the row's first operand

    def __str__(self) -> str:
        return self.row.name


@dataclass(frozen=True)
class Tile:
    lane: Axis | None
    sizes: Mapping[Axis, int]  # elements along each axis that is unrolled or has the lanes
    rows: tuple[Axis, ...] = ()  # axes along which the vector operand stays the same
    match: Match | None = None

    @property
    def depth(self) -> tuple[Axis, int] | None:
        deep = self.match and self.match.row.depth > 1
        return (self.match.over, self.match.row.depth) if self.match and deep else None


def varies(term: Term, axis: Axis | None, count: int) -> bool:
    """Whether it changes within a run of so many steps of an axis, as `x[i // count]` doesn't."""
    step = Axis("step", count)
    return bool(axis and step in terms.substitute(term, {axis: axis.expr * count + step.expr}).free)


def is_dense(access: Load | Store, layout: Layout, steps: Sequence[tuple[Axis, int]]) -> bool:
    """Whether so many steps along these axes, the last running fastest, are side by side."""
    inner = {axis: Var(f"inner {axis}", 0, count - 1) for axis, count in steps}
    values: dict[Var, Size] = {a: a.expr * count + inner[a].expr for a, count in steps}
    if any(varies(x.value, *y) for x in terms.leaves(access) if type(x) is Loaded for y in steps):
        return False
    offset, _ = layout.locate(access.buffer.shape, [at.substitute(values) for at in access.index])
    wanted = [math.prod(count for _, count in steps[n + 1 :]) for n in range(len(steps))]
    return [offset.stride(var) for var in inner.values()] == wanted


def stride(load: Load, axis: Axis) -> int:
    """The elements that the first step along an axis passes, at most."""
    offset, _ = load.buffer.layout.locate(load.buffer.shape, load.index)
    return (offset.substitute({axis: 1}) - offset.substitute({axis: 0})).hi


class Tiler:
    """With `relayout`, it supposes that operands will be laid out as it asks."""

    def __init__(self, work: Workload, choose: Choose = first, relayout: bool = False) -> None:
        self.work, self.choose, self.relayout = work, choose, relayout
        self.hardware, self.lanes = work.hardware, work.hardware.lanes
        self.tiles: dict[str, Tile] = {}  # of the stages that need one; the rest take what is left
        self.anchors: list[Stage] = []  # whose tiles are their own choice
        self.natural: dict[str, Axis | None] = {}  # each stage's lanes, if it has room enough
        read_by = stages.readers(work.stages)
        for stage in work.stages:
            tiled = (x for x in work.stages if x.name in self.tiles and not x.over)
            feeds = [x for x in tiled if read_by[x.name] == [stage] and {*x.axes} == {*stage.span}]
            if stage.over:
                self.tiles[stage.name], lane = self.block(stage), None
            elif feeds and not (stage.name == stages.ROOT and work.kernel.ordered):
                # Its steps are those of a stage that it reads, so they share registers.
                tile = self.tiles[max(feeds, key=work.compute).name]
                if not all(self.dense(x, Tile(tile.lane, {})) for x in as_stores(stage.values)):
                    lane = self.rank_lanes(stage, work.sizes)[0]  # so that it writes whole lines
                    tile = Tile(lane, {lane: self.hardware.panel}) if lane else tile
                sizes = {axis: n for axis, n in tile.sizes.items() if axis in stage.span}
                lane = tile.lane if tile.lane in sizes else None
                self.tiles[stage.name] = Tile(lane, sizes, tile.rows)
            else:
                lane, *_ = ranked = self.rank_lanes(stage, work.sizes)
                if stage.reduced and not work.is_minor(stage):
                    lane = self.decide(stage, "lanes", ranked)
                    if lane is not None and (lane in stage.axes or self.reuse_axes(stage)):
                        self.tiles[stage.name] = self.register_tile(stage, lane)
                        self.anchors.append(stage)
            self.natural[stage.name] = lane if lane in stage.axes else None

    def decide(self, stage: Stage, what: str, options: Sequence[Any]) -> Any:
        """Stages with the same loops, such as two matmuls of one input, decide together."""
        return self.choose(f"{what} of {' '.join(map(str, stage.span))}", options)

    def block(self, stage: Stage) -> Tile:
        """What a pass takes at once: whole register tiles, and all that shares their work."""
        inside = [x for x in self.work.stages if set(stage.over) & set(x.span) and x.values]
        tiles, sizes = [self.tiles[x.name] for x in inside if x.name in self.tiles], {}
        tiles = [x for x in tiles if x.rows] or tiles
        for axis in stage.span:
            unit = max((x.sizes.get(axis, 1) for x in tiles), default=1)
            if axis == stage.over[-1]:
                wanted = self.decide(stage, "steps in a block", (BLOCK, 64, 256, 32, 512, 1024))
            elif any(axis not in x.span and x.walked for x in inside):
                wanted = self.work.sizes[axis] + unit // 2
            else:
                most = max(self.work.per_task, 8)
                rows = sorted((64, 32, 16, 8, 128, 256, 1), key=lambda n: n > most)
                wanted = self.decide(stage, "rows in a block", rows) if unit > 1 else 1
            sizes[axis] = max(min(round(wanted / unit), math.ceil(axis.extent.hi / unit)), 1) * unit
        return Tile(None, sizes)

    def reuse(self, stage: Stage, access: Load) -> int:
        """What changes from one block of a pass to the next serves only that block's rows."""
        rows = self.work.volume(set(stage.axes) - access.free)
        return min(rows, 64) if access.free & self.work.blocked else rows

    def reuse_axes(self, stage: Stage, lane: Axis | None = None) -> list[Axis]:
        """Axes along which some operand of the reduction stays the same, longest first."""
        operands = [x for x in stage.loads if x.free & {*stage.reduced} and lane in {*x.free, None}]
        axes = (axis for axis in stage.axes if any(axis not in x.free for x in operands))
        return sorted(axes, key=lambda axis: -self.work.sizes[axis])

    def rank_lanes(self, stage: Stage, sizes: Mapping[Axis, int]) -> list[Axis | None]:
        """The axes that could have the lanes, cheapest first. None is scalar code."""
        accesses: list[Load | Store] = [*stage.loads, *as_stores(stage.values)]
        costs: dict[Axis | None, float] = {None: stage.operations + len(accesses)}
        for axis in reversed(stage.span):
            if stage.name != stages.ROOT or axis not in self.work.kernel.ordered:
                match = self.match(stage, axis, first)
                tile = Tile(axis, {}, match=match)
                cost = stage.operations + sum(self.access_cost(stage, x, tile) for x in accesses)
                cost += self.lanes * _chased(stage, axis)
                cost *= math.ceil(sizes[axis] / self.lanes) / sizes[axis]
                cost /= match.row.depth / 2 if match and tile.depth else 1
                costs[axis] = cost + (axis in stage.reduced) * 8 / self.work.volume(stage.reduced)
        return sorted(costs, key=costs.__getitem__)

    def access_cost(self, stage: Stage, access: Load | Store, tile: Tile) -> float:
        if not varies(access, tile.lane, self.lanes) or terms.is_lookup(access):
            return 0
        name, is_tile = access.buffer.name, access.buffer.role is Role.TILE
        reads = [y.buffer for x in self.work.stages if x.name == name for y in x.loads]
        if is_tile and tile.lane in stage.axes and decodes(reads):
            return 0.9  # as the weight itself would
        if is_tile and self.natural.get(name) in (tile.lane, None):
            return 1.25
        if isinstance(access, Store):
            return 1 if self.dense(access, tile) else self.lanes
        if self.relayout and stage.reduced and self.layout_for(stage, access, tile):
            return 1.1 if access.buffer.role is Role.TEMPORARY else 0.9
        if access.buffer.role is not Role.TILE and self.dense(access, tile):
            return 0.95 if access.buffer.layout.is_split else 1
        return min(1 + self.lanes / self.reuse(stage, access), self.lanes)  # if copied to a tile

    def dense(self, access: Load | Store, tile: Tile, layout: Layout | None = None) -> bool:
        steps = [x for x in ((tile.lane, self.lanes), tile.depth) if x and x[0] in access.free]
        return is_dense(access, layout or access.buffer.layout, [(a, n) for a, n in steps if a])

    def match(self, stage: Stage, lane: Axis, choose: Choose) -> Match | None:
        """An instruction that is exact for this stage's operands, offset if it has to be."""
        found, pair = [], factors(stage.values[0])
        for row in self.hardware.instructions if pair else ():
            over = stage.reduced[-1]
            fits = can_deepen(self.work.kernel, over, row.depth)
            if row.lanes != self.lanes or (row.depth > 1 and not (fits and lane in stage.axes)):
                continue
            # The operand that has the lanes goes first: what is done to it is shared by all rows.
            for swapped in sorted((False, True), key=lambda side: lane not in pair[side].free):
                a, b = pair[swapped], pair[not swapped]
                unsigned = row.operands[0].kind == "uint" and lane not in b.free
                offset = max(-a.range[0], 0) if unsigned and a.dtype == row.result else 0
                if computes(
                    row, stage.values[0], (terms.binary(Op.ADD, a, offset) if offset else a, b)
                ):
                    found.append(Match(row, over, swapped, offset))
                    break
        found.sort(key=lambda match: match.row.cost / match.row.depth)
        best: Match | None = choose("instruction", found) if found else None
        return best

    def register_tile(self, stage: Stage, lane: Axis) -> Tile:
        match = self.match(stage, lane, lambda what, options: self.decide(stage, what, options))
        sizes, panel = self.work.sizes, self.hardware.panel
        if lane in stage.axes:
            across, unit, rows = lane, self.lanes, self.reuse_axes(stage, lane)[:1]
        else:  # each output has a whole vector of partial sums
            (across, *rows), unit = self.reuse_axes(stage)[:2], 1
        height = sizes[rows[0]] if rows else 1
        spare = 1 + (match.row.temporaries if match else 2)
        # A lone row of dots can't hide a spill of the outer sums, or of bytes half unpacked.
        each = 3 if height == 1 and match and match.row.depth > 1 else 1
        registers = self.hardware.registers // max(stage.values[0].dtype.itemsize // 4, 1)

        def merit(shape: tuple[int, int]) -> float:
            r, v = shape
            used = height / math.ceil(height / r)
            used *= sizes[across] / math.ceil(sizes[across] / v / unit)
            return used / (r * v) * min(r * v / IN_FLIGHT, 1) * math.pow(r * v / (r + 2 * v), 0.25)

        shapes = [
            (r, v)
            for r, v in itertools.product(range(1, min(height, MOST_ROWS) + 1), (1, 2, 3, 4, 6, 8))
            if r * v * each + min(r, v) * (each == 1) + spare <= registers or r * v == 1
            if unit == 1 or v * unit % panel == 0 or panel % (v * unit) == 0
            if (v - 1) * unit < sizes[across]
        ]
        r, v = self.decide(stage, "tile", sorted(shapes, key=merit, reverse=True))
        extents = {lane: self.lanes, across: v * unit} | dict.fromkeys(rows, r)
        return Tile(lane, extents, tuple(rows), match)

    def layout_for(self, stage: Stage, load: Load, tile: Tile) -> Layout | None:
        """Panels in which the stage reads `load` as one stream, if it is ours to lay out."""
        buffer, followed = load.buffer, self.work.inherited[stage.name]
        axes = tile.lane, *(tile.depth or ())[:1]
        places = [[dim for dim, at in enumerate(load.index) if x in at.leaves] for x in axes]
        is_read_again = self.work.volume(stage.span) > 2 * typical_size(product(buffer.shape))
        is_ours = buffer.role in RESIDENT or (buffer.role is Role.TEMPORARY and is_read_again)
        if not is_ours or tile.lane not in stage.axes or load.free.isdisjoint(stage.reduced):
            return None
        if any(len(dims) != 1 for dims in places) or places[1:] == places[:1]:
            return None
        lane, depth = places[0][0], (places[1][0], tile.depth[1]) if tile.depth else None

        def rank(dim: int) -> tuple[int, list[bool]]:
            # A dim whose index is loaded comes first, unless the sum walks it.
            leaves = terms.index_value(at := load.index[dim]).free & {*at.leaves, *stage.reduced}
            group = 1 if dim == lane else 0 if leaves <= followed else 3 if [dim] in places else 2
            return group, [axis in leaves for axis in reversed(stage.reduced)]

        order = sorted(range(len(load.index)), key=rank)
        width = min(self.hardware.panel, math.ceil(buffer.shape[lane].hi / self.lanes) * self.lanes)
        packs = bool(depth) and buffer.dtype.is_field and buffer.role is Role.WEIGHT
        layout = Layout.panels(order, lane, width, depth, buffer.dtype.bits * packs)
        return layout if self.dense(load, tile, layout) else None


def _chased(stage: Stage, lane: Axis) -> float:
    """The work that each lane repeats for indices that come from gathers, as in a bisection."""
    everything = terms.walk(stage.values)
    indexed = (x for x in everything if isinstance(x, Load | Index))
    gathers = {x for x in indexed if any(lane in index.free for index in x.children)}
    slow = (x for x in gathers if isinstance(x, Index) or not terms.is_lookup(x))
    chains = (terms.walk(x.children) for x in slow)
    return sum(sum(map(stages.cost, chain)) for chain in chains if not gathers.isdisjoint(chain))
