"""The loop rewrites that a GPU adds to the core's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Axis, Load, Term
from snell.ir.graph import Op
from snell.schedulers import rewrites
from snell.schedulers.gpu import operands
from snell.schedulers.gpu.access import in_memory, is_exact
from snell.schedulers.gpu.schedule import BlockSchedule, BlockStage, Panels, Product, Ring
from snell.schedulers.schedule import Step, require, with_finest
from snell.schedulers.stages import Stage, new_stage

Result = Stage | tuple[Stage, ...] | BlockSchedule
REWRITES: dict[str, Callable[..., Result]] = {}


def rewrite(function: Callable[..., Result]) -> Callable[..., Result]:
    REWRITES[function.__name__] = function
    return function


def advance(schedule: BlockSchedule, step: Step) -> BlockSchedule:
    name, stage, *arguments = step
    function: Any = REWRITES.get(str(name)) or rewrites.REWRITES[str(name)]
    result = function(schedule, schedule[str(stage)], *arguments)
    if isinstance(result, Stage):
        result = tuple(result if x.name == stage else x for x in schedule.stages)
    result = result if isinstance(result, BlockSchedule) else replace(schedule, stages=result)
    return replace(result, steps=(*schedule.steps, step))


def _axes(stage: Stage, names: str) -> tuple[Axis, ...]:
    return tuple(next(x for x in stage.span if x.name == name) for name in names.split())


def _ahead(schedule: BlockSchedule, old: Stage, *stages: Stage) -> tuple[Stage, ...]:
    at = [x.name for x in schedule.stages].index(old.name)
    return *schedule.stages[:at], *stages, *schedule.stages[at + 1 :]


def _fresh(schedule: BlockSchedule, values: Sequence[Term], skip: int = 0) -> BlockStage:
    """One stage with a tile for each of these values, which keeps their types."""
    name = f"s{len(schedule.stages) + skip}"
    stage, _ = new_stage(name, values[0], schedule.kernel.all_axes)
    names = [f"{name}_{n}" for n in range(len(values))] if values[1:] else [name]
    tiles = (replace(stage.tiles[0], name=x, dtype=values[0].dtype) for x in names)
    return replace(BlockStage.of(stage), values=tuple(values), tiles=tuple(tiles))


def _reads(stage: Stage) -> list[Load]:
    return [terms.load(tile, (axis.expr for axis in stage.axes)) for tile in stage.tiles]


@rewrite
def launch(
    schedule: BlockSchedule, _: Stage, threads: int, blocks: int, ahead: int
) -> BlockSchedule:
    """Set each block's threads, the most blocks, and the bytes of weights that each prefetches."""
    return replace(schedule, threads=threads, blocks=blocks, prefetch=ahead)


@rewrite
def tile(_: BlockSchedule, stage: Stage, *sizes: Any) -> Stage:
    """Let the block take so many steps of each of these axes at once."""
    loops = stage.loops
    for name, size in zip(sizes[::2], sizes[1::2], strict=True):
        loops = with_finest(loops, _axes(stage, name)[0], size)
    return replace(stage, loops=loops)


@rewrite
def spread(_: BlockSchedule, stage: BlockStage, *bits: str) -> Stage:
    """Hand a tile out: "j/4" gives the bit of `j` that is worth 4 to the next bit of the threads'
    numbers, and "-" lets that bit's threads do the same work."""
    pairs = (bit.partition("/") for bit in bits)
    found = ((_axes(stage, x)[0], int(n).bit_length() - 1) if n else None for x, _, n in pairs)
    return replace(stage, spread=tuple(found))


@rewrite
def use(schedule: BlockSchedule, stage: BlockStage, name: str, over: str) -> Stage:
    """Add up each thread's products by an instruction, whose depth runs `over` an axis."""
    row = next(x for x in schedule.hardware.instructions if x.name == name)
    (value,), (axis,) = stage.values, _axes(stage, over)
    require(rewrites.computes(row, value, rewrites.factors(value)), f"{name} is inexact")
    require(is_exact(schedule.kernel, axis, row.depth), f"{over} isn't a multiple of {row.depth}")
    return replace(stage, instruction=(row, axis))


