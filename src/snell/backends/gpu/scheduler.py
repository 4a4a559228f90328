"""What the core asks of a GPU: a kernel's cost, the layouts that it wants, and its schedules."""

from dataclasses import dataclass

from snell.backends.gpu import model, recipe
from snell.backends.gpu.estimate import BlockWorkload
from snell.backends.gpu.hardware import Gpu
from snell.backends.gpu.schedule import BlockSchedule
from snell.compiler.arrange import undividing
from snell.compiler.hardware import Choose
from snell.compiler.kernel import Kernel
from snell.compiler.layout import Buffer, Layout, Role


@dataclass(frozen=True)
class BlockScheduler:
    def workload(self, kernel: Kernel, hardware: Gpu) -> BlockWorkload:
        return BlockWorkload(kernel, hardware)

    def schedule(self, work: BlockWorkload, choose: Choose) -> BlockSchedule:
        return recipe.schedule(work, choose)

    def counts(self, schedule: BlockSchedule) -> list[float]:
        return model.counts(schedule)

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
