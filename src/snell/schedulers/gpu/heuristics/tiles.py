"""How large blocks and tasks should be, and the tiles of stages that aren't contractions."""

from snell.compiler.kernel import masks
from snell.compiler.kernel.kernel import Kernel
from snell.schedulers.gpu import storage
from snell.schedulers.gpu.hardware import Gpu
from snell.schedulers.gpu.heuristics.budgets import ResourceBudget
from snell.schedulers.gpu.heuristics.workload import GpuWorkload
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.stages import Stage

THREADS = 256, 128, 512, 64  # in a block: enough to hide latency, and few enough to meet quickly
SUBSTANTIAL = 256  # operations, about one for each thread, that a task shouldn't repeat lightly

TASKS_PER_MULTIPROCESSOR = 2, 1, 4, 8  # with two, one works while the other waits
WORTH_A_TASK = 64 << 10  # bytes of a stream, where each task repeats some work
LEAST_BUSY_SHARE = 3  # even then, one in so many multiprocessors should have a task
NEARLY = 0.9  # of the tasks that are wanted will do, since sizes only double

BANDS = 16, 8, 4  # tasks that run side by side then cover a square, and read the least

SHARINGS = 8, 4, 2, 1  # outputs that use each element of a stream while it is in a register
FREE_SHARING = 4  # beyond so many, their sums take registers from what is loaded
STREAM_BYTES = 64, 128, 256, 32, 16  # for each thread: enough in flight to fill the bandwidth
MOST_ROWS = 8  # of a stream, that one thread has sums for

ELEMENTS = 16, 8, 4, 32  # for each thread of a stage that follows no other: a few vectors
LONG_BODY = 64  # operations. A thread takes fewer elements for each so many, to bound its code
ORDERED_STEPS = 16  # of a scan or a scatter that a thread takes at once, so that loads overlap
COALESCED = 2  # of a stage's largest accesses shape its tile: a transposition's two sides


def is_substantial(work: GpuWorkload, stage: Stage) -> bool:
    return work.compute(stage) * work.hardware.issue_width >= SUBSTANTIAL


def thread_counts(work: GpuWorkload) -> tuple[int, ...]:
    """A pass over products that are too narrow for a tile is one long chain of steps in each
    thread, which more threads make shorter."""
    has_pass = any(x.over for x in work.stages)
    return (2 * THREADS[0], *THREADS) if has_pass and work.contractions else THREADS


def task_counts(hardware: Gpu, streamed_bytes: int, all_repeat_work: bool) -> list[int]:
    """A few for each multiprocessor; or fewer, if what each repeats would outweigh its share."""
    usual = [n * hardware.threads for n in TASKS_PER_MULTIPROCESSOR]
    if not (streamed_bytes and all_repeat_work):
        return usual
    fewer = max(streamed_bytes // WORTH_A_TASK, hardware.threads // LEAST_BUSY_SHARE)
    return [min(fewer, usual[0]), *usual]


def blocks_per_multiprocessor(schedule: GpuSchedule) -> tuple[int, ...]:
    """A block that stays can begin its next task while the copy engine ends the last."""
    is_alone = 2 * storage.allocate(schedule).shared_bytes > schedule.hardware.private_cache
    return (1, 0, 2) if is_alone and (schedule.producers or schedule.result) else (0, 1, 2)


def bands(kernel: Kernel) -> tuple[int, ...]:
    """Under a mask, bands would mix long tasks with short ones."""
    return (0, *BANDS) if masks.limits(kernel) else (*BANDS, 0)


def stream_bytes(budget: ResourceBudget, threads: int) -> list[int]:
    """A larger block loads no more in all."""
    return [budget.stream_bytes // max(threads // THREADS[0], 1), *STREAM_BYTES]


def stream_elements(nbytes: int, itemsize: int, sharers: int) -> int:
    """That one thread loads at once."""
    return nbytes // itemsize // max(sharers // FREE_SHARING, 1)


def elements_per_thread(stage: Stage, usual: int) -> int:
    return max(usual // (1 + int(stage.operations) // LONG_BODY), 1)
