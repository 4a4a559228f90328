"""A schedule for a CPU: each stage may have a vector axis, and its inner loops may be unrolled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from snell.compiler.decisions import require
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load, Reduce, Term
from snell.ir import dtypes
from snell.ir.graph import Combiner
from snell.schedulers import stages
from snell.schedulers.cpu.hardware import Cpu
from snell.schedulers.heuristics import LONGEST_SUM, RUN
from snell.schedulers.instructions import Instruction
from snell.schedulers.schedule import Placement, Schedule, Step
from snell.schedulers.stages import ROOT, Kind, Stage, remembered

MOST_COPIES = 256  # of a stage's body, after unrolling. More would take seconds to compile


@dataclass(frozen=True)
class Vector:
    """The last loop over `axis` steps by `lanes`. Those over `depth` and `rows` step by as much as
    the instruction takes. A copy for such a reader has a `depth`, but no instruction."""

    axis: Axis
    lanes: int
    instruction: Instruction | None = None
    depth: Axis | None = None
    swapped: bool = False  # the instruction takes the factors in the other order
    group: int = 1  # steps of `depth` that each lane holds
    rows: Axis | None = None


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
    streams: bool = False  # its results go straight to memory, past the caches
    stores_vectors: bool = False  # its tile is laid out for its own vectors, whoever reads it
    start: Term | None = None  # that its sum begins at, if not zero

    __hash__ = Stage.__hash__

    @property
    def loads(self) -> list[Load]:
        return [*super().loads, *terms.loads([self.start])] if self.start else super().loads

    def finest_step(self, axis: Axis) -> int:
        """The elements of an axis that one statement covers."""
        vector = self.vector
        if vector and axis == vector.depth:
            return vector.instruction.steps if vector.instruction else vector.group
        if vector and vector.instruction and axis == vector.rows:
            return vector.instruction.height
        return vector.lanes if vector and axis == vector.axis else 1

    @cached_property
    def register_depth(self) -> int:
        """The outermost point below which it touches only a fixed set of elements.

        It stops at a second loop over the same axis, so splitting a long sum makes it a sum of
        sums. In a long sum it also stops at a loop that would make too long a run.
        """
        seen: set[Axis] = set()
        trips = self._trips()
        longest = RUN if self._rounds() and math.prod(trips) > LONGEST_SUM else math.inf
        for depth in reversed(range(len(self.loops))):
            if (loop := self.loops[depth]).rolled:
                is_long = seen and math.prod(trips[depth:]) > longest
                if loop.axis in self.axes or loop.axis in seen or is_long:
                    return depth + 1
                seen.add(loop.axis)
        return 0

    @property
    def revisits(self) -> bool:
        """Whether a reduction comes back to each element of its tile after draining it."""
        return any(loop.axis in self.reduced for loop in self.loops[: self.register_depth])

    @property
    def is_seeded(self) -> bool:
        """Whether its accumulators begin at its `start`. Each must be a plain vector of results."""
        row = self.vector and self.vector.instruction
        is_plain = row and row.depth > 1 and row.height == 1 and not row.accumulator
        return bool(self.start and is_plain and not self.revisits)

    @property
    def runs(self) -> int:
        """How many partial sums in f32 are added to each element of its tile."""
        return math.prod(self._trips()[: self.register_depth]) if self._rounds() else 0

    def _trips(self) -> list[int]:
        """The most times that each loop adds to one accumulator."""
        left, found = {axis: axis.extent.hi for axis in self.span}, []
        for loop in self.loops:
            adds = loop.axis in self.walked and loop.kind is not Kind.PARTIAL
            found.append(math.ceil(left[loop.axis] / loop.step) if adds else 1)
            left[loop.axis] = min(left[loop.axis], loop.step)
        return found

    def _rounds(self) -> bool:
        """Whether it takes a sum in f32."""
        sums = (x for x in self.values if isinstance(x, Reduce) and x.combiner is Combiner.SUM)
        return any(x.dtype == dtypes.f32 for x in sums)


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

    def options(self, stage: Stage) -> list[Placement]:
        """A sum's start is needed before any of its loops."""
        starts = {x.name: terms.loads([x.start]) for x in self.readers[stage.name] if x.start}
        seeded = {name for name in starts if any(x.buffer in stage.tiles for x in starts[name])}
        return [x for x in super().options(stage) if seeded.isdisjoint(dict(x.path))]

    def tile_vector(self, stage: CpuStage) -> Vector | None:
        """That a stage's tile is laid out for: a reader's, or else its own. Its own comes first if
        it is added to again and again, and read only once."""
        users = [*self.readers[stage.name], stage]
        is_read_once = not any(x.reduced for x in users[:-1])
        if stage.stores_vectors or (stage.values and is_read_once and stage.revisits):
            users.reverse()
        vectors = (x.vector for x in users if x.vector)
        return next((x for x in vectors if x.axis in stage.axes or x.depth in stage.axes), None)

    def dot_of_reader(self, stage: CpuStage) -> Vector | None:
        """That of the one stage that reads a plain copy, if it takes lanes and depth from there."""
        reader, *others = self.readers[stage.name] or [stage]
        vector = reader.vector
        if others or stage.reduced or stage.carry or not stage.tiles or not vector:
            return None
        is_operand = vector.instruction and {vector.axis, vector.depth} <= set(stage.axes)
        return vector if is_operand else None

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
        target += f"{stage.start} + " if stage.start else ""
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
