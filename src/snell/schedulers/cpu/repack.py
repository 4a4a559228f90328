"""Copies an operand, once for all tasks, into panels that a reduction reads from end to end.

An operand without the lanes is read an element at a time. If its steps lie far apart, each takes a
cache line that nothing has prefetched, and every task that shares the operand pays for that again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Axis, Load, Term
from snell.compiler.roles import RESIDENT, Role
from snell.ir.symbolic import as_expr, product
from snell.schedulers.cpu.hardware import CACHE_LINE, SET_STRIDE
from snell.schedulers.cpu.heuristics.memory import REPACK_COVERAGE, REPACK_REUSE
from snell.schedulers.cpu.heuristics.workload import CpuWorkload
from snell.schedulers.cpu.panels import panels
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
    walks = list(_long_strides(work))
    if not walks:
        return {"in place": [work.kernel]}
    ways = {"in place": [work.kernel], "copied": repack(work.kernel, walks)}
    return dict(reversed(ways.items())) if any(walk.collides for walk in walks) else ways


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
        axes = {dim: Axis(f"dim{dim}", size) for dim, size in enumerate(shape) if size != 1}
        order = sorted(range(len(shape)), key=walk.dim.__eq__)
        layout = panels(order, max(axes), CACHE_LINE // source.dtype.itemsize, depth=None)
        name = f"copy {len(kernels)} for {kernel.key}"
        target = replace(source, name=name, role=Role.TEMPORARY, layout=layout)
        index = [axes[dim].expr if dim in axes else as_expr(0) for dim in range(len(shape))]
        copy = terms.store(target, index, terms.load(source, index))
        kernels.append(replace(kernel, axes=tuple(axes.values()), stores=(copy,)))
        new[walk.read] = terms.load(target, walk.read.index)
    kernels.append(kernel.transformed(lambda x: new.get(x, x)))
    return [replace(x, rules=x.rules | {"repack"}) for x in kernels]
