"""How much of what a stage touches misses a cache, from its footprint at each of its loops.

Going outwards, the first loop whose steps together touch more than the cache holds evicts all that
came before it. So whatever that loop touches is fetched once for each time that it runs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from snell.compiler.kernel.terms import Axis, Load, Store
from snell.compiler.roles import Role
from snell.schedulers.cpu.access import stride
from snell.schedulers.cpu.hardware import CACHE_LINE
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage
from snell.schedulers.schedule import Sizes
from snell.schedulers.stages import remembered

WAY_BYTES = 4096  # lines that are a multiple of this apart compete for one set
FAR = 1 << 30 | CACHE_LINE  # bytes between the steps of an index that data gives


class Footprint(NamedTuple):
    nbytes: float  # in whole lines
    runs: float  # of neighbouring lines. A prefetcher has to find each anew
    room: float  # that it takes in a cache. Runs that crowd into a few sets take more


class Level(NamedTuple):
    visits: float
    sizes: Sizes  # that are left of each axis


class Operand(NamedTuple):
    strides: tuple[tuple[int, tuple[Axis, ...]], ...]  # bytes, and the axes that step by so many
    element: float  # bytes
    most: Sizes | None = None  # of a tile, whose memory is used again at each visit


@remembered
def _operand(access: Load | Store) -> Operand:
    """Tiles and panels are laid out for their readers, and so have no strides to speak of."""
    element = (access.buffer.layout.packed or access.dtype.bits) / 8
    if access.buffer.role is Role.TILE or access.buffer.layout.is_split:
        return Operand(tuple((0, (axis,)) for axis in sorted(access.free)), element)
    found = defaultdict[int, list[Axis]](list)
    for axis in sorted(access.free):
        nbytes = abs(stride(access, axis)) * access.dtype.itemsize
        found[nbytes or FAR + len(found)].append(axis)
    return Operand(tuple((step, tuple(found[step])) for step in sorted(found)), element)


def _footprint(operand: Operand, sizes: Sizes) -> Footprint:
    run, runs, spacing, most = operand.element, 1, 0, operand.most or sizes
    for step, axes in operand.strides:
        count = 1 + sum([min(sizes[axis], most[axis]) - 1 for axis in axes])  # a window overlaps
        if not step:
            run *= count
        elif step <= max(run, CACHE_LINE):
            run += step * (count - 1)
        elif count > 1:
            runs, spacing = runs * count, spacing or math.gcd(step, WAY_BYTES)
    run = math.ceil(run / CACHE_LINE) * CACHE_LINE
    return Footprint(runs * run, runs, runs * max(run, spacing))


def _levels(schedule: CpuSchedule, stage: CpuStage, full: Sizes) -> list[Level]:
    """From the whole kernel in to one register tile, at each loop that takes several steps."""
    levels = [Level(1, full)]
    for name, depth in schedule.path_through(stage.name):
        visits, sizes = levels[-1]
        if depth == 0:
            levels[-1] = Level(visits, {**sizes, **{x: full[x] for x in schedule.anew(name)}})
            continue
        axis, step, _ = schedule[name].loops[depth - 1]
        if step < sizes[axis]:
            levels.append(Level(visits * sizes[axis] / step, {**sizes, axis: step}))
    return levels


def _operands(schedule: CpuSchedule, stage: CpuStage, full: Sizes) -> list[Operand]:
    found = [_operand(x) for x in stage.values if isinstance(x, Store)]
    makers = {tile.name: x for x in schedule.stages for tile in x.tiles}
    for load in stage.loads:
        maker = makers.get(load.buffer.name)
        most = schedule.extents(maker, full)[1] if maker else None
        found.append(_operand(load)._replace(most=most))
    for tile in stage.tiles:
        strides = tuple((0, (axis,)) for axis in stage.axes)
        found.append(Operand(strides, tile.dtype.itemsize, schedule.extents(stage, full)[1]))
    return found


def misses(
    schedule: CpuSchedule, stage: CpuStage, full: Sizes, capacities: Sequence[float]
) -> list[Footprint]:
    """All that a stage fetches into caches of these sizes, the smallest first."""
    operands, levels = _operands(schedule, stage, full), _levels(schedule, stage, full)
    found: list[Footprint] = []
    for level in reversed(levels):
        prints = [_footprint(operand, level.sizes) for operand in operands]
        room = sum([x.room for x in prints])
        while room > capacities[len(found)] or level is levels[0]:
            # A tile that fits is still there from the stage that wrote it.
            capacity = capacities[len(found)]
            pairs = zip(operands, prints, strict=True)
            fetched = [x for operand, x in pairs if not operand.most or 2 * x.room > capacity]
            nbytes, runs = sum([x.nbytes for x in fetched]), sum([x.runs for x in fetched])
            found.append(Footprint(level.visits * nbytes, level.visits * runs, room))
            if len(found) == len(capacities):
                return found
    return found
