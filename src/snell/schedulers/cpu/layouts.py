"""Chooses the layouts of a plan's values, and turns its kernels' loops to follow them.

A reduction asks for panels of the operand that has its lanes. Any other value is written along its
kernel's vector axis, and the next kernel's vector axis follows: so channels that a weight's panels
put last stay last through a whole network.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.layout import Layout
from snell.compiler.kernel.terms import Axis, Load, Loaded, Reduce, Term
from snell.compiler.plan.layouts import division_free
from snell.compiler.roles import IN_PLACE, RESIDENT, Role
from snell.compiler.scheduler import Layouts
from snell.ir.symbolic import Expr, product
from snell.schedulers.cpu.access import is_one_vector, stride
from snell.schedulers.cpu.hardware import Cpu
from snell.schedulers.cpu.heuristics.panels import panels_for
from snell.schedulers.cpu.heuristics.workload import CpuWorkload, workload
from snell.schedulers.cpu.tiles import Tile
from snell.schedulers.cpu.tiling import Tiler
from snell.schedulers.stages import Stage


def arrange(
    kernels: Sequence[Kernel], given: Mapping[str, Layout], hardware: Cpu
) -> tuple[list[Kernel], Layouts]:
    """The kernels, and what they ask for. The heaviest reader of a value has its way."""
    layouts, tilers = dict(given), []
    for kernel in kernels:
        work = workload(_in_memory_order(kernel.laid_out(layouts)), hardware)
        tilers.append(Tiler(work, relayout=True))
        layouts = _as_written(tilers[-1]) | layouts
    for tiler in sorted(tilers, key=lambda x: x.work.serial):
        for stage in sorted(tiler.work.stages, key=tiler.work.compute):
            for load in stage.loads:
                if layout := _as_read(tiler, stage, load):
                    layouts[load.buffer.name] = layout
    # A workload is shared among equal kernels, which may come from other nodes, by other rules.
    pairs = zip(kernels, tilers, strict=True)
    return [replace(x.work.kernel, nodes=own.nodes, rules=own.rules) for own, x in pairs], layouts


def _as_read(tiler: Tiler, stage: Stage, load: Load) -> Layout | None:
    tile = tiler.tiles.get(stage.name)
    wanted = panels_for(tiler.work, stage, load, tile) if tile else None
    if wanted or load.buffer.role is not Role.TEMPORARY:
        return wanted
    in_words = _in_words(load, tile.depth[0]) if tile and tile.depth else None
    return division_free(load, in_words) or in_words


def _in_words(load: Load, depth: Axis) -> Layout:
    """A dot product takes several steps of its sum at once, so those have to lie side by side."""
    layout = load.buffer.layout
    if layout.is_split or stride(load, depth) in (0, 1):
        return layout
    dims = (dim for dim, _ in layout.digits)
    return Layout.ordered(sorted(dims, key=lambda dim: depth in load.index[dim].leaves))


def _as_written(tiler: Tiler) -> Layouts:
    """Each result has the dim of the kernel's vector axis last."""
    axis = _vector_axis(tiler)
    if axis is None or not _writes_by_formula(tiler.work.kernel):
        return {}
    layouts = {}
    for store in as_stores(tiler.work.stages[-1].values):
        is_settled = store.buffer.layout != Layout.plain(store.buffer.shape)
        is_free = store.buffer.role not in IN_PLACE and not is_settled
        follows = [axis in at.leaves for at in store.index]
        if is_free and any(follows):
            order = sorted(range(len(follows)), key=follows.__getitem__)
            layouts[store.buffer.name] = Layout.ordered(order)
    return layouts


def _writes_by_formula(kernel: Kernel) -> bool:
    """Whether it is a definition, or a part of a concatenation."""
    main = kernel.stores[0]
    is_indexed = any(isinstance(x, Loaded) for x in terms.leaves(main))
    return not (is_indexed or main.combiner or kernel.ordered or kernel.is_recurrence)


def _vector_axis(tiler: Tiler) -> Axis | None:
    """The one that the kernel's work asks for, whatever its stores would like."""
    if tile := _main_tile(tiler):
        return tile.vector_axis
    root = tiler.work.stages[-1]
    without_stores = replace(root, values=tuple(x.value for x in as_stores(root.values)))
    axis = tiler.ranker.ranked(without_stores, tiler.work.sizes)[0]
    along = [load for load in root.loads if axis in load.free]
    return axis if any(is_one_vector(x, Tile(axis), tiler.hardware.lanes) for x in along) else None


def _main_tile(tiler: Tiler) -> Tile | None:
    """That of the heaviest reduction with a result for each of the kernel's steps."""
    stages = (x for x in tiler.anchors if x.axes == tiler.work.kernel.axes)
    main = max(stages, key=tiler.work.compute, default=None)
    return tiler.tiles[main.name] if main else None


