"""All that the core knows of a device: a scheduler, which costs kernels and gives them loops."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.terms import Axis

Layouts = dict[str, Layout]  # by the names of buffers


class Schedule(Protocol):
    """One way to run a kernel. Only its scheduler and its back end look inside."""

    @property
    def kernel(self) -> Kernel: ...

    @property
    def label(self) -> str:
        """The same for equal schedules, and for no others."""


class Workload(Protocol):
    """An estimate of a kernel from its bytes and operations alone, at typical sizes."""

    @property
    def cycles(self) -> float:
        """On the whole device, with its launch. Infinity if no schedule could be good."""

    @property
    def trip_cycles(self) -> float:
        """The same, for each trip of a loop. Only a device that has loops is asked."""

    @property
    def serial(self) -> float:
        """Cycles on one of the device's cores."""

    @property
    def parts(self) -> list[int]:
        """How many parts its largest reduction might be split into, the likeliest first."""

    def volume(self, axes: Iterable[Axis]) -> int:
        """The steps that these axes take together."""


S = TypeVar("S", bound=Schedule)


class Scheduler(Protocol[S]):
    @property
    def wave_cycles(self) -> int:
        """What it costs for kernels to wait for the wave before theirs."""

    def workload(self, kernel: Kernel) -> Workload: ...

    def mask_summaries(self, kernel: Kernel, earlier: Sequence[Kernel]) -> dict[str, list[Kernel]]:
        """The kernel alone, or after others that find the blocks which its masks leave empty."""

    def operand_copies(self, kernel: Kernel) -> dict[str, list[Kernel]]:
        """The kernel alone, or after others that copy its operands. The likeliest way is first."""

    def arrange(
        self, kernels: Sequence[Kernel], given: Mapping[str, Layout]
    ) -> tuple[list[Kernel], Layouts]:
        """A plan's kernels and the layouts that they ask for, if some layouts are `given`."""

    def weight_layout(self, weight: Buffer) -> Layout:
        """The last word on a weight's layout, once every kernel has asked."""

    def follow_layouts(self, kernel: Kernel) -> Kernel:
        """The kernel with the axes that suit its final layouts."""

    def schedule(self, kernel: Kernel, decisions: Decisions) -> S:
        """Raises IllegalError if the decisions don't go together."""

    def counts(self, schedule: S) -> list[float]:
        """For the cost model: a guess at the cycles that it spends on each kind of work."""
