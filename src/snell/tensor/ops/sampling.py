"""Samples a signal, an image or a volume between its elements, as `grid_sample` does."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from snell.ir.dtypes import widened
from snell.tensor.ops.resampling import Resampling

MODES = "linear", "nearest", "cubic"
PADDINGS = "zeros", "border", "reflection"


class Tap(NamedTuple):
    """A neighbour of a point, along one dim."""

    index: Any  # which is in range
    is_inside: Any
    weight: Any


def _folded(place: Any, size: Any, padding: str, is_aligned: bool) -> Any:
    """The place within the tensor that stands for one outside it."""
    span, edge = (size - 1, 0) if is_aligned else (size, -0.5)
    if padding == "reflection":
        from_end = abs(abs(place - edge).fmod(2 * span) - span)
        place = (-from_end + span + edge).nan_to_num()
    return place if padding == "zeros" else place.clamp(0, size - 1)


def taps(
    at: Resampling, size: Any, mode: str = "linear", padding: str = "zeros", is_aligned: bool = True
) -> list[Tap]:
    """Around fractional indices."""
    at = at if mode == "cubic" else _folded(at, size, padding, is_aligned)
    low = at.floor()
    found: list[tuple[Any, Any]]
    if mode == "cubic":
        weights = ((at - (low + n))._filter(4, -0.75) for n in range(-1, 3))
        places = (_folded(low + n, size, padding, is_aligned) for n in range(-1, 3))
        found = list(zip(places, weights, strict=True))
    else:
        found = (
            [(at.round(), 1)] if mode == "nearest" else [(low, low + 1 - at), (low + 1, at - low)]
        )
    inside = [(place >= 0) & (place < size) for place, _ in found]
    pairs = zip(found, inside, strict=True)
    return [Tap(place.where(ok, 0).long(), ok, weight) for (place, weight), ok in pairs]


def weighted(x: Resampling, leading: Sequence[Any], along: Sequence[Sequence[Tap]]) -> list[Any]:
    """The term of each corner. `leading` indexes the first dims, and the taps the others."""
    terms = []
    for corner in itertools.product(*along):
        places, inside, weights = zip(*corner, strict=True)
        values = x.gather_nd([*leading, *places]).to(widened(x.dtype))
        is_inside = math.prod(inside[1:], start=inside[0])
        terms.append((values * math.prod(weights)).where(is_inside, 0))
    return terms


def grid_sample(x: Resampling, grid: Resampling, mode: str, padding: str, is_aligned: bool) -> Any:
    """A point's coordinates go from the last dim to the first, each from -1 to 1. Those ends are
    the centres of the outer elements if `is_aligned`, and else their outer edges."""
    shape = (*x._shape[:2], *grid._shape[1:-1])
    coordinates, along = grid.to(widened(grid.dtype)).unsqueeze(1).unbind(-1)[::-1], []
    for at, size in zip(coordinates, x.shape[2:], strict=True):
        place = (at + 1) / 2 * (size - 1) if is_aligned else ((at + 1) * size - 1) / 2
        along.append(taps(place, size, mode, padding, is_aligned))
    first, *rest = weighted(x, [x._positions(shape, n) for n in range(2)], along)
    return sum(rest, first)
