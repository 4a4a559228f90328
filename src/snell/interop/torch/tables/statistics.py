"""Histograms, segments, and other summaries whose shapes don't depend on data."""

import math
from collections.abc import Sequence
from typing import Any

from snell.interop.torch.tables.factories import spaced
from snell.interop.torch.tables.indexing import reduced_at
from snell.interop.torch.tables.registry import last_resorts
from snell.ir.dtypes import f64, i64, widened
from snell.tensor.tensor import Tensor, arange, full, stack, where, zeros

IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


def _range(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The data's own, unless it is given. An empty one grows by the margin at each end."""
    if given is None and x.numel() != 0:
        low, high = x.amin(), x.amax()
    else:
        low, high = (full((), end, dtype=x.dtype) for end in given or (0, 1))
    is_valid = low.isfinite() & high.isfinite() & (low <= high)
    low = low._requiring(is_valid, "a histogram's range must be finite, and start before it ends")
    widening = (low == high).to(x.dtype) * margin
    return low - widening, high + widening


def _counted(bins: Tensor, is_inside: Tensor, weights: Tensor, count: int) -> Tensor:
    """The last bin has its upper edge too. What lies outside goes to a spare one."""
    places = bins.clamp_max(count - 1).where(is_inside, count).flatten()
    return zeros(count + 1, dtype=weights.dtype).index_add(0, places, weights.flatten())[:count]


def _histc(x: Tensor, count: int = 100, low: float = 0, high: float = 0) -> Tensor:
    x = x.to(widened(x._float_type()))
    is_given = float(low) != float(high) or x.numel() == 0  # which fixes an end that is a dim
    first, last = _range(x, (low, high) if is_given else None, 1)
    bins = ((x - first) * count / (last - first)).long()
    return _counted(bins, (x >= first) & (x <= last), full(x.shape, 1), count)


def _histogram(
    x: Tensor, edges: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> Sequence[Tensor]:
    bins, is_inside = edges.searchsorted(x, right=True) - 1, (x >= edges[0]) & (x <= edges[-1])
    weights = full(x.shape, 1.0, dtype=f64) if weight is None else weight.to(f64)
    totals = _counted(bins, is_inside, weights, edges.shape[0] - 1)
    return totals / totals.sum() / (edges[1:] - edges[:-1]) if density else totals, edges


def _even_histogram(x: Tensor, count: int = 100, **options: Any) -> Sequence[Tensor]:
    ends = _range(x, options.pop("range", None), 0.5)
    return _histogram(x, spaced(*ends, count + 1, like=x).to(x.dtype), **options)


def _segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """What is in no segment goes to a spare one at either end."""
    axis, kind = x._dim(axis), reduce.removeprefix("a")
    if lengths is not None:
        is_valid = (lengths >= 0).all() & lengths.sum(-1).eq(x.shape[axis]).all()
        problem = "segment_reduce: lengths can't be negative, and must add up to the data's"
        offsets = (
            (lengths if unsafe else lengths._requiring(is_valid, problem)).cumsum(-1).pad((1, 0))
        )
    assert offsets is not None
    count, steps = offsets.shape[-1] - 1, arange(x.shape[axis]).expand(x.shape[: axis + 1])
    owners = Tensor._along(offsets.searchsorted(steps, right=True), x._shape, 0)
    shape = *x.shape[:axis], count + 2, *x.shape[axis + 1 :]
    start = full(shape, IDENTITIES[kind] if initial is None else initial, dtype=x.dtype)
    combiner = {"mean": "sum", "max": "amax", "min": "amin"}.get(kind, kind)
    totals = reduced_at(Tensor.scatter_reduce, start, axis, owners, x, combiner).narrow(
        axis, 1, count
    )
    if kind != "mean":
        return totals
    sizes = Tensor._along(offsets[..., 1:] - offsets[..., :-1], totals._shape, 0)
    return totals / (sizes if initial is None else sizes.clamp_min(1))


def _pdist(x: Tensor, p: float = 2, *, like: Tensor) -> Tensor:
    """Row i's pairs begin after those of the rows above it."""
    if like.numel() == 0 or x.shape[1] == 0:
        return like
    rows, pairs = arange(x.shape[0]), arange(like.shape[0])
    starts = rows * (2 * x.shape[0] - 1 - rows) // 2
    first = starts.searchsorted(pairs, right=True) - 1
    second = pairs - starts[first] + first + 1
    return (x[first] - x[second]).norm(p, -1)


def _nonzero_static(x: Tensor, *, size: Any, fill_value: int = -1, like: Tensor) -> Tensor:
    if like.numel() == 0 or x.numel() == 0:
        return full(like.shape, fill_value, dtype=i64)
    places = x.ne(0).flatten().cumsum(0).searchsorted(arange(size), right=True)
    indices = [places // math.prod(x.shape[n + 1 :]) % x.shape[n] for n in range(x.ndim)]
    return where(places[:, None] < x.numel(), stack(indices, 1), fill_value)


last_resorts(
    {
        "histc": _histc,
        "histogram.bins_tensor": _histogram,
        "histogram.bin_ct": _even_histogram,
        "segment_reduce": _segment_reduce,
        "_pdist_forward": _pdist,
        "nonzero_static": _nonzero_static,
    }
)
