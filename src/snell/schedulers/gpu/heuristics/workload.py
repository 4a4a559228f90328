"""A kernel's cost on a GPU, from its bytes and operations alone. It picks the first plan."""

import math
from functools import cached_property, lru_cache

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load, Store
from snell.compiler.kernel.work import term_cost
from snell.compiler.plan.split_k import split_k, splittable
from snell.schedulers.gpu import operands
from snell.schedulers.gpu.access import accesses, address_order, ceil_power, in_memory
from snell.schedulers.gpu.hardware import Gpu
from snell.schedulers.gpu.tiles import Contraction
from snell.schedulers.instructions import factors
from snell.schedulers.stages import Stage
from snell.schedulers.workload import Division, Workload

WAVE = 4000  # cycles from the end of one launch to the next one's first results
LAUNCH = 1000  # and for each kernel in it
STAGE = 150  # cycles that a reduction waits for its threads

LEAST_SIDE, LEAST_DEPTH = 4, 8  # of a contraction: with less, a tile would share too little
FULL_SIDE = 8  # rows from which a contraction's tile is the first choice
SIDE = 128  # rows or columns that share an operand in a block,
PATCH_SIDE = 8  # and in one thread, where there is no matrix instruction
SMALLEST_SIDE = 32  # of a tile that is worth a block
BYTES_AT_ONCE = 4  # that an integer sum loads and multiplies with one instruction
LEAST_OPERATIONS = 0.01  # in a step, so that no stage is free

BYTE_COST = 0.6  # of a CPU core's: 13 bytes a cycle for each multiprocessor
REREAD = 1 / 4  # of the cost of a byte, when the cache that all blocks share has it
GREED = 3  # shares of the bandwidth that a multiprocessor can take while others are idle
EXPOSED = 1 / 2  # of the lesser of arithmetic and memory, which the greater fails to hide
PROLOGUE_BLOCKS = 2  # for each multiprocessor, that repeat what comes before the tasks

KEPT_ROWS = 64  # that a contraction's block has of a tile that it keeps whole
KEPT_SHARE = 1 / 2  # of shared memory that such a tile may take,
KEPT_BYTES, KEPT_ROW_BYTES = 32 << 10, 24 << 10  # and at most, so that several blocks fit
OVERFLOW_CYCLES = 8  # for each element of a tile that goes to global memory instead

FULL_ENOUGH = 1 / 2  # of the multiprocessors. With tasks for more, no reduction is split
FEW_TASKS = 16  # under which a masked reduction gets more parts, since many may be empty,
MASKED_PARTS = 1.9  # by this factor
LEAST_PART = 128  # steps of a split reduction
WORTH_MERGING = 4  # parts. Fewer seldom pay for the kernel that merges them
MORE_PARTS, FEWER_PARTS = 2, 4  # the factors by which the other counts to try differ


