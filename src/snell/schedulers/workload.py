"""A kernel's cost in cycles, from its bytes and operations alone. It picks the first plan."""

import math
from collections.abc import Iterable
from functools import cached_property, lru_cache

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Role
from snell.compiler.kernel.terms import Axis, Load, Store
from snell.ir.symbolic import Expr, Var, product
from snell.schedulers import stages
from snell.schedulers.hardware import Hardware
from snell.schedulers.stages import Stage

TYPICAL_DIM = 256  # the size that a bucket is planned and timed at, if it holds it
TYPICAL_LIMIT = 512  # how far a masked loop is supposed to run
TILE_ROWS, TASK_ROWS = 4, 128  # that share an operand in registers, and in a core's cache
BLOCK = 128  # steps of a pass at a time
LAUNCH = 1000  # cycles for a kernel and its barrier
CYCLES_PER_BYTE = 1 / 8  # from memory; reading a byte again from cache costs a sixteenth of it
SHARED_CACHE = 2 << 20  # bytes. Reading more than this again costs half as much as the first time
LARGEST_TILE = 1 << 22  # elements that a task may keep for several stages to read


def typical(dim: Var) -> int:
    return min(max(dim.lo, TYPICAL_DIM), dim.hi)


def typical_size(size: Expr) -> int:
    return max(size.evaluate({dim: typical(dim) for dim in size.leaves}), 1)


class Workload:
    """How much a kernel does at typical sizes."""

    def __init__(self, kernel: Kernel, hardware: Hardware) -> None:
        self.kernel, self.hardware, self.stages = kernel, hardware, stages.cut(kernel)
        self.sizes = {axis: typical_size(axis.extent) for axis in kernel.all_axes}
        self.sizes |= {a: min(self.sizes[a], TYPICAL_LIMIT) for a in masks.limits(kernel)}
        self.around = stages.passes_around(self.stages)
        self.blocked = {axis for stage in self.stages for axis in stage.over}
        self.inherited = stages.inherited(self.stages)

    def volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def compute(self, stage: Stage) -> float:
        return self._computes[stage.name] if stage.name in self._computes else self._compute(stage)

    @cached_property
    def _computes(self) -> dict[str, float]:
        return {stage.name: self._compute(stage) for stage in self.stages}

    def _compute(self, stage: Stage) -> float:
        """What doesn't vary is hoisted, or within a reduction, shared by a tile's rows."""
        inside = terms.walk(stage.values)
        most = (TILE_ROWS if x.free.intersection(stage.reduced) else math.inf for x in inside)
        shared = map(min, (self.volume(set(stage.span) - x.free) for x in inside), most)
        operations = sum(stages.cost(x) / rows for x, rows in zip(inside, shared, strict=True))
        blocks = {a for x in self.around.get(stage.name, ()) for a in x.over}.difference(stage.span)
        steps = self.volume(stage.span) * math.ceil(self.volume(blocks) / BLOCK)
        steps *= bool(stage.values)
        return steps * (operations + 0.25) / (2 * self.hardware.lanes)

    def is_minor(self, stage: Stage) -> bool:
        share = 500 if stage.within else 50  # a block's reduction is short, and waits for each step
        return self.compute(stage) < sum(map(self.compute, self.stages)) / share

    def traffic(self, access: Load | Store) -> float:
        buffer = access.buffer
        elements = min(self.volume(access.free), typical_size(product(buffer.shape)))
        return 0 if buffer.role is Role.TILE else elements * buffer.dtype.bits / 8 * CYCLES_PER_BYTE

    @cached_property
    def serial(self) -> float:
        """Cycles on one thread."""
        return self._time(frozenset(), 1)

    @cached_property
    def division(self) -> tuple[float, frozenset[Axis]]:
        """Cycles, and the axes to divide among tasks, for the best such axes.

        With fewer axes there are fewer tasks, and operands that they share are read more often.
        With more, each task repeats the stages that don't follow them all.
        """
        threads = max(self.hardware.threads, 2)
        options = dict.fromkeys(reversed(self.inherited.values()))
        times = [(self._time(axes, threads), axes) for axes in options]
        return next(x for x in times if x[0] <= min(t for t, _ in times) * 1.02)

    @property
    def per_task(self) -> float:
        """The most steps of the divided axes in a task, if each thread is to have two."""
        return self.volume(self.division[1]) / 2 / self.hardware.threads

    def _time(self, divided: frozenset[Axis], threads: int) -> float:
        def repeats(followed: frozenset[Axis], rows: int = TASK_ROWS) -> float:
            missing = self.volume(divided - followed)
            return min(missing, max(missing / rows, threads / self.volume(divided & followed), 1))

        total = sum(map(self.traffic, self.kernel.stores))
        for stage in self.stages:
            followed = self.inherited[stage.name]
            total += self.compute(stage) * repeats(followed, TASK_ROWS // 4)
            for load in stage.loads:
                needed = self.volume(load.free - (divided & followed)) * load.dtype.bits / 8
                rows = TASK_ROWS if needed <= self.hardware.private_cache / 4 else TILE_ROWS
                again = 1 / 2 if needed > SHARED_CACHE else 1 / 16
                total += self.traffic(load) * (
                    1 + (repeats(followed & load.free, rows) - 1) * again
                )
        tasks = self.volume(divided.difference(self.kernel.ordered))
        return total * min(1 / threads + 0.5 / tasks, 1) if tasks > threads else total / tasks

    @property
    def parts(self) -> list[int]:
        """How many parts a reduction might be divided into, the likeliest first."""
        heavy = (self.inherited[x.name] for x in self.stages if not self.is_minor(x))
        tasks = self.volume(frozenset(self.kernel.axes).intersection(*heavy))
        if (threads := self.hardware.threads) == 1 or tasks >= 4 * threads:
            return [1]
        return [4 * threads, 16 * threads, 1] if tasks < threads else [1, 4 * threads, 16 * threads]

    @property
    def cycles(self) -> float:
        read_by = stages.readers(self.stages)
        for stage in self.stages:
            whole = set(stage.axes) - self.inherited[stage.name] - self.blocked
            kept = math.prod(axis.extent.hi for axis in whole)
            if len(read_by[stage.name]) > 1 and kept > LARGEST_TILE:
                return math.inf
        return self.division[0] + LAUNCH


@lru_cache(maxsize=1024)
def workload(kernel: Kernel, hardware: Hardware) -> Workload:
    """Forms, plans and candidates have most of their kernels in common."""
    return (hardware.scheduler.workload if hardware.scheduler else Workload)(kernel, hardware)
