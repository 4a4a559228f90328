"""How a kernel on any device says that one of its checks failed."""

from dataclasses import dataclass

BAD_INDEX, ZERO_DIVISOR, CUT_SHORT = 1, 2, 3  # the last: a driver left a loop early


@dataclass(frozen=True)
class Fault:
    kind: int
    launch: int  # counts the job's kernels
    index: int
    size: int
