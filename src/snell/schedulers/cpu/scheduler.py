"""What the core asks of a CPU: a kernel's cost, the layouts that it wants, and its schedules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.scheduler import Layouts
from snell.schedulers.cpu import layouts, repack
from snell.schedulers.cpu.hardware import Cpu
from snell.schedulers.cpu.heuristics.counts import counts
from snell.schedulers.cpu.heuristics.workload import CpuWorkload, workload
from snell.schedulers.cpu.recipe import CpuRecipe
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.summaries import kernels as summaries


@dataclass(frozen=True)
class CpuScheduler:
    hardware: Cpu
    wave_cycles = 0  # a barrier is cheap, and is part of each kernel's launch

    def workload(self, kernel: Kernel) -> CpuWorkload:
        return workload(kernel, self.hardware)

    def mask_summaries(self, kernel: Kernel, earlier: Sequence[Kernel]) -> dict[str, list[Kernel]]:
        return summaries.ways(kernel, earlier, self)

    def operand_copies(self, kernel: Kernel) -> dict[str, list[Kernel]]:
        return repack.operand_copies(self.workload(kernel))

    def arrange(
        self, kernels: Sequence[Kernel], given: Mapping[str, Layout]
    ) -> tuple[list[Kernel], Layouts]:
        return layouts.arrange(kernels, given, self.hardware)

    def weight_layout(self, weight: Buffer) -> Layout:
        """Fields that no dot product has packed are still packed, along the slowest dim."""
        if weight.shape and weight.dtype.is_field and not weight.layout.packed:
            return weight.layout.packing(weight.dtype.bits)
        return weight.layout

    def follow_layouts(self, kernel: Kernel) -> Kernel:
        return layouts.follow_layouts(kernel, self.hardware)

    def schedule(self, kernel: Kernel, decisions: Decisions) -> CpuSchedule:
        return CpuRecipe(self.workload(kernel), decisions).build()

    def counts(self, schedule: CpuSchedule) -> list[float]:
        return counts(schedule)
