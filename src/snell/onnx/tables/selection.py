"""Operators whose results are as long as their data makes them. Each asks for that length."""

import math
from typing import Any

from snell.ir import dtypes
from snell.ir.symbolic import as_expr
from snell.onnx.sizes.questions import dims, fitted, size
from snell.onnx.tables.registry import operator
from snell.onnx.tables.views import axis_of
from snell.tensor.loops.control import while_loop
from snell.tensor.tensor import Tensor, stack, where


def true_places(mask: Tensor) -> Tensor:
    """Of a row of bools."""
    count = size(mask.sum())
    dims().at_most(count, mask._shape[0], usually=True)
    slots = where(mask, mask.cumsum(0), 0)  # the first takes all that are false
    places = Tensor._const(0, dtypes.i64, (count + 1,))
    return places.scatter_nd([slots], Tensor._iota(mask._shape[0])).narrow(0, 1, count)


@operator("NonZero")
def _nonzero(x: Tensor) -> Tensor:
    at, rows = true_places(x.flatten().bool()), []
    for length in reversed(x._shape):
        divisor = Tensor._tensor(length).maximum(1)
        rows.append(at.fmod(divisor))
        at = at.div(divisor, rounding_mode="trunc")
    return stack(rows[::-1]) if rows else at[None][:0]


@operator("Compress", moves=True)
def _compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    x, dim = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if not dims().at_most(condition._shape[0], x._shape[dim], usually=True):
        condition = condition.narrow(0, 0, x._shape[dim])
    return x.index_select(dim, true_places(condition))


@operator("Unique")
def _unique(x: Tensor, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:  # noqa: A002
    x, dim = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    rows = x.movedim(dim, 0).unsqueeze(-1).flatten(1)
    length = rows._shape[0]
    order = Tensor._iota(length)
    for column in reversed(range(dims().fixed(rows._shape[1]))):  # each sort is stable
        order = order[rows[order, column].argsort()]
    ordered = rows[order]
    is_first = (ordered != ordered._placed(0, 1, length)).any(1) | (Tensor._iota(length) == 0)
    starts = true_places(is_first)
    firsts = order[starts]
    inverse = order.scatter_nd([order], is_first.cumsum(0) - 1)
    counts = starts._placed(0, -1, starts._shape[0]) - starts
    counts = counts + where(Tensor._iota(starts._shape[0]) == starts._shape[0] - 1, length, 0)
    if not sorted:
        by_age = firsts.argsort()
        firsts, counts, inverse = firsts[by_age], counts[by_age], by_age.argsort()[inverse]
    return x.index_select(dim, firsts), firsts, inverse, counts


@operator("NonMaxSuppression")
def _suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    center_point_box: int = 0,
) -> Tensor:
    """Each trip takes the best box that is left, for every image and class."""
    scores = fitted(scores, [boxes._shape[0], None, boxes._shape[1]])
    a, b = boxes.unsqueeze(1).chunk(2, -1)
    low, high = (a - b / 2, a + b / 2) if center_point_box else (a.minimum(b), a.maximum(b))
    areas, count = (high - low).prod(-1), scores._shape[2]
    limit, allowed = (0 if x is None else x.reshape(()) for x in (most, overlap))
    images = Tensor._positions((*scores._shape[:2], as_expr(1)), 0)

    def take(state: Any) -> Any:
        trip, alive, ranks = state
        best = scores.where(alive, -math.inf).argmax(-1, True)
        own_low, own_high, own_area = (x[:, 0][images, best] for x in (low, high, areas))
        shared = (high.minimum(own_high) - low.maximum(own_low)).relu().prod(-1)
        is_best = (Tensor._iota(count) == best) & alive
        is_covered = shared / (areas + own_area - shared) > allowed
        return trip + 1, alive & ~is_best & ~is_covered, where(is_best, trip, ranks)

    alive = ~scores.isnan() if threshold is None else scores > threshold.reshape(())
    first = Tensor._tensor(0), alive, Tensor._tensor(count).expand(scores._shape)
    *_, ranks = while_loop(lambda x: (x[0] < limit) & x[1].any(), take, first)
    ordered, order = ranks.sort(-1)
    places = _nonzero(ordered < count)
    return stack([places[0], places[1], order.gather_nd(places.unbind())], 1)
