"""A schedule: a kernel's stages with their loops, and the tree that their places make.

It starts as the naive loop nest, and each step applies one named rewrite.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self

from snell.compiler.decisions import IllegalError, require
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Term
from snell.ir.digest import digest
from snell.schedulers.hardware import Hardware
from snell.schedulers.skipping import Condition
from snell.schedulers.stages import ROOT, Kind, Links, Loop, Stage, StageT

# It takes the schedule, a stage and its own arguments, and gives a new stage or a new schedule.
Rewrite = Callable[..., Any]
Position = tuple[str, int]  # a stage, and how many of its loops enclose the spot
Path = tuple[Position, ...]
Sizes = Mapping[Axis, int]


class Step(NamedTuple):
    rewrite: Rewrite
    stage: str
    arguments: tuple[str | int, ...] = ()

    @property
    def name(self) -> str:
        return self.rewrite.__name__

    def __repr__(self) -> str:
        return " ".join([self.name, self.stage, *map(str, self.arguments)])


class Placement(NamedTuple):
    path: Path  # every position on the way down from the root's start
    whole: frozenset[Axis]  # axes to compute in full, because a reader loops over them anew


TOP = Placement((), frozenset())  # the root's


class Guard(NamedTuple):
    """A stage runs only if a flag is set somewhere in scope, or anywhere along the `whole` axes."""

    flag: Term
    whole: list[Axis]


@dataclass(frozen=True)
class Schedule(ABC, Generic[StageT]):
    kernel: Kernel
    hardware: Hardware
    stages: tuple[StageT, ...]  # each after those that it reads
    steps: tuple[Step, ...] = ()  # that lead here from the naive loop nest

    @abstractmethod
    def verify(self) -> None:
        """Raise IllegalError unless it computes its kernel, and its device can run it."""

    def __getitem__(self, name: str) -> StageT:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise IllegalError(f"there is no stage {name}")

    def after(self, step: Step) -> Self:
        """One step further, unverified."""
        old, steps = self[step.stage], (*self.steps, step)
        new = step.rewrite(self, old, *step.arguments)
        if not isinstance(new, Stage):
            changed: Self = replace(new, steps=steps)
            return changed
        stages: Any = tuple(new if x is old else x for x in self.stages)
        changed = replace(self, stages=stages, steps=steps)
        if new.values is old.values:
            changed._inherit(self, old.name)
        return changed

    def _inherit(self, before: Self, rewritten: str) -> None:
        """A search builds thousands of schedules, so what a step leaves valid is kept. A stage's
        place depends only on itself and on the stages after it."""
        names = [stage.name for stage in self.stages]
        later = names[names.index(rewritten) + 1 :]
        placed = {name: before._placed[name] for name in later if name in before._placed}
        self.__dict__.update(_placed=placed, links=before.links)

    def replayed(self, steps: Iterable[Step]) -> Self:
        schedule = self
        for step in steps:
            schedule = schedule.after(step)
        schedule.verify()
        return schedule

    def replacing(self, name: str, *new: Any) -> Self:
        """With these stages in the place of one."""
        at = [stage.name for stage in self.stages].index(name)
        return replace(self, stages=(*self.stages[:at], *new, *self.stages[at + 1 :]))

    @cached_property
    def label(self) -> str:
        return digest(f"{self.kernel.key} {self.steps}")

    @property
    def heading(self) -> list[str]:
        """The lines of the comment above its code."""
        return [
            *map(str, self.kernel.buffers),
            *(f"{dim} is {dim.lo} to {dim.hi}" for dim in self.kernel.dims),
            "",
            *map(str, self.steps),
            "",
            *str(self).splitlines(),
        ]

    @cached_property
    def task_loops(self) -> list[Loop]:
        return [loop for loop in self[ROOT].loops if loop.kind is Kind.PARALLEL]

    def task_count(self, full: Sizes) -> int:
        return math.prod(math.ceil(full[loop.axis] / loop.step) for loop in self.task_loops)

    @cached_property
    def links(self) -> Links:
        return Links(self.stages)

    @cached_property
    def readers(self) -> dict[str, list[StageT]]:
        return {name: [self[x] for x in names] for name, names in self.links.readers.items()}

    @property
    def conditions(self) -> dict[str, Condition]:
        return self.links.conditions

    @cached_property
    def _placed(self) -> dict[str, Placement]:
        return {}

    def placement(self, name: str) -> Placement:
        if name not in self._placed:
            stage = self[name]
            is_root = name == ROOT
            self._placed[name] = TOP if is_root else self.among(stage, self.options(stage))
        return self._placed[name]

    def among(self, stage: Stage, options: Sequence[Placement]) -> Placement:
        """Its own option. A stage that hasn't been placed goes in the innermost loop that it
        follows."""
        require(options, f"{stage.name} has no place")
        if stage.place:
            chosen = [x for x in options if self.spot(x.path[-1]) == stage.place]
        else:
            chosen = [options[0], *(x for x in options[1:] if self._narrows(x, stage))]
        require(chosen, f"{stage.place} doesn't enclose every reader of {stage.name}")
        return chosen[-1]

    def verify_places(self) -> None:
        for stage in reversed(self.stages):
            self.placement(stage.name)

    def share(self, stage: Stage) -> float:
        """Of a stage's work that is expected to be done."""
        return self.conditions[stage.name].share if stage.name in self.conditions else 1

    def guard(self, stage: Stage) -> Guard | None:
        """For a stage that only serves reductions with a condition, unless it is inside one."""
        if stage.condition or stage.name not in self.conditions:
            return None
        around = dict(self.placement(stage.name).path)  # and how many of each one's loops
        for owner in (self[name] for name in around if name in self.conditions):
            entered = owner.loops[: around[owner.name]]
            if not owner.condition or any(loop.axis in owner.reduced for loop in entered):
                return None
        condition, anew = self.conditions[stage.name], set[Axis]()
        for reduction in (x for x in self.stages if x.condition == condition):
            for name, _ in (*self.placement(reduction.name).path, (reduction.name, 0)):
                if name not in around:
                    anew.update(self[name].walked, self.placement(name).whole)
        return Guard(condition.flag, sorted(anew & condition.flag.free))

    def _narrows(self, placement: Placement, stage: Stage) -> bool:
        """Whether the loop that was last entered leaves the stage less to compute."""
        name, depth = placement.path[-1]
        loops = self[name].loops[:depth]
        entered = loops if loops and loops[-1].kind is Kind.PARALLEL else loops[-1:]
        return any(x.axis in stage.axes and x.axis not in placement.whole for x in entered)

    def options(self, stage: Stage) -> list[Placement]:
        """Where `stage` can be computed, outermost first, given where its readers are."""
        paths = [self.path_through(name) for name in self.links.readers[stage.name]]
        # Where the way to a reader enters a stage that loops over some of these axes anew.
        entries = [
            (length, axes)
            for path in paths
            for length, (name, depth) in enumerate(path)
            if depth == 0 and (axes := self.anew(name).intersection(stage.axes))
        ]
        task_depth, options = len(self.task_loops), []
        for length, positions in enumerate(zip(*paths, strict=False), 1):
            if len(set(positions)) > 1:
                break  # the readers part ways here
            owner, depth = positions[0]
            if owner == ROOT and 0 < depth < task_depth:
                continue  # nothing runs between the loops that make up the task index
            whole = frozenset[Axis]().union(*(axes for at, axes in entries if at >= length))
            options.append(Placement(paths[0][:length], whole))
        for around in self.links.passes_around[stage.name]:
            chunk = around, len(self[around].loops)
            options = [x for x in options if chunk in x.path]
            if around == stage.within:  # it must see the whole chunk
                options = [x for x in options if not self._cuts(x.path, chunk)]
        return options

    def path_through(self, name: str) -> Path:
        """To the inside of a stage's last rolled loop."""
        rolled = sum(loop.rolled for loop in self[name].loops)
        return *self.placement(name).path, *((name, depth) for depth in range(rolled + 1))

    def anew(self, name: str) -> frozenset[Axis]:
        """The axes that a stage goes through from their start, whatever is around it."""
        return self.placement(name).whole.union(self[name].walked)

    def _cuts(self, path: Path, chunk: Position) -> bool:
        """Whether the way on from a pass's chunk goes into a stage that has the pass's axes."""
        over = set(self[chunk[0]].over)
        for name, depth in path[path.index(chunk) + 1 :]:
            entered = [self[name].loops[depth - 1].axis] if depth else self.anew(name)
            if not over.isdisjoint(entered):
                return True
        return False

    def windows(self, at: Placement, full: Sizes) -> tuple[float, dict[Axis, int]]:
        """How often a place is reached, and how much of each axis is left there."""
        sizes, visits = dict(full), 1.0
        for name, depth in at.path:
            if depth == 0:
                owner = self[name]
                sizes |= {axis: full[axis] for axis in self.anew(name)}
                continue
            loop = owner.loops[depth - 1]
            if loop.step < sizes[loop.axis]:
                visits = visits * sizes[loop.axis] / loop.step
                sizes[loop.axis] = loop.step
        if at.path == ((ROOT, 0),) and self.task_loops:  # once for each thread, before its tasks
            visits = self.hardware.threads
        return visits, sizes | {axis: full[axis] for axis in at.whole}

    def extents(self, stage: Stage, full: Sizes) -> tuple[float, dict[Axis, int]]:
        """How often a stage runs, and how much of each axis its own loops then cover."""
        visits, sizes = self.windows(self.placement(stage.name), full)
        return visits, sizes | {axis: full[axis] for axis in stage.walked}

    def largest_tile(self, stage: Stage, at: Placement) -> int:
        """The most elements that a stage would keep at a place, whatever the dims are."""
        _, sizes = self.windows(at, {axis: axis.extent.hi for axis in self.kernel.all_axes})
        return math.prod(sizes[axis] for axis in stage.axes)

    def spot(self, position: Position) -> tuple[str, str]:
        """A position by the name of its loop, which later rewrites don't shift."""
        name, depth = position
        return name, self[name].loops[depth - 1].name if depth else ""

    @cached_property
    def children(self) -> dict[Position, list[StageT]]:
        found = defaultdict[Position, list[StageT]](list)
        for stage in self.stages[:-1]:
            found[self.placement(stage.name).path[-1]].append(stage)
        return found
