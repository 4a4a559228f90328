"""The legal options of each decision. None is left out for being slow, and their order means
nothing: `heuristics` says which to try first.

Options that are legal alone may not fit in shared memory together. The recipe then refuses them.
"""

import itertools
import math
from collections.abc import Sequence

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis
from snell.compiler.roles import Role
from snell.ir.symbolic import Expr
from snell.schedulers.gpu import library
from snell.schedulers.gpu.access import axes_of, ceil_power, log2, strides
from snell.schedulers.gpu.boxes import box_of
from snell.schedulers.gpu.hardware import Gpu, Matrix
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.gpu.tiles import Contraction, Cover, Frame, Shape, TileSizes, has_rows_for_all

NONE = "none"  # no library; or no tile, so that a contraction is an ordinary reduction
PATCHES = "patches"  # a tile with no matrix instruction
ALONG, ACROSS = "along", "across"  # warps divide a stream's reduction, or its outputs
WARP_DIRECTIONS = ALONG, ACROSS
EITHER = False, True

# Where a size could be any number, these are its steps.
FEWEST_THREADS = 32  # in a block. With fewer, one thread's code is too long for drivers to compile
SIDES = [2**n for n in range(2, 9)]  # of a contraction's tile
LONGEST_PADDED_SIDE = 64  # that may be longer than its axes, since an instruction may need it
SHARINGS = [2**n for n in range(6)]  # outputs that use each element of a stream
STREAM_BYTES = [2**n for n in range(4, 10)]  # that a thread loads at once
ELEMENTS = [2**n for n in range(7)]  # of the root, for each thread
TASKS_PER_MULTIPROCESSOR = [2**n for n in range(5)]
BLOCKS_PER_MULTIPROCESSOR = [0, 1, 2, 4]  # that share all the tasks. With none, each has a block
BANDS = [2**n for n in range(1, 6)]
SLOTS = [0, *range(2, 9)]  # in a ring. With none, copies don't run ahead
PREFETCH_BYTES = [0, 108 << 10, *(9 << n for n in range(11, 16))]  # for each block
MOST_OVERSUBSCRIBED = 8  # times a thread's registers that a schedule may be estimated to need


def libraries(kernel: Kernel, hardware: Gpu) -> list[str]:
    return [NONE, *hardware.libraries] if library.match(kernel) else [NONE]


def thread_counts(hardware: Gpu) -> list[int]:
    """A block is a power of two of whole warps."""
    fewest = max(hardware.lanes, FEWEST_THREADS)
    return [1 << n for n in range(log2(fewest), log2(hardware.most_threads) + 1)]


def task_counts(hardware: Gpu, estimate: int) -> list[int]:
    """How many tasks to aim for. Any number will do, and so the kernel's own estimate is one."""
    return sorted({estimate, *(n * hardware.threads for n in TASKS_PER_MULTIPROCESSOR)})


def bands(steps: Expr) -> list[int]:
    """Of the tasks' innermost loop, which has so many steps. With none, tasks go row by row."""
    return [0, *(n for n in BANDS if n < steps.lo and steps % n == 0)]


def producer_counts(schedule: GpuSchedule) -> list[int]:
    """A producer can fill only the rings whose copies are all boxes. It can't follow a flag, since
    the consumers may have computed that."""
    hardware, stages = schedule.hardware, schedule.stages
    bulk = [x for x in stages if (ring := schedule.ring_of(x)) and ring.bulk]
    if not (hardware.bulk_copies and bulk and all(box_of(schedule, x) for x in bulk)):
        return [0]
    count = hardware.bulk_copies.producers
    has_flags = schedule.conditions or any(map(schedule.skipping_loop, stages))
    fits = count <= schedule.threads <= hardware.most_threads - count
    return [0, count] if fits and not has_flags else [0]


def can_store_in_bulk(kernel: Kernel, hardware: Gpu) -> bool:
    """Whether its only store may be a box: each element has its own place, and its own value."""
    store, *others = kernel.stores
    if others or store.combiner or store.buffer.role is Role.STATE or kernel.ordered:
        return False
    is_whole = axes_of(store) == store.value.free == set(kernel.axes)
    return bool(hardware.bulk_copies and is_whole and kernel.axes[1:] and strides(store))


def families(contraction: Contraction) -> dict[str, list[Matrix]]:
    """The matrix instructions that are exact for it, by family. Patches need none."""
    found: dict[str, list[Matrix]] = {}
    for row in contraction.rows:
        found.setdefault(row.family, []).append(row)
    return found | {PATCHES: []}


def tiles(frame: Frame, family: Sequence[Matrix], hardware: Gpu) -> dict[Shape, Cover]:
    """The shapes that a family of instructions can take, each by its widest row that fits."""
    downs = _sides(frame.contraction.m, frame.given)
    acrosses = _sides(frame.contraction.n, frame.given)
    counts = [frame.threads] if frame.threads else thread_counts(hardware)
    found = {}
    for m, n in itertools.product(downs, acrosses):
        fitting = [row for row in family if row.rows <= m and row.columns <= n]
        if family and not fitting:
            continue
        widest = max(fitting, key=lambda row: row.columns, default=None)
        cover = Cover(widest, downs[m] | acrosses[n])
        for threads in counts:
            if _can_run(widest, (m, n, threads), hardware):
                found[m, n, threads] = cover
    return found


def _can_run(row: Matrix | None, shape: Shape, hardware: Gpu) -> bool:
    m, n, threads = shape
    accumulators = m * n / threads
    if accumulators >= hardware.registers_for(threads):
        return False
    if row is None:
        return accumulators >= 1
    if row.is_asynchronous and (n > row.columns or not has_rows_for_all(row, shape)):
        return False
    return threads >= row.lanes


def _sides(axes: Sequence[Axis], given: TileSizes) -> dict[int, TileSizes]:
    """Each length that these axes can come to together, and their steps for it."""
    fixed = {axis: given[axis] for axis in axes if axis in given}
    free = [axis for axis in axes if axis not in given]
    found = {}
    for length in SIDES:
        sizes, left = {}, length // math.prod(fixed.values())
        for axis in free:
            sizes[axis] = max(min(left, ceil_power(axis.extent.hi)), 1)
            left //= sizes[axis]
        if left > 1 and free and length <= LONGEST_PADDED_SIDE:
            sizes[free[0]] *= left
        sizes |= fixed
        if math.prod(sizes.values()) == length:
            found[length] = sizes
    return found


def depths(k: Axis, row: Matrix | None) -> list[int]:
    """Steps of a contraction's sum that its tile takes at once."""
    return sorted({nearest_depth(k, row, steps) for steps in SIDES})


def nearest_depth(k: Axis, row: Matrix | None, steps: int) -> int:
    """At least one instruction's worth, and otherwise no more than holds the axis."""
    return max(min(steps, ceil_power(k.extent.hi)), row.depth if row else 1)
