"""The loop rewrites that a GPU adds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from snell.compiler.decisions import require
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Axis, Load, Store, Term
from snell.ir.dtypes import DType
from snell.ir.graph import Op
from snell.schedulers.gpu import operands
from snell.schedulers.gpu.access import in_memory, is_exact, log2
from snell.schedulers.gpu.hardware import Matrix
from snell.schedulers.gpu.schedule import Bit, GpuSchedule, GpuStage, Product, Ring, SharedLayout
from snell.schedulers.instructions import computes, factors
from snell.schedulers.rewrites import with_finest
from snell.schedulers.stages import Stage, new_stage


def _axes(stage: Stage, names: str) -> tuple[Axis, ...]:
    return tuple(stage.axis(name) for name in names.split())


def _bit(stage: Stage, name: str) -> Bit | None:
    axis, _, worth = name.partition("/")
    return (stage.axis(axis), log2(int(worth))) if worth else None


def _fresh(schedule: GpuSchedule, values: Sequence[Term], skip: int = 0) -> GpuStage:
    """One stage with a tile for each of these values, which keeps their types."""
    name = f"s{len(schedule.stages) + skip}"
    stage, _ = new_stage(name, values[0], schedule.kernel.all_axes)
    names = [f"{name}_{n}" for n in range(len(values))] if values[1:] else [name]
    tiles = (replace(stage.tiles[0], name=x, dtype=values[0].dtype) for x in names)
    return replace(GpuStage.of(stage), values=tuple(values), tiles=tuple(tiles))


def _reads(stage: Stage) -> list[Load]:
    return [terms.load(tile, (axis.expr for axis in stage.axes)) for tile in stage.tiles]


def launch(schedule: GpuSchedule, _: Stage, threads: int, blocks: int, ahead: int) -> GpuSchedule:
    """Set each block's threads, the most blocks, and the bytes of weights that each has
    copied ahead."""
    return replace(schedule, threads=threads, blocks=blocks, prefetch=ahead)


def tile(_: GpuSchedule, stage: Stage, *sizes: Any) -> Stage:
    """Let the block take so many steps of each of these axes at once."""
    for name, size in zip(sizes[::2], sizes[1::2], strict=True):
        stage = with_finest(stage, stage.axis(name), size)
    return stage


def spread(_: GpuSchedule, stage: GpuStage, *bits: str) -> Stage:
    """Hand a tile out: "j/4" gives the bit of `j` that is worth 4 to the next bit of the threads'
    numbers, and "-" lets that bit's threads do the same work."""
    return replace(stage, spread=tuple(_bit(stage, name) for name in bits))


def use(schedule: GpuSchedule, stage: GpuStage, name: str, over: str) -> Stage:
    """Add up each thread's products by an instruction, whose depth runs `over` an axis."""
    row = next(x for x in schedule.hardware.instructions if x.name == name)
    (value,), (axis,) = stage.values, _axes(stage, over)
    require(computes(row, value, factors(value)), f"{name} is inexact")
    require(is_exact(schedule.kernel, axis, row.depth), f"{over} isn't a multiple of {row.depth}")
    return replace(stage, instruction=(row, axis))


def stage_tile(
    schedule: GpuSchedule, stage: GpuStage, number: int, rows: str, columns: str
) -> GpuSchedule:
    """Copy the nth thing that a stage reads from global memory to a matrix in shared memory."""
    load = in_memory(stage.values)[number]
    require(load.buffer not in schedule.kernel.writes, "it changes while the kernel runs")
    copy = _fresh(schedule, [load])
    copy = replace(
        copy, shared_layout=SharedLayout(_axes(copy, rows), _axes(copy, columns)), is_copy=True
    )
    return schedule.replacing(stage.name, copy, stage.reading(load, _reads(copy)[0]))


def stage_result(schedule: GpuSchedule, root: GpuStage, rows: str, columns: str) -> GpuSchedule:
    """Put the kernel's results in a matrix in shared memory, from which the copy engine stores."""
    (store,) = root.values
    assert isinstance(store, Store)
    result = _fresh(schedule, [store.value])
    layout = SharedLayout(_axes(result, rows), _axes(result, columns))
    result = replace(result, shared_layout=layout, is_result=True)
    stored = replace(store, value=_reads(result)[0])
    return schedule.replacing(root.name, result, replace(root, values=(stored,)))


