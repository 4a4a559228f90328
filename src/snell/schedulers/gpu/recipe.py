"""Turns decisions into a schedule for a block, by rewrites from the naive loop nest."""

from contextlib import suppress
from functools import lru_cache

from snell.compiler.decisions import Decisions, FirstOptions, IllegalError, require
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.roles import Role
from snell.ir.symbolic import ceil_div, product
from snell.schedulers.gpu import rewrites, space, storage
from snell.schedulers.gpu.access import (
    Access,
    accesses,
    address_order,
    ceil_power,
    in_memory,
    is_exact,
    log2,
    run_length,
)
from snell.schedulers.gpu.boxes import box_of
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.gpu.heuristics import contractions, memory, registers, tiles
from snell.schedulers.gpu.heuristics.budgets import BUDGETS, ResourceBudget
from snell.schedulers.gpu.heuristics.workload import GpuWorkload
from snell.schedulers.gpu.schedule import Bit, GpuSchedule, GpuStage
from snell.schedulers.gpu.spreading import Spreader
from snell.schedulers.gpu.tiles import ContractionTile, TileSizes
from snell.schedulers.gpu.tiling import Tiler
from snell.schedulers.instructions import computes, factors
from snell.schedulers.recipe import Recipe, in_order
from snell.schedulers.rewrites import parallelise, split
from snell.schedulers.schedule import Position, Sizes, Step
from snell.schedulers.stages import ROOT, Kind


def schedule(work: GpuWorkload, decisions: Decisions) -> GpuSchedule:
    legal = space.libraries(work.kernel, work.hardware)
    library = decisions.choose("library", legal, contractions.libraries(work.hardware))
    if library != space.NONE:
        return _naive(work).after(Step(rewrites.call, ROOT, (library,)))
    divisions = {_division_name(work, axes): axes for axes in (work.divided, *work.divisions)}
    name = decisions.choose("axes of tasks", divisions, [_division_name(work, work.divided)])
    work = _dividing(work, divisions[name].difference(work.kernel.ordered))
    return GpuRecipe(work, decisions, _largest_budget(work)).build()


def _division_name(work: GpuWorkload, axes: frozenset[Axis]) -> str:
    divided = (x for x in work.kernel.axes if x in axes and x not in work.kernel.ordered)
    return _names(tuple(divided)) or space.NONE


@lru_cache(maxsize=256)
def _dividing(work: GpuWorkload, axes: frozenset[Axis]) -> GpuWorkload:
    """The same work, if its tasks divide these axes."""
    if axes == work.divided:
        return work
    other = GpuWorkload(work.kernel, work.hardware)
    other.divided = axes
    return other


@lru_cache(maxsize=256)
def _largest_budget(work: GpuWorkload) -> ResourceBudget:
    """Whose first candidate fits in the registers, and if any does, in shared memory too."""
    fitting = []
    for budget in BUDGETS:
        with suppress(IllegalError):
            found = GpuRecipe(work, FirstOptions(), budget).build()
            if registers.needed(found) <= registers.limit(found):
                if not storage.allocate(found).scratch_bytes:
                    return budget
                fitting.append(budget)
    return fitting[0] if fitting else BUDGETS[-1]


def _naive(work: GpuWorkload) -> GpuSchedule:
    return GpuSchedule(work.kernel, work.hardware, tuple(map(GpuStage.of, work.stages)))


def _names(axes: tuple[Axis, ...]) -> str:
    return " ".join(map(str, axes))


def _bit_name(bit: Bit | None) -> str:
    return f"{bit[0]}/{1 << bit[1]}" if bit else "-"


