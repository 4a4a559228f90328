"""What the core asks of a GPU: a kernel's cost, the layouts that it wants, and its schedules."""

from dataclasses import dataclass

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout, Role
from snell.schedulers.cpu.layouts import undividing
from snell.schedulers.gpu import counts, recipe
from snell.schedulers.gpu.hardware import Gpu
from snell.schedulers.gpu.schedule import BlockSchedule
from snell.schedulers.gpu.workload import BlockWorkload
from snell.schedulers.hardware import Choose


@dataclass(frozen=True)
class BlockScheduler:
    def workload(self, kernel: Kernel, hardware: Gpu) -> BlockWorkload:
        return BlockWorkload(kernel, hardware)

    def schedule(self, work: BlockWorkload, choose: Choose) -> BlockSchedule:
        return recipe.schedule(work, choose)

    def counts(self, schedule: BlockSchedule) -> list[float]:
        return counts.counts(schedule)

    def layouts(self, work: BlockWorkload) -> dict[Buffer, Layout]:
        """Rows suit every reader. Fields of up to four bits take four each, so that a word holds
        two dot products' worth. Wider ones take a byte."""
        wanted = {}
        for load in (x for stage in work.stages for x in stage.loads):
            buffer, last = load.buffer, len(load.index) - 1
            if buffer.role is Role.WEIGHT and 1 < buffer.dtype.bits <= 4 and last >= 0:
                outer = ((dim, 1) for dim in range(last))
                wanted[buffer] = Layout((*outer, (last, 8), (last, 1), (last, 4)), packed=4)
            elif buffer.role is Role.TEMPORARY and (layout := undividing(load)):
                wanted[buffer] = layout
        return wanted
