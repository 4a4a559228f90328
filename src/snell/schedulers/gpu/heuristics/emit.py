"""The tuned constants that shape a schedule's code."""

from snell.schedulers.gpu.heuristics import registers
from snell.schedulers.gpu.schedule import GpuSchedule

EARLY = 48  # registers for what is loaded before earlier stages, so that one wait serves for all
BATCH = 48  # registers for what is loaded ahead, so that its loads are in flight together
CROWDED_BATCH = 16  # the same, for a thread that has many results live,
CROWDED_RESULTS = 32  # which is more than so many
WORTH_UNSWITCHING = 32  # elements of a thread for which a mask's test is worth a second copy

BLOCKS = 32  # for each multiprocessor, at most: further ones cost more to start than they balance
SCRATCH_BLOCKS = 2  # the same, where each block needs global memory of its own,
MOST_SCRATCH = 256 << 20  # and the bytes of that for all blocks


def early_registers(schedule: GpuSchedule) -> int:
    """Matrix instructions have better uses for them."""
    if any(x.product for x in schedule.stages):
        return 0
    return min(EARLY, registers.limit(schedule) - registers.needed(schedule))
