"""Estimates the registers that a schedule needs, before any compiler has seen it."""

from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.stages import ROOT

REGISTER_FILE = 65536
OVERHEAD = 44  # for addresses, counters and values on their way
LOADED = 32  # for what a thread's own sums are fed from


def limit(schedule: GpuSchedule) -> int:
    return min(schedule.hardware.registers, REGISTER_FILE // schedule.threads)


def needed(schedule: GpuSchedule) -> int:
    """By each thread, at the stage where the most is live."""
    ends: dict[str, int] = {}  # stages are numbered as they finish
    begins: dict[str, int] = {}

    def visit(name: str) -> None:
        begins[name] = len(ends)
        for depth in range(len(schedule[name].loops) + 1):
            for child in schedule.children.get((name, depth), ()):
                visit(child.name)
        ends[name] = len(ends)

    visit(ROOT)
    live = [0] * len(ends)
    for stage in (x for x in schedule.stages if x.values and x.tiles):
        first = last = ends[stage.name]
        live[last] += _operands(stage)
        if any(stage.steps[a] < n for a, n in schedule.room(stage).items() if a in stage.reduced):
            first = begins[stage.name]  # its sums outlast what is placed in its loops
        if stage.name in schedule.in_registers:
            first = begins[stage.carry.name] if stage.carry else first
            around = {name for name, _ in schedule.placements[stage.name].path}
            for reader, _ in schedule.users[stage.name]:
                path = schedule.placements[reader.name].path
                passes = [ends[x] for x, _ in path if x not in around and schedule[x].over]
                # An element-wise reader's results take the place of what it reads.
                last = max(last, *passes, ends[reader.name] - (not reader.reduced))
        if (stage.reduced or stage.name in schedule.in_registers) and not stage.seed:
            live[first : last + 1] = (n + _held(stage) for n in live[first : last + 1])
    return max(live) + OVERHEAD


def _held(stage: GpuStage) -> int:
    sizes = (x.dtype.itemsize if stage.panels else max(x.dtype.itemsize, 4) for x in stage.tiles)
    return -(-(sum(sizes) << len(stage.registers(stage.axes))) // 4)


def _operands(stage: GpuStage) -> int:
    if not (product := stage.product):
        return LOADED * bool(stage.reduced)
    lesser = _held(stage) * (len(product.pairs) > 1)
    if product.row.is_asynchronous:
        return lesser
    a, b = (len(set(side)) for side in zip(*product.pairs, strict=True))
    return (
        lesser + (2 * a << len(stage.registers(product.m))) + (b << len(stage.registers(product.n)))
    )