def _in_memory_order(kernel: Kernel) -> Kernel:
    """A reduction over several axes goes through memory in order. A weight's layout will follow."""

    def order(load: Load, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: -stride(load, axis)))

    def visit(term: Term) -> Term:
        if not isinstance(term, Reduce) or len(term.axes) < 2 or online.is_online(term):
            return term
        reads = (x for x in terms.loads([term]) if x.buffer.role not in RESIDENT)
        orders = {order(x, term.axes) for x in reads if x.free.issuperset(term.axes)}
        return replace(term, axes=orders.pop()) if len(orders) == 1 else term

    return kernel.transformed(visit)


def follow_layouts(kernel: Kernel, hardware: Cpu) -> Kernel:
    """With its axes in the order of its result's memory. Neighbours that could each give a register
    tile its rows are fused into one, so that only the very last tile is short."""
    out, *others = kernel.stores
    if _writes_by_formula(kernel) and not kernel.is_definition and not out.buffer.layout.is_split:
        slowest_first = sorted(kernel.axes, key=lambda axis: -stride(out.read, axis))
        return replace(kernel, axes=tuple(slowest_first))
    is_plain = kernel.is_definition and not others and not out.buffer.layout.is_split
    if not is_plain or out.buffer.role in IN_PLACE:
        return kernel
    atoms = (out.index[dim].atom for dim, _ in out.buffer.layout.digits)
    in_memory = [atom for atom in atoms if isinstance(atom, Axis)]
    rows = _row_axes(kernel, hardware) if len(kernel.axes) > 2 else set()
    axes: list[Axis] = []
    values: dict[Axis, Expr] = {}
    for _, neighbours in itertools.groupby(
        in_memory, lambda axis: "rows" if axis in rows else axis
    ):
        group = list(neighbours)
        fused = Axis("_".join(map(str, group)), product(axis.extent for axis in group))
        axes.append(fused)
        for n, axis in enumerate(group):
            steps = fused.expr // product(inner.extent for inner in group[n + 1 :])
            values[axis] = steps % axis.extent if n else steps
    ordered = kernel if tuple(axes) == kernel.axes else _over(kernel, axes, values)
    return _undivided(ordered, hardware)


def _over(kernel: Kernel, axes: Sequence[Axis], values: Mapping[Axis, Expr]) -> Kernel:
    """A definition with other axes, which go through its result's memory in order."""
    (out,) = kernel.stores
    store = terms.fill(out.buffer.name, axes, terms.substitute(out.value, values), out.buffer.role)
    return replace(kernel, axes=tuple(axes), stores=(store,))


def _undivided(kernel: Kernel, hardware: Cpu) -> Kernel:
    """After a reshape, a row of the result may be made of many runs of its source. A vector that
    straddles two is read an element at a time, so the runs may be better as a loop of their own."""
    if kernel.reductions or not kernel.axes:
        return kernel
    *outer, last = kernel.axes
    ways = [kernel]
    for length in _run_lengths(kernel, last):
        runs = terms.fresh_axis(last.extent // length, kernel.axes, "run")
        step = terms.fresh_axis(length, [*kernel.axes, runs], "step")
        ways.append(_over(kernel, [*outer, runs, step], {last: runs.expr * length + step.expr}))
    return min(ways, key=lambda x: _element_cost(x, hardware)) if len(ways) > 1 else kernel


def _run_lengths(kernel: Kernel, axis: Axis) -> list[Expr]:
    """What addresses divide the axis by, where that goes into its extent."""
    pending, found = [], []
    for load in terms.loads(kernel.stores):
        offset, _ = load.buffer.layout.locate(load.buffer.shape, load.index)
        pending += offset.compounds
    while pending:
        x = pending.pop()
        pending += x.a.compounds
        if x.op in ("//", "%") and x.a == axis.expr and axis.extent % x.b == 0:
            found.append(x.b)
    return list(dict.fromkeys(found))


def _element_cost(kernel: Kernel, hardware: Cpu) -> float:
    work = workload(kernel, hardware)
    ranker, root = Tiler(work).ranker, work.stages[-1]
    return ranker.cost(root, ranker.ranked(root, work.sizes)[0], work.sizes)


def _row_axes(kernel: Kernel, hardware: Cpu) -> set[Axis]:
    tiler = Tiler(CpuWorkload(kernel, hardware))
    tile = _main_tile(tiler)
    if not tile or any(map(online.is_online, kernel.reductions)):
        return set()
    heavy = (x for x in tiler.anchors if not tiler.work.is_minor(x))
    each = (tiler.work.reuse_axes(anchor, tile.vector_axis) for anchor in heavy)
    return {axis for axis in set(kernel.axes).intersection(*each) if axis.extent.is_constant}
