"""Samples a volume at the points of a grid."""

import itertools
import math
from typing import Any

from snell.interop.torch.tables.registry import last_resorts
from snell.ir.dtypes import widened
from snell.tensor.tensor import Tensor

LINEAR, NEAREST = 0, 1
ZEROS, BORDER, REFLECTION = range(3)


def _position(at: Tensor, size: Any, padding: int, aligned: bool) -> Tensor:
    """From -1 to 1, as an index. Those ends are the centres of the outer elements if `aligned`, and
    else their outer edges."""
    span, edge = (size - 1, 0) if aligned else (size, -0.5)
    place: Tensor = (at + 1) / 2 * span if aligned else ((at + 1) * span - 1) / 2
    if padding == REFLECTION:
        from_end = abs(abs(place - edge).fmod(2 * span) - span)
        place = (-from_end + span + edge).nan_to_num()
    return place if padding == ZEROS else place.clamp(0, size - 1)


def _taps(at: Tensor, size: Any, mode: int) -> list[tuple[Tensor, Tensor, Any]]:
    """Each neighbour's index, whether that is in range, and its weight."""
    low = at.floor()
    taps = [(at.round(), 1)] if mode == NEAREST else [(low, low + 1 - at), (low + 1, at - low)]
    inside = [(place >= 0) & (place < size) for place, _ in taps]
    return [
        (x.where(ok, 0).long(), ok, weight) for (x, weight), ok in zip(taps, inside, strict=True)
    ]


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    """A point's coordinates go from the last dim to the first."""
    if mode not in (LINEAR, NEAREST):
        raise NotImplementedError("it has no cubic sampling of a volume")
    wide, shape = widened(x.dtype), (*x._shape[:2], *grid._shape[1:-1])
    coordinates = grid.to(wide).unsqueeze(1).unbind(-1)[::-1]
    along = [
        _taps(_position(at, size, padding, aligned), size, mode)
        for at, size in zip(coordinates, x.shape[2:], strict=True)
    ]
    leading, terms = [Tensor._positions(shape, n) for n in range(2)], []
    for corner in itertools.product(*along):
        places, inside, weights = zip(*corner, strict=True)
        values = x.gather_nd([*leading, *places]).to(wide)
        terms.append((values * math.prod(weights)).where(inside[0] & inside[1] & inside[2], 0))
    return sum(terms[1:], terms[0])


last_resorts({"grid_sampler_3d": _grid_sample})
