"""Chooses the layouts of a plan's values, and turns its kernels' loops to follow them.

A reduction asks for panels of the operand that has its lanes. Any other value is written as its
kernel's lanes run, and the next kernel's lanes follow: so channels that a weight's panels put last
stay last through a whole network.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from snell.compiler.kernel import online, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.layout import RESIDENT, Buffer, Layout, Role
from snell.compiler.kernel.terms import Axis, Load, Reduce, Term
from snell.ir.symbolic import Expr, product
from snell.schedulers.cpu.tiling import Tile, Tiler, stride
from snell.schedulers.hardware import Hardware
from snell.schedulers.workload import Workload, workload

Layouts = dict[str, Layout]  # by the names of buffers


def arrange(
    kernels: Sequence[Kernel], given: Mapping[str, Layout], hardware: Hardware
) -> tuple[list[Kernel], Layouts]:
    """The kernels, and what they ask for. The heaviest reader of a value has its way."""
    if own := hardware.scheduler:
        works = sorted((workload(x, hardware) for x in kernels), key=lambda x: x.serial)
        return list(kernels), {b.name: x for work in works for b, x in own.layouts(work).items()}
    written, tilers = dict(given), []
    for kernel in kernels:
        tilers.append(Tiler(workload(_in_order(kernel.laid_out(written)), hardware), relayout=True))
        written = _as_written(tilers[-1]) | written
    read = (x for tiler in sorted(tilers, key=lambda x: x.work.serial) for x in _as_read(tiler))
    return [x.work.kernel for x in tilers], written | {b.name: layout for b, layout in read}


def _as_read(tiler: Tiler) -> list[tuple[Buffer, Layout]]:
    wanted = []
    for stage in sorted(tiler.work.stages, key=tiler.work.compute):
        for load in stage.loads:
            tile = tiler.tiles.get(stage.name)
            if (tile and (layout := tiler.layout_for(stage, load, tile))) or (
                load.buffer.role is Role.TEMPORARY and (layout := undividing(load))
            ):
                wanted.append((load.buffer, layout))
            elif tile and tile.depth and load.buffer.role is Role.TEMPORARY:  # a dot reads its rows
                wanted.append((load.buffer, load.buffer.layout))
    return wanted


def undividing(load: Load, like: Layout | None = None) -> Layout | None:
    """An order of dims in which a reshape's divisions cancel out of the address. If it can, it
    keeps the last dim last."""
    if any(at.compounds for at in load.index) and len(load.index) <= 5:
        like, orders = like or load.buffer.layout, itertools.permutations(range(len(load.index)))
        ranked = sorted(orders, key=lambda order: order[-1] != like.digits[-1][0])
        for layout in (like, *map(Layout.ordered, ranked)):
            if not layout.locate(load.buffer.shape, load.index)[0].compounds:
                return layout
    return None


def _as_written(tiler: Tiler) -> Layouts:
    work, root = tiler.work, tiler.work.stages[-1]
    stores = as_stores(root.values)
    lane = tiler.rank_lanes(replace(root, values=tuple(x.value for x in stores)), work.sizes)[0]
    if tile := _main_tile(tiler):
        lane = tile.lane
    elif not any(lane in x.free and tiler.dense(x, Tile(lane, {})) for x in root.loads):
        return {}
    return {
        x.buffer.name: Layout.ordered(sorted(range(len(x.index)), key=lambda n: n == dim))
        for x in stores
        if x.buffer.role is not Role.STATE and not x.buffer.layout.is_split
        for dim, at in enumerate(x.index)
        if lane and at.atom == lane and work.kernel.is_definition
    }


def _main_tile(tiler: Tiler) -> Tile | None:
    """That of the heaviest reduction with a result for each of the kernel's steps."""
    stages = (x for x in tiler.anchors if x.axes == tiler.work.kernel.axes)
    main = max(stages, key=tiler.work.compute, default=None)
    return tiler.tiles[main.name] if main else None


def _in_order(kernel: Kernel) -> Kernel:
    """A reduction over several axes goes through memory in order. A weight's layout will follow."""

    def order(load: Load, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=lambda axis: -stride(load, axis)))

    def visit(term: Term) -> Term:
        if not isinstance(term, Reduce) or len(term.axes) < 2 or online.is_lane(term):
            return term
        reads = (x for x in terms.loads([term]) if x.buffer.role not in RESIDENT)
        orders = {order(x, term.axes) for x in reads if x.free.issuperset(term.axes)}
        return replace(term, axes=orders.pop()) if len(orders) == 1 else term

    return kernel.transformed(visit)


def joined(kernel: Kernel, hardware: Hardware) -> Kernel:
    """With its axes in the order of its result's memory, where neighbours that could each give a
    register tile its rows become one. Then only the very last tile is short, not one in each line.
    """
    out, *others = kernel.stores
    if hardware.scheduler or others or out.buffer.layout.is_split or not kernel.is_definition:
        return kernel
    in_memory = [out.index[dim].atom for dim, _ in out.buffer.layout.digits]
    rows = _rows(kernel, hardware) if len(kernel.axes) > 2 else set()
    runs = itertools.groupby(filter(None, in_memory), lambda x: x in rows or x)
    axes, values = list[Axis](), dict[Axis, Expr]()
    for run in ([x for x in each if isinstance(x, Axis)] for _, each in runs):
        axes.append(Axis("_".join(map(str, run)), product(x.extent for x in run)))
        for n, axis in enumerate(run):
            steps = axes[-1].expr // product(x.extent for x in run[n + 1 :])
            values[axis] = steps % axis.extent if n else steps
    if tuple(axes) == kernel.axes or out.buffer.role is Role.STATE:
        return kernel
    store = terms.fill(out.buffer.name, axes, terms.substitute(out.value, values), out.buffer.role)
    return replace(kernel, axes=tuple(axes), stores=(store,))


def _rows(kernel: Kernel, hardware: Hardware) -> set[Axis]:
    tile = _main_tile(tiler := Tiler(Workload(kernel, hardware)))
    if not tile or any(map(online.is_lane, kernel.terms)):
        return set()
    shared = set(kernel.axes).intersection(*(tiler.reuse_axes(x, tile.lane) for x in tiler.anchors))
    return {x for x in shared if x.extent.is_constant}
