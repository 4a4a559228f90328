"""How much a kernel does at typical sizes. Each scheduler turns that into its own estimate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load, Store
from snell.compiler.roles import Role
from snell.ir.symbolic import product
from snell.schedulers import heuristics, stages
from snell.schedulers.hardware import Hardware
from snell.schedulers.stages import Stage


class Division(NamedTuple):
    cycles: float
    axes: frozenset[Axis]  # that tasks divide among them


class Workload(ABC):
    def __init__(self, kernel: Kernel, hardware: Hardware) -> None:
        self.kernel, self.hardware = kernel, hardware
        self.stages = stages.cut(kernel)
        self.sizes = {axis: typical_size(axis.extent) for axis in kernel.all_axes}
        for axis in masks.limits(kernel):
            self.sizes[axis] = min(self.sizes[axis], heuristics.TYPICAL_MASKED_STEPS)
        self.readers = stages.readers(self.stages)
        self.passes_around = stages.passes_around(self.stages)
        self.inherited = stages.inherited(self.stages)
        self.conditions = stages.conditions(self.stages)
        self.chunked = {axis for stage in self.stages for axis in stage.over}  # by some pass

    def volume(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def steps(self, stage: Stage, chunk: int) -> int:
        """All that a stage takes. One that is in a pass runs again for each chunk."""
        passes = self.passes_around.get(stage.name, ())
        outside = {axis for x in passes for axis in x.over}.difference(stage.span)
        return self.volume(stage.span) * math.ceil(self.volume(outside) / chunk)

    def sharers(self, stage: Stage, term: terms.Term) -> int:
        """The steps of a stage in which a term has the same value."""
        return self.volume(set(stage.span) - term.free)

    def share(self, stage: Stage) -> float:
        """Of a stage's work that is expected to be done, since a flag lets the rest be skipped."""
        return self.conditions[stage.name].share if stage.name in self.conditions else 1

    def is_rare(self, stage: Stage) -> bool:
        return self.share(stage) < heuristics.MINOR_SHARE

    def compute(self, stage: Stage) -> float:
        """Cycles of arithmetic on one core."""
        return self._computes[stage.name] if stage.name in self._computes else self._compute(stage)

    @cached_property
    def _computes(self) -> dict[str, float]:
        return {stage.name: self._compute(stage) * self.share(stage) for stage in self.stages}

    @cached_property
    def _arithmetic(self) -> float:
        return sum(self._computes.values())

    def is_minor(self, stage: Stage) -> bool:
        share = heuristics.MINOR_SHARE_IN_PASS if stage.within else heuristics.MINOR_SHARE
        return self.is_rare(stage) or self.compute(stage) < self._arithmetic * share

    def traffic(self, access: Load | Store) -> float:
        """Cycles for one core to move all that an access touches, once."""
        buffer = access.buffer
        if buffer.role is Role.TILE:
            return 0
        elements = min(self.volume(access.free), typical_size(product(buffer.shape)))
        return elements * buffer.dtype.bits / 8 * heuristics.CYCLES_PER_BYTE

    @property
    def divisions(self) -> list[frozenset[Axis]]:
        """The sets of axes that tasks might divide among them, starting with all of the root's."""
        return list(dict.fromkeys(reversed(self.inherited.values())))

    @cached_property
    def serial(self) -> float:
        return self._time(frozenset(), 1)

    @property
    @abstractmethod
    def cycles(self) -> float: ...

    @property
    def trip_cycles(self) -> float:
        return self.cycles

    @property
    def keeps_too_much(self) -> bool:
        """Whether several stages read a tile that is too large for a task to hold."""
        for stage in self.stages:
            whole = set(stage.axes) - self.inherited[stage.name] - self.chunked
            size = math.prod(axis.extent.hi for axis in whole)
            if len(self.readers[stage.name]) > 1 and size > heuristics.LARGEST_TILE:
                return True
        return False

    @abstractmethod
    def _compute(self, stage: Stage) -> float: ...

    @abstractmethod
    def _time(self, divided: frozenset[Axis], threads: int) -> float:
        """Cycles, if so many threads take tasks that divide these axes."""
