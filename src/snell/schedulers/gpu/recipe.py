"""Turns decisions into a schedule for a block, by rewrites from the naive loop nest."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from snell.compiler.decisions import Decisions, FirstOptions, IllegalError, require
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.roles import Role
from snell.schedulers.gpu import library, registers, rewrites, storage
from snell.schedulers.gpu.access import (
    Access,
    accesses,
    address_order,
    ceil_power,
    in_memory,
    is_exact,
    run_length,
)
from snell.schedulers.gpu.contractions import Block
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.gpu.spreading import Spreader
from snell.schedulers.gpu.thrift import THRIFTS, Thrift
from snell.schedulers.gpu.tiling import Tiler
from snell.schedulers.gpu.workload import GpuWorkload
from snell.schedulers.heuristics import LARGEST_TILE
from snell.schedulers.instructions import computes, factors
from snell.schedulers.recipe import Recipe
from snell.schedulers.rewrites import compute_at, parallelise, reorder, split
from snell.schedulers.schedule import Placement, Position, Step
from snell.schedulers.stages import ROOT, Kind

PREFETCHES = 72 << 10, 0, 36 << 10, 144 << 10  # bytes
LEAST_COPY = 4  # bytes that a thread can copy without waiting


def schedule(work: GpuWorkload, decisions: Decisions) -> GpuSchedule:
    names = work.hardware.libraries if library.match(work.kernel) else ()
    if (name := decisions.choose("library", ["none", *names])) != "none":
        return _naive(work).after(Step(rewrites.call, ROOT, (name,)))
    return _Recipe(Tiler(work, decisions, _boldest(work))).build()


@lru_cache(maxsize=256)
def _boldest(work: GpuWorkload) -> Thrift:
    fitting = []
    for thrift in THRIFTS:
        with suppress(IllegalError):
            found = _Recipe(Tiler(work, FirstOptions(), thrift)).build()
            if registers.needed(found) <= registers.limit(found):
                fitting.append(thrift)
                if not storage.allocate(found).scratch_bytes:
                    return thrift
    return next(iter(fitting), THRIFTS[-1])


def _naive(work: GpuWorkload) -> GpuSchedule:
    return GpuSchedule(work.kernel, work.hardware, tuple(map(GpuStage.of, work.stages)))


def _names(axes: tuple[Axis, ...]) -> str:
    return " ".join(map(str, axes))


class _Recipe(Recipe[GpuSchedule]):
    def __init__(self, tiler: Tiler) -> None:
        self.tiler, self.work, self.hardware = tiler, tiler.work, tiler.hardware
        super().__init__(_naive(self.work))
        self.fed: dict[str, dict[Axis, int]] = {}  # the coarser steps at which a stage has copies

    def build(self) -> GpuSchedule:
        tiler, work = self.tiler, self.work
        loads = (x for name in tiler.streams for x in self.schedule[name].loads)
        streams = self.hardware.starts_early and any(x.buffer.role is Role.WEIGHT for x in loads)
        ahead = tiler.choose("prefetch", PREFETCHES) if streams else 0
        self.do(rewrites.launch, ROOT, tiler.threads, tiler.most_blocks, ahead)
        for name, block in tiler.blocks.items():
            self.prepare(name, block)
        for name in reversed([stage.name for stage in self.schedule.stages]):
            if name != ROOT:
                self.place(self.schedule[name])
            self.shape(self.schedule[name])
        self.feed()
        for name, bits in Spreader(self.schedule, tiler).assign().items():
            self.do(rewrites.spread, name, *(f"{x[0]}/{1 << x[1]}" if x else "-" for x in bits))
        for stage in (x for x in self.schedule.stages if x.values and x.reduced and not x.product):
            self.instruct(stage)
        self.schedule.verify()
        storage.allocate(self.schedule)
        require(registers.needed(self.schedule) <= 8 * work.hardware.registers, "it is far too big")
        return self.schedule

    def prepare(self, name: str, block: Block) -> None:
        """Bring a contraction's operands into shared memory, in the form that it reads them."""
        found, sizes = block.contraction, block.sizes | block.outer
        parents = [x.name for x in self.tiler.read_by[name] if block.outer]
        self.fed |= dict.fromkeys(parents, block.outer)
        for owner in (name, *parents):
            for load in in_memory(self.schedule[owner].values):
                if isinstance(load, Load):
                    self.copy(owner, load, block, sizes)
        if block.row:
            self.do(
                rewrites.use_matrix,
                name,
                block.row.name,
                _names(found.m),
                _names(found.n),
                found.k.name,
            )
            if self.schedule[name].within and len(self.schedule.users[name]) == 1:
                with suppress(IllegalError):
                    self.do(rewrites.seed, name)

    def copy(self, owner: str, load: Load, block: Block, sizes: dict[Axis, int]) -> None:
        found, order, stage = block.contraction, address_order(load), self.schedule[owner]
        sides = [x for x in (found.m, found.n) if not load.free.isdisjoint(x)]
        if len(sides) != 1 or not load.free >= {*sides[0]} or load.free.isdisjoint(stage.reduced):
            return
        if load.dtype.bits < 8 or any(x.buffer.role is Role.TILE for x in terms.loads([load])):
            return
        streams = self.streams(load, sizes)
        is_operand = block.row and load.dtype == block.row.operands[0]
        if block.row and not (streams and (is_operand or self.tiler.thrift.slots)):
            return  # a stage that converts it reads it as it is
        (side,), others = sides, tuple(x for x in order if x not in sides[0])
        if order[0] == side[0]:
            rows, columns = tuple(sorted(others, key=lambda x: x != found.k)), side
        else:
            rows, columns = side, others
        number = in_memory(stage.values).index(load)
        self.do(rewrites.stage_tile, owner, number, _names(rows), _names(columns))

    def place(self, stage: GpuStage) -> None:
        """Put a stage where it is computed least often, and a copy in the loop that it feeds."""
        schedule, full = self.schedule, self.work.sizes
        options = schedule.options(stage, schedule.placements)
        least = self.tiler.wishes.get(stage.name, {})
        shared = self.hardware.private_cache

        def cost(option: Placement) -> float:
            runs, sizes = schedule.windows(option, full)
            _, largest = schedule.windows(option, {axis: axis.extent.hi for axis in sizes})
            size = math.prod(largest[axis] for axis in stage.axes)
            if size > LARGEST_TILE:
                return math.inf
            nbytes = size * sum(x.dtype.itemsize for x in stage.tiles) * (not stage.over)
            if stage.panels and nbytes > shared / 2:
                return math.inf
            if option.path == ((ROOT, 0),) and runs > 1:  # once for each block
                runs = self.tiler.most_blocks or 2 * runs
            steps = math.prod(max(sizes[a], min(least.get(a, 1), full[a])) for a in stage.axes)
            return (
                runs
                * (steps + self.tiler.threads * (not stage.panels) / 4)
                * (1 if nbytes <= shared / 4 else 4)
            )

        fed = [x for x in options if self.feeds(x.path[-1], stage)] if stage.panels else []
        if stage.is_copy and fed:
            best = fed[-1]
        else:
            inside = [x for x in options if not fed or len(x.path) >= len(fed[-1].path)]
            costs = {x: cost(x) for x in inside}
            # A stage that is as large as what it makes is better at its reader than in memory.
            slack = 1.01 if stage.panels else 1.3
            *_, best = (x for x in costs if costs[x] <= min(costs.values()) * slack)
        if best != schedule.placements[stage.name]:
            self.do(compute_at, stage.name, *schedule.spot(best.path[-1]))

    def feeds(self, position: Position, copy: GpuStage) -> bool:
        """Whether the loop there takes several steps, each with another part of a copy."""
        owner, depth = self.schedule[position[0]], position[1]
        if not depth or (loop := owner.loops[depth - 1]).kind is Kind.PARALLEL:
            return False
        is_first = not any(
            x.axis == loop.axis for x in owner.loops[: depth - 1] if x.kind is Kind.SERIAL
        )
        outer = [x.step for x in owner.loops[: depth - 1] if x.axis == loop.axis]
        room = min([self.schedule.room(owner)[loop.axis], *outer])
        return is_first and loop.axis in copy.axes and loop.step < room

    def shape(self, stage: GpuStage) -> None:
        """Rewrite a stage's naive loops into those that its tile calls for."""
        tiler, room = self.tiler, self.schedule.room(stage)
        coarse = dict(self.fed.get(stage.name, {}))
        if stage.name == ROOT:
            coarse = tiler.tasks
            room |= {axis: min(n, room[axis]) for axis, n in coarse.items()}
        if stage.over:
            sizes = {axis: tiler.settled[axis] for axis in stage.over}
        elif stage.panels:
            sizes = self.operand_tile(stage, room)
        else:
            sizes = tiler.fill(stage, room)
        if block := tiler.blocks.get(stage.name):
            require(sizes == block.sizes, f"{stage.name} has too little room for its tile")
        if wide := [x for axis, size in sizes.items() if size > 1 for x in (axis.name, size)]:
            self.do(rewrites.tile, stage.name, *wide)
        coarse = {axis: max(step, sizes[axis]) for axis, step in coarse.items()}
        for axis, step in coarse.items():
            if step > sizes[axis]:
                self.do(split, stage.name, axis.name, step)
        if stage.name == ROOT and coarse:
            # Tasks that run side by side differ in the shortest axis, and share the larger operand.
            counts = {axis: self.work.sizes[axis] / step for axis, step in coarse.items()}
            order = (
                sorted(coarse, key=lambda x: -counts[x])
                if tiler.blocks and not self.work.chunked
                else [x for x in tiler.order(stage)[::-1] if x in coarse]
            )
            tasks = [f"{axis}/{coarse[axis]}" for axis in order]
            names = [loop.name for loop in self.schedule[ROOT].loops]
            if (wanted := tasks + [x for x in names if x not in tasks]) != names:
                self.do(reorder, ROOT, *wanted)
            self.do(parallelise, ROOT, *tasks)

    def operand_tile(self, stage: GpuStage, room: dict[Axis, int]) -> dict[Axis, int]:
        """All that its readers will take, with what lies past the end of an axis."""
        readers = [x for x, _ in self.schedule.users[stage.name]]
        return {
            axis: max(ceil_power(room[axis]), *(x.steps[axis] for x in readers))
            for axis in stage.axes
        }

    def feed(self) -> None:
        """Let the copies in each loop run ahead of it."""
        schedule, loops = self.schedule, dict[Position, list[GpuStage]]()
        for copy in (x for x in schedule.stages if x.is_copy):
            loops.setdefault(schedule.placements[copy.name].path[-1], []).append(copy)
        for position, copies in loops.items() if self.hardware.asynchronous_copies else ():
            streams = (self.streams(accesses(x.values)[0], x.steps) for x in copies)
            if not (any(self.feeds(position, x) for x in copies) and all(streams)):
                continue
            owner, loop = schedule.spot(position)
            if slots := self.tiler.choose(
                f"slots of {loop}", [self.tiler.thrift.slots, 3, 4, 2, 5, 0]
            ):
                bulk = self.hardware.bulk_copies and self.tiler.choose("bulk copies", (True, False))
                self.do(rewrites.pipeline, owner, loop, slots, int(bulk))

    def streams(self, load: Access, sizes: Mapping[Axis, int]) -> bool:
        """Whether threads can copy a tile of it without waiting."""
        length = run_length(self.work.kernel, load, sizes[address_order(load)[0]])
        return length > 1 and length * load.dtype.itemsize >= LEAST_COPY

    def instruct(self, stage: GpuStage) -> None:
        """The deepest of a lane's own instructions for which each thread has the steps."""
        (value,), own = stage.values, stage.registers(stage.reduced)
        rows = (x for x in self.hardware.instructions if not isinstance(x, Matrix))
        for row in sorted(rows, key=lambda x: x.cost / x.depth) if factors(value) else ():
            for axis in reversed(stage.reduced):
                deep = all((axis, n) in own for n in range(row.depth.bit_length() - 1))
                if (
                    deep
                    and is_exact(self.work.kernel, axis, row.depth)
                    and computes(row, value, factors(value))
                ):
                    return self.do(rewrites.use, stage.name, row.name, axis.name)
