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
from snell.ir.symbolic import Expr, Size
from snell.schedulers.gpu.access import in_memory, offset
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.schedule import Position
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
    if not schedule.prefetch or schedule.conditions or masks.limits(schedule.kernel):
        return []
    loads = ((x, load) for x in schedule.stages for load in in_memory(x.values))
    found = [x for stage, load in loads if (x := _stream(schedule, stage, load))]
    room = min(schedule.prefetch, int(schedule.hardware.private_cache * MOST_SHARE))
    slots = min(room // max(sum(x.nbytes for x in found), 1), MOST_SLOTS)
    tasks = schedule.task_count({axis: axis.extent.hi for axis in schedule.kernel.axes})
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
    whole, part = _contiguous(load, task), _contiguous(load, steps)
    position = _position(schedule, stage, steps)
    if not (whole and part and position):
        return None
    stream = WeightStream(load, stage.name, rows, whole, part, position)
    unit = schedule.hardware.vector_bytes // load.dtype.itemsize
    first = stream.start({axis: axis.expr * sizes[axis] for axis in rows})
    return stream if part % unit == 0 and first % unit == 0 else None


def _contiguous(load: Load, steps: Mapping[Axis, int]) -> int:
    """The items that so many steps read of a weight, if they are their own and lie side by side."""
    sizes = {axis: steps.get(axis, axis.extent.hi) for axis in load.free}
    first, last = (offset(load, {a: (n - 1) * end for a, n in sizes.items()}) for end in (0, 1))
    per_item = 2 if load.buffer.layout.packed else 1
    length = math.prod(sizes.values()) // per_item
    return length if last - first + 1 == length else 0


def _position(schedule: GpuSchedule, stage: GpuStage, steps: Mapping[Axis, int]) -> Position | None:
    """Inside the one loop of a task that steps through the rows, if no other loop is around it.

    Where that is the root's, it is the stage that the root goes on to, which ends sooner."""
    full = {axis: axis.extent.hi for axis in schedule.kernel.all_axes}
    inside, path = (ROOT, len(schedule.task_loops)), schedule.path_through(stage.name)
    if inside not in path:
        return None
    left = full | {loop.axis: loop.step for loop in schedule.task_loops}

    def is_stretch() -> bool:
        return all(left[axis] == step for axis, step in steps.items())

    found, is_repeated = inside if is_stretch() else None, False
    for name, depth in path[path.index(inside) + 1 :]:
        if depth == 0:
            if any(left[axis] < full[axis] for axis in schedule.anew(name) & steps.keys()):
                return None
            if found and found[0] == ROOT and not is_repeated:
                found = name, depth
        elif (loop := schedule[name].loops[depth - 1]).step < left[loop.axis]:
            is_repeated, left[loop.axis] = found is not None, loop.step
            if not is_stretch():
                return None
            found = found or (name, depth)
    return found
