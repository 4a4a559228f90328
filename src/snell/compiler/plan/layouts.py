"""Layouts for any device: those that take the divisions out of an address, and those that a plan
may choose in place of what its kernels ask for."""

import itertools

from snell.compiler.kernel.layout import Buffer, Layout
from snell.compiler.kernel.terms import Load
from snell.compiler.roles import Role

MOST_DIMS = 5  # every order of them is tried
LAYOUT, AS_ASKED = "layout of", "as asked"  # how its decisions begin, and their first option

LayoutItems = tuple[tuple[str, Layout], ...]  # layouts by name, in a form that can be a cache's key


def other_layouts(buffer: Buffer) -> dict[str, Layout]:
    dims = [dim for dim, size in enumerate(buffer.shape) if size != 1]
    is_free = buffer.role is Role.TEMPORARY and buffer.layout == Layout.plain(buffer.shape)
    if not is_free or len(dims) < 2 or buffer.dtype.is_field:
        return {}
    every = range(len(buffer.shape))
    return {f"dim {dim} last": Layout.ordered(sorted(every, key=dim.__eq__)) for dim in dims}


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
