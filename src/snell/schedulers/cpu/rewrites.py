"""The loop rewrites that a CPU adds. Each keeps what a kernel computes, up to the order of sums."""

from dataclasses import replace

from snell.compiler.decisions import IllegalError, require
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Reduce, Term, binary
from snell.compiler.roles import Role
from snell.ir.graph import Op
from snell.schedulers.cpu.access import decoded
from snell.schedulers.cpu.schedule import CpuSchedule, CpuStage, NextPanel, Vector
from snell.schedulers.instructions import can_deepen, computes, factors, matrix_rows, takes_whole
from snell.schedulers.rewrites import with_finest, with_kind
from snell.schedulers.stages import ROOT, Kind, Loop, new_stage


def chunk(_: CpuSchedule, stage: CpuStage, name: str, step: int) -> CpuStage:
    """Let a pass take `step` steps of an axis between two updates of what it carries."""
    axis = stage.axis(name)
    require(stage.over and step > 1 and Loop(axis) in stage.loops, "it isn't a pass")
    return with_finest(stage, axis, step)


def unroll(_: CpuSchedule, stage: CpuStage, *names: str) -> CpuStage:
    """Write the inner loops out. A reduction keeps what they cover in registers."""
    return with_kind(stage, names, Kind.UNROLLED)


def split_reduction(_: CpuSchedule, stage: CpuStage, name: str) -> CpuStage:
    """Unroll a loop of a reduction into independent parts, which are merged at its end."""
    return with_kind(stage, [name], Kind.PARTIAL)


def vectorise(_: CpuSchedule, stage: CpuStage, name: str, lanes: int) -> CpuStage:
    """Do `lanes` steps of an axis at once."""
    axis = stage.axis(name)
    require(stage.vector is None and lanes in (2, 4, 8, 16), "one axis has lanes, 2 to 16 of them")
    return replace(with_finest(stage, axis, lanes), vector=Vector(axis, lanes))


def vectorise_as_read(schedule: CpuSchedule, stage: CpuStage) -> CpuStage:
    """Make whole operands of its reader's dot product, with several steps in each lane."""
    theirs = schedule.dot_of_reader(stage)
    if not theirs or not theirs.depth or stage.vector:
        raise IllegalError(f"no dot product takes {stage.name} as the operand with its lanes")
    stage = with_finest(with_finest(stage, theirs.axis, theirs.lanes), theirs.depth, theirs.group)
    vector = Vector(theirs.axis, theirs.lanes, depth=theirs.depth, group=theirs.group)
    return replace(stage, vector=vector)


def use(
    schedule: CpuSchedule, stage: CpuStage, name: str, over: str, swapped: int, rows: str = ""
) -> CpuStage:
    """Compute a vectorised sum of products by an instruction, whose depth runs `over` an axis.
    A matrix instruction also takes several `rows`."""
    row = next((x for x in schedule.hardware.instructions if x.name == name), None)
    vector, depth = stage.vector, stage.axis(over)
    pair = factors(stage.values[0]) if stage.values else ()
    if not row or not vector or vector.instruction or not pair:
        raise IllegalError(f"{name} needs a vectorised sum of products")
    require(computes(row, stage.values[0], pair[::-1] if swapped else pair), f"{name} is inexact")
    require(takes_whole(row, pair), f"{name} would round its operands")
    require(row.fits(vector.lanes), f"{name} has {row.lanes} lanes")
    vector = replace(vector, instruction=row, swapped=bool(swapped))
    if row.depth == 1:
        return replace(stage, vector=vector)
    require(depth in stage.reduced and vector.axis in stage.axes, "each lane sums for itself")
    require(can_deepen(schedule.kernel, depth, row.steps), f"{row.steps} doesn't divide {over}")
    stage = with_finest(stage, depth, row.steps)
    vector = replace(vector, depth=depth, group=row.depth)
    a, b = pair[::-1] if swapped else pair
    require(not row.takes_addresses or vector.axis not in b.free, "all lanes share one operand")
    if row.height > 1:
        down = stage.axis(rows)
        require(down in matrix_rows(stage.axes, a, vector.axis), "it isn't a matrix product")
        stage, vector = with_finest(stage, down, row.height), replace(vector, rows=down)
    return replace(stage, vector=vector)


