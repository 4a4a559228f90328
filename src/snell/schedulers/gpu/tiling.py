"""Works outward from the heavy stages: how much of each axis a block takes at once."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.terms import Axis
from snell.schedulers import stages
from snell.schedulers.gpu.access import (
    Access,
    address_order,
    axes_of,
    ceil_power,
    in_memory,
    run_length,
)
from snell.schedulers.gpu.contractions import Block, Chooser, Sizes
from snell.schedulers.gpu.hardware import BANKS
from snell.schedulers.gpu.thrift import Thrift
from snell.schedulers.gpu.workload import WIDTH, GpuWorkload
from snell.schedulers.stages import ROOT, Stage

THREADS = 256, 128, 512, 64
MOST_SHARING = 8  # steps of the axes along which a stream stays the same
MOST_ROWS = 8  # of a stream, that one thread has sums for
ELEMENTS = 16  # for each thread, in a stage that follows no other
SECTOR = 32  # bytes that memory moves as one
WORTH_A_BLOCK = 64 << 10  # bytes of a stream
NEARLY = 0.9  # of the tasks that are wanted will do: sizes only double

Limit = Callable[[Sizes], bool]


class Tiler:
    def __init__(self, work: GpuWorkload, decisions: Decisions, thrift: Thrift) -> None:
        self.work, self.thrift, self.hardware = work, thrift, work.hardware
        self.choose = decisions.choose
        self.divided = work.division[1].difference(work.kernel.ordered)
        self.read_by = stages.readers(work.stages)
        repeated = (x for x in work.stages if work.compute(x) * WIDTH >= THREADS[0])
        self.lacking = {a for x in repeated for a in self.divided - work.inherited[x.name]}
        self.threads = 0
        self.blocks: dict[str, Block] = {}  # of the contractions
        self.streams: list[str] = []  # the other heavy reductions
        self.wishes: dict[str, Sizes] = {}  # of the stages that can't take just what is left
        self.settled: Sizes = {}  # the steps of tasks and passes, which all their stages share
        heavy = [x for x in work.stages if x.values and x.reduced and not work.is_minor(x)]
        for stage in (x for x in heavy if thrift.accumulators and x.name in work.contractions):
            if block := Chooser(self, stage, work.contractions[stage.name]).choose():
                self.blocks[stage.name], self.threads = block, block.threads
                self.anchor(stage, block.sizes, everywhere=True)
        counts = [n for n in THREADS if n <= self.hardware.most_threads]
        self.threads = self.threads or self.choose("threads", counts)
        self.enough = self.wanted_tasks(heavy)
        for stage in sorted(heavy, key=lambda x: -self.streamed(x)):
            if stage.name not in self.wishes and self.streamed(stage):
                self.streams.append(stage.name)
                self.anchor(stage, self.stream(stage), everywhere=False)
        # What no task has a part of its own in is computed once by each block, before its tasks.
        once = (x for x in work.stages if self.divided.isdisjoint(work.inherited[x.name]))
        has_prologue = self.enough and any(work.compute(x) * WIDTH >= THREADS[0] for x in once)
        self.most_blocks = round(self.enough / NEARLY) if has_prologue else 0
        self.tasks = self.settle()

    def decide(self, stage: Stage, what: str, options: Sequence[Any]) -> Any:
        """Stages with the same loops, such as two matmuls of one input, decide together."""
        return self.choose(f"{what} of {' '.join(map(str, stage.span))}", options)

    def wanted_tasks(self, heavy: Sequence[Stage]) -> float:
        """Two for each multiprocessor; or fewer, if what each repeats would outweigh its share."""
        if self.blocks:
            return 0
        units, nbytes = self.hardware.threads, sum(map(self.streamed, heavy))
        fewer = min(max(nbytes // WORTH_A_BLOCK, units // 3), 2 * units)
        likely = fewer if nbytes and self.lacking == self.divided else 2 * units
        return NEARLY * int(self.choose("tasks", [likely, *(n * units for n in (2, 1, 4, 8))]))

    def main(self, stage: Stage) -> list[Access]:
        """What it moves through global memory, the largest first."""
        return sorted(in_memory(stage.values), key=lambda x: -self.work.traffic(x))

    def streamed(self, stage: Stage) -> int:
        return sum(self.work.volume(x.free) * x.dtype.bits // 8 for x in self.main(stage)[:1])

    def order(self, stage: Stage) -> list[Axis]:
        """Its axes, from the one that is best given to neighbouring threads."""
        known = (axis for access in self.main(stage) for axis in address_order(access))
        return list(dict.fromkeys([*known, *reversed(stage.span)]))

    def shared(self, stage: Stage) -> set[Axis]:
        """The axes of a stage whose steps are those of its task or its pass."""
        over = {axis for x in self.work.passes_around[stage.name] for axis in x.over}
        over |= self.work.chunked.intersection(stage.axes)
        return over.intersection(stage.span) | self.divided & self.work.inherited[stage.name]

    def given(self, stage: Stage) -> Sizes:
        settled = {a: n for a, n in self.settled.items() if a in self.shared(stage)}
        return settled | self.wishes.get(stage.name, {})

    def anchor(self, stage: Stage, sizes: Sizes, everywhere: bool) -> None:
        """A stage's readers take its steps: all of them, or only a reduction that is around it."""
        self.wishes[stage.name] = sizes
        self.settled = {a: sizes[a] for a in self.shared(stage)} | self.settled
        for maker in self.work.stages if everywhere else [stage]:
            if maker.name in self.wishes:
                passed = {a: n for a, n in self.wishes[maker.name].items() if a in maker.axes}
                for reader in (readers := self.read_by[maker.name]):
                    is_around = len(readers) == 1 and {*reader.span} == {*maker.axes}
                    if everywhere or (is_around and reader.reduced):
                        self.wishes[reader.name] = passed | self.wishes.get(reader.name, {})

    def count(self, sizes: Mapping[Axis, int]) -> int:
        """The tasks, if these were their sizes. They take all of any other axis."""
        sizes = {**sizes, **self.settled}
        return math.prod(math.ceil(self.work.sizes[a] / sizes[a]) for a in self.divided & {*sizes})

    def leaves_tasks(self, stage: Stage, before: Sizes) -> Limit:
        shared = self.shared(stage)

        def count(sizes: Sizes) -> int:
            return self.count({axis: n for axis, n in sizes.items() if axis in shared})

        least = min(self.enough, count(before))
        return lambda sizes: count(sizes) >= least

    def stream(self, stage: Stage) -> Sizes:
        """A reduction that mostly reads: a vector for each thread, then more outputs, then more."""
        main, given = self.main(stage)[0], self.given(stage)
        vector, moving = run_length(self.work.kernel, main), axes_of(main)
        sizes = dict.fromkeys(stage.span, 1) | given
        order = [axis for axis in self.order(stage) if axis not in given]
        along, still = [x for x in order if x in moving], [x for x in stage.span if x not in moving]
        sharing = self.decide(stage, "sharing", (MOST_SHARING, 4, 2, 1)) if still else 1
        grow(sizes, [x for x in order if x in still], within(still, sharing))
        nbytes = self.decide(stage, "bytes", [self.thrift.nbytes, 64, 128, 256, 32, 16])
        each = nbytes // main.dtype.itemsize // max(volume(sizes, still) // 4, 1)
        most = self.threads * max(each, vector)
        grow(sizes, along[:1], within(moving, BANKS // main.dtype.itemsize))
        spread_out = self.leaves_tasks(stage, sizes)
        grow(sizes, along, within(moving, self.threads * vector), spread_out)
        rows = min(most, volume(sizes, moving) * MOST_ROWS)
        grow(sizes, [x for x in along if x in stage.axes], within(moving, rows), spread_out)
        grow(sizes, along, within(moving, most), spread_out)
        return sizes

    def fill(self, stage: Stage, room: Mapping[Axis, int], as_tasks: bool = False) -> Sizes:
        """A stage's tile: what it wishes for, and as much of the rest as its threads can hold."""
        ordered = self.work.kernel.ordered if stage.name == ROOT else ()
        wished = {a: n for a, n in self.wishes.get(stage.name, {}).items() if a in stage.span}
        fixed = {a: n if room[a] >= a.extent.hi else min(n, room[a]) for a, n in wished.items()}
        sizes = dict.fromkeys(stage.span, 1) | fixed | dict.fromkeys(ordered, 1)
        order = [axis for axis in self.order(stage) if axis not in fixed and axis not in ordered]
        is_open = stage.name == ROOT and order
        each = self.choose("elements", (ELEMENTS, 8, 4, 32)) if is_open else ELEMENTS
        held = within(stage.span, self.threads * max(each // (1 + int(stage.operations) // 64), 1))

        def fits(sizes: Sizes) -> bool:
            return held(sizes) and all(sizes[axis] < 2 * room[axis] for axis in order)

        for access in self.main(stage)[:2]:  # whole sectors, for a transposition too
            leading = [axis for axis in address_order(access)[:1] if axis in order]
            grow(sizes, leading, fits, within(leading, SECTOR // access.dtype.itemsize))
        grow(sizes, order, fits, within(stage.span, self.threads))
        grow(sizes, order, fits, *[self.leaves_tasks(stage, sizes)] * as_tasks)
        if not any(x.reduced for x in self.work.stages):  # their loads can then overlap
            grow(sizes, ordered[-1:], within(ordered, ELEMENTS))
        return sizes

    def settle(self) -> Sizes:
        """Decides the steps of passes and tasks that no heavy stage has, and gives the tasks'."""
        work, root = self.work, self.work.stages[-1]
        for over in (x.over for x in work.stages if x.over):
            steps = min(ceil_power(over[-1].extent.hi), self.threads)
            self.settled = dict.fromkeys(over, 1) | {over[-1]: steps} | self.settled
        known = {axis: n for axis, n in self.settled.items() if axis in self.divided}
        sizes = self.fill(root, {a: known.get(a, a.extent.hi) for a in root.axes}, as_tasks=True)
        tasks = {a: known.get(a, sizes[a]) for a in root.axes if a in self.divided}
        if not (self.blocks or self.most_blocks):  # let tasks share what they would repeat
            self.settled = {a: n for a, n in self.settled.items() if a not in self.divided}
            axes = [axis for axis in self.order(root) if axis in self.lacking]
            grow(tasks, axes, self.leaves_tasks(root, tasks))
        return tasks


def volume(sizes: Sizes, axes: Iterable[Axis]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def within(axes: Iterable[Axis], most: float) -> Limit:
    return lambda sizes: volume(sizes, axes) <= most


def grow(sizes: Sizes, axes: Iterable[Axis], *limits: Limit) -> None:
    """Double each axis in turn, while it is shorter than its extent and the limits hold."""
    for axis in axes:
        while sizes[axis] < axis.extent.hi:
            if not all(holds(sizes | {axis: 2 * sizes[axis]}) for holds in limits):
                break
            sizes[axis] *= 2
