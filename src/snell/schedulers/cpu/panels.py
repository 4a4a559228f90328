"""Panels: the layout in which a register tile reads an operand as one stream."""

import math
from collections.abc import Sequence

from snell.compiler.kernel.layout import Layout


def panels(
    order: Sequence[int], across: int, width: int, depth: tuple[int, int] | None, packed: int = 0
) -> Layout:
    """Panels of `width` along the dim `across`, which are nested at its place in `order`.

    With a `depth`, a (dim, count), each lane holds so many neighbours along that dim. If the
    elements are fields of `packed` bits, its bytes hold the next so many too.
    """
    units, inner = {across: width}, [(across, 1)]
    if depth:
        dim, count = depth
        units[dim] = count * 8 // math.gcd(packed, 8)
        inner.append((dim, 1))
        if packed:
            inner.append((dim, count))
    return Layout((*((dim, units.get(dim, 1)) for dim in order), *inner), packed)
