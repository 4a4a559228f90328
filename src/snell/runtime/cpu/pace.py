"""Runs a call that may be long, so that it can be cancelled and its state is left whole.

That costs a thread, and perhaps a copy of the state. A call that is expected to end soon does
without, and is simply waited for.
"""

import time
from collections.abc import Sequence

from snell.backends.cpu.pool import Job, Pool
from snell.backends.fault import Fault
from snell.ir.dtypes import Array
from snell.runtime import cancellation, limits, memory

LONG = 0.25  # seconds
SLOWEST = 2e-9  # seconds for an operation, as supposed until a call has been timed
WORTH_A_COPY = 1024  # operations for each byte of state, with which the copy takes 1% of the call


class Pace:
    """Of one assembly."""

    def __init__(self) -> None:
        self.seconds_each = SLOWEST

    @staticmethod
    def is_brief(operations: float) -> bool:
        return operations * SLOWEST < LONG

    def run(
        self, pool: Pool, job: Job, scratch: int, operations: float, state: Sequence[Array]
    ) -> Fault | None:
        """`state` is what the job overwrites. If it is too large to copy, the call goes on."""
        start = time.perf_counter()
        state = state if cancellation.keeps_state() else ()
        if operations * self.seconds_each >= LONG and _can_copy(state, operations):
            fault = _cancellable(pool, job, scratch, state)
        else:
            fault = pool.run(job, scratch, cancellation.check)
        if not fault:
            self.seconds_each = (time.perf_counter() - start) / operations
        return fault


def _can_copy(state: Sequence[Array], operations: float) -> bool:
    nbytes = sum(map(len, state))
    return not nbytes or nbytes <= min(operations / WORTH_A_COPY, limits.free_memory() / 4)


def _cancellable(pool: Pool, job: Job, scratch: int, state: Sequence[Array]) -> Fault | None:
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
