"""Copies an operand, once for all tasks, into panels that a reduction reads from end to end.

An operand without the lanes is read an element at a time. If its steps lie far apart, each takes a
cache line that nothing has prefetched, and every task that shares the operand pays for that again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import CACHE_LINE, RESIDENT, Layout, Role
from snell.compiler.kernel.terms import Axis, Load, Term
from snell.ir.symbolic import as_expr, product
from snell.schedulers.cpu.tiling import Tiler
from snell.schedulers.workload import Workload, typical_size

LEAST_REUSE = 256  # of each element, to pay for moving it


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
        return self.stride % (16 * CACHE_LINE) == 0


def long_strides(work: Workload) -> Iterator[Walk]:
    """The walks that use most of an operand, often, and can't keep it in a core's cache."""
    cache = work.hardware.private_cache
    large = [
        x
        for x in terms.loads(work.kernel.stores)
        if x.buffer.role not in RESIDENT and x.buffer not in work.kernel.writes
        if cache < typical_size(x.buffer.nbytes) <= 2 * work.volume(x.free) * x.dtype.itemsize
    ]
    if not large or work.hardware.scheduler:
        return
    tiler = Tiler(work, relayout=True)
    for stage in tiler.anchors:
        lane, step = tiler.tiles[stage.name].lane, stage.reduced[-1]
        for read in (x for x in stage.loads if x in large and lane not in x.free):
            walks = [Walk(read, dim) for dim, at in enumerate(read.index) if step in at.leaves]
            if len(walks) == 1 and tiler.reuse(stage, read) >= LEAST_REUSE:
                yield from (x for x in walks if x.stride > CACHE_LINE)


def repack(kernel: Kernel, walks: Sequence[Walk]) -> list[Kernel]:
    """A copy for each walk, in panels one cache line wide, and the kernel that reads those."""
    kernels, new = list[Kernel](), dict[Term, Term]()
    for walk in {x.read: x for x in walks}.values():
        source, shape = walk.read.buffer, walk.read.buffer.shape
        axes = {dim: Axis(f"dim{dim}", size) for dim, size in enumerate(shape) if size != 1}
        order = sorted(range(len(shape)), key=walk.dim.__eq__)
        layout = Layout.panels(order, max(axes), CACHE_LINE // source.dtype.itemsize, None, False)
        name = f"copy {len(kernels)} for {kernel.key}"
        target = replace(source, name=name, role=Role.TEMPORARY, layout=layout)
        index = [axes[dim].expr if dim in axes else as_expr(0) for dim in range(len(shape))]
        copy = terms.store(target, index, terms.load(source, index))
        kernels.append(replace(kernel, axes=tuple(axes.values()), stores=(copy,)))
        new[walk.read] = terms.load(target, walk.read.index)
    kernels.append(kernel.transformed(lambda x: new.get(x, x)))
    return [replace(x, rules=x.rules | {"repack"}) for x in kernels]