class GpuWorkload(Workload):
    hardware: Gpu

    # Contractions

    @cached_property
    def contractions(self) -> dict[str, Contraction]:
        reductions = (x for x in self.stages if x.values and x.reduced and not self.is_rare(x))
        found = ((x.name, self._contraction(x)) for x in reductions)
        return {name: x for name, x in found if x}

    @cached_property
    def _full(self) -> list[Contraction]:
        return [x for x in self.contractions.values() if x.is_full]

    def _contraction(self, stage: Stage) -> Contraction | None:
        (value,), spatial = stage.values, frozenset(stage.axes)
        depth = max(reversed(stage.reduced), key=self.sizes.__getitem__)
        summed = (x for x in factors(value) or accesses([value]) if depth in x.free)
        largest_first = sorted((x.free & spatial for x in summed), key=self.volume)[::-1]
        apart = [(a - b, b - a) for a in largest_first for b in largest_first if a - b and b - a]
        if not apart or self.sizes[depth] < LEAST_DEPTH or self.kernel.ordered:
            return None
        shorter = min(map(self.volume, apart[0]))
        if shorter < LEAST_SIDE:
            return None
        m, n = self._rows_and_columns(stage, apart[0])
        runs = {x: operands.products(x, value, self.stages) for x in self.hardware.matrices}
        usable = {row: count for row, count in runs.items() if count}
        return Contraction(m, n, depth, usable, is_full=shorter >= FULL_SIDE)

    def _rows_and_columns(
        self, stage: Stage, sides: tuple[frozenset[Axis], frozenset[Axis]]
    ) -> list[tuple[Axis, ...]]:
        """A thread has neighbouring columns, and few threads share a row. So the columns are the
        side that is reduced next, or else the one along which the result is stored."""
        followed, order = self.inherited[stage.name], address_order(self.kernel.stores[0])

        def slowness(side: frozenset[Axis]) -> tuple[bool, int]:
            return side <= followed, min(order.index(x) if x in order else -1 for x in side)

        columns, rows = sorted(sides, key=slowness)
        return [tuple(x for x in reversed(stage.axes) if x in side) for side in (rows, columns)]

    # Arithmetic and memory

    def _matrix_cost(self, stage: Stage) -> float:
        """Of a product on matrix units, against one multiply-add. One if they won't be used."""
        found = self.contractions.get(stage.name)
        if not (found and found.is_full):
            return 1
        return min([*(row.cost * runs / row.depth for row, runs in found.rows.items()), 1])

    def _compute(self, stage: Stage) -> float:
        if not stage.values:
            return 0
        matrix_cost = self._matrix_cost(stage)
        side = SIDE if matrix_cost < 1 else PATCH_SIDE
        inside = terms.walk(stage.values)
        operations = sum(term_cost(x) / min(self.sharers(stage, x), side) for x in inside)
        if factors(stage.values[0]):
            found = self.contractions.get(stage.name)
            if stage.values[0].dtype.is_integer and not (found and found.is_full):
                operations /= BYTES_AT_ONCE
            else:
                operations += matrix_cost - 1
        operations = max(operations, LEAST_OPERATIONS)
        return self.steps(stage, SIDE) * operations / self.hardware.issue_width

    def traffic(self, access: Load | Store) -> float:
        return super().traffic(access) * BYTE_COST

    # Tasks

    @cached_property
    def division(self) -> Division:
        options = (Division(self._time(x, self.hardware.threads), x) for x in self.divisions)
        return min(options, key=lambda option: option.cycles)

    @cached_property
    def divided(self) -> frozenset[Axis]:
        """The axes that tasks divide. Steps that must keep their order stay in one task."""
        return self.division.axes.difference(self.kernel.ordered)

    def tasks(self, divided: frozenset[Axis]) -> float:
        """How many blocks can have a useful share. A contraction's is at least a small matrix."""
        free = divided.difference(self.kernel.ordered)
        count = float(self.volume(free))
        for found in self._full:
            sides = (self.volume(free.intersection(side)) for side in (found.m, found.n))
            smallest = math.prod(min(side, SMALLEST_SIDE) for side in sides)
            count = min(count, self.volume(free) / smallest)
        return count

    def _time(self, divided: frozenset[Axis], threads: int) -> float:
        busy = min(threads, self.tasks(divided))
        sharers = SIDE if self._full else math.inf  # of each side, in one block

        def repeats(followed: frozenset[Axis]) -> float:
            """How often blocks do something that follows only these axes."""
            missing = self.volume(divided - followed)
            if threads == 1:
                return 1
            if not followed & divided:
                return min(missing, PROLOGUE_BLOCKS * busy)
            return min(missing, max(missing / sharers, busy / self.tasks(divided & followed), 1))

        prologue, arithmetic, memory = 0.0, 0.0, sum(map(self.traffic, self.kernel.stores))
        seen: set[Load] = set()
        for stage in self.stages:
            followed = self.inherited[stage.name]
            own, reading = self.compute(stage) * repeats(followed), 0.0
            for load in stage.loads:
                is_new = load not in seen
                again = repeats(followed & load.free) - is_new
                reading += self.traffic(load) * (is_new + again * REREAD) * self.share(stage)
                seen.add(load)
            if divided and not followed & divided:  # every block does this before all else
                prologue += own + reading
            else:
                arithmetic += own
                memory += reading
            if self._overflows(stage, divided & followed) and not self.is_rare(stage):
                memory += self.volume(stage.axes) * repeats(followed) * OVERFLOW_CYCLES
        memory *= busy / min(threads, GREED * busy)
        return (prologue + max(arithmetic, memory) + min(arithmetic, memory) * EXPOSED) / busy

    def _overflows(self, stage: Stage, divided: frozenset[Axis]) -> bool:
        """Whether a tile that must be kept whole is too large for shared memory."""
        own, readers = set(stage.axes) - divided - self.chunked, self.readers[stage.name]
        reused = len(readers) > 1 or any(set(x.axes) - set(stage.axes) - divided for x in readers)
        if not (stage.tiles and reused and own):
            return False
        sides = {axis for found in self._full for axis in (*found.m, *found.n)}
        rows = min(self.volume(divided & sides), KEPT_ROWS)
        nbytes = math.prod(axis.extent.hi for axis in own) * rows * stage.tiles[0].dtype.itemsize
        most = KEPT_BYTES if rows > 1 else KEPT_ROW_BYTES
        return nbytes > min(self.hardware.private_cache * KEPT_SHARE, most)

    # Split reductions

    def _unsplit_tasks(self, heavy: list[Stage]) -> float:
        """The tasks that there are if none repeats a heavy stage."""
        divided = frozenset(self.kernel.axes).intersection(*(self.inherited[x.name] for x in heavy))
        loads = [x for stage in heavy for x in in_memory(stage.values)]
        if self._full or not loads:
            return self.tasks(divided)
        # A block takes all that shares its stream, and a warp's worth of neighbours in it.
        stream = max(loads, key=self.traffic)
        leading = divided.intersection(address_order(stream)[:1])
        return self.tasks(divided & stream.free) / min(self.volume(leading), self.hardware.lanes)

    @cached_property
    def parts(self) -> list[int]:
        """A mask may hide much of a reduction today, and none of it later, so it gets more."""
        heavy = [x for x in self.stages if x.values and not self.is_minor(x)]
        tasks = self._unsplit_tasks(heavy)
        if tasks > self.hardware.threads * FULL_ENOUGH:
            return [1]
        found = splittable(self.kernel)
        if found is None or self.conditions:  # the parts would be computed whatever the flag
            return [1]
        axis, length = found[1], typical_size(found[1].extent)
        extra = MASKED_PARTS if axis in masks.limits(self.kernel) and tasks < FEW_TASKS else 1
        wanted = min(ceil_power(int(self.hardware.threads * extra / tasks)), length // LEAST_PART)
        is_shared = all(axis in x.span for x in heavy if x.reduced)
        if wanted < 2 or not is_shared or split_k(self.kernel, wanted) is None:
            return [1]
        others = [wanted * MORE_PARTS, max(wanted // FEWER_PARTS, 2)]
        longest = self.division.cycles * length / self.sizes[axis]
        pays = wanted >= WORTH_MERGING and longest * (1 - 1 / wanted) > WAVE + LAUNCH
        return [wanted, *others, 1] if pays else [1, wanted, *others]

    @cached_property
    def cycles(self) -> float:
        if self.keeps_too_much:
            return math.inf
        time, parts, units = self.division.cycles, self.parts[0], self.hardware.threads
        if parts > 1:  # as it will be once it is split. Each part's results are written and read
            merging = 2 * parts * sum(map(self.traffic, self.kernel.stores)) / units
            time = min(time, max(time / parts, self.serial / units) + merging + WAVE)
        return time + sum(STAGE for x in self.stages if x.reduced) + LAUNCH


@lru_cache(maxsize=1024)
def workload(kernel: Kernel, hardware: Gpu) -> GpuWorkload:
    """Forms, plans and candidates have most of their kernels in common."""
    return GpuWorkload(kernel, hardware)
