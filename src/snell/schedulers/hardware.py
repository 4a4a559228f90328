"""What a back end tells the core about its device: sizes, and instructions as data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from snell.ir.dtypes import DType, Range

if TYPE_CHECKING:
    from snell.compiler.kernel.kernel import Kernel
    from snell.compiler.kernel.layout import Buffer, Layout
    from snell.schedulers.schedule import Schedule
    from snell.schedulers.workload import Workload

Choose = Callable[[str, Sequence[Any]], Any]  # picks one of a named decision's options


@dataclass(frozen=True)
class Instruction:
    """A row of an instruction table. It computes this loop nest:

        for lane < lanes: for k < depth: acc[lane] += a[lane, k] * b[lane, k]

    Each operand is a vector of `lanes * depth` elements, with k running fastest.
    """

    name: str
    text: str  # the new accumulator, from {acc}, {a} and {b}
    operands: tuple[DType, DType]
    result: DType
    lanes: int
    depth: int = 1
    cost: float = 1  # machine instructions issued
    temporaries: int = 0  # vector registers needed besides operands and accumulators
    accumulator: DType | None = None  # if it isn't the result's type; `finish` then converts it
    finish: str = "{acc}"
    magnitude: int | None = None  # exact only while |b| is at most this,
    product: int | None = None  # and |a * b|,
    total: int | None = None  # and the sum of |a * b| over the whole reduction

    def exact(self, a: Range, b: Range, terms: int) -> bool:
        """Whether summing so many products of integers in these ranges loses nothing."""
        largest_a, largest_b = (max(-low, high) for low, high in (a, b))
        largest = largest_a * largest_b
        limits = (largest_b, self.magnitude), (largest, self.product), (largest * terms, self.total)
        fits = self.operands[0].holds(a) and self.operands[1].holds(b)
        return fits and all(limit is None or value <= limit for value, limit in limits)


class Scheduler(Protocol):
    """A back end's own way to cost and shape kernels, where a task isn't one thread's work."""

    def workload(self, kernel: Kernel, hardware: Any) -> Workload: ...
    def layouts(self, work: Any) -> dict[Buffer, Layout]: ...
    def schedule(self, work: Any, choose: Choose) -> Schedule: ...
    def counts(self, schedule: Any) -> list[float]: ...


@dataclass(frozen=True)
class Hardware:
    name: str
    lanes: int  # of 32 bits, in a vector register
    registers: int
    threads: int
    private_cache: int  # bytes in a core's own largest cache
    instructions: tuple[Instruction, ...] = ()
    scheduler: Scheduler | None = None
    wave_cycles: int = 0  # that kernels which run side by side wait, all together, for those before

    @property
    def panel(self) -> int:
        """Columns that a repacked operand keeps side by side: two vectors, or a cache line."""
        return max(2 * self.lanes, 16)
