"""How a load or a store moves through memory as a stage's axes step."""

import math
from collections.abc import Sequence

from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Layout
from snell.compiler.kernel.terms import Axis, Load, Loaded, Store, Term
from snell.compiler.roles import Role
from snell.ir.symbolic import Size, Var
from snell.schedulers.cpu.tiles import Tile

LARGEST_LOOKUP = 16  # bytes in a table that one shuffle can index


def is_lookup(access: Load | Store) -> bool:
    """Whether data picks an element from a table that fits in one vector register."""
    is_small = access.buffer.role is Role.WEIGHT and access.buffer.nbytes.hi <= LARGEST_LOOKUP
    return is_small and bool(access.children)


def varies(term: Term, axis: Axis | None, count: int) -> bool:
    """Whether it changes within a run of so many steps of an axis, as `x[i // count]` doesn't."""
    if axis is None:
        return False
    step = Axis("step", count)
    return step in terms.substitute(term, {axis: axis.expr * count + step.expr}).free


def is_dense(access: Load | Store, layout: Layout, steps: Sequence[tuple[Axis, int]]) -> bool:
    """Whether so many steps along these axes, the last running fastest, are side by side."""
    loaded = [x.value for x in terms.leaves(access) if isinstance(x, Loaded)]
    if any(varies(index, axis, count) for index in loaded for axis, count in steps):
        return False
    inner = {axis: Var(f"inner {axis}", 0, count - 1) for axis, count in steps}
    values: dict[Var, Size] = {a: a.expr * count + inner[a].expr for a, count in steps}
    offset, _ = layout.locate(access.buffer.shape, [at.substitute(values) for at in access.index])
    wanted = [math.prod(count for _, count in steps[n + 1 :]) for n in range(len(steps))]
    return [offset.stride(var) for var in inner.values()] == wanted


def is_one_vector(
    access: Load | Store, tile: Tile, lanes: int, layout: Layout | None = None
) -> bool:
    """Whether one of the tile's instructions finds its elements side by side."""
    steps = [(tile.vector_axis, lanes)] if tile.vector_axis else []
    steps += [tile.depth] if tile.depth else []
    moving = [(axis, count) for axis, count in steps if axis in access.free]
    return is_dense(access, layout or access.buffer.layout, moving)


def stride(load: Load | Store, axis: Axis) -> int:
    """The elements that the first step along an axis passes, at most."""
    offset, _ = load.buffer.layout.locate(load.buffer.shape, load.index)
    return (offset.substitute({axis: 1}) - offset.substitute({axis: 0})).hi
