"""The legal ways to fuse a definition with its readers, and a kernel with its siblings.

This is all of fusion. A definition that moves into a reader becomes part of its term. The scheduler
then makes a tile of whatever would be computed twice.
"""

from dataclasses import replace
from enum import StrEnum

from snell.compiler.kernel import terms
from snell.compiler.kernel.joins import at_margin, by_parts
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Load
from snell.compiler.plan.ties import is_tied
from snell.compiler.roles import IN_PLACE, RESIDENT, Role


class Action(StrEnum):
    STORE = "store"
    INLINE = "inline"  # into every reader
    MERGE = "merge"  # into its first reader, which also stores it for the others
    MARGINS = "margins apart"  # so that what it pads can be computed straight into its interior


Fusions = dict[Action, list[Kernel]]  # all of a region's kernels, after each action


def fusions(kernels: list[Kernel], position: int) -> Fusions:
    """What can be done with the kernel at `position`."""
    found = {Action.STORE: kernels}
    before, source, after = kernels[:position], kernels[position], kernels[position + 1 :]
    buffer = source.writes[0]
    writers = sum(buffer in kernel.writes for kernel in kernels)
    if not source.is_definition or source.is_setup or writers > 1:
        return found
    if parts := _margins_and_interior(source):
        found[Action.MARGINS] = before + parts + after
    readers = [kernel for kernel in after if buffer in kernel.reads]
    needs_one_copy = is_tied(kernels, position)
    if needs_one_copy and len(readers[0].loads_of(buffer)) > 1:
        return found
    if buffer.role is Role.TEMPORARY and not needs_one_copy:
        found[Action.INLINE] = before + [x.inlining(source) if x in readers else x for x in after]
    is_needed_elsewhere = len(readers) > 1 or buffer.role is Role.SHARED
    if readers and is_needed_elsewhere and buffer.role not in IN_PLACE:
        merged = _merge(source, readers[0])
        if merged:
            found[Action.MERGE] = before + [merged if x is readers[0] else x for x in after]
    return found


def _margins_and_interior(source: Kernel) -> list[Kernel]:
    """Of a padding, in that order: the margins wait for nothing."""
    is_plain = len(source.stores) == 1 and not source.reductions and not source.can_fail
    if not is_plain or source.writes[0].role in IN_PLACE or not at_margin(source):
        return []
    parts = (replace(x, rules=source.rules) for x in by_parts(source, at_margin))
    return sorted(parts, key=lambda x: bool(x.reads))


def common_operands(first: Kernel, between: list[Kernel], last: Kernel) -> set[Load]:
    """What the reductions of both read, if the first can wait for the last and share its loops."""
    is_plain = all(x.is_definition and x.writes[0].role not in RESIDENT for x in (first, last))
    if (
        first.axes != last.axes
        or not is_plain
        or any(_conflict(first, x) for x in (*between, last))
    ):
        return set()
    return {*terms.loads(first.reductions)}.intersection(terms.loads(last.reductions))


def _conflict(a: Kernel, b: Kernel) -> bool:
    return bool({*a.writes}.intersection(b.buffers) or {*b.writes}.intersection(a.buffers))


def joined(first: Kernel, last: Kernel) -> Kernel:
    stores = first.stores + last.stores
    return Kernel(last.axes, stores, first.nodes | last.nodes, first.rules | last.rules | {"join"})


def _merge(source: Kernel, reader: Kernel) -> Kernel | None:
    """The reader, also storing the source, if its own axes visit each of the source's elements."""
    if not reader.is_definition or any(axis.extent.lo < 1 for axis in reader.axes):
        return None
    for read in reader.loads_of(source.writes[0]):
        if _visits_all(read, reader, source):
            fused = reader.inlining(source)
            side_output = terms.store(read.buffer, read.index, source.value_at(read))
            return replace(fused, stores=(*fused.stores, side_output))
    return None


def _visits_all(read: Load, reader: Kernel, source: Kernel) -> bool:
    indices = [at.atom for at, size in zip(read.index, read.buffer.shape, strict=True) if size != 1]
    extents = [axis.extent for index in indices for axis in reader.axes if index == axis]
    return len(read.free) == len(source.axes) and extents == [x.extent for x in source.axes]
