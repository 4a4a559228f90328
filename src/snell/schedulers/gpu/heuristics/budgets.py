"""Resource budgets: how many registers and how much shared memory a first candidate may ask for.

Each kernel takes the largest budget under which its first candidate fits. That only says which
options come first.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ResourceBudget:
    accumulators: int  # for each thread of a contraction; with none, it is an ordinary reduction
    slots: int  # in a ring
    depth_bytes: int = 128  # of an operand's rows in one step
    stream_bytes: int = 128  # that a thread of any other reduction loads at once
    stages_results: bool = False  # in shared memory, for the copy engine


# From the largest. Registers and shared memory are given up in turn, since either may be short.
BUDGETS = (
    ResourceBudget(accumulators=128, slots=4, stages_results=True),
    ResourceBudget(accumulators=128, slots=3, stages_results=True),
    ResourceBudget(accumulators=128, slots=4),
    ResourceBudget(accumulators=128, slots=3),
    ResourceBudget(accumulators=64, slots=3),
    ResourceBudget(accumulators=64, slots=2),
    ResourceBudget(accumulators=32, slots=3),
    ResourceBudget(accumulators=32, slots=2, stream_bytes=64),
    ResourceBudget(accumulators=16, slots=2, stream_bytes=64),
    ResourceBudget(accumulators=16, slots=0, stream_bytes=64),
    ResourceBudget(accumulators=8, slots=0, depth_bytes=64, stream_bytes=32),
    ResourceBudget(accumulators=0, slots=0, depth_bytes=0, stream_bytes=32),
    ResourceBudget(accumulators=0, slots=0, depth_bytes=0, stream_bytes=16),
)
