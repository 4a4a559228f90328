"""Estimates the registers that a schedule needs, before any compiler has seen it."""

from snell.schedulers.gpu.hardware import WORD
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.stages import ROOT

OVERHEAD = 44  # for addresses, counters and values on their way
LOADED = 32  # for what a thread's own sums are fed from
FIRST_OPERAND, SECOND_OPERAND = 2, 1  # for each row, and each column, of a thread's results


def limit(schedule: GpuSchedule) -> int:
    return schedule.hardware.registers_for(schedule.threads, schedule.producers)


def needed(schedule: GpuSchedule) -> int:
    """By each thread, at the stage where the most is live."""
    begins, ends = _numbered(schedule)
    live = [0] * len(ends)
    for stage in (x for x in schedule.stages if x.values and x.tiles):
        first = last = ends[stage.name]
        live[last] += _operands(stage)
        room = schedule.room(stage)
        if any(stage.steps[axis] < room[axis] for axis in stage.reduced):
            first = begins[stage.name]  # its sums outlast what is placed in its loops
        if stage.name in schedule.in_registers:
            first = begins[stage.carry.name] if stage.carry else first
            last = _last_read(schedule, stage, ends)
        if (stage.reduced or stage.name in schedule.in_registers) and not stage.seed:
            held = _held(stage)
            for moment in range(first, last + 1):
                live[moment] += held
    return max(live) + OVERHEAD


def _numbered(schedule: GpuSchedule) -> tuple[dict[str, int], dict[str, int]]:
    """When each stage begins and ends, as a count of the stages that have finished by then."""
    begins: dict[str, int] = {}
    ends: dict[str, int] = {}

    def visit(name: str) -> None:
        begins[name] = len(ends)
        for depth in range(len(schedule[name].loops) + 1):
            for child in schedule.children.get((name, depth), ()):
                visit(child.name)
        ends[name] = len(ends)

    visit(ROOT)
    return begins, ends


def _last_read(schedule: GpuSchedule, stage: GpuStage, ends: dict[str, int]) -> int:
    last = ends[stage.name]
    around = {name for name, _ in schedule.placement(stage.name).path}
    for reader, _ in schedule.users[stage.name]:
        path = schedule.placement(reader.name).path
        passes = [ends[name] for name, _ in path if name not in around and schedule[name].over]
        # An element-wise reader's results take the place of what it reads.
        last = max(last, *passes, ends[reader.name] - (not reader.reduced))
    return last


def _held(stage: GpuStage) -> int:
    """Registers for its results. Only an instruction's operands are packed into them."""
    least = 1 if stage.shared_layout else WORD
    element_bytes = sum(max(tile.dtype.itemsize, least) for tile in stage.tiles)
    nbytes = element_bytes << len(stage.registers(stage.axes))
    return (nbytes + WORD - 1) // WORD


def _operands(stage: GpuStage) -> int:
    product = stage.product
    if product is None:
        return LOADED if stage.reduced else 0
    lesser = _held(stage) if len(product.pairs) > 1 else 0
    if product.row.is_asynchronous:
        return lesser
    firsts, seconds = (len(set(side)) for side in zip(*product.pairs, strict=True))
    rows, columns = (1 << len(stage.registers(side)) for side in (product.m, product.n))
    return lesser + FIRST_OPERAND * firsts * rows + SECOND_OPERAND * seconds * columns
