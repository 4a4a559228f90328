"""A schedule: a kernel's stages with their loops, and the tree that their places make."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, digest
from snell.errors import CompilerError
from snell.schedulers import stages as staging
from snell.schedulers.hardware import Hardware
from snell.schedulers.stages import ROOT, Kind, Loop, Stage

MOST_COPIES = 256  # of a stage's body, after unrolling

Step = tuple[str | int, ...]  # a rewrite's name, the stage's, and its other arguments
Position = tuple[str, int]  # a stage, and how many of its loops enclose the spot
Path = tuple[Position, ...]


class IllegalError(CompilerError):
    """A rewrite doesn't apply, or would change what the kernel computes."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise IllegalError(problem)


@dataclass(frozen=True)
class Placement:
    path: Path  # every position on the way down from the root's start
    whole: frozenset[Axis]  # axes to compute in full, because a reader loops over them anew


@dataclass(frozen=True)
class Schedule:
    kernel: Kernel
    hardware: Hardware
    stages: tuple[Stage, ...]  # each after those that it reads
    steps: tuple[Step, ...] = ()  # that lead here from the naive loop nest

    @staticmethod
    def naive(kernel: Kernel, hardware: Hardware) -> Schedule:
        return Schedule(kernel, hardware, staging.cut(kernel))

    def __getitem__(self, name: str) -> Stage:
        found = [stage for stage in self.stages if stage.name == name]
        require(found, f"there is no stage {name}")
        return found[0]

    @cached_property
    def label(self) -> str:
        return digest(f"{self.kernel.key} {self.steps}")

    @cached_property
    def readers(self) -> dict[str, list[Stage]]:
        return staging.readers(self.stages)

    @cached_property
    def passes_around(self) -> dict[str, set[Stage]]:
        return staging.passes_around(self.stages)

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """A stage that hasn't been placed goes in the innermost loop that it follows."""
        found = {ROOT: Placement((), frozenset())}
        for stage in reversed(self.stages[:-1]):
            require(options := self.options(stage, found), f"{stage.name} has no place")
            first, *inner = options
            if stage.place:
                chosen = [x for x in options if self.spot(x.path[-1]) == stage.place]
            else:
                chosen = [first, *(x for x in inner if self._narrows(x, stage))]
            require(chosen, f"{stage.place} doesn't enclose every reader of {stage.name}")
            found[stage.name] = chosen[-1]
        return found

    def _narrows(self, placement: Placement, stage: Stage) -> bool:
        name, depth = placement.path[-1]
        loops = self[name].loops[:depth]
        entered = loops if loops and loops[-1].kind is Kind.PARALLEL else loops[-1:]
        return any(x.axis in stage.axes and x.axis not in placement.whole for x in entered)

    def options(self, stage: Stage, placed: dict[str, Placement]) -> list[Placement]:
        """Where `stage` can be computed, outermost first, given where its readers are."""
        paths = []
        for reader in self.readers[stage.name]:
            rolled = sum(loop.rolled for loop in reader.loops)
            inside = ((reader.name, n) for n in range(rolled + 1))
            paths.append([*placed[reader.name].path, *inside])
        tasks = sum(loop.kind is Kind.PARALLEL for loop in self[ROOT].loops)
        options = []
        for length, here in enumerate(zip(*paths, strict=False), 1):
            if len(set(here)) > 1:
                break
            if here[0][0] == ROOT and 0 < here[0][1] < tasks:
                continue  # nothing runs between the loops that make up the task index
            below = {name for path in paths for name, _ in path[length:]} - {here[0][0]}
            anew = {axis for name in below for axis in (*self[name].walked, *placed[name].whole)}
            options.append(Placement(tuple(paths[0][:length]), frozenset(anew & {*stage.axes})))
        for around in self.passes_around[stage.name]:
            block = around.name, len(around.loops)
            options = [x for x in options if block in x.path]
            if around.name == stage.within:  # it must see the whole block
                options = [x for x in options if not self._cuts(x.path, block, placed)]
        return options

    def _cuts(self, path: Path, block: Position, placed: dict[str, Placement]) -> bool:
        """Whether the way on from a pass's block goes into a stage that has the pass's axes."""
        after, over = path[path.index(block) + 1 :], set(self[block[0]].over)
        entered = ((self[name], depth) for name, depth in after)
        cut = (
            (*x.walked, *placed[x.name].whole, *(y.axis for y in x.loops[:n])) for x, n in entered
        )
        return any(map(over.intersection, cut))

    def windows(self, at: Placement, full: Mapping[Axis, int]) -> tuple[float, dict[Axis, int]]:
        """How often a place is reached, and how much of each axis is left there."""
        sizes, runs = dict(full), 1.0
        for name, depth in at.path:
            owner = self[name]
            if depth == 0:
                sizes |= {a: full[a] for a in (*owner.walked, *self.placements[name].whole)}
            elif (loop := owner.loops[depth - 1]).step < sizes[loop.axis]:
                runs, sizes[loop.axis] = runs * sizes[loop.axis] / loop.step, loop.step
        if at.path == ((ROOT, 0),) and any(x.kind is Kind.PARALLEL for x in self[ROOT].loops):
            runs = self.hardware.threads
        return runs, sizes | {axis: full[axis] for axis in at.whole}

    def spot(self, position: Position) -> tuple[str, str]:
        """A position by the name of its loop, which later rewrites don't shift."""
        name, depth = position
        return name, self[name].loops[depth - 1].name if depth else ""

    @cached_property
    def children(self) -> dict[Position, list[Stage]]:
        found = defaultdict[Position, list[Stage]](list)
        for stage in self.stages[:-1]:
            found[self.placements[stage.name].path[-1]].append(stage)
        return found

    def verify(self) -> None:
        for stage in self.stages:
            _verify_loops(stage)
            parallel = [loop for loop in stage.loops if loop.kind is Kind.PARALLEL]
            require(not parallel or stage.name == ROOT, "only the root's loops can be tasks")
            require(list(stage.loops[: len(parallel)]) == parallel, "tasks are the outer loops")
            require(len({x.axis for x in parallel}) == len(parallel), "an axis is divided once")
        root, ordered = self[ROOT], self.kernel.ordered
        loops = [loop for loop in root.loops if loop.axis in ordered]
        ranks = [ordered.index(loop.axis) for loop in loops]
        keeps = ranks == sorted(ranks) and all(loop.kind is Kind.SERIAL for loop in loops)
        lanes = root.vector is None or root.vector.axis not in ordered
        require(keeps and lanes, "steps that touch the same element must keep their order")
        require(self.placements, "")

    def __str__(self) -> str:
        return "\n".join(self._lines(self[ROOT], "", {}))

    def _lines(self, stage: Stage, indent: str, steps: dict[Axis, int]) -> Iterator[str]:
        """Loops that the loops around them leave a single step aren't shown."""
        anew = {*stage.walked, *self.placements[stage.name].whole}
        steps = {axis: step for axis, step in steps.items() if axis not in anew}
        for depth in range(len(stage.loops) + 1):
            for child in self.children.get((stage.name, depth), ()):
                yield f"{indent}{child.name}:"
                yield from self._lines(child, indent + "  ", steps)
            for loop in stage.loops[depth : depth + 1]:
                if loop.step < steps.get(loop.axis, math.inf):
                    kind = "" if loop.kind is Kind.SERIAL else f" {loop.kind}"
                    yield f"{indent}for {loop.name}{kind}"
                    steps[loop.axis], indent = loop.step, indent + "  "
        note = ""
        if vector := stage.vector:
            using = f", {vector.instruction.name}" if vector.instruction else ""
            note = f"  # {vector.lanes} lanes of {vector.axis}{using}"
        for n, value in enumerate(stage.values):
            yield indent + (f"{stage.tiles[n].name} = " if stage.tiles else "") + f"{value}{note}"


