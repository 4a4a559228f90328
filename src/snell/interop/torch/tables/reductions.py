"""Reductions, running values and sorts."""

from functools import partial
from typing import Any

from snell.interop.torch.tables.registry import maps, methods, table
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.tensor.tensor import Tensor, where

methods("sum mean prod amax amin argmax argmin any all logsumexp")
methods("cumsum cumprod cummax cummin logcumsumexp topk kthvalue median nanmedian")


def safe_softmax(x: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, the reciprocal of their sum and their anchor. A row of -inf alone gives zeros."""
    top = x._reduce(Op.MAX_REDUCE, dim, True).maximum(-_LARGEST[x.dtype])
    total = (weights := (x - top).exp()).sum(dim, True)
    return weights, where(total.eq(0), 0, total.reciprocal()), top


_LARGEST = {dtypes.f32: 3.4028234663852886e38, dtypes.f64: 1.7976931348623157e308}


@maps("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: Any = None, *, like: Tensor) -> Tensor:
    weights, scale, _ = safe_softmax(x.to(like.dtype).to(dtypes.widened(like.dtype)), dim)
    return weights * scale


def _spread(
    measure: Any, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    return measure(x, dim, True, keepdim, correction=correction)


def _with_mean(
    measure: Any, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """As in eager, the mean doesn't overflow where the sum would."""
    spread = _spread(measure, x, dim, correction=correction, keepdim=keepdim)
    return spread, x.mean(dim, keepdim, dtype=dtypes.f64)


def _norm(
    x: Tensor, p: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return x.to(dtype or x.dtype).norm(p, dim, keepdim)


@maps("searchsorted")
def _search(
    rows: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    rows = rows if sorter is None else rows.gather(-1, sorter)
    return rows.searchsorted(values, right=right or side == "right")


table(
    {
        "max.default max.dim": Tensor.max,
        "min.default min.dim": Tensor.min,
        "_softmax": lambda x, dim, _, *, like: x.softmax(dim, like.dtype),
        "_log_softmax": lambda x, dim, _, *, like: x.log_softmax(dim, like.dtype),
        "var.correction": partial(_spread, Tensor.var),
        "std.correction": partial(_spread, Tensor.std),
        "var_mean.correction": partial(_with_mean, Tensor.var),
        "std_mean.correction": partial(_with_mean, Tensor.std),
        "prims::sum": lambda x, dims, **_: x.sum(dims, dtype=x.dtype) if dims else x,
        "prims::var": lambda x, dims, correction=1, **_: x.var(dims, correction=correction),
        "_is_all_true": Tensor.all,
        "linalg_vector_norm": _norm,
        "sort.default sort.stable": lambda x, dim=-1, descending=False, stable=None: x.sort(
            dim, descending
        ),
        "bucketize": lambda x, edges, *, out_int32=False, right=False: edges.searchsorted(
            x, right=right
        ),
    }
)
