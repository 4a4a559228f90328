"""Turns decisions into a schedule, by rewrites from the naive loop nest.

The decisions are the search space. Each lists its options best first, so taking the first of each
gives the first candidate.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snell.compiler.kernel import masks
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Role
from snell.compiler.kernel.terms import Axis, Load, digest, is_lookup
from snell.schedulers import rewrites
from snell.schedulers.cpu.tiling import Tile, Tiler, first, stride, varies
from snell.schedulers.hardware import Hardware
from snell.schedulers.schedule import Placement, Schedule, Step, finest_step
from snell.schedulers.stages import LONGEST_SUM, ROOT, RUN, Kind, Loop, Stage
from snell.schedulers.workload import LARGEST_TILE, workload

SMALLEST_TASK = 4000  # cycles: less than this isn't worth handing to another thread
PREFETCH_DISTANCES = 1024, 0, 512, 2048, 4096  # bytes
TALL = 1024  # rows
LONGEST_MASKED = 1 << 17  # steps of a sum that isn't cut into runs, where a mask ends most early
_MARKS = {"unroll": Kind.UNROLLED, "split_reduction": Kind.PARTIAL, "parallelise": Kind.PARALLEL}


@dataclass(frozen=True)
class Candidate:
    schedules: tuple[Schedule, ...]  # of one kernel, or of each kernel in a plan
    choices: Mapping[str, str]  # the option taken at each decision
    space: Mapping[str, Sequence[str]]  # and all those that were open
    steps: tuple[Step, ...] | None = None  # if it is one kernel's

    @property
    def schedule(self) -> Schedule:
        return self.schedules[0]

    @cached_property
    def label(self) -> str:
        return digest(str([x.label for x in self.schedules]))[:16]


def propose(
    kernel: Kernel,
    hardware: Hardware,
    wishes: Mapping[str, str] = {},
    otherwise: Callable[[list[str]], str] = operator.itemgetter(0),
) -> Candidate:
    """The schedule that takes each wished-for option where it is open, and else the first."""
    choices: dict[str, str] = {}
    space: dict[str, list[str]] = {}

    def choose(name: str, options: Sequence[Any]) -> Any:
        labels = {str(option): option for option in options}
        space[name] = list(labels)
        wish = choices.get(name, wishes.get(name))
        choices[name] = wish if wish in labels else otherwise(space[name])
        return labels[choices[name]]

    work, own = workload(kernel, hardware), hardware.scheduler
    schedule = own.schedule(work, choose) if own else _Recipe(Tiler(work, choose)).build()
    steps = None if own else schedule.steps  # only the core's rewrites are replayed from a record
    taken = {name: option for name, option in choices.items() if len(space[name]) > 1}
    return Candidate((schedule,), taken, {name: space[name] for name in taken}, steps)


class _Recipe:
    def __init__(self, tiler: Tiler) -> None:
        self.tiler, self.work, self.hardware = tiler, tiler.work, tiler.hardware
        self.schedule = Schedule(self.work.kernel, self.hardware, self.work.stages)
        self.stretches: dict[str, int] = {}  # steps that a stage takes in each of its tiles in turn

    def do(self, *step: str | int) -> None:
        self.schedule = rewrites.advance(self.schedule, step)

    def build(self) -> Schedule:
        for stage in self.tiler.anchors:
            self.prepare(stage, self.tiler.tiles[stage.name])
        for name in reversed([stage.name for stage in self.schedule.stages]):
            sizes = self.work.sizes if name == ROOT else self.place(self.schedule[name])
            stage = self.schedule[name]
            if not stage.over:
                self.shape(stage, self.tiler.tiles.get(name) or self.plain_tile(stage, sizes))
            elif (steps := self.tiler.tiles[name].sizes[stage.over[-1]]) > 1:
                self.do("block", name, stage.over[-1].name, steps)
        self.schedule.verify()
        return self.schedule

    def prepare(self, stage: Stage, tile: Tile) -> None:
        """Bring a stage's operands into the form that its instruction wants."""
        if tile.match and tile.match.offset:
            self.do("offset", stage.name, int(tile.match.swapped), tile.match.offset)
        if steps := self.tiler.decide(stage, "stretch", self.stretch_options(stage, tile)):
            self.stretches[stage.name] = steps
        for number, load in enumerate(stage.loads):
            if load.buffer.role is Role.TILE or is_lookup(load):
                continue
            current = self.schedule[stage.name].loads  # without it, if its index has been copied
            copies = self.copy_options(stage, load, tile) if load in current else (False,)
            if self.tiler.decide(stage, f"copy of operand {number}", copies):
                self.do("stage_tile", stage.name, current.index(load))
                continue
            is_large = self.work.traffic(load) > SMALLEST_TASK
            streams = is_large and self.tiler.reuse(stage, load) <= 16 and tile.lane in load.free
            # Several panels read side by side already keep the memory busy.
            busy = tile.lane is not None and tile.sizes[tile.lane] >= 3 * self.hardware.panel
            distances = sorted(PREFETCH_DISTANCES) if busy else PREFETCH_DISTANCES
            if streams and (ahead := self.tiler.decide(stage, "prefetch", distances)):
                self.do("prefetch", stage.name, load.buffer.name, ahead)

    def stretch_options(self, stage: Stage, tile: Tile) -> list[int]:
        """A long sum may go through its task's tiles a stretch at a time, to reuse what is cached.
        It should, where a tile would read only a line from each of many rows."""
        alone = stage.axes == self.work.kernel.axes and not self.work.blocked and not tile.depth
        if not alone or tile.lane not in stage.axes or masks.limits(self.work.kernel):
            return [0]
        axis, likely, cache = stage.reduced[0], 0, self.hardware.private_cache
        for load in (x for x in stage.loads if self.work.volume(x.free) * x.dtype.itemsize > cache):
            if tile.lane not in load.free and min(stride(load, x) for x in stage.reduced) >= 64:
                likely = likely or max(128 // self.work.volume(stage.reduced[1:]), 1)
            is_dense = tile.lane in load.free and self.tiler.dense(load, tile)
            if is_dense and stride(load, axis) >= 256 and (n := self.tiler.reuse(stage, load)) < 32:
                likely = 8 if n < 4 else 32
        return [x for x in (likely, 0, 512, 128, 32, 16, 8) if x * 2 <= self.work.sizes[axis]]

    def copy_options(self, stage: Stage, load: Load, tile: Tile) -> tuple[bool, ...]:
        reuse = self.tiler.reuse(stage, load)
        if reuse < 4 or load.free.isdisjoint(stage.reduced) or tile.lane not in stage.axes:
            return (False,)
        if math.prod(axis.extent.hi for axis in stage.walked) * self.hardware.panel > LARGEST_TILE:
            return (False,)
        if not varies(load, tile.lane, self.hardware.lanes):  # it is read one by one
            return False, True
        if not self.tiler.dense(load, tile) or (reuse >= 32 and not load.buffer.layout.is_split):
            return True, False
        return (False, True) if load.dtype.bits == 16 else (False,)

    def plain_tile(self, stage: Stage, sizes: Mapping[Axis, int]) -> Tile:
        """For a stage with no operand to keep in registers: lanes, and a few vectors at a time."""
        lane = self.tiler.rank_lanes(stage, sizes)[0]
        of_rows = any(x.reduced and lane in self.work.inherited[x.name] for x in self.work.stages)
        if lane is None or (stage.name == ROOT and self.work.is_minor(stage) and of_rows):
            return Tile(None, {})
        vectors = math.ceil(sizes[lane] / self.hardware.lanes)
        counts = (4, 2, 1) if stage.reduced or vectors <= 4 or stage.operations > 12 else (1, 2, 4)
        options = [min(n, vectors) for n in counts]
        count = self.tiler.decide(stage, f"vectors in {stage.name}", options)
        return Tile(lane, {lane: count * self.hardware.lanes})

    def place(self, stage: Stage) -> dict[Axis, int]:
        """Put a stage where it is computed least often, and return the size of its tile there."""
        lane = None if self.work.is_minor(stage) else self.tiler.natural.get(stage.name)
        plain = Tile(lane, {lane: 4 * self.hardware.lanes} if lane else {})
        tile = self.tiler.tiles.get(stage.name, plain)
        tasks = {x.axis: x.step for x in self.schedule[ROOT].loops if x.kind is Kind.PARALLEL}
        full, cache = self.work.sizes, self.hardware.private_cache
        least = {axis: min(n, full[axis], tasks.get(axis, n)) for axis, n in tile.sizes.items()}

        def cost(option: Placement) -> float:
            runs, sizes = self.schedule.windows(option, full)
            _, largest = self.schedule.windows(option, {axis: axis.extent.hi for axis in sizes})
            if math.prod(largest[axis] for axis in stage.axes) > LARGEST_TILE:
                return math.inf
            held = math.prod(sizes[axis] for axis in stage.axes)
            held *= (stage.tiles or stage.values)[0].dtype.itemsize
            steps = math.prod(max(sizes[axis], least.get(axis, 1)) for axis in stage.axes)
            return runs * steps * (1 if held <= cache / 2 else 1 + 4 * held / cache)

        costs = {x: cost(x) for x in self.schedule.options(stage, self.schedule.placements)}
        *_, best = (x for x in costs if costs[x] <= min(costs.values()) * 1.01)
        if stage.name in self.stretches:
            in_task = (x for x in costs if x.path[-1] == (ROOT, len(tasks)) and costs[x] < math.inf)
            best = next(in_task, best)
        if best != self.schedule.placements[stage.name]:
            self.do("compute_at", stage.name, *self.schedule.spot(best.path[-1]))
        return self.schedule.windows(best, full)[1] | {axis: full[axis] for axis in stage.walked}

    def shape(self, stage: Stage, tile: Tile) -> None:
        """Rewrite a stage's naive loops into those that its tile calls for."""
        if tile.lane is not None:
            self.do("vectorise", stage.name, tile.lane.name, self.hardware.lanes)
            match = tile.match or self.tiler.match(stage, tile.lane, first)
            if match and (tile.match or match.row.depth == 1):
                self.do("use", stage.name, match.row.name, match.over.name, int(match.swapped))
        loops = self.loops(self.schedule[stage.name], tile)
        for loop in sorted(loops, key=lambda loop: loop.step):
            if loop.step > finest_step(self.schedule[stage.name], loop.axis):
                self.do("split", stage.name, loop.axis.name, loop.step)
        names = [loop.name for loop in loops]
        if names != [loop.name for loop in self.schedule[stage.name].loops]:
            self.do("reorder", stage.name, *names)
        for rewrite, kind in _MARKS.items():
            if marked := [loop.name for loop in loops if loop.kind is kind]:
                self.do(rewrite, stage.name, *marked)

    def loops(self, stage: Stage, tile: Tile) -> list[Loop]:
        """Tasks, then tiles, then the reduction, then the unrolled register tile."""
        finest = {axis: finest_step(stage, axis) for axis in stage.span}
        steps = finest | dict(tile.sizes)
        if any(stage.name == anchor.name for anchor in self.tiler.anchors):
            steps |= self.unrolled_reduction(stage, tile, finest)
        order = sorted(stage.axes, key=lambda axis: (axis in tile.rows, axis == tile.lane))
        levels: list[Mapping[Axis, int]] = [{}, {}]
        if stage.name == ROOT:
            order, levels = self.tasks(stage, steps)
        outer = [Loop(a, levels[0][a], Kind.PARALLEL) for a in order if a in levels[0]]
        if stretch := self.stretches.get(stage.name):
            outer.append(Loop(stage.reduced[0], math.lcm(stretch, steps[stage.reduced[0]])))
        outer += [Loop(a, step) for a in order for step in (levels[1].get(a, steps[a]), steps[a])]
        for n, axis in enumerate(stage.reduced):
            if axis in stage.walked[bool(stretch) :]:
                outer += self.runs(axis, steps[axis], stage.reduced[n + 1 :])
            outer.append(Loop(axis, steps[axis]))
        kinds = {x: Kind.PARTIAL for x in stage.reduced if x == tile.lane}
        ranked = sorted(stage.span, key=lambda a: (a in stage.axes, -steps[a] // finest[a]))
        ranked = [a for a in ranked if steps[a] > finest[a]]
        inner = [Loop(a, finest[a], kinds.get(a, Kind.UNROLLED)) for a in ranked]
        unique = {loop.name: loop for loop in reversed(outer)}
        outer = list(dict.fromkeys(unique[loop.name] for loop in outer))
        return [x for x in outer if x.step < x.axis.extent.hi or x.step == finest[x.axis]] + inner

    def runs(self, axis: Axis, step: int, inner: Sequence[Axis]) -> list[Loop]:
        """The loop that cuts a long sum into runs, if this is the axis at which it gets long."""
        each = math.prod(x.extent.hi for x in inner)
        longest = LONGEST_MASKED if axis in masks.limits(self.work.kernel) else LONGEST_SUM
        if each > RUN or each * axis.extent.hi <= longest:
            return []
        count = 1 << (RUN // max(each, 1)).bit_length() - 1
        return [Loop(axis, math.lcm(step, count))]

    def unrolled_reduction(
        self, stage: Stage, tile: Tile, finest: Mapping[Axis, int]
    ) -> dict[Axis, int]:
        axis = stage.reduced[-1]
        steps = math.ceil(axis.extent.hi / finest[axis])
        copies = math.prod(size // finest[a] for a, size in tile.sizes.items())
        whole = steps <= 8 and steps * copies <= 128 and axis.extent.is_constant
        counts = (steps, 2, 4) if whole else (2, 1, 4) if axis.extent % 4 == 0 else (1, 2, 4)
        count = self.tiler.decide(stage, "unrolling", [min(n, steps) for n in counts])
        return {axis: finest[axis] * count}

    def tasks(
        self, root: Stage, steps: Mapping[Axis, int]
    ) -> tuple[list[Axis], list[Mapping[Axis, int]]]:
        """The order of the root's loops, and their steps for a task and for the tiles beneath."""
        sizes, grain, rows = self.work.sizes, dict(steps), set[Axis]()
        for name, tile in self.tiler.tiles.items():
            for axis in self.work.inherited[name].intersection(tile.sizes):
                in_pass = self.work.around[name] or self.work.blocked & {*self.schedule[name].axes}
                size = 1 if in_pass else tile.sizes[axis]
                whole = math.lcm(grain[axis], size)  # unless that would leave threads idle
                least = math.ceil(max(grain[axis], size) / steps[axis]) * steps[axis]
                grain[axis] = whole if whole <= self.work.per_task else least
                rows |= {axis} & {*tile.rows}
        ordered = self.work.kernel.ordered
        divided = [x for x in root.axes if x in self.work.division[1] and x not in ordered]
        order = sorted(root.axes, key=lambda x: (x not in divided, x in rows and not ordered))
        if self.work.serial < 2 * SMALLEST_TASK and not self.work.kernel.dims:
            return order, [{}, grain]
        threads, blocks = self.hardware.threads, {axis: grain[axis] for axis in divided}

        def count() -> int:
            return math.prod(math.ceil(sizes[axis] / block) for axis, block in blocks.items())

        for axis in filter(rows.__contains__, divided):
            copies = (x for x in self.schedule.stages[:-1] if x.name not in self.work.around)
            tall = TALL if any(axis not in x.axes for x in copies) else 96  # a copy serves them all
            while blocks[axis] * 2 <= tall and count() >= 8 * threads:
                blocks[axis] *= 2
        each = 2 if self.stretches else 32  # for a thread. A stretch needs long rows to read
        wanted = max(min(self.work.serial / SMALLEST_TASK, each * threads), 1)
        for axis in sorted(divided, key=lambda axis: (axis in rows, -divided.index(axis))):
            while count() >= 2 * wanted and blocks[axis] < sizes[axis]:
                blocks[axis] *= 2
        for axis in divided:  # any power of two is open, in whole tiles, the nearest first
            least, most = ((x - 1).bit_length() for x in (grain[axis], axis.extent.hi))
            aim = (blocks[axis] - 1).bit_length() - 0.1
            powers = sorted(range(min(least, most), most + 1), key=lambda n: abs(n - aim))
            length = self.tiler.choose(f"{axis} in a task", [2**n for n in powers[:7]])
            tiles = math.ceil(length / grain[axis]) if length >= 2 * grain[axis] else 1
            blocks[axis] = tiles * grain[axis]
        return order, [blocks, grain]