def offset(schedule: CpuSchedule, stage: CpuStage, factor: int, amount: int) -> CpuSchedule:
    """sum(a * b) is sum((a + c) * b) - c * sum(b). This makes a signed integer `a` unsigned."""
    require(stage.values, "a pass has no sum of its own")
    value = stage.values[0]
    plain = not (stage.start or stage.carry or (stage.vector and stage.vector.instruction))
    if not isinstance(value, Reduce) or not factors(value) or value.dtype.is_float or not plain:
        raise IllegalError("only a plain sum of integer products can be offset")
    pair = list(factors(value))
    correction = replace(value, body=binary(Op.MUL, pair[1 - factor], -amount))
    pair[factor] = binary(Op.ADD, pair[factor], amount)
    shifted = replace(stage, values=(replace(value, body=binary(Op.MUL, *pair)),))
    for earlier in schedule.stages[: schedule.stages.index(stage)]:
        if earlier.values == (correction,) and earlier.tiles and not earlier.start:
            same = terms.load(earlier.tiles[0], (axis.expr for axis in earlier.axes))
            return schedule.replacing(stage.name, replace(shifted, start=same))
    corrector, total = _new_stage(schedule, correction)
    return schedule.replacing(stage.name, corrector, replace(shifted, start=total))


def stage_tile(schedule: CpuSchedule, stage: CpuStage, number: int, widens: int = 1) -> CpuSchedule:
    """Copy a stage's nth load to a tile, converted and laid out as the stage wants to read it.
    So integers are decoded once, for all the rows that share the tile."""
    require(0 <= number < len(terms.loads(stage.values)), f"{stage.name} has no load {number}")
    require(not schedule.kernel.is_recurrence, "a recurrence reads what it has just written")
    value: Term = stage.loads[number]
    if value.dtype.is_float and widens:
        applied = (x for x in terms.walk(stage.values) if isinstance(x, Apply))
        value = next((x for x in applied if x.op is Op.CAST and x.args == (value,)), value)
    elif not value.dtype.is_float:
        value = decoded(stage, stage.loads[number])
    copy, read = _new_stage(schedule, value)
    return schedule.replacing(stage.name, copy, stage.reading(value, read))


def store_vectors(_: CpuSchedule, stage: CpuStage) -> CpuStage:
    """Lay a stage's tile out for its own vectors, and leave any transposing to its reader."""
    require(stage.tiles and stage.values, f"{stage.name} has no tile of its own")
    return replace(stage, stores_vectors=True)


def stream(schedule: CpuSchedule, stage: CpuStage) -> CpuStage:
    """Write a kernel's results with non-temporal stores, which don't read their lines first."""
    require(stage.name == ROOT and not schedule.kernel.is_recurrence, "its results are read again")
    return replace(stage, streams=True)


def prefetch(_: CpuSchedule, stage: CpuStage, buffer: str, distance: int) -> CpuStage:
    """Ask for a buffer's memory so many bytes ahead of each line that the stage reads."""
    return replace(stage, prefetch=(*stage.prefetch, (buffer, distance)))


def prefetch_panel(_: CpuSchedule, stage: CpuStage, number: int, rows: str, parts: int) -> CpuStage:
    """Ask for a load's next panel while this one is used, a part for each tile of rows. All at
    once, it would hold up the first tile, and leave the memory idle during the others."""
    require(0 <= number < len(stage.loads) and parts > 1, "it takes a load, and several parts")
    load = stage.loads[number]
    require(load.buffer.role is not Role.TILE and not load.children, "its address must be plain")
    panel = NextPanel(load, stage.axis(rows), parts)
    return replace(stage, next_panels=(*stage.next_panels, panel))


def _new_stage(schedule: CpuSchedule, value: Term) -> tuple[CpuStage, Term]:
    """One that computes `value`, and the term that reads it."""
    stage, read = new_stage(f"s{len(schedule.stages)}", value, schedule.kernel.all_axes)
    return CpuStage.of(stage), read
