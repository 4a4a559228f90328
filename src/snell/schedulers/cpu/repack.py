"""Copies an operand, once for all tasks, into panels that a reduction reads from end to end.

An operand without the lanes is read an element at a time. If its steps lie far apart, each takes a
cache line that nothing has prefetched, and every task that shares the operand pays for that again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import terms
from snell.compiler.kernel.joins import by_parts
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.terms import Axis, Load, Loaded, Term
from snell.compiler.roles import IN_PLACE, RESIDENT, Role
from snell.ir.symbolic import as_expr, product
from snell.schedulers.cpu.hardware import CACHE_LINE, SET_STRIDE
from snell.schedulers.cpu.heuristics.memory import (
    MOST_PART_KERNELS,
    REPACK_COVERAGE,
    REPACK_REUSE,
    TURNED_PLANE,
    WORTH_PARTS,
)
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.panels import panels
from snell.schedulers.cpu.tallies import tallied
from snell.schedulers.cpu.tiling import Tiler


@dataclass(frozen=True)
class Walk:
    """A reduction's steps along one dim of an operand."""

    read: Load
    dim: int

    @property
    def stride(self) -> int:
        shape = self.read.buffer.shape
        return typical_size(product(shape[self.dim + 1 :])) * self.read.dtype.itemsize

    @property
    def collides(self) -> bool:
        """Whether its steps crowd into a few of a cache's sets, and so evict each other."""
        return self.stride % SET_STRIDE == 0


def operand_copies(work: CpuWorkload) -> dict[str, list[Kernel]]:
    if kernels := tallied(work.kernel):  # the pairs aren't a rival: they are many times slower
        return {"tallied": kernels}
    walks = list(_long_strides(work))
    if not walks:
        return _parts(work) | _turned(work) | {"in place": [work.kernel]}
    ways = {"in place": [work.kernel], "copied": repack(work.kernel, walks)}
    return dict(reversed(ways.items())) if any(walk.collides for walk in walks) else ways


def _parts(work: CpuWorkload) -> dict[str, list[Kernel]]:
    """A large concatenation is best copied a part at a time, if the parts aren't slivers."""
    kernel = work.kernel
    is_plain = kernel.is_definition and len(kernel.stores) == 1 and not kernel.reductions
    if not is_plain or kernel.writes[0].role in IN_PLACE or work.serial < WORTH_PARTS:
        return {}
    parts = by_parts(kernel)
    cut = {axis for part in parts for axis in part.axes}.difference(kernel.axes)
    is_wide = all(len(x.axes) == len(kernel.axes) for x in parts) and all(
        typical_size(axis.extent) >= work.hardware.panel for axis in cut
    )
    return {"by parts": parts} if cut and is_wide and len(parts) <= MOST_PART_KERNELS else {}


def _turned(work: CpuWorkload) -> dict[str, list[Kernel]]:
    """A gather that takes the same places from many planes, as from an image's channels, reads an
    element at a time. From a copy in which the planes come last, it reads whole vectors."""
    kernel, (out, *others) = work.kernel, work.kernel.stores
    if others or not kernel.is_definition or kernel.reductions or out.buffer.role in IN_PLACE:
        return {}
    for source in (x for x in kernel.reads if x.role not in RESIDENT):
        reads = kernel.loads_of(source)
        if (dim := _planes(work, reads)) is not None:
            order = sorted(range(len(source.shape)), key=dim.__eq__)
            copy = _copy(kernel, source, f"copy for {kernel.key}", Layout.ordered(order))
            result = terms.fill(f"result of {kernel.key}", kernel.axes, out.value)
            new: dict[Term, Term] = {x: terms.load(copy.writes[0], x.index) for x in reads}
            main = replace(kernel, stores=(result,)).transformed(lambda x: new.get(x, x))  # noqa: B023
            back = replace(kernel, stores=(replace(out, value=result.read),))
            return {"turned": [replace(x, rules=x.rules | {"repack"}) for x in (copy, main, back)]}
    return {}


def _planes(work: CpuWorkload, reads: Sequence[Load]) -> int | None:
    """The dim that counts planes, if each is large, and is gathered from often enough."""
    buffer, index = reads[0].buffer, reads[0].index
    picked = [dim for dim, at in enumerate(index) if isinstance(at.atom, Loaded)]
    if len(index) - 1 not in picked or len(picked) < 2:
        return None
    plane = typical_size(product(buffer.shape[dim] for dim in picked)) * buffer.dtype.itemsize
    gathered = sum(work.volume(x.free) for x in reads) * buffer.dtype.itemsize
    if plane < TURNED_PLANE or gathered < typical_size(buffer.nbytes):
        return None
    if not terms.loads(value for x in reads for value in x.children):  # as in a mirrored margin
        return None
    deciding = {axis for x in reads for value in x.children for axis in value.free}
    for dim in reversed(range(len(index))):
        axis = index[dim].atom
        is_shared = axis in work.kernel.axes and axis not in deciding
        if is_shared and typical_size(buffer.shape[dim]) >= work.hardware.lanes:
            return dim
    return None


def _copy(reader: Kernel, source: Buffer, name: str, layout: Layout) -> Kernel:
    axes = {dim: Axis(f"dim{dim}", size) for dim, size in enumerate(source.shape) if size != 1}
    index = [axes[dim].expr if dim in axes else as_expr(0) for dim in range(len(source.shape))]
    target = replace(source, name=name, role=Role.TEMPORARY, layout=layout)
    copy = terms.store(target, index, terms.load(source, index))
    return replace(reader, axes=tuple(axes.values()), stores=(copy,))


def _long_strides(work: CpuWorkload) -> Iterator[Walk]:
    """The walks that use most of an operand, often, and can't keep it in a core's cache."""

    def is_large(read: Load) -> bool:
        nbytes = typical_size(read.buffer.nbytes)
        is_mostly_read = work.volume(read.free) * read.dtype.itemsize >= nbytes * REPACK_COVERAGE
        can_move = read.buffer.role not in RESIDENT and read.buffer not in work.kernel.writes
        return can_move and is_mostly_read and nbytes > work.hardware.private_cache

    large = list(filter(is_large, terms.loads(work.kernel.stores)))
    if not large:
        return
    tiler = Tiler(work, relayout=True)
    for stage in tiler.anchors:
        vector_axis, step = tiler.tiles[stage.name].vector_axis, stage.reduced[-1]
        for read in (x for x in stage.loads if x in large and vector_axis not in x.free):
            walks = [Walk(read, dim) for dim, at in enumerate(read.index) if step in at.leaves]
            if len(walks) == 1 and work.reuse(stage, read) >= REPACK_REUSE:
                yield from (x for x in walks if x.stride > CACHE_LINE)


def repack(kernel: Kernel, walks: Sequence[Walk]) -> list[Kernel]:
    """A copy for each walk, in panels one cache line wide, and the kernel that reads those."""
    kernels, new = list[Kernel](), dict[Term, Term]()
    for walk in {x.read: x for x in walks}.values():
        source, shape = walk.read.buffer, walk.read.buffer.shape
        last = max(dim for dim, size in enumerate(shape) if size != 1)
        order = sorted(range(len(shape)), key=walk.dim.__eq__)
        layout = panels(order, last, CACHE_LINE // source.dtype.itemsize, depth=None)
        kernels.append(_copy(kernel, source, f"copy {len(kernels)} for {kernel.key}", layout))
        new[walk.read] = terms.load(kernels[-1].writes[0], walk.read.index)
    kernels.append(kernel.transformed(lambda x: new.get(x, x)))
    return [replace(x, rules=x.rules | {"repack"}) for x in kernels]