@rewrite
def stage_tile(
    schedule: BlockSchedule, stage: BlockStage, number: int, rows: str, columns: str
) -> tuple[Stage, ...]:
    """Copy the nth thing that a stage reads from global memory to panels in shared memory."""
    load = in_memory(stage.values)[number]
    require(load.buffer not in schedule.kernel.writes, "it changes while the kernel runs")
    copy = _fresh(schedule, [load])
    copy = replace(copy, panels=Panels(_axes(copy, rows), _axes(copy, columns)), is_copy=True)
    return _ahead(schedule, stage, copy, stage.reading(load, _reads(copy)[0]))


@rewrite
def use_matrix(
    schedule: BlockSchedule, stage: BlockStage, name: str, m: str, n: str, k: str
) -> tuple[Stage, ...]:
    """Compute a sum of products by a matrix instruction. A factor that its type can't hold is cut
    into pieces that it can, and a factor that isn't yet a tile of that type gets a stage."""
    row = next(x for x in schedule.hardware.matrices if x.name == name)
    sides, (depth,) = (_axes(stage, m), _axes(stage, n)), _axes(stage, k)
    factors = operands.by_side(stage.values[0], sides[0])
    made, tiles = list[Stage](), list[list[Load]]()
    for factor, side, dtype in zip(factors, sides, row.operands, strict=True):
        pieces = operands.pieces(factor, dtype, schedule.stages)
        require(pieces, f"{name} is inexact")
        first, turns = pieces[0], dtype.bits == 16  # only such tiles can be read either way round
        maker = schedule.makers.get(first.buffer) if isinstance(first, Load) else None
        leading = maker.panels.columns[0] if maker and maker.panels else None
        if len(pieces) == 1 and (leading == depth or (turns and leading == side[0])):
            tiles.append(terms.loads(pieces))
            continue
        made.append(fresh := _fresh(schedule, pieces, len(made)))
        across = turns and operands.leading_axis(factor, schedule) == side[0]
        panels = Panels((depth,), side) if across else Panels(side, (depth,))
        made[-1] = replace(fresh, panels=panels)
        tiles.append(_reads(fresh))
    product = Product(row, *sides, depth, operands.pairs(*tiles))
    return _ahead(schedule, stage, *made, replace(stage, product=product))


@rewrite
def seed(schedule: BlockSchedule, stage: BlockStage) -> tuple[Stage, ...]:
    """Start a sum from the value that its only reader would add it to."""
    ((reader, load),) = schedule.users[stage.name]
    (value,) = reader.values
    adds = isinstance(value, Apply) and value.op is Op.ADD and value.args[1] == load
    require(adds and reader.axes == stage.axes and stage.product, "nothing is added to it")
    order = [x.name for x in schedule.stages]
    needs = (schedule.makers.get(x.buffer) for x in terms.loads(value.children[:1]))
    late = (x and not x.carry and order.index(x.name) >= order.index(stage.name) for x in needs)
    require(not any(late), "what is added to it comes later")
    changed = {
        stage.name: replace(stage, seed=value.children[0]),
        reader.name: replace(reader, values=(load,)),
    }
    return tuple(changed.get(x.name, x) for x in schedule.stages)


@rewrite
def pipeline(_: BlockSchedule, stage: BlockStage, loop: str, slots: int, bulk: int) -> Stage:
    """Start the copies in a loop some steps ahead, into a ring of buffers."""
    require(slots >= 2, "a ring has two slots or more")
    return replace(stage, rings=(*stage.rings, Ring(loop, slots, bool(bulk))))


@rewrite
def call(schedule: BlockSchedule, _: Stage, library: str) -> BlockSchedule:
    """Leave the whole kernel to a library."""
    return replace(schedule, library=library)