class GpuRecipe(Recipe[GpuSchedule]):
    def __init__(self, work: GpuWorkload, decisions: Decisions, budget: ResourceBudget) -> None:
        super().__init__(_naive(work), decisions)
        self.work, self.hardware, self.budget = work, work.hardware, budget
        self.tiler, self.choose = Tiler(work, decisions, budget), decisions.choose
        self.copy_steps: dict[str, TileSizes] = {}  # of stages whose copies serve several steps

    def build(self) -> GpuSchedule:
        self.do(rewrites.launch, ROOT, self.tiler.threads, self.tiler.most_blocks, self.prefetch())
        for name, tile in self.tiler.contractions.items():
            self.prepare(name, tile)
        self.stage_result()
        for name in self.readers_first():
            if name != ROOT:
                self.place(self.schedule[name])
            self.shape(self.schedule[name])
        self.pipeline()
        self.specialise()
        for name, spread in Spreader(self.schedule, self.tiler).assign().items():
            self.do(rewrites.spread, name, *map(_bit_name, spread))
        for stage in self.schedule.stages:
            if stage.values and stage.reduced and not stage.product:
                self.use_instruction(stage)
        self.deal_tasks()
        self.schedule.verify()
        if result := self.schedule.result:
            is_whole = self.schedule.aligned(result, self.schedule[ROOT])
            require(is_whole and box_of(self.schedule, result), "its results aren't a box")
        storage.allocate(self.schedule)  # which refuses operands that don't fit
        most = space.MOST_OVERSUBSCRIBED * self.hardware.registers
        require(registers.needed(self.schedule) <= most, "it needs far too many registers")
        return self.schedule

    # Operands

    def prefetch(self) -> int:
        """Bytes. Only weights are sure not to be written by the kernel ahead."""
        loads = (load for name in self.tiler.streams for load in self.schedule[name].loads)
        if self.hardware.bulk_copies and any(x.buffer.role is Role.WEIGHT for x in loads):
            return self.choose("prefetch", space.PREFETCH_BYTES, memory.PREFETCH_BYTES)
        return 0

    def prepare(self, name: str, tile: ContractionTile) -> None:
        """Bring a contraction's operands into shared memory, in the form that it reads them."""
        around = [x.name for x in self.work.readers[name]] if tile.outer else []
        self.copy_steps |= dict.fromkeys(around, tile.outer)
        for owner in (name, *around):
            for load in in_memory(self.schedule[owner].values):
                if isinstance(load, Load):
                    self.copy(self.schedule[owner], load, tile)
        if tile.row is None:
            return
        m, n, k = tile.contraction.m, tile.contraction.n, tile.contraction.k
        self.do(rewrites.use_matrix, name, tile.row.name, _names(m), _names(n), k.name)
        if self.schedule[name].within and len(self.schedule.users[name]) == 1:
            with suppress(IllegalError):
                self.do(rewrites.seed, name)

    def copy(self, stage: GpuStage, load: Load, tile: ContractionTile) -> None:
        """Stage a load that has all of one side of a contraction, and nothing of the other."""
        contraction, order = tile.contraction, address_order(load)
        sides = [x for x in (contraction.m, contraction.n) if not load.free.isdisjoint(x)]
        if len(sides) != 1 or not load.free >= set(sides[0]) or load.free.isdisjoint(stage.reduced):
            return
        if load.dtype.bits < 8 or any(x.buffer.role is Role.TILE for x in terms.loads([load])):
            return
        if tile.row:
            is_useful = load.dtype == tile.row.operands[0] or self.budget.slots
            if not (is_useful and self.is_asynchronous(load, tile.sizes | tile.outer)):
                return  # a stage that converts it reads it as it is
        (side,) = sides
        others = tuple(axis for axis in order if axis not in side)
        if order[0] == side[0]:
            rows, columns = tuple(sorted(others, key=lambda axis: axis != contraction.k)), side
        else:
            rows, columns = side, others
        number = in_memory(stage.values).index(load)
        self.do(rewrites.stage_tile, stage.name, number, _names(rows), _names(columns))

    def is_asynchronous(self, load: Access, sizes: Sizes) -> bool:
        """Whether threads can copy a tile of it without waiting."""
        least = self.hardware.least_asynchronous_copy
        if least is None:
            return False
        length = run_length(self.work.kernel, load, self.hardware, sizes[address_order(load)[0]])
        return length > 1 and length * load.dtype.itemsize >= least

    def pipeline(self) -> None:
        """Let the copies in each loop run ahead of it."""
        schedule, by_loop = self.schedule, dict[Position, list[GpuStage]]()
        for copy in (x for x in schedule.stages if x.is_copy):
            by_loop.setdefault(schedule.placement(copy.name).path[-1], []).append(copy)
        for position, copies in by_loop.items():
            if not any(self.steps_through(position, copy) for copy in copies):
                continue
            if not all(self.is_asynchronous(accesses(x.values)[0], x.steps) for x in copies):
                continue
            owner, loop = schedule.spot(position)
            slots = self.choose(f"slots of {loop}", space.SLOTS, memory.slots(self.budget))
            if slots:
                ways = space.EITHER if self.hardware.bulk_copies else [False]
                is_bulk = self.choose("bulk copies", ways, memory.BULK_COPIES)
                self.do(rewrites.pipeline, owner, loop, slots, int(is_bulk))

    def specialise(self) -> None:
        legal = space.producer_counts(self.schedule)
        if producers := self.choose("producers", legal, memory.producers(self.schedule, legal)):
            self.do(rewrites.specialise, ROOT, producers)

    def stage_result(self) -> None:
        kernel, has_matrices = self.work.kernel, any(x.product for x in self.schedule.stages)
        if not (has_matrices and space.can_store_in_bulk(kernel, self.hardware)):
            return
        likely = memory.bulk_stores(self.schedule, self.budget)
        if self.choose("stores in bulk", space.EITHER, likely):
            fastest, *others = address_order(kernel.stores[0])
            self.do(rewrites.stage_result, ROOT, _names(tuple(others)), fastest.name)

    # Places

    def place(self, stage: GpuStage) -> None:
        """An operand goes in the loop that steps through it, or if it is computed, further in."""
        legal = options = self.schedule.options(stage)
        loops = [
            x for x in options if stage.shared_layout and self.steps_through(x.path[-1], stage)
        ]
        if loops and (stage.is_copy or stage.is_result):
            self.move(stage, loops[-1], legal)
            return
        if loops:
            options = [x for x in options if len(x.path) >= len(loops[-1].path)]
        pinned = self.tiler.pinned.get(stage.name, {})
        ranked = memory.places(self.schedule, stage, options, self.work.sizes, pinned)
        is_open = stage.values and not (stage.is_result or self.work.is_minor(stage))
        self.move(stage, self.choose_place(stage, ranked) if is_open else ranked[0], legal)

    def steps_through(self, position: Position, operand: GpuStage) -> bool:
        """Whether the loop there takes several steps, each with another part of an operand."""
        name, depth = position
        if not depth:
            return False
        owner = self.schedule[name]
        loop = owner.loops[depth - 1]
        if loop.kind is Kind.PARALLEL or loop.axis not in operand.axes:
            return False
        outer = [x for x in owner.loops[: depth - 1] if x.axis == loop.axis]
        if any(x.kind is Kind.SERIAL for x in outer):
            return False
        return loop.step < min([self.schedule.room(owner)[loop.axis], *(x.step for x in outer)])

    # Loops

    def shape(self, stage: GpuStage) -> None:
        """Rewrite a stage's naive loops into those that its tile calls for."""
        room = self.schedule.room(stage)
        if stage.name == ROOT:
            coarse = self.tiler.tasks
            room |= {axis: min(step, room[axis]) for axis, step in coarse.items()}
        else:
            coarse = self.copy_steps.get(stage.name, {})
        sizes = self.tile_sizes(stage, room)
        if wide := [x for axis, size in sizes.items() if size > 1 for x in (axis.name, size)]:
            self.do(rewrites.tile, stage.name, *wide)
        coarse = {axis: max(step, sizes[axis]) for axis, step in coarse.items()}
        for axis, step in coarse.items():
            if step > sizes[axis]:
                self.do(split, stage.name, axis.name, step)
        if stage.name == ROOT and coarse:
            self.make_tasks(stage, coarse)

    def tile_sizes(self, stage: GpuStage, room: Sizes) -> TileSizes:
        if stage.over:
            return {axis: self.tiler.settled[axis] for axis in stage.over}
        if stage.shared_layout:  # all that its readers take, with what lies past an axis's end
            readers = [reader for reader, _ in self.schedule.users[stage.name]]
            taken = {axis: max(x.steps[axis] for x in readers) for axis in stage.axes}
            return {axis: max(ceil_power(room[axis]), taken[axis]) for axis in stage.axes}
        sizes = self.tiler.fill(stage, room)
        if tile := self.tiler.contractions.get(stage.name):
            require(sizes == tile.sizes, f"{stage.name} has too little room for its tile")
        return sizes

    def make_tasks(self, root: GpuStage, steps: Sizes) -> None:
        if self.tiler.contractions and not self.work.chunked:
            # Tasks that run side by side differ in the shortest axis, and share the larger operand.
            order = sorted(steps, key=lambda axis: -self.work.sizes[axis] / steps[axis])
        else:
            order = [axis for axis in reversed(self.tiler.order(root)) if axis in steps]
        if self.tiler.contractions and self.tiler.count_tasks(steps) > self.hardware.threads:
            # Some tasks have to wait, and those that a mask leaves longest shouldn't.
            limits = masks.limits(self.work.kernel).values()
            order.sort(key=lambda axis: not any(axis in x.free for x in limits))
        movable = [axis for axis in order if steps[axis] < axis.extent.hi]
        order = in_order(self.decisions, "tasks", order, movable)
        tasks = [f"{axis}/{steps[axis]}" for axis in order]
        others = [loop.name for loop in self.schedule[ROOT].loops if loop.name not in tasks]
        self.nest(ROOT, tasks + others)
        self.do(parallelise, ROOT, *tasks)

    def deal_tasks(self) -> None:
        """How many blocks share a contraction's tasks, and in which order they take them."""
        schedule, units = self.schedule, self.hardware.threads
        counts = [ceil_div(loop.axis.extent, loop.step) for loop in schedule.task_loops]
        if not self.tiler.contractions or product(counts).hi <= units:
            return
        likely = tiles.blocks_per_multiprocessor(schedule)
        if each := self.choose("blocks", space.BLOCKS_PER_MULTIPROCESSOR, likely):
            self.do(rewrites.launch, ROOT, schedule.threads, each * units, schedule.prefetch)
        bands = space.bands(counts[-1]) if product(counts[:-1]).hi > 1 else [0]
        if steps := self.choose("band", bands, tiles.bands(self.work.kernel)):
            self.do(rewrites.band, ROOT, steps)

    def use_instruction(self, stage: GpuStage) -> None:
        """The deepest of a lane's own instructions for which each thread has the steps."""
        (value,), own = stage.values, stage.registers(stage.reduced)
        pair = factors(value)
        if not pair:
            return
        rows = (row for row in self.hardware.instructions if not isinstance(row, Matrix))
        for row in sorted(rows, key=lambda row: row.cost / row.depth):
            for axis in reversed(stage.reduced):
                has_steps = all((axis, n) in own for n in range(log2(row.depth)))
                is_whole = has_steps and is_exact(self.work.kernel, axis, row.depth)
                if is_whole and computes(row, value, pair):
                    self.do(rewrites.use, stage.name, row.name, axis.name)
                    return
