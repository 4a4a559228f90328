"""Layouts that any device gains by: those that take the divisions out of an address."""

import itertools

from snell.compiler.kernel.layout import Layout
from snell.compiler.kernel.terms import Load

MOST_DIMS = 5  # every order of them is tried


def division_free(load: Load, like: Layout | None = None) -> Layout | None:
    """An order of dims in which a reshape's divisions cancel out of the load's address.

    If it can, it is `like` itself, or else has the same last dim.
    """
    if not any(at.compounds for at in load.index) or len(load.index) > MOST_DIMS:
        return None
    like = like or load.buffer.layout
    last_dim, _ = like.digits[-1]
    orders = sorted(itertools.permutations(range(len(load.index))), key=lambda x: x[-1] != last_dim)
    for layout in (like, *map(Layout.ordered, orders)):
        offset, _ = layout.locate(load.buffer.shape, load.index)
        if not offset.compounds:
            return layout
    return None
