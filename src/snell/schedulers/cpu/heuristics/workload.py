"""A kernel's cost in cycles, from its bytes and operations alone. It picks the first plan."""

import math
from functools import cached_property, lru_cache

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.kernel.work import term_cost
from snell.compiler.roles import RESIDENT, Role
from snell.ir.symbolic import product
from snell.schedulers.cpu.access import is_clamped_window, is_gather, stride
from snell.schedulers.cpu.hardware import Cpu
from snell.schedulers.heuristics import CYCLES_PER_BYTE
from snell.schedulers.stages import Stage
from snell.schedulers.workload import Division, Workload

ISSUE_WIDTH = 2  # vector instructions in a cycle
LOOP_COST = 0.25  # instructions in each step, besides its terms
GATHERED_LANE = 2  # instructions for each lane of a load that no one vector holds
CLAMPED_WINDOW = 2  # times that for a window with margins, which no tile can share among its rows
LAUNCH = 1000  # cycles for a kernel and its barrier
LONE_CALL = 25  # for one that a loop runs on the thread that it is on,
SHARED_TRIP = 3000  # and for one that it shares out, as its carries then move between the cores
CACHED_TRAFFIC = 1 / 8  # of the cost of memory, for what stays in the cores' caches between trips

# How many rows typically share an operand or a computed value.
TILE_ROWS = 4  # in registers
STAGE_ROWS = 32  # in a stage's tile
CHUNK_ROWS = 64  # in a chunk of a pass
TASK_ROWS = 128  # in a core's cache,
CACHED_SHARE = 1 / 4  # if the operand takes no more than this much of it
CHUNK = 128  # steps of a pass at a time

SHARED_CACHE = 2 << 20  # bytes that the cores can count on having together
CACHED_REREAD = 1 / 16  # of the first read's cost, to read again what fits there,
UNCACHED_REREAD = 1 / 2  # and what doesn't
IMBALANCE = 0.5  # of a task, that the last thread is still busy for
SAME_TIME = 1.02  # estimates that are this close count as equal
TASKS_PER_THREAD = 2  # at least, so that a slow core can take fewer
WORTH_SPLITTING = 100_000  # cycles in a kernel, to pay for a second that merges the parts
PARTS_PER_THREAD = 4, 16  # of a split reduction. With the first as tasks, there is no need to split
RELAYOUT_READS = 2  # of each element, for a temporary to be worth writing in panels


