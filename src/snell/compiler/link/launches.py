"""A kernel with the values that it is given, before those have a place in memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from snell.compiler.graph.regions import Region
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.ir.graph import Node, Op

Value = Hashable  # a node on a region's boundary, or else any name for one of its temporaries


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    values: tuple[Value, ...]  # for each of its buffers
    region: Region | None  # None for a copy into a state

    def values_of(self, buffers: Sequence[Buffer]) -> list[Value]:
        return [self.values[self.kernel.buffers.index(buffer)] for buffer in buffers]

    @property
    def reads(self) -> list[Value]:
        return self.values_of(self.kernel.reads)

    @property
    def writes(self) -> list[Value]:
        return self.values_of(self.kernel.writes)


def sharing_summaries(launches: Sequence[Launch]) -> list[Launch]:
    """Regions that read one mask, as layers do, all use the first one's summary of it."""
    kept: dict[Hashable, Launch] = {}
    renamed: dict[Value, Value] = {}
    for number, launch in enumerate(launches):
        launch = replace(launch, values=tuple(renamed.get(x, x) for x in launch.values))
        is_own = not any(isinstance(x, Node) for x in launch.writes)
        may_repeat = is_own and "skip_blocks" in launch.kernel.rules
        first = kept.setdefault((launch.kernel, *launch.reads) if may_repeat else number, launch)
        renamed.update(zip(launch.writes, first.writes, strict=True))
    return list(kept.values())


def is_state(value: Value) -> bool:
    return isinstance(value, Node) and value.op is Op.STATE
