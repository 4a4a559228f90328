"""The weights that a block reads once, in order, and so can have copied ahead of its loops.

Each of its tasks reads one range of such a weight, a *stretch* at a time: some whole rows.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from snell.compiler.kernel import masks
from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.roles import Role
from snell.ir.symbolic import Expr, Size, Var
from snell.schedulers.gpu.access import in_memory, offset
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.schedule import Placement, Position
from snell.schedulers.stages import ROOT

MOST_SHARE = 3 / 4  # of shared memory that their rings may take
MOST_SLOTS = 8  # in each


class WeightStream(NamedTuple):
    """Lengths are in items of the weight."""

    load: Load
    stage: str
    rows: tuple[Axis, ...]  # the kernel's own axes that it has. A stretch has all of the others
    task: int
    stretch: int
    position: Position  # whose every visit reads one stretch
    slots: int = 0

    @property
    def name(self) -> str:
        return f"{self.stage}_{self.load.buffer.name}"

    @property
    def nbytes(self) -> int:
        return self.stretch * self.load.dtype.itemsize

    def start(self, at: Mapping[Axis, Size]) -> Expr:
        """Of the rows from these on."""
        return offset(self.load, {x: at[x] if x in self.rows else 0 for x in self.load.free})


@lru_cache(maxsize=64)
def weight_streams(schedule: GpuSchedule) -> list[WeightStream]:
    """Each has as many slots as the schedule's `prefetch` has room for, and as a block can use."""
    kernel = schedule.kernel
    may_be_empty = any(axis.extent.lo < 1 for axis in kernel.all_axes)
    # Each copy must be waited for, so no loop may be skipped.
    if not schedule.prefetch or schedule.conditions or masks.limits(kernel) or may_be_empty:
        return []
    loads = ((x, load) for x in schedule.stages for load in in_memory(x.values))
    found = [x for stage, load in loads if (x := _stream(schedule, stage, load))]
    room = min(schedule.prefetch, int(schedule.hardware.private_cache * MOST_SHARE))
    slots = min(room // max(sum(x.nbytes for x in found), 1), MOST_SLOTS)
    tasks = schedule.task_count({axis: axis.extent.hi for axis in kernel.axes})
    rounds = math.ceil(tasks / (schedule.blocks or tasks))
    return [x._replace(slots=min(slots, rounds * x.task // x.stretch)) for x in found if slots]


def _stream(schedule: GpuSchedule, stage: GpuStage, load: object) -> WeightStream | None:
    if not (isinstance(load, Load) and load.buffer.role is Role.WEIGHT and stage.reduced):
        return None
    is_alone = len(schedule.kernel.loads_of(load.buffer)) == 1 and load.buffer.layout.planes == 1
    is_fixed = not load.children and all(axis.extent.is_constant for axis in load.free)
    if not (is_alone and is_fixed):
        return None
    rows = tuple(x for x in schedule.kernel.axes if x in load.free and x in stage.axes)
    task = {loop.axis: loop.step for loop in schedule.task_loops if loop.axis in rows}
    steps = {axis: stage.steps[axis] for axis in rows}
    sizes = {axis: task.get(axis, axis.extent.hi) for axis in rows}
    if not task or any(x.extent % sizes[x] != 0 or sizes[x] % steps[x] for x in rows):
        return None
    whole, part = _contiguous(load, sizes), _contiguous(load, steps)
    position = _position(schedule, stage, steps)
    if not (whole and part and position):
        return None
    stream = WeightStream(load, stage.name, rows, whole, part, position)
    unit = schedule.hardware.vector_bytes // load.dtype.itemsize
    first = stream.start({axis: axis.expr * sizes[axis] for axis in rows})
    return stream if part % unit == 0 and first % unit == 0 else None


def _contiguous(load: Load, steps: Mapping[Axis, int]) -> int:
    """The items that so many steps read of a weight, if they are their own and lie side by side,
    wherever those steps begin."""
    if not all((offset(load).stride(axis) or 0) > 0 for axis in steps if axis.extent.hi > 1):
        return 0
    sizes = {axis: steps.get(axis, axis.extent.hi) for axis in load.free}
    places = offset(load, {axis: Var(axis.name, 0, n - 1).expr for axis, n in sizes.items()})
    places -= offset(load, dict.fromkeys(sizes, 0))
    length = math.prod(sizes.values()) // (2 if load.buffer.layout.packed else 1)
    return length if (places.lo, places.hi + 1) == (0, length) else 0


def _position(schedule: GpuSchedule, stage: GpuStage, steps: Mapping[Axis, int]) -> Position | None:
    """Inside the one loop of a task that steps through the rows, if no other loop is around it."""
    start, path = (ROOT, len(schedule.task_loops)), schedule.path_through(stage.name)
    if start not in path:
        return None
    way = path[path.index(start) :]
    full = {axis: axis.extent.hi for axis in schedule.kernel.all_axes}
    # For each position on the way, how often it is reached, and how much of each axis is left.
    windows = [
        schedule.windows(Placement(path[: path.index(x) + 1], frozenset()), full) for x in way
    ]
    has_stretch = [all(left[axis] == step for axis, step in steps.items()) for _, left in windows]
    if not has_stretch[-1]:
        return None
    first = has_stretch.index(True)
    (tasks, whole), (visits, _) = windows[0], windows[first]
    stretches = math.prod(whole[axis] // step for axis, step in steps.items())
    if not all(has_stretch[first:]) or not math.isclose(visits, tasks * stretches):
        return None
    # Where that is in the root, the stage that the root goes on to ends sooner.
    same = (
        x for x, (count, _) in zip(way[first:], windows[first:], strict=True) if count == visits
    )
    return next((x for x in same if x[0] != ROOT), way[first])
