"""How a load or a store moves through memory as a stage's axes step."""

import math
from collections.abc import Sequence

from snell.compiler.kernel import terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Layout
from snell.compiler.kernel.terms import Apply, Axis, Load, Loaded, Store, Term
from snell.compiler.roles import Role
from snell.ir.graph import Op
from snell.ir.symbolic import Atom, Compound, Expr, Size, Var, product, total
from snell.schedulers.cpu.tiles import Tile
from snell.schedulers.instructions import factors
from snell.schedulers.stages import Stage, remembered

LARGEST_LOOKUP = 16  # bytes in a table that one shuffle can index


def is_lookup(access: Load | Store) -> bool:
    """Whether data picks an element from a table that fits in one vector register."""
    is_small = access.buffer.role is Role.WEIGHT and access.buffer.nbytes.hi <= LARGEST_LOOKUP
    return is_small and bool(access.children)


def is_gather(term: Term) -> bool:
    """Whether it loads at an index that data gives anew along each of its axes."""
    if not isinstance(term, Load) or not term.children or is_lookup(term):
        return False
    return bool(term.free) and all(any(x in y.free for y in term.children) for x in term.free)


def is_window(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether two of these axes move along one of its dims."""
    return any(len(at.leaves.intersection(axes)) > 1 for at in load.index)


def overlaps(load: Load, axes: Sequence[Axis]) -> bool:
    """Whether it is a window that comes to the same elements at several steps."""

    def steps(at: Expr) -> int:
        return math.prod(axis.extent.hi for axis in axes if axis in at.leaves)

    return is_window(load, axes) and any(at.hi - at.lo + 1 < steps(at) for at in load.index)


def is_clamped_window(term: Term, kernel: Kernel) -> bool:
    """Whether a reduction slides along an input's rows, and may reach past their ends."""
    if not isinstance(term, Load) or term.buffer.role is not Role.INPUT or not term.index:
        return False
    clamps = (x for x in term.index[-1].compounds if x.op in ("min", "max"))
    windows = term.free.difference(kernel.axes)
    return any(x.leaves & windows and x.leaves.intersection(kernel.axes) for x in clamps)


def decoded(stage: Stage, load: Load) -> Term:
    """The largest part of a sum's factors that is made from this load, and has only its axes."""
    parts = (x for x in terms.walk(factors(stage.values[0])) if x.free == load.free)
    return [load, *(x for x in parts if load in terms.loads([x]))][-1]


def unclamped(index: Expr) -> Expr:
    """As it is away from the margins of a padding."""

    def inner(atom: Atom) -> Expr:
        is_clamp = isinstance(atom, Compound) and atom.op in ("min", "max") and atom.b.is_constant
        return unclamped(atom.a) if isinstance(atom, Compound) and is_clamp else atom.expr

    return total(product([scale, *map(inner, atoms)]) for atoms, scale in index.terms.items())


def listed_index(load: Load) -> tuple[Loaded, Load] | None:
    """The one index that it takes from data, if that is loaded as it is, and the load."""
    match [x for x in terms.leaves(load) if isinstance(x, Loaded)]:
        case [Loaded(value=(Load() as listed) | Apply(op=Op.CAST, args=(Load() as listed,))) as x]:
            return x, listed
    return None


def follows_a_list(load: Load, reduced: Sequence[Axis]) -> bool:
    """Whether each step of a reduction reads the row that the next index in memory names."""
    if not reduced or not (found := listed_index(load)):
        return False
    index, listed = found
    steps = reduced[-1]
    is_apart = steps not in terms.leaves(load) and load.free > index.value.free
    return is_apart and bool(listed.index) and listed.index[-1].stride(steps) == 1


@remembered
def varies(term: Term, axis: Axis | None, count: int) -> bool:
    """Whether it changes within a run of so many steps of an axis, as `x[i // count]` doesn't."""
    if axis is None:
        return False
    step = Axis("step", count)
    return step in terms.substitute(term, {axis: axis.expr * count + step.expr}).free


@remembered
def is_dense(access: Load | Store, layout: Layout, steps: tuple[tuple[Axis, int], ...]) -> bool:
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
    moving = tuple((axis, count) for axis, count in steps if axis in access.free)
    return is_dense(access, layout or access.buffer.layout, moving)


@remembered
def stride(load: Load | Store, axis: Axis) -> int:
    """The elements that the first step along an axis passes, at most."""
    offset, _ = load.buffer.layout.locate(load.buffer.shape, load.index)
    return (offset.substitute({axis: 1}) - offset.substitute({axis: 0})).hi
