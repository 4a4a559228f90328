"""Finds the states that only hold a text's last few inputs, as that of a short convolution does.

Such a state needs no loop: for each token it is a window on the inputs.
"""

from dataclasses import dataclass

import numpy as np

from snell.ir.graph import SOURCES, VIEWS, Function, Node, Op, needed
from snell.ir.reference import interpret
from snell.models.traced.recurrences import dependents

_MOVES = VIEWS | {Op.SELECT, Op.CAST}


@dataclass(frozen=True, eq=False)
class Shift:
    old: Node
    path: tuple[Node, ...]  # from there to its next value, which comes last
    dim: int  # along which it drops its first slice, and gains a last one


def shift_of(function: Function, old: Node, new: Node) -> Shift | None:
    later = dependents(function.nodes, old)
    path = [x for x in needed(function.nodes, [new]) if x in later and x is not old]
    if not path or any(x.op not in _MOVES or x.dtype != old.dtype for x in path):
        return None
    moved = _where_from(function, old, path)
    places = np.arange(1.0, moved.size + 1).reshape(moved.shape)
    for dim, size in enumerate(moved.shape):
        kept, gained = np.split(moved, [size - 1], dim)
        if size > 1 and np.array_equal(kept, places.take(range(1, size), dim)) and not gained.any():
            return Shift(old, tuple(path), dim)
    return None


def _where_from(function: Function, old: Node, path: list[Node]) -> np.ndarray:
    """For each element of the next state: one more than its place in the last, or else zero.

    It is all NaN if what is chosen depends on data.
    """
    shape = [size.lo for size in old.shape]
    places = np.arange(1, np.prod(shape) + 1).reshape(shape).astype(old.dtype.numpy)
    others = {arg for x in path for arg in x.args}.difference(path, [old])
    tests = needed(function.nodes, [x for x in others if x.dtype != old.dtype])
    is_exact = places.flat[-1] < 1 << 24
    if not is_exact or any(x.op in SOURCES or any(n.leaves for n in x.shape) for x in tests):
        return np.full(shape, np.nan)
    new = {x: x for x in (old, *tests)}
    new |= {x: Node(Op.CONST, (), x.shape, x.dtype, (0,)) for x in others if x not in new}
    for node in path:
        new[node] = node.taking(tuple(new[arg] for arg in node.args))
    part = Function(tuple(new.values()), {"": new[path[-1]]}, {})
    return interpret(part, {old.name: places}, {})[new[path[-1]]]
