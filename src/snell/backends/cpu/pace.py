"""Runs a call that may be long, so that it can be cancelled and its state is left whole.

That costs a thread, and perhaps a copy of the state. A call that is expected to end soon does
without, and is simply waited for.
"""

import time
from collections.abc import Sequence

from snell.backends.cpu.pool import Pool, Runnable
from snell.ir.dtypes import Array
from snell.runtime import cancellation, limits, memory
from snell.runtime.fault import Fault

LONG = 0.25  # seconds
# Seconds for an operation, until a call has been timed: at worst, and as usual.
SLOWEST, USUAL = 2e-9, 1e-10
COPYING = 1e-9  # seconds for a byte of state
COPY_SHARE = 0.01  # of a call's time, that the copy may take


class Pace:
    """Of one assembly."""

    def __init__(self, has_tests: bool) -> None:
        """Where data decides what runs, one quick call doesn't show that the next will be."""
        self.least_each = USUAL if has_tests else 0.0
        self.seconds_each = 0.0  # operation, in the last call

    @staticmethod
    def is_brief(operations: float) -> bool:
        return operations * SLOWEST < LONG

    def run(
        self, pool: Pool, job: Runnable, scratch: int, operations: float, state: Sequence[Array]
    ) -> Fault | None:
        """`state` is what the job overwrites. If it is too large to copy, the call goes on."""
        start = time.perf_counter()
        state = state if cancellation.keeps_state() else ()
        may_be_long = operations * (self.seconds_each or SLOWEST) >= LONG
        if may_be_long and _is_cheap_to_copy(state, operations * (self.seconds_each or USUAL)):
            fault = _cancellable(pool, job, scratch, state)
        else:
            fault = pool.run(job, scratch, cancellation.check)
        if not fault:
            self.seconds_each = max((time.perf_counter() - start) / operations, self.least_each)
        return fault


def _is_cheap_to_copy(state: Sequence[Array], call_seconds: float) -> bool:
    nbytes = sum(map(len, state))
    is_quick = nbytes * COPYING <= call_seconds * COPY_SHARE
    return not nbytes or (is_quick and nbytes <= limits.free_memory() / 4)


def _cancellable(pool: Pool, job: Runnable, scratch: int, state: Sequence[Array]) -> Fault | None:
    def stop() -> None:
        job.native.cancelled = True

    def waiting() -> None:
        if job.native.cancelled:
            raise cancellation.CancelledError

    def call() -> Fault | None:
        """The state is put back on this thread, where no signal can interrupt that."""
        fault = pool.run(job, scratch, waiting)
        if job.native.cancelled:
            for data, old in zip(state, before, strict=True):
                data[:] = old
        return fault

    before = [memory.sparse_copy(data) for data in state]
    try:
        return cancellation.attend(call, stop)
    finally:
        job.native.cancelled = False