def use_matrix(
    schedule: GpuSchedule, stage: GpuStage, name: str, m: str, n: str, k: str
) -> GpuSchedule:
    """Compute a sum of products by a matrix instruction. A factor that its type can't hold is cut
    into pieces that it can, and a factor that isn't yet a tile of that type gets a stage."""
    row = next(x for x in schedule.hardware.matrices if x.name == name)
    sides, (depth,) = (_axes(stage, m), _axes(stage, n)), _axes(stage, k)
    pair = operands.by_side(stage.values[0], sides[0])
    made, tiles = list[Stage](), list[list[Load]]()
    for factor, side, dtype in zip(pair, sides, row.operands, strict=True):
        pieces = operands.pieces(factor, dtype, schedule.stages)
        require(pieces, f"{name} is inexact")
        if len(pieces) == 1 and _is_operand(schedule, pieces[0], row, side, depth):
            tiles.append(terms.loads(pieces))
            continue
        is_transposed = row.can_transpose and operands.leading_axis(factor, schedule) == side[0]
        layout = SharedLayout((depth,), side) if is_transposed else SharedLayout(side, (depth,))
        if rounding := _rounding_stage(schedule, factor, dtype):
            operand = replace(rounding, shared_layout=layout)
            schedule = schedule.replacing(operand.name, operand)
            stage = stage.reading(factor, terms.cast(_reads(operand)[0], factor.dtype))
        else:
            made.append(
                operand := replace(_fresh(schedule, pieces, len(made)), shared_layout=layout)
            )
        tiles.append(_reads(operand))
    product = Product(row, *sides, depth, operands.pairs(*tiles))
    return schedule.replacing(stage.name, *made, replace(stage, product=product))


def _rounding_stage(schedule: GpuSchedule, factor: Term, dtype: DType) -> GpuStage | None:
    """The stage that only widens a factor from `dtype`, for one reader, once it no longer does."""
    maker = schedule.makers.get(factor.buffer) if isinstance(factor, Load) else None
    if maker is None or maker.carry or len(schedule.users[maker.name]) > 1:
        return None
    narrow = operands.narrowed(maker.values[0])
    if narrow == maker.values[0] or narrow.dtype != dtype:
        return None
    return replace(maker, values=(narrow,), tiles=(replace(maker.tiles[0], dtype=dtype),))


def _is_operand(
    schedule: GpuSchedule, factor: Term, row: Matrix, side: Sequence[Axis], depth: Axis
) -> bool:
    """Whether a factor is already a tile that the instruction can read."""
    maker = schedule.makers.get(factor.buffer) if isinstance(factor, Load) else None
    if not (maker and maker.shared_layout):
        return False
    leading = maker.shared_layout.columns[0]
    return leading == depth or (row.can_transpose and leading == side[0])


def seed(schedule: GpuSchedule, stage: GpuStage) -> GpuSchedule:
    """Start a sum from the value that its only reader would add it to."""
    ((reader, load),) = schedule.users[stage.name]
    (value,) = reader.values
    adds = isinstance(value, Apply) and value.op is Op.ADD and value.args[1] == load
    require(adds and reader.axes == stage.axes and stage.product, "nothing is added to it")
    order = [x.name for x in schedule.stages]
    earlier = order[: order.index(stage.name)]
    for needed in terms.loads(value.children[:1]):
        maker = schedule.makers.get(needed.buffer)
        is_ready = maker is None or maker.carry or maker.name in earlier
        require(is_ready, "what is added to it comes later")
    changed = {
        stage.name: replace(stage, seed=value.children[0]),
        reader.name: replace(reader, values=(load,)),
    }
    return replace(schedule, stages=tuple(changed.get(x.name, x) for x in schedule.stages))


def pipeline(_: GpuSchedule, stage: GpuStage, loop: str, slots: int, bulk: int) -> Stage:
    """Start the copies in a loop some steps ahead, into a ring of buffers."""
    require(slots >= 2, "a ring has two slots or more")
    return replace(stage, rings=(*stage.rings, Ring(loop, slots, bool(bulk))))


def specialise(schedule: GpuSchedule, _: Stage, producers: int) -> GpuSchedule:
    """Add threads that start the rings' bulk copies, so that the others needn't meet to do so."""
    return replace(schedule, producers=producers)


def band(schedule: GpuSchedule, _: Stage, steps: int) -> GpuSchedule:
    """Do all the tasks for so many steps of their innermost loop, and then those for the next."""
    return replace(schedule, band=steps)


def call(schedule: GpuSchedule, _: Stage, library: str) -> GpuSchedule:
    """Leave the whole kernel to a library."""
    return replace(schedule, library=library)
