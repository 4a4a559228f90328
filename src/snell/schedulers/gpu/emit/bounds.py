"""Works out where a mask lets a loop start and stop, for all the elements in scope."""

from dataclasses import replace

from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.terms import Axis, Const, Loaded, Term, binary, index_value
from snell.ir import dtypes
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Expr
from snell.schedulers import skipping
from snell.schedulers.gpu.access import log2
from snell.schedulers.gpu.emit import loops
from snell.schedulers.gpu.emit.nest import Assign, Code, Exchange
from snell.schedulers.gpu.emit.places import ZERO, Element, Places, Scope, assign
from snell.schedulers.gpu.emit.pointwise import when
from snell.schedulers.gpu.schedule import GpuSchedule, GpuStage
from snell.schedulers.nest import Let, Local


def stop(places: Places, axis: Axis, scope: Scope, code: Code) -> Expr:
    """An axis's extent, or else the furthest that a mask lets any element go.

    A row that is masked whole takes one step, to get its NaN; a lone pass has that without it."""
    schedule = places.schedule
    if (limit := masks.limits(schedule.kernel).get(axis)) is None:
        return axis.extent
    walkers = [x for x in schedule.stages if axis in x.walked]
    is_lone_pass = len(walkers) == 1 and walkers[0].over
    is_summarised = axis in skipping.step_conditions(schedule.kernel)  # its pass may be a plain sum
    least = int(not is_lone_pass or is_summarised)
    unit = _unit(schedule, axis)
    furthest = _largest(places, limit, Const(dtypes.i64, least), scope, code)
    extent = index_value(axis.extent)
    furthest = terms.select(terms.less(furthest, extent), furthest, extent)
    local = Local(places.name(f"{axis}_stop"), min(axis.extent.lo, least), axis.extent.hi // unit)
    chunks = binary(Op.DIV, binary(Op.ADD, furthest, unit - 1), unit) if unit > 1 else furthest
    code.append(Let(local, chunks))
    return local.expr * unit


def _unit(schedule: GpuSchedule, axis: Axis) -> int:
    """A pass whose operands come in whole tiles goes on to the end of its chunk, and so tests no
    bound; unless indices are loaded along the axis, since those past the mask may be anything."""
    step = max(x.steps.get(axis, 1) for x in schedule.stages)
    leaves = (x for term in schedule.kernel.terms for x in terms.leaves(term))
    is_indexed = any(isinstance(x, Loaded) and axis in x.value.free for x in leaves)
    is_tiled = any(x.shared_layout and axis in x.axes for x in schedule.stages)
    is_pass = any(axis in x.over for x in schedule.stages)
    return step if is_pass and is_tiled and axis.extent % step == 0 and not is_indexed else 1


def start(places: Places, stage: GpuStage, axis: Axis, end: Expr, scope: Scope, code: Code) -> Expr:
    """A pass skips the chunks at its start that a mask hides from every element."""
    first = masks.starts(places.schedule.kernel).get(axis) if axis in stage.over else None
    if first is None or axis.extent.hi <= (unit := stage.steps[axis]):
        return ZERO
    back = _largest(places, binary(Op.MUL, first, -1), index_value(1 - end), scope, code)
    skipped, zero = binary(Op.DIV, back, -unit), Const(dtypes.i64, 0)
    local = Local(places.name(f"{axis}_start"), 0, axis.extent.hi // unit)
    code.append(Let(local, terms.select(terms.less(skipped, zero), zero, skipped)))
    return local.expr * unit


def _largest(places: Places, value: Term, least: Term, scope: Scope, code: Code) -> Term:
    """Each warp finds it for itself."""
    found = places.declare("largest", dtypes.i64, [], code).at({})
    lanes = places.schedule.hardware.lanes

    def larger(other: Term) -> Code:
        return [Assign(replace(assign(found, other), combiner=Combiner.MAX))]

    def visit(here: Element) -> Code:
        return when(here.real(here.stage.axes), larger(here.value(value)))

    code.append(Assign(assign(found, least)))
    code += loops.strided(places, sorted(value.free), scope, lanes, visit)
    for n in range(log2(lanes) if value.free else 0):
        code += larger(Exchange(dtypes.i64, found, 1 << n))
    return found