def _verify_loops(stage: Stage) -> None:
    left = {axis: axis.extent.hi for axis in stage.span}
    seen: set[Axis] = set()
    copies = 1
    for loop in stage.loops:
        divides = left[loop.axis] % loop.step == 0 < left[loop.axis] - loop.step
        nests = loop.axis not in seen or divides
        require(nests, f"{loop.name} must divide the step of the loop around it")
        require(loop.kind is not Kind.PARTIAL or loop.axis in stage.reduced, "nothing to merge")
        copies *= 1 if loop.rolled else math.ceil(left[loop.axis] / loop.step)
        left[loop.axis] = loop.step
        seen.add(loop.axis)
    rolled = [loop.rolled for loop in stage.loops]
    require(rolled == sorted(rolled, reverse=True), "unrolled loops are the inner ones")
    require(copies <= MOST_COPIES, f"{stage.name} is unrolled {copies} times")
    if stage.over:
        plain = all(loop.kind is Kind.SERIAL and loop.axis in stage.over for loop in stage.loops)
        return require(plain and not stage.vector, "a pass only takes its blocks in turn")
    require(all(left[a] == finest_step(stage, a) for a in stage.span), "elements would be skipped")


def finest_step(stage: Stage, axis: Axis) -> int:
    vector = stage.vector
    if vector and vector.instruction and axis == vector.depth:
        return vector.instruction.depth
    return vector.lanes if vector and axis == vector.axis else 1


def with_finest(loops: tuple[Loop, ...], axis: Axis, step: int) -> tuple[Loop, ...]:
    """The loops once each step of `axis` does `step` elements."""
    if any(loop.axis == axis and loop.step == step for loop in loops) and step > 1:
        return tuple(loop for loop in loops if (loop.axis, loop.step) != (axis, 1))
    return tuple(Loop(axis, step, x.kind) if (x.axis, x.step) == (axis, 1) else x for x in loops)
