"""The prefetches that run a fixed distance ahead of a stage's loads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Load, Loaded, Term
from snell.ir import dtypes
from snell.ir.symbolic import Expr, minimum
from snell.schedulers.cpu.access import follows_a_list, listed_index
from snell.schedulers.cpu.hardware import CACHE_LINE
from snell.schedulers.cpu.nest import Lanes, Prefetch
from snell.schedulers.cpu.schedule import CpuStage
from snell.schedulers.cpu.scopes import Code
from snell.schedulers.nest import Let, Local


def prefetches(
    stage: CpuStage, operands: Sequence[Term], lanes: Lanes, names: Callable[[str], str]
) -> Code:
    """One for each load that begins a cache line."""
    code: Code = []
    for name, distance in stage.prefetch:
        for load in (x for x in terms.loads(operands) if x.buffer.name == name):
            first = load.index[0].substitute(dict.fromkeys(lanes.axes, 0))
            offset = first * load.dtype.itemsize
            is_scattered = any(x.free.intersection(lanes.axes) for x in load.children)
            if offset.terms.get((), 0) % CACHE_LINE or is_scattered:
                continue
            own = (x for x in stage.loads if x.buffer.name == name)
            if any(follows_a_list(x, stage.reduced) for x in own) and (found := listed_index(load)):
                row = load.buffer.shape[-1].hi * load.dtype.itemsize
                code += _prefetch_listed(load.buffer, offset, *found, -(-distance // row), names)
            else:
                code.append(Prefetch(load.buffer, offset + distance))
    return code


def _prefetch_listed(
    buffer: Buffer,
    offset: Expr,
    index: Loaded,
    listed: Load,
    steps: int,
    names: Callable[[str], str],
) -> Code:
    """Asks for the row that the list names so many steps later. That index needs no check."""
    last = listed.buffer.nbytes // listed.dtype.itemsize - 1
    later = replace(listed, index=(minimum(listed.index[0] + steps, last),))
    row = Local(names("later"), 0, index.hi)
    return [
        Let(row, terms.cast(later, dtypes.i64)),
        Prefetch(buffer, offset.substitute({index: row.expr})),
    ]
