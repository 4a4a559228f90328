"""Which panels suit an operand of a register tile."""

import math

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Layout
from snell.compiler.kernel.terms import Axis, Load
from snell.compiler.roles import Role
from snell.schedulers.cpu.access import is_one_vector
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.panels import panels
from snell.schedulers.cpu.tiles import Tile
from snell.schedulers.stages import Stage

FEW_STEPS = 8  # of a sum. So few rows are read as well side by side, and are easier to write


def panels_for(work: CpuWorkload, stage: Stage, load: Load, tile: Tile) -> Layout | None:
    """Those that suit a reduction's operand, if it is ours to lay out."""
    if tile.vector_axis not in stage.axes or load.free.isdisjoint(stage.reduced):
        return None
    across = _only_dim(load, tile.vector_axis)
    if across is None or not work.may_lay_out(stage, load):
        return None
    if load.buffer.role is Role.TEMPORARY and work.volume(stage.reduced) <= FEW_STEPS:
        rows = Layout.ordered(sorted(range(len(load.index)), key=lambda dim: dim == across))
        if not tile.depth and is_one_vector(load, tile, work.hardware.lanes, rows):
            return rows
    depth = None
    if tile.depth:
        deep = _only_dim(load, tile.depth[0])
        if deep is None or deep == across:
            return None
        depth = deep, tile.depth[1]

    def nesting(dim: int) -> tuple[int, list[bool]]:
        """Outermost come the dims that tasks follow, then the panels, then the sum's dims."""
        # A loaded index counts as followed, unless the sum walks it.
        at = load.index[dim]
        axes = terms.index_value(at).free & {*at.leaves, *stage.reduced}
        if dim == across:
            level = 1
        elif axes <= work.inherited[stage.name]:
            level = 0
        else:
            level = 3 if depth and dim == depth[0] else 2
        return level, [axis in axes for axis in reversed(stage.reduced)]

    buffer, hardware = load.buffer, work.hardware
    vectors = math.ceil(buffer.shape[across].hi / hardware.lanes)
    width = min(hardware.panel, vectors * hardware.lanes)
    packs = depth and buffer.dtype.is_field and buffer.role is Role.WEIGHT
    order = sorted(range(len(load.index)), key=nesting)
    layout = panels(order, across, width, depth, buffer.dtype.bits if packs else 0)
    return layout if is_one_vector(load, tile, hardware.lanes, layout) else None


def _only_dim(load: Load, axis: Axis | None) -> int | None:
    dims = [dim for dim, at in enumerate(load.index) if axis in at.leaves]
    return dims[0] if len(dims) == 1 else None