class CpuWorkload(Workload):
    hardware: Cpu

    def _compute(self, stage: Stage) -> float:
        """What doesn't vary is hoisted, or within a reduction, shared by a tile's rows."""
        if not stage.values:
            return 0
        operations = 0.0
        for term in terms.walk(stage.values):
            most = math.inf if term.free.isdisjoint(stage.reduced) else TILE_ROWS
            by_lane = GATHERED_LANE * self.hardware.lanes
            cost = by_lane if is_gather(term) else term_cost(term)
            operations += cost / min(self.sharers(stage, term), most)
            operations += CLAMPED_WINDOW * by_lane if is_clamped_window(term, self.kernel) else 0
        return (
            self.steps(stage, CHUNK)
            * (operations + LOOP_COST)
            / (ISSUE_WIDTH * self.hardware.lanes)
        )

    @property
    def divisions(self) -> list[frozenset[Axis]]:
        """A stage that loads nothing, such as a margin's mask, is too cheap a reason for tasks
        that each take a sliver of every row."""
        shaping = {self.inherited[x.name] for x in self.stages if x.loads or x.reduced}
        outermost = frozenset(self.kernel.axes[:1])
        return [axes for axes in super().divisions if axes in shaping or outermost <= axes]

    @cached_property
    def division(self) -> Division:
        """With fewer axes there are fewer tasks, and operands that they share are read more often.
        With more, each task repeats the stages that don't follow them all."""
        threads = max(self.hardware.threads, 2)
        options = [Division(self._time(axes, threads), axes) for axes in self.divisions]
        least = min(x.cycles for x in options)
        return next(x for x in options if x.cycles <= least * SAME_TIME)

    @property
    def per_task(self) -> float:
        """The most steps of the divided axes in a task, if each thread is to have enough tasks."""
        return self.volume(self.division.axes) / TASKS_PER_THREAD / self.hardware.threads

    def _time(self, divided: frozenset[Axis], threads: int) -> float:
        def repeats(followed: frozenset[Axis], rows: int) -> float:
            """How many tasks do the same thing, if up to so many rows share a task."""
            missing = self.volume(divided - followed)
            return min(missing, max(missing / rows, threads / self.volume(divided & followed), 1))

        total = sum(map(self.traffic, self.kernel.stores))
        for stage in self.stages:
            followed = self.inherited[stage.name]
            total += self.compute(stage) * repeats(followed, STAGE_ROWS)
            for load in stage.loads:
                nbytes = self.volume(load.free - (divided & followed)) * load.dtype.bits / 8
                is_cached = nbytes <= self.hardware.private_cache * CACHED_SHARE
                # All the rows of a chunk share its part of a matrix that every task reads.
                is_common = load.free & self.chunked and load.free.isdisjoint(self.kernel.axes)
                rows = CHUNK_ROWS if is_common else TILE_ROWS
                rereads = repeats(followed & load.free, TASK_ROWS if is_cached else rows) - 1
                reread = UNCACHED_REREAD if nbytes > SHARED_CACHE else CACHED_REREAD
                total += self.traffic(load) * (1 + rereads * reread) * self.share(stage)
        tasks = self.volume(divided.difference(self.kernel.ordered))
        return total * min(1 / threads + IMBALANCE / tasks, 1) if tasks > threads else total / tasks

    @property
    def parts(self) -> list[int]:
        threads = self.hardware.threads
        heavy = (self.inherited[x.name] for x in self.stages if not self.is_minor(x))
        tasks = self.volume(frozenset(self.kernel.axes).intersection(*heavy))
        counts = [each * threads for each in PARTS_PER_THREAD]
        if threads == 1 or self.serial < WORTH_SPLITTING or tasks >= counts[0]:
            return [1]
        if self.kernel.can_fail:  # a paged cache, of which most parts would be empty
            return [1]
        if self.conditions:  # the parts would be computed whatever the flag
            return [1]
        return [*counts, 1] if tasks < threads else [1, *counts]

    @property
    def cycles(self) -> float:
        return math.inf if self.keeps_too_much else self.division.cycles + LAUNCH

    @property
    def trip_cycles(self) -> float:
        loading = sum(self.traffic(x) for stage in self.stages for x in stage.loads)
        nbytes = (loading + sum(map(self.traffic, self.kernel.stores))) / CYCLES_PER_BYTE
        if self.keeps_too_much or nbytes > self.hardware.private_cache * self.hardware.threads:
            return self.cycles
        computing = sum(map(self.compute, self.stages))
        serial = computing + (self.serial - computing) * CACHED_TRAFFIC
        shared = serial * self.division.cycles / max(self.serial, 1)
        return min(serial + LONE_CALL, shared + SHARED_TRIP)

    @cached_property
    def first_reads(self) -> float:
        """Cycles for one core to read every operand once."""
        return sum(map(self.traffic, terms.loads(self.kernel.stores)))

    def reuse(self, stage: Stage, load: Load) -> int:
        """The results that each element serves. In a pass, those are only the rows of a chunk."""
        rows = self.volume(set(stage.axes) - load.free)
        return min(rows, CHUNK_ROWS) if load.free & self.chunked else rows

    def reuse_axes(self, stage: Stage, vector_axis: Axis | None = None) -> list[Axis]:
        """Axes along which some operand of the reduction stays the same, longest first. Of equals,
        the one along which the other operand's elements lie closest comes first."""
        operands = [x for x in stage.loads if not x.free.isdisjoint(stage.reduced)]
        if vector_axis:
            operands = [x for x in operands if vector_axis in x.free]
        axes = [axis for axis in stage.axes if any(axis not in x.free for x in operands)]

        def spacing(axis: Axis) -> int:
            strides = (abs(stride(x, axis)) for x in stage.loads if axis in x.free)
            return min(strides, default=0) if vector_axis else 0

        return sorted(axes, key=lambda axis: (-self.sizes[axis], spacing(axis)))

    def may_lay_out(self, stage: Stage, load: Load) -> bool:
        """Whether a reader gets to choose an operand's layout."""
        if load.buffer.role is Role.TEMPORARY:
            return self.volume(stage.span) > RELAYOUT_READS * typical_size(
                product(load.buffer.shape)
            )
        return load.buffer.role in RESIDENT


@lru_cache(maxsize=1024)
def workload(kernel: Kernel, hardware: Cpu) -> CpuWorkload:
    """Forms, plans and candidates have most of their kernels in common."""
    return CpuWorkload(kernel, hardware)
