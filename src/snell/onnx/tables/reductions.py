"""Reductions, running totals and order."""

from collections.abc import Callable
from functools import partial

from snell.ir import dtypes
from snell.ir.graph import Op
from snell.onnx.sizes.questions import Given, number, numbers, size
from snell.onnx.tables.pointwise import widely
from snell.onnx.tables.registry import operator, table
from snell.onnx.tables.views import axis_of
from snell.tensor.tensor import Tensor

Reduction = Callable[[Tensor, list[int]], Tensor]  # which keeps its dims


def _sum(x: Tensor, dims: list[int]) -> Tensor:
    return x.sum(dims, True, dtype=x.dtype)


def _mean(x: Tensor, dims: list[int]) -> Tensor:
    return (x if x.dtype.is_float else x.double()).mean(dims, True)


def _largest(x: Tensor, dims: list[int]) -> Tensor:
    """Of no elements, it is the lowest value."""
    return x._reduce(Op.MAX_REDUCE, dims, True)


def _product(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.prod(dim, True, dtype=x.dtype)
    return x


def _real(x: Tensor) -> Tensor:
    return widely(x) if x.dtype.is_float else x.double()


def _reduce(
    reduction: Reduction,
    x: Tensor,
    axes: Given | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    dims = [axis_of(axis, x.ndim) for axis in numbers([] if axes is None else axes)]
    if not dims and (noop_with_empty_axes or not x.ndim):
        return reduction(x.unsqueeze(0), [0]).reshape(x._shape).to(x.dtype)
    dims = sorted(set(dims)) or list(range(x.ndim))
    found = reduction(x, dims).to(x.dtype)
    return found if keepdims else found.squeeze(dims)


REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": _largest,
    "Min": lambda x, dims: _largest(x._reversed(), dims)._reversed(),
    "L1": lambda x, dims: _sum(x.abs(), dims),
    "L2": lambda x, dims: _sum(_real(x).square(), dims).sqrt(),
    "SumSquare": lambda x, dims: _sum(widely(x).square(), dims),
    "LogSum": lambda x, dims: _sum(_real(x), dims).log(),
    "LogSumExp": lambda x, dims: _real(x).logsumexp(dims, True),
}
table({f"Reduce{name}": partial(_reduce, x) for name, x in REDUCTIONS.items()}, is_wide=True)


@operator("ArgMax")
def _argmax(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if not select_last_index:
        return x.argmax(axis, bool(keepdims))
    return x._shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))


@operator("ArgMin")
def _argmin(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _argmax(x._reversed(), axis, keepdims, select_last_index)


def _running(
    total: Callable[..., Tensor],
    identity: int,
    x: Tensor,
    axis: Tensor,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    dim = axis_of(number(axis), x.ndim)
    found = total(x.flip(dim) if reverse else x, dim, dtype=x.dtype)
    if exclusive:
        found = found._placed(dim, 1, x._shape[dim], identity)
    return found.flip(dim) if reverse else found


table(
    {"CumSum": partial(_running, Tensor.cumsum, 0), "CumProd": partial(_running, Tensor.cumprod, 1)}
)
table({"LogCumSumExp": lambda x, axis=0: x.logcumsumexp(axis)})


@operator("TopK")
def _top(
    x: Tensor,
    k: Given,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,  # noqa: A002
) -> tuple[Tensor, ...]:
    return tuple(x.topk(size(k), axis, bool(largest)))


def _softmax(x: Tensor, dim: int) -> Tensor:
    if x.dtype == dtypes.bf16:
        raise NotImplementedError(
            "ONNX Runtime has none in bfloat16, and ONNX's reference rounds each partial sum to"
            " that type, which snell's sums wouldn't agree with: cast its input to float"
        )
    return x.softmax(dim)


def _hardmax(x: Tensor, dim: int) -> Tensor:
    return (Tensor._positions(x._shape, axis_of(dim, x.ndim)) == x.argmax(dim, True)).to(x.dtype)


def normalised(
    function: Callable[[Tensor, int], Tensor], x: Tensor, *, opset: int, axis: int | None = None
) -> Tensor:
    """Before opset 13, all dims from the axis on count as one."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x._shape)


NORMALISED: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": _softmax,
    "LogSoftmax": Tensor.log_softmax,
    "Hardmax": _hardmax,
}
table({name: partial(normalised, x) for name, x in NORMALISED.items()})
