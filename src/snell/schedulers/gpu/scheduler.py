"""What the core asks of a GPU: a kernel's cost, the layouts that it wants, and its schedules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from snell.compiler.decisions import Decisions
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.terms import Load
from snell.compiler.plan.layouts import division_free
from snell.compiler.roles import Role
from snell.compiler.scheduler import Layouts
from snell.schedulers.gpu import recipe
from snell.schedulers.gpu.hardware import Gpu
from snell.schedulers.gpu.heuristics import memory
from snell.schedulers.gpu.heuristics.counts import counts
from snell.schedulers.gpu.heuristics.workload import WAVE, GpuWorkload, workload
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.summaries import kernels as summaries


@dataclass(frozen=True)
class GpuScheduler:
    hardware: Gpu
    wave_cycles = WAVE

    def workload(self, kernel: Kernel) -> GpuWorkload:
        return workload(kernel, self.hardware)

    def mask_summaries(self, kernel: Kernel, earlier: Sequence[Kernel]) -> dict[str, list[Kernel]]:
        return summaries.ways(kernel, earlier, self)

    def operand_copies(self, kernel: Kernel) -> dict[str, list[Kernel]]:
        return {"in place": [kernel]}

    def arrange(
        self, kernels: Sequence[Kernel], given: Mapping[str, Layout]
    ) -> tuple[list[Kernel], Layouts]:
        """The heaviest reader of a value has its way."""
        layouts = {}
        for work in sorted(map(self.workload, kernels), key=lambda x: x.serial):
            for load in (x for stage in work.stages for x in stage.loads):
                if layout := _as_read(load):
                    layouts[load.buffer.name] = layout
        return list(kernels), layouts

    def weight_layout(self, weight: Buffer) -> Layout:
        return weight.layout

    def follow_layouts(self, kernel: Kernel) -> Kernel:
        return kernel

    def schedule(self, kernel: Kernel, decisions: Decisions) -> GpuSchedule:
        return recipe.schedule(self.workload(kernel), decisions)

    def counts(self, schedule: GpuSchedule) -> list[float]:
        return counts(schedule)


def _as_read(load: Load) -> Layout | None:
    if load.buffer.role is Role.WEIGHT:
        return memory.packing(load.buffer)
    return division_free(load) if load.buffer.role is Role.TEMPORARY else None
