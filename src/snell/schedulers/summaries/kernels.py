"""Skips the blocks in which a mask leaves nothing, where only the data can say which those are.

A *summary* is a kernel that sets one flag for each block of a mask that has a live element. The
masked kernel gets a hint that loads the flag, which its emitter tests for whole tiles.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from snell.compiler.estimates import typical_size
from snell.compiler.kernel import masks, online, terms
from snell.compiler.kernel.kernel import Kernel, as_stores
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Axis, Load, Reduce, Term
from snell.compiler.scheduler import Scheduler
from snell.ir.symbolic import Expr, ceil_div, minimum
from snell.schedulers import heuristics, skipping
from snell.schedulers.summaries import hidden


def ways(
    kernel: Kernel, earlier: Sequence[Kernel], scheduler: Scheduler[Any]
) -> dict[str, list[Kernel]]:
    """The kernel after the summaries of its masks, if those cost little, and the kernel alone."""
    *summaries, hinted = skip_blocks(kernel, earlier)
    if summaries and _are_cheap(summaries, kernel, scheduler):
        return {"skipped": [*summaries, hinted], "computed": [kernel]}
    return {"computed": [kernel]}


def _are_cheap(summaries: Sequence[Kernel], kernel: Kernel, scheduler: Scheduler[Any]) -> bool:
    """Whether they would go unnoticed if the mask hid nothing."""
    work = scheduler.workload(kernel)
    cycles = work.cycles
    for axis, limit in masks.limits(kernel).items():
        if not terms.loads([limit]):  # it isn't the end of a context, which the estimate supposes
            cycles *= typical_size(axis.extent) / work.volume([axis])
    cost = scheduler.wave_cycles + sum(scheduler.workload(x).cycles for x in summaries)
    return cost <= heuristics.SUMMARY_SHARE * cycles


def skip_blocks(kernel: Kernel, earlier: Sequence[Kernel]) -> list[Kernel]:
    """The summaries of a kernel's masks, if it has any, and then the kernel that reads them."""
    is_hinted = any(map(masks.is_hint, kernel.terms))  # as a guard is, which needs no summary
    if kernel.is_recurrence or kernel.is_setup or is_hinted or not kernel.reductions:
        return [kernel]
    stored = _definitions(earlier)
    summaries, hints = list[Kernel](), dict[Term, tuple[Load, float]]()
    for axis in (x for x in kernel.all_axes if x.extent.hi >= heuristics.SHORTEST_SKIPPED):
        find = hidden.results if axis in kernel.axes else hidden.steps
        for term, dead, live in find(kernel, axis, stored):
            if term not in hints and not online.is_online(term):
                summary, flag = _summary(live, kernel)
                summaries.append(summary)
                hints[term] = flag, dead
    if not hints:
        return [kernel]
    kernels = *dict.fromkeys(summaries), _with_hints(kernel, hints)
    return [replace(x, rules=x.rules | {"skip_blocks"}) for x in kernels]


def _definitions(kernels: Sequence[Kernel]) -> dict[Buffer, Kernel]:
    """One for each value that these kernels leave as a formula gave it."""
    writers = {x.buffer: (kernel, x) for kernel in kernels for x in kernel.stores}
    return {
        buffer: replace(kernel, stores=(store,))
        for buffer, (kernel, store) in writers.items()
        if kernel.is_definition
    }


def _with_hints(kernel: Kernel, hints: Mapping[Term, tuple[Load, float]]) -> Kernel:
    new: dict[Term, Term] = {}
    for term in kernel.terms:
        new[term] = moved = terms.rebuild(term, new)
        if isinstance(moved, Reduce) and _needs_chunks(moved):
            new[term] = online.reduction(moved.combiner, moved.axes, moved.body)
        if term in hints:
            flag, dead = hints[term]
            new[term] = masks.only_where(flag, new[term], heuristics.LIVE_SHARE, dead)
    return replace(kernel, stores=as_stores(new[x] for x in kernel.stores))


def _needs_chunks(reduction: Reduce) -> bool:
    """Whether its steps have a hint, and reductions of their own that a pass would skip too."""
    inside = [x for x in masks.pointwise(reduction.body) if reduction.axes[-1] in x.free]
    is_plain = reduction.dtype.is_float and not online.is_online(reduction)
    is_nested = any(isinstance(x, Reduce) for x in inside)
    return is_plain and is_nested and any(map(masks.is_hint, inside))


def _summary(live: Term, kernel: Kernel) -> tuple[Kernel, Load]:
    """The kernel that makes the flags, and the flag of an element.

    A short last block is moved back until it is whole. The dims are in the mask's own order, so
    that a kernel which reads the mask transposed gets the same summary.
    """
    in_memory = (x for read in terms.loads([live]) for at in read.index for x in sorted(at.leaves))
    order = dict.fromkeys([*in_memory, *sorted(live.free)])
    blocks, places, index = list[Axis](), dict[Axis, Expr](), list[Expr]()
    for axis in (x for x in order if isinstance(x, Axis) and x in live.free):
        length = _block_length(axis, live, kernel)
        block = Axis(f"block{len(blocks)}", ceil_div(axis.extent, length))
        step = Axis(f"step{len(blocks)}", minimum(axis.extent, length))
        first = minimum(block.expr * length, axis.extent - step.extent)
        places[axis] = first + step.expr if length > 1 else block.expr
        blocks.append(block)
        index.append(axis.expr // length)
    value = terms.substitute(live, places)
    value = hidden.anywhere(value, value.free.difference(blocks))
    write = terms.fill(f"summary {value.key}", blocks, value)
    return Kernel(tuple(blocks), (write,), kernel.nodes), terms.load(write.buffer, index)


def _block_length(axis: Axis, live: Term, kernel: Kernel) -> int:
    """Only an axis along which some operand is shared has tiles. Along any other, a block is the
    steps for which the mask is the same, such as the heads in an axis of batches and heads."""
    others = {kernel.stores[0].read, *terms.loads(kernel.stores)}.difference(terms.loads([live]))
    if axis.extent.hi > heuristics.SUMMARY_BLOCK and any(axis not in x.free for x in others):
        return heuristics.SUMMARY_BLOCK
    block = skipping.block_number(live, axis)
    return block.b.lo if block else 1
