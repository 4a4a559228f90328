"""How a kernel's elements should be shared out among tasks."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from snell.compiler.kernel.terms import Axis
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import Stage

SMALLEST_TASK = 4000  # cycles: less than this isn't worth handing to another thread
TASKS_PER_THREAD = 32  # so that threads finish together, whatever else the machine does
BLOCKED_TASKS_PER_THREAD = 2  # with cache blocks, which need long rows to read
TASK_ROWS = 96  # that share a task's columns while those are in the cache,
COPY_ROWS = 1024  # or that share its copy of them,
SPARE_TASKS = 8  # as long as each thread still has so many tasks
STREAM = 1024  # elements side by side, for a task to read them at the memory's full speed
LIKELY_LENGTHS = 7  # the nearest powers of two to the aim
LIKELY_SHARES = 5


def is_worth_dividing(work: CpuWorkload) -> bool:
    """With symbolic dims it may be larger than it looks."""
    return work.serial >= 2 * SMALLEST_TASK or bool(work.kernel.dims)


def aims(
    work: CpuWorkload,
    grains: Sizes,
    rows: Collection[Axis],
    copies: Sequence[Stage],
    is_cache_blocked: bool,
) -> dict[Axis, int]:
    """A task's size along each divided axis. They start at `grains`, and double."""
    threads, lengths = work.hardware.threads, dict(grains)

    def count() -> int:
        return math.prod(math.ceil(work.sizes[axis] / n) for axis, n in lengths.items())

    for axis in (x for x in grains if x in rows):
        tallest = COPY_ROWS if any(axis not in copy.axes for copy in copies) else TASK_ROWS
        while 2 * lengths[axis] <= tallest and count() >= SPARE_TASKS * threads:
            lengths[axis] *= 2
    each = BLOCKED_TASKS_PER_THREAD if is_cache_blocked else TASKS_PER_THREAD
    wanted = max(min(work.serial / SMALLEST_TASK, each * threads), 1)
    inner_first = list(grains)[::-1]
    for axis in sorted(inner_first, key=lambda axis: axis in rows):
        while count() >= 2 * wanted and lengths[axis] < work.sizes[axis]:
            lengths[axis] *= 2
    return lengths


def stream_length(work: CpuWorkload, axis: Axis) -> int:
    """Along the vectors of a kernel whose ordered steps each jump to another row."""
    others = work.volume(work.division.axes.difference(work.kernel.ordered, [axis]))
    tasks = math.ceil(work.hardware.threads / others)
    return min(max(work.sizes[axis] // tasks, work.hardware.panel), STREAM)


def lengths(powers: Sequence[int], even: Mapping[str, int], aim: int) -> list[int | str]:
    """The nearest to the power of two that holds `aim`, and of two such, the shorter. Among them
    come the even shares, the longest first: those keep each thread's data in its own caches."""
    power = (aim - 1).bit_length()
    first, *nearest = sorted(powers, key=lambda n: (abs(n.bit_length() - 1 - power), n))
    pairs = itertools.zip_longest(nearest[: LIKELY_LENGTHS - 1], list(even)[:LIKELY_SHARES])
    return [first, *(x for pair in pairs for x in pair if x)]
