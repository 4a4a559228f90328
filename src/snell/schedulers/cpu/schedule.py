"""A schedule for a CPU: each stage may have a vector axis, and its inner loops may be unrolled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from snell.compiler.decisions import require
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load
from snell.schedulers import stages
from snell.schedulers.cpu.hardware import Cpu
from snell.schedulers.instructions import Instruction
from snell.schedulers.schedule import Schedule, Step
from snell.schedulers.stages import ROOT, Kind, Stage, remembered

MOST_COPIES = 256  # of a stage's body, after unrolling. More would take seconds to compile


@dataclass(frozen=True)
class Vector:
    """The last loop over `axis` steps by `lanes`; over `depth`, by the instruction's depth."""

    axis: Axis
    lanes: int
    instruction: Instruction | None = None
    depth: Axis | None = None
    swapped: bool = False  # the instruction takes the factors in the other order


class NextPanel(NamedTuple):
    """Successive register tiles along `rows` each prefetch a part of an operand's next panel."""

    load: Load
    rows: Axis
    parts: int


@dataclass(frozen=True)
class CpuStage(Stage):
    vector: Vector | None = None
    prefetch: tuple[tuple[str, int], ...] = ()  # buffers, and how many bytes ahead
    next_panels: tuple[NextPanel, ...] = ()

    __hash__ = Stage.__hash__

    def finest_step(self, axis: Axis) -> int:
        """The elements of an axis that one statement covers."""
        vector = self.vector
        if vector and vector.instruction and axis == vector.depth:
            return vector.instruction.depth
        return vector.lanes if vector and axis == vector.axis else 1


@dataclass(frozen=True)
class CpuSchedule(Schedule[CpuStage]):
    hardware: Cpu

    @staticmethod
    @remembered
    def naive(kernel: Kernel, hardware: Cpu) -> CpuSchedule:
        return CpuSchedule(kernel, hardware, tuple(map(CpuStage.of, stages.cut(kernel))))

    def __reduce__(self) -> tuple[object, ...]:
        """Its steps are enough to make it again."""
        return _replayed, (self.kernel, self.hardware, self.steps)

    def verify(self) -> None:
        for stage in self.stages:
            _verify_loops(stage)
            _verify_tasks(stage)
        root, ordered = self[ROOT], self.kernel.ordered
        loops = [loop for loop in root.loops if loop.axis in ordered]
        ranks = [ordered.index(loop.axis) for loop in loops]
        in_order = ranks == sorted(ranks) and all(loop.kind is Kind.SERIAL for loop in loops)
        is_scalar = root.vector is None or root.vector.axis not in ordered
        require(in_order and is_scalar, "steps that touch the same element must keep their order")
        self.verify_places()

    def __str__(self) -> str:
        return "\n".join(self._lines(self[ROOT], "", {}))

    def _lines(self, stage: CpuStage, indent: str, steps: dict[Axis, int]) -> Iterator[str]:
        """Loops that the loops around them leave a single step aren't shown."""
        anew = {*stage.walked, *self.placement(stage.name).whole}
        steps = {axis: step for axis, step in steps.items() if axis not in anew}
        for depth, loop in enumerate([*stage.loops, None]):
            for child in self.children.get((stage.name, depth), ()):
                yield f"{indent}{child.name}:"
                yield from self._lines(child, indent + "  ", steps)
            if loop and loop.step < steps.get(loop.axis, math.inf):
                kind = "" if loop.kind is Kind.SERIAL else f" {loop.kind}"
                yield f"{indent}for {loop.name}{kind}"
                steps[loop.axis] = loop.step
                indent += "  "
        note = ""
        if stage.vector:
            note = f"  # {stage.vector.lanes} lanes of {stage.vector.axis}"
            note += f", {stage.vector.instruction.name}" if stage.vector.instruction else ""
        target = f"{stage.tiles[0].name} = " if stage.tiles else ""
        for value in stage.values:
            yield f"{indent}{target}{value}{note}"


def _replayed(kernel: Kernel, hardware: Cpu, steps: tuple[Step, ...]) -> CpuSchedule:
    return CpuSchedule.naive(kernel, hardware).replayed(steps)


def _verify_loops(stage: CpuStage) -> None:
    left = {axis: axis.extent.hi for axis in stage.span}
    seen: set[Axis] = set()
    copies = 1
    for loop in stage.loops:
        if loop.axis in seen:
            divides = loop.step < left[loop.axis] and left[loop.axis] % loop.step == 0
            require(divides, f"{loop.name} must divide the step of the loop around it")
        require(loop.kind is not Kind.PARTIAL or loop.axis in stage.reduced, "nothing to merge")
        if not loop.rolled:
            copies *= math.ceil(left[loop.axis] / loop.step)
        left[loop.axis] = loop.step
        seen.add(loop.axis)
    rolled = [loop.rolled for loop in stage.loops]
    require(rolled == sorted(rolled, reverse=True), "unrolled loops are the inner ones")
    require(copies <= MOST_COPIES, f"{stage.name} is unrolled {copies} times")
    if stage.over:
        plain = all(loop.kind is Kind.SERIAL and loop.axis in stage.over for loop in stage.loops)
        require(plain and not stage.vector, "a pass only takes its chunks in turn")
    else:
        covers_all = all(left[axis] == stage.finest_step(axis) for axis in stage.span)
        require(covers_all, "elements would be skipped")


def _verify_tasks(stage: CpuStage) -> None:
    parallel = [loop for loop in stage.loops if loop.kind is Kind.PARALLEL]
    require(not parallel or stage.name == ROOT, "only the root's loops can be tasks")
    require(list(stage.loops[: len(parallel)]) == parallel, "tasks are the outer loops")
    require(len({x.axis for x in parallel}) == len(parallel), "an axis is divided once")
