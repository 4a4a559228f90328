"""Works outward from the heavy stages: how much of each axis a block takes at once.

Contractions choose first, then the other heavy reductions, which are called streams since they
mostly read. Every other stage takes what those leave.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.terms import Axis
from snell.schedulers.gpu import space
from snell.schedulers.gpu.access import (
    Access,
    address_order,
    axes_of,
    ceil_power,
    in_memory,
    run_length,
)
from snell.schedulers.gpu.heuristics import contractions, tiles
from snell.schedulers.gpu.heuristics.budgets import ResourceBudget
from snell.schedulers.gpu.heuristics.workload import GpuWorkload
from snell.schedulers.gpu.tiles import ContractionTile, Frame, TileSizes
from snell.schedulers.recipe import decision
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import ROOT, Stage

T = TypeVar("T")
Limit = Callable[[TileSizes], bool]


class Tiler:
    def __init__(self, work: GpuWorkload, decisions: Decisions, budget: ResourceBudget) -> None:
        self.work, self.hardware, self.budget = work, work.hardware, budget
        self.choose = decisions.choose
        self.threads = 0
        self.contractions: dict[str, ContractionTile] = {}
        self.streams: list[str] = []
        self.pinned: dict[str, TileSizes] = {}  # of the stages that can't take just what is left
        self.settled: TileSizes = {}  # the steps of tasks and passes, which all their stages share

        substantial = [x for x in work.stages if tiles.is_substantial(work, x)]
        # For each such stage, the axes along which neighbouring tasks would each compute it.
        unfollowed = [work.divided - work.inherited[x.name] for x in substantial]
        self.repeated_along = frozenset[Axis]().union(*unfollowed)

        heavy = [x for x in work.stages if x.values and x.reduced and not work.is_minor(x)]
        self.tile_contractions(heavy)
        if not self.threads:
            legal = space.thread_counts(self.hardware)
            self.threads = self.choose("threads", legal, tiles.thread_counts(work))
        wanted = 0 if self.contractions else self.wanted_tasks(heavy)
        self.least_tasks = tiles.NEARLY * wanted
        self.tile_streams(heavy)
        # What no task has a part of its own in is computed once by each block, before its tasks.
        has_prologue = work.divided in unfollowed
        self.most_blocks = wanted if has_prologue else 0
        self.tasks = self.settle()

    def decide(self, what: str, stage: Stage, legal: Iterable[T], likely: Iterable[T]) -> T:
        return self.choose(decision(what, stage), legal, likely)

    # What stages have in common

    def global_accesses(self, stage: Stage) -> list[Access]:
        """What it moves through global memory, the largest first."""
        return sorted(in_memory(stage.values), key=lambda x: -self.work.traffic(x))

    def order(self, stage: Stage) -> list[Axis]:
        """Its axes, from the one that is best given to neighbouring threads."""
        known = (axis for access in self.global_accesses(stage) for axis in address_order(access))
        return list(dict.fromkeys([*known, *reversed(stage.span)]))

    def shared_axes(self, stage: Stage) -> set[Axis]:
        """The axes of a stage whose steps are those of its task or its pass."""
        work = self.work
        of_passes = {axis for x in work.passes_around[stage.name] for axis in x.over}
        of_passes |= work.chunked.intersection(stage.axes)
        of_tasks = work.divided & work.inherited[stage.name]
        return of_passes.intersection(stage.span) | of_tasks

    def given(self, stage: Stage) -> TileSizes:
        shared = self.shared_axes(stage)
        settled = {axis: size for axis, size in self.settled.items() if axis in shared}
        return settled | self.pinned.get(stage.name, {})

    def pin(self, stage: Stage, sizes: TileSizes) -> None:
        self.pinned[stage.name] = sizes
        self.settled = {axis: sizes[axis] for axis in self.shared_axes(stage)} | self.settled

    def pass_on(self, maker: Stage, reader: Stage) -> None:
        """Let a reader take a tile in the steps in which it is made."""
        made = {axis: size for axis, size in self.pinned[maker.name].items() if axis in maker.axes}
        self.pinned[reader.name] = made | self.pinned.get(reader.name, {})

    def reduction_around(self, stage: Stage) -> Stage | None:
        """Its only reader, if that reduces its results further and has no other axes."""
        reader, *others = self.work.readers[stage.name]
        is_around = not others and reader.reduced and set(reader.span) == set(stage.axes)
        return reader if is_around else None

    # Tasks

    def wanted_tasks(self, heavy: Sequence[Stage]) -> int:
        nbytes = sum(map(self.streamed_bytes, heavy))
        likely = tiles.task_counts(self.hardware, nbytes, self.repeated_along == self.work.divided)
        return self.choose("tasks", space.task_counts(self.hardware, likely[0]), likely)

    def count_tasks(self, sizes: Sizes) -> int:
        """If these were their sizes. They take all of any other axis."""
        work, sizes = self.work, {**sizes, **self.settled}
        return math.prod(math.ceil(work.sizes[x] / sizes[x]) for x in work.divided & set(sizes))

    def leaves_tasks(self, stage: Stage, before: TileSizes) -> Limit:
        """Holds while a stage's tile leaves enough tasks, or no fewer than there were."""
        shared = self.shared_axes(stage)

        def count(sizes: TileSizes) -> int:
            return self.count_tasks({axis: n for axis, n in sizes.items() if axis in shared})

        least = min(self.least_tasks, count(before))
        return lambda sizes: count(sizes) >= least

    def settle(self) -> TileSizes:
        """Decides the steps of passes and tasks that no heavy stage has, and gives the tasks'."""
        work, root = self.work, self.work.stages[-1]
        for over in (x.over for x in work.stages if x.over):
            chunk = min(ceil_power(over[-1].extent.hi), self.threads)
            self.settled = dict.fromkeys(over, 1) | {over[-1]: chunk} | self.settled
        known = {axis: size for axis, size in self.settled.items() if axis in work.divided}
        room = {axis: known.get(axis, axis.extent.hi) for axis in root.axes}
        sizes = self.fill(root, room, as_tasks=True) | known
        tasks = {axis: sizes[axis] for axis in root.axes if axis in work.divided}
        if not (self.contractions or self.most_blocks):  # let tasks share what they would repeat
            self.settled = {axis: n for axis, n in self.settled.items() if axis not in known}
            axes = [axis for axis in self.order(root) if axis in self.repeated_along]
            _grow(tasks, axes, self.leaves_tasks(root, tasks))
        return tasks

    # Contractions

    def tile_contractions(self, heavy: Sequence[Stage]) -> None:
        """Every stage downstream of one takes its steps, so that results can stay in registers."""
        for stage in (x for x in heavy if x.name in self.work.contractions):
            tile = self.contraction_tile(self.frame(stage))
            if tile is None:
                continue
            self.contractions[stage.name], self.threads = tile, tile.threads
            self.pin(stage, tile.sizes)
            for maker in self.work.stages:
                if maker.name in self.pinned:
                    for reader in self.work.readers[maker.name]:
                        self.pass_on(maker, reader)

    def frame(self, stage: Stage) -> Frame:
        contraction, around = self.work.contractions[stage.name], self.reduction_around(stage)
        is_first = stage.name not in self.pinned
        return Frame(
            stage,
            contraction,
            given=self.given(stage),
            threads=self.threads,
            is_first=is_first,
            is_chained=not is_first or not self.work.chunked.isdisjoint(contraction.n),
            outer=around.walked[-1] if around and around.walked else None,
        )

    def contraction_tile(self, frame: Frame) -> ContractionTile | None:
        """None if it is to be an ordinary reduction."""
        work, budget, stage, contraction = self.work, self.budget, frame.stage, frame.contraction
        families = space.families(contraction)
        shapes = {name: space.tiles(frame, rows, self.hardware) for name, rows in families.items()}
        legal = [space.NONE, *(name for name in shapes if shapes[name])]
        likely = contractions.instructions(work, frame, budget, families, shapes)
        name = self.decide("instruction", stage, legal, likely)
        if name == space.NONE:
            return None

        covers = shapes[name]
        best = contractions.tiles(work, frame, budget, families[name], covers, self.count_tasks)
        shape = self.decide("tile", stage, covers, best)
        (row, sides), (_, _, threads) = covers[shape], shape

        depth = frame.given.get(contraction.k)
        if depth is None:
            depths = space.depths(contraction.k, row)
            depth = self.decide("depth", stage, depths, contractions.depths(frame, budget, row))
        if row and depth < row.depth:
            return None
        sizes = dict.fromkeys(stage.span, 1) | sides | {contraction.k: depth}
        outer = contractions.outer_steps(frame, budget, row, depth)
        return ContractionTile(contraction, row, sizes, threads, frame.is_chained, outer)

    # Streams

    def streamed_bytes(self, stage: Stage) -> int:
        """Of its largest access."""
        largest = self.global_accesses(stage)[:1]
        return sum(self.work.volume(x.free) * x.dtype.bits // 8 for x in largest)

    def tile_streams(self, heavy: Sequence[Stage]) -> None:
        for stage in sorted(heavy, key=lambda x: -self.streamed_bytes(x)):
            if stage.name not in self.pinned and self.streamed_bytes(stage):
                self.streams.append(stage.name)
                self.pin(stage, self.stream_tile(stage))
                if around := self.reduction_around(stage):
                    self.pass_on(stage, around)

    def stream_tile(self, stage: Stage) -> TileSizes:
        """A vector for each thread, then more outputs, and then more steps of the reduction."""
        stream, given = self.global_accesses(stage)[0], self.given(stage)
        moving, itemsize = axes_of(stream), stream.dtype.itemsize
        still = [axis for axis in stage.span if axis not in moving]
        free = [axis for axis in self.order(stage) if axis not in given]
        sizes = dict.fromkeys(stage.span, 1) | given
        if still:
            sharing = self.decide("sharing", stage, space.SHARINGS, tiles.SHARINGS)
            _grow(sizes, [axis for axis in free if axis in still], _within(still, sharing))

        likely = tiles.stream_bytes(self.budget, self.threads)
        nbytes = self.decide("bytes", stage, space.STREAM_BYTES, likely)
        vector = run_length(self.work.kernel, stream, self.hardware)
        each = tiles.stream_elements(nbytes, itemsize, _volume(sizes, still))
        most = self.threads * max(each, vector)
        along = [axis for axis in free if axis in moving]
        _grow(sizes, along[:1], _within(moving, self.hardware.bank_bytes // itemsize))
        leaves_tasks = self.leaves_tasks(stage, sizes)
        _grow(sizes, along, _within(moving, self.threads * vector), leaves_tasks)
        with_rows = min(most, _volume(sizes, moving) * tiles.MOST_ROWS)
        outputs = [axis for axis in along if axis in stage.axes]
        _grow(sizes, outputs, _within(moving, with_rows), leaves_tasks)
        _grow(sizes, along, _within(moving, most), leaves_tasks)
        return sizes

    # Other stages

    def fill(self, stage: Stage, room: Sizes, as_tasks: bool = False) -> TileSizes:
        """A stage's tile: its pinned sizes, and as much of the rest as its threads can hold."""
        ordered = self.work.kernel.ordered if stage.name == ROOT else ()
        fixed = {
            axis: size if room[axis] >= axis.extent.hi else min(size, room[axis])
            for axis, size in self.pinned.get(stage.name, {}).items()
            if axis in stage.span
        }
        sizes = dict.fromkeys(stage.span, 1) | fixed | dict.fromkeys(ordered, 1)
        free = [axis for axis in self.order(stage) if axis not in fixed and axis not in ordered]
        each = tiles.ELEMENTS[0]
        if stage.name == ROOT and free:
            each = self.choose("elements", space.ELEMENTS, tiles.ELEMENTS)
        is_held = _within(stage.span, self.threads * tiles.elements_per_thread(stage, each))

        def fits(sizes: TileSizes) -> bool:
            return is_held(sizes) and all(sizes[axis] < 2 * room[axis] for axis in free)

        for access in self.global_accesses(stage)[: tiles.COALESCED]:
            leading = [axis for axis in address_order(access)[:1] if axis in free]
            sector = self.hardware.sector_bytes // access.dtype.itemsize
            _grow(sizes, leading, fits, _within(leading, sector))
        _grow(sizes, free, fits, _within(stage.span, self.threads))
        limits = [fits, self.leaves_tasks(stage, sizes)] if as_tasks else [fits]
        _grow(sizes, free, *limits)
        if not any(x.reduced for x in self.work.stages):
            _grow(sizes, ordered[-1:], _within(ordered, tiles.ORDERED_STEPS))
        return sizes


def _volume(sizes: TileSizes, axes: Iterable[Axis]) -> int:
    return math.prod(sizes[axis] for axis in axes)


def _within(axes: Iterable[Axis], most: float) -> Limit:
    return lambda sizes: _volume(sizes, axes) <= most


def _grow(sizes: TileSizes, axes: Iterable[Axis], *limits: Limit) -> None:
    """Double each axis in turn, while it is shorter than its extent and the limits hold."""
    for axis in axes:
        while sizes[axis] < axis.extent.hi:
            if not all(holds(sizes | {axis: 2 * sizes[axis]}) for holds in limits):
                break
            sizes[axis] *= 2
