"""A schedule: a kernel's stages with their loops, and the tree that their places make.

It starts as the naive loop nest, and each step applies one named rewrite.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self

from snell.compiler.decisions import require
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Term
from snell.ir.digest import digest
from snell.schedulers import stages as staging
from snell.schedulers.hardware import Hardware
from snell.schedulers.skipping import Condition
from snell.schedulers.stages import ROOT, Kind, Loop, Stage, StageT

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


@dataclass(frozen=True)
class Placement:
    path: Path  # every position on the way down from the root's start
    whole: frozenset[Axis]  # axes to compute in full, because a reader loops over them anew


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
        found = [stage for stage in self.stages if stage.name == name]
        require(found, f"there is no stage {name}")
        return found[0]

    def after(self, step: Step) -> Self:
        """One step further, unverified."""
        result = step.rewrite(self, self[step.stage], *step.arguments)
        changed: Self = self.replacing(step.stage, result) if isinstance(result, Stage) else result
        return replace(changed, steps=(*self.steps, step))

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

    @property
    def task_loops(self) -> list[Loop]:
        return [loop for loop in self[ROOT].loops if loop.kind is Kind.PARALLEL]

    def task_count(self, full: Sizes) -> int:
        return math.prod(math.ceil(full[loop.axis] / loop.step) for loop in self.task_loops)

    @cached_property
    def readers(self) -> dict[str, list[StageT]]:
        found = staging.readers(self.stages)
        return {name: [self[x.name] for x in readers] for name, readers in found.items()}

    @cached_property
    def passes_around(self) -> dict[str, set[Stage]]:
        return staging.passes_around(self.stages)

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """A stage that hasn't been placed goes in the innermost loop that it follows."""
        found = {ROOT: Placement((), frozenset())}
        for stage in reversed(self.stages[:-1]):
            options = self.options(stage, found)
            require(options, f"{stage.name} has no place")
            if stage.place:
                chosen = [x for x in options if self.spot(x.path[-1]) == stage.place]
            else:
                chosen = [options[0], *(x for x in options[1:] if self._narrows(x, stage))]
            require(chosen, f"{stage.place} doesn't enclose every reader of {stage.name}")
            found[stage.name] = chosen[-1]
        return found

    @cached_property
    def conditions(self) -> dict[str, Condition]:
        return staging.conditions(self.stages)

    def share(self, stage: Stage) -> float:
        """Of a stage's work that is expected to be done."""
        return self.conditions[stage.name].share if stage.name in self.conditions else 1

    def guard(self, stage: Stage) -> Guard | None:
        """For a stage that only serves reductions with a condition, unless it is inside one."""
        if stage.condition or stage.name not in self.conditions:
            return None
        around = dict(self.placements[stage.name].path)  # and how many of each one's loops
        for owner in (self[name] for name in around if name in self.conditions):
            entered = owner.loops[: around[owner.name]]
            if not owner.condition or any(loop.axis in owner.reduced for loop in entered):
                return None
        condition, anew = self.conditions[stage.name], set[Axis]()
        for reduction in (x for x in self.stages if x.condition == condition):
            for name, _ in (*self.placements[reduction.name].path, (reduction.name, 0)):
                if name not in around:
                    anew.update(self[name].walked, self.placements[name].whole)
        return Guard(condition.flag, sorted(anew & condition.flag.free))

    def _narrows(self, placement: Placement, stage: Stage) -> bool:
        """Whether the loop that was last entered leaves the stage less to compute."""
        name, depth = placement.path[-1]
        loops = self[name].loops[:depth]
        entered = loops if loops and loops[-1].kind is Kind.PARALLEL else loops[-1:]
        return any(x.axis in stage.axes and x.axis not in placement.whole for x in entered)

    def options(self, stage: Stage, placed: dict[str, Placement]) -> list[Placement]:
        """Where `stage` can be computed, outermost first, given where its readers are."""
        paths = []
        for reader in self.readers[stage.name]:
            rolled = sum(loop.rolled for loop in reader.loops)
            inside = ((reader.name, depth) for depth in range(rolled + 1))
            paths.append([*placed[reader.name].path, *inside])
        task_depth = len(self.task_loops)
        options = []
        for length, positions in enumerate(zip(*paths, strict=False), 1):
            if len(set(positions)) > 1:
                break  # the readers part ways here
            owner, depth = positions[0]
            if owner == ROOT and 0 < depth < task_depth:
                continue  # nothing runs between the loops that make up the task index
            below = {name for path in paths for name, _ in path[length:]} - {owner}
            anew = {axis for name in below for axis in (*self[name].walked, *placed[name].whole)}
            options.append(Placement(tuple(paths[0][:length]), frozenset(anew & {*stage.axes})))
        for around in self.passes_around[stage.name]:
            chunk = around.name, len(around.loops)
            options = [x for x in options if chunk in x.path]
            if around.name == stage.within:  # it must see the whole chunk
                options = [x for x in options if not self._cuts(x.path, chunk, placed)]
        return options

    def _cuts(self, path: Path, chunk: Position, placed: dict[str, Placement]) -> bool:
        """Whether the way on from a pass's chunk goes into a stage that has the pass's axes."""
        over = set(self[chunk[0]].over)
        for name, depth in path[path.index(chunk) + 1 :]:
            entered = [loop.axis for loop in self[name].loops[:depth]]
            if not over.isdisjoint([*self[name].walked, *placed[name].whole, *entered]):
                return True
        return False

    def windows(self, at: Placement, full: Sizes) -> tuple[float, dict[Axis, int]]:
        """How often a place is reached, and how much of each axis is left there."""
        sizes, visits = dict(full), 1.0
        for name, depth in at.path:
            owner = self[name]
            if depth == 0:
                sizes |= {a: full[a] for a in (*owner.walked, *self.placements[name].whole)}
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
        visits, sizes = self.windows(self.placements[stage.name], full)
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
            found[self.placements[stage.name].path[-1]].append(stage)
        return found
