"""A kernel's cost on a GPU, from its bytes and operations alone. It picks the first plan."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load, Store
from snell.compiler.kernel.work import term_cost
from snell.compiler.plan.split_k import split_k, splittable
from snell.schedulers import stages
from snell.schedulers.gpu import operands
from snell.schedulers.gpu.access import accesses, address_order, ceil_power, in_memory
from snell.schedulers.gpu.hardware import Gpu, Matrix
from snell.schedulers.instructions import factors
from snell.schedulers.stages import Stage
from snell.schedulers.workload import Workload

WAVE = 4000  # cycles from the end of one launch to the next one's first results
LAUNCH = 1000  # and for each kernel in it
STAGE = 150  # cycles that a reduction waits for its threads
WIDTH = 128  # operations in a multiprocessor's cycle
REREAD = 1 / 4  # of the cost of a byte, when the cache that all blocks share has it
GREED = 3  # shares of the bandwidth that a multiprocessor can take while others are idle
SIDE = 128  # rows or columns that share an operand in a block
LEAST_SIDE, LEAST_DEPTH = 4, 8  # of a contraction
FULL_SIDE = 8  # rows from which a contraction is the first choice
FEW_TASKS = 16
LEAST_PART = 128  # steps of a divided reduction


@dataclass(frozen=True)
class Contraction:
    """A reduction in which each of two operands serves many outputs. Sides start at the fastest."""

    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: Axis
    rows: dict[Matrix, int]  # that can compute it, and how often each runs for one product
    is_full: bool


class GpuWorkload(Workload):
    hardware: Gpu

    @cached_property
    def contractions(self) -> dict[str, Contraction]:
        found = ((x.name, self._contraction(x)) for x in self.stages if x.values and x.reduced)
        return {name: x for name, x in found if x}

    def _contraction(self, stage: Stage) -> Contraction | None:
        (value,), spatial = stage.values, frozenset(stage.axes)
        parts = factors(value) or accesses([value])
        depth = max(reversed(stage.reduced), key=self.sizes.__getitem__)
        sets = sorted((x.free & spatial for x in parts if depth in x.free), key=self.volume)[::-1]
        apart = [(a - b, b - a) for a in sets for b in sets if a - b and b - a]
        if not apart or self.sizes[depth] < LEAST_DEPTH or self.kernel.ordered:
            return None
        if (least := min(map(self.volume, apart[0]))) < LEAST_SIDE:
            return None
        # A thread has neighbouring columns, and few threads share a row. So the columns are the
        # side that is reduced next, or else the one along which the result is stored.
        followed, order = self.inherited[stage.name], address_order(self.kernel.stores[0])
        rank = {axis: order.index(axis) if axis in order else -1 for axis in spatial}
        n, m = sorted(
            apart[0], key=lambda side: (side <= followed, min(map(rank.__getitem__, side)))
        )
        sides = (tuple(axis for axis in reversed(stage.axes) if axis in side) for side in (m, n))
        rows = {x: operands.products(x, value, self.stages) for x in self.hardware.matrices}
        usable = {row: count for row, count in rows.items() if count}
        return Contraction(next(sides), next(sides), depth, usable, least >= FULL_SIDE)

    def _matrix_cost(self, stage: Stage) -> float:
        """Of a product on matrix units, against one multiply-add. One if they won't be used."""
        found = self.contractions.get(stage.name)
        costs = [x.cost * n / x.depth for x, n in found.rows.items()] if found else []
        return min([*costs, 1]) if found and found.is_full else 1

    def _compute(self, stage: Stage) -> float:
        if not stage.values:
            return 0
        found, inside = self.contractions.get(stage.name), terms.walk(stage.values)
        pair = factors(stage.values[0])
        most = SIDE if self._matrix_cost(stage) < 1 else 8
        shared = (min(self.volume(set(stage.span) - x.free), most) for x in inside)
        operations = sum(term_cost(x) / rows for x, rows in zip(inside, shared, strict=True))
        if pair and stage.values[0].dtype.is_integer and not (found and found.is_full):
            operations /= 4  # bytes are loaded and multiplied four at a time
        elif pair and self._matrix_cost(stage) < 1:
            operations += self._matrix_cost(stage) - 1
        blocks = {a for x in self.passes_around.get(stage.name, ()) for a in x.over}.difference(
            stage.span
        )
        steps = self.volume(stage.span) * math.ceil(self.volume(blocks) / SIDE)
        return steps * max(operations, 0.01) / WIDTH

    @cached_property
    def division(self) -> tuple[float, frozenset[Axis]]:
        options = self.divisions
        threads = self.hardware.threads
        return min(((self._time(axes, threads), axes) for axes in options), key=lambda x: x[0])

    def tasks(self, divided: frozenset[Axis]) -> float:
        """How many blocks can have a useful share. A contraction's is at least a small matrix."""
        free = divided.difference(self.kernel.ordered)
        count = float(self.volume(free))
        for found in (x for x in self.contractions.values() if x.is_full):
            sides = (min(self.volume(free.intersection(side)), 32) for side in (found.m, found.n))
            count = min(count, self.volume(free) / math.prod(sides))
        return count

    def _time(self, divided: frozenset[Axis], threads: int) -> float:
        busy = min(threads, self.tasks(divided))

        def repeats(followed: frozenset[Axis], rows: float) -> float:
            """A block has up to so many `rows` of each side that it could share this among."""
            missing = self.volume(divided - followed)
            if threads == 1:
                return 1
            if not followed & divided:
                return min(missing, 2 * busy)
            return min(missing, max(missing / rows, busy / self.tasks(divided & followed), 1))

        rows = SIDE if any(x.is_full for x in self.contractions.values()) else math.inf
        arithmetic, memory = 0.0, sum(map(self.traffic, self.kernel.stores))
        read_by, seen, before = stages.readers(self.stages), set[Load](), 0.0
        for stage in self.stages:
            followed = self.inherited[stage.name]
            own, reading = self.compute(stage) * repeats(followed, rows), 0.0
            for load in stage.loads:
                again = repeats(followed & load.free, rows) - (load not in seen)
                reading += self.traffic(load) * ((load not in seen) + again * REREAD)
                seen.add(load)
            if divided and not followed & divided:  # every block does this before all else
                before += own + reading
            else:
                arithmetic, memory = arithmetic + own, memory + reading
            if self._overflows(stage, divided & followed, read_by[stage.name]):
                memory += self.volume(stage.axes) * repeats(followed, rows) * 8
        memory *= busy / min(threads, GREED * busy)
        return (before + max(arithmetic, memory) + min(arithmetic, memory) / 2) / busy

    def _overflows(self, stage: Stage, divided: frozenset[Axis], readers: list[Stage]) -> bool:
        """Whether a tile that must be kept whole is too large for shared memory."""
        own = set(stage.axes) - divided - self.chunked
        reused = len(readers) > 1 or any(set(x.axes) - set(stage.axes) - divided for x in readers)
        if not (stage.tiles and reused and own):
            return False
        sides = (side for x in self.contractions.values() if x.is_full for side in (x.m, x.n))
        rows = min(self.volume(divided.intersection(axis for side in sides for axis in side)), 64)
        size = math.prod(axis.extent.hi for axis in own) * rows * stage.tiles[0].dtype.itemsize
        return size > min(self.hardware.private_cache / 2, 32768 if rows > 1 else 24576)

    def traffic(self, access: Load | Store) -> float:
        return super().traffic(access) * 0.6  # 13 bytes a cycle for each multiprocessor

    @cached_property
    def parts(self) -> list[int]:
        """A mask may hide much of a reduction today, and none of it later, so it gets more."""
        heavy = [x for x in self.stages if x.values and not self.is_minor(x)]
        divided = frozenset(self.kernel.axes).intersection(*(self.inherited[x.name] for x in heavy))
        tasks, loads = self.tasks(divided), [x for stage in heavy for x in in_memory(stage.values)]
        if loads and not any(x.is_full for x in self.contractions.values()):
            # A block takes all that shares its stream, and a warp's worth of neighbours in it.
            main = max(loads, key=self.traffic)
            leading = divided.intersection(address_order(main)[:1])
            tasks = self.tasks(divided & main.free) / min(self.volume(leading), self.hardware.lanes)
        if tasks * 2 > self.hardware.threads or (found := splittable(self.kernel)) is None:
            return [1]
        axis = found[1]
        many = 1.9 if axis in masks.limits(self.kernel) and tasks < FEW_TASKS else 1
        wanted = ceil_power(int(self.hardware.threads * many / tasks))
        wanted = min(wanted, typical_size(axis.extent) // LEAST_PART)
        is_shared = all(axis in x.span for x in heavy if x.reduced)
        if wanted < 2 or not is_shared or split_k(self.kernel, wanted) is None:
            return [1]
        others = [2 * wanted, max(wanted // 4, 2)]
        longest = self.division[0] * typical_size(axis.extent) / self.sizes[axis]
        pays = wanted >= 4 and longest * (1 - 1 / wanted) > WAVE + LAUNCH
        return [wanted, *others, 1] if pays else [1, wanted, *others]

    @cached_property
    def cycles(self) -> float:
        if self.keeps_too_much:
            return math.inf
        time = self.division[0]
        if (parts := self.parts[0]) > 1:  # as it will be once it is divided
            merging = 2 * parts * sum(map(self.traffic, self.kernel.stores)) / self.hardware.threads
            time = min(
                time, max(time / parts, self.serial / self.hardware.threads) + merging + WAVE
            )
        return time + sum(STAGE for x in self.stages if x.reduced) + LAUNCH


@lru_cache(maxsize=1024)
def workload(kernel: Kernel, hardware: Gpu) -> GpuWorkload:
    """Forms, plans and candidates have most of their kernels in common."""
    return GpuWorkload(kernel, hardware)
