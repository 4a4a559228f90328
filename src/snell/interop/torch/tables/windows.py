"""Convolution, pooling and resampling, with their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from snell.interop.torch.tables.registry import maps, table
from snell.ir.dtypes import widened
from snell.ir.symbolic import as_expr
from snell.tensor.ops.convolutions import each
from snell.tensor.ops.pooling import Pool, adaptive_places
from snell.tensor.ops.resampling import Resizing
from snell.tensor.tensor import Tensor, arange, zeros

Ints = Sequence[int]
MODES = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": "nearest",
    " ".join(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)): "nearest-exact",
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa": "linear",
    "upsample_bicubic2d _upsample_bicubic2d_aa": "bicubic",
}


def _wide(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype))


@maps("convolution")
def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Tensor:
    x, w, count = _wide(x), _wide(w), w.ndim - 2
    if transposed:
        return x._conv_transpose(count, w, bias, stride, padding, extra, groups, dilation)
    return x._conv(count, w, bias, stride, padding, dilation, groups)


@maps("convolution_backward")
def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    w: Tensor,
    _: Any,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
    wanted: Any,
) -> Sequence[Tensor]:
    """A transposed convolution is the gradient of a plain one, so they swap their roles."""
    grad, x, count = _wide(grad), _wide(x), w.ndim - 2
    stride, padding, dilation = (each(n, count, "a step", 0) for n in (stride, padding, dilation))
    filters = _wide(w).unflatten(0, (groups, w.shape[0] // groups))
    large, small = (grad, x) if transposed else (x, grad)
    windows = large._windows(w.shape[2:], stride, dilation, [(n, n) for n in padding])
    for dim in range(2, x.ndim):
        windows = windows.narrow(dim, 0, small.shape[dim])
    spread = small._in_channel_groups(groups).unsqueeze(3)[(..., *[None] * count)]
    for_weight = spread._contract(
        windows._in_channel_groups(groups).unsqueeze(2), [0, *range(4, 4 + count)]
    )
    for_x = (
        windows._correlate(filters)
        if transposed
        else grad._spread_out(filters, stride, padding, dilation, x.shape[2:])
    )
    return for_x, for_weight.flatten(0, 1), grad.sum([0, *range(2, x.ndim)])


def _max_pool(
    count: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    return x._max_pool(count, kernel, stride, padding, dilation, ceil_mode, True)


def _max_pool_backward(count: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    flat, places = zeros(x.shape, dtype=x.dtype).flatten(-count), rest[-1].flatten(-count)
    return flat.scatter_add(-1, places, grad.flatten(-count)).reshape(x.shape)


def _avg_pool_backward(
    count: int,
    grad: Tensor,
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    with_padding: bool,
    divisor: int | None,
) -> Tensor:
    pool = Pool.of(x._shape, count, kernel, stride, padding, 1, ceil_mode)
    y = _wide(grad).div(Tensor._divisors(pool, with_padding, divisor))
    for n, dim in enumerate(range(x.ndim - count, x.ndim)):
        y = y.unsqueeze(-1).expand(*y.shape, pool.kernel[n])._overlapped(dim, pool.stride[n])
        y = y._placed(dim, -pool.padding[n], x.shape[dim])
    return y


def _taken_back(grad: Tensor, dim: int, size: Any, places: Any, weights: Any) -> Tensor:
    """The gradient of a weighted sum of the elements at `places`, along one dim."""
    places = Tensor._tensor(places)
    shares = grad.unsqueeze(dim + 1).expand(
        *grad.shape[:dim], *places.shape, *grad.shape[dim + 1 :]
    )
    if weights is not None:
        shares = shares * Tensor._along(Tensor._tensor(weights, grad.dtype), shares._shape, dim)
    blank = zeros(*grad.shape[:dim], size, *grad.shape[dim + 1 :], dtype=grad.dtype)
    return blank.index_add(dim, places.flatten(), shares.flatten(dim, dim + 1))


@maps(" ".join(f"replication_pad{n}d_backward" for n in (1, 2, 3)))
def _replication_pad_backward(grad: Tensor, x: Tensor, pad: Ints) -> Tensor:
    for n in range(len(pad) // 2):
        places = arange(size := x.size(-1 - n)).pad(pad[2 * n : 2 * n + 2], "replicate")
        grad = _taken_back(grad, x.ndim - 1 - n, size, places[:, None], None)
    return grad


def _adaptive_avg_pool_backward(count: int, grad: Tensor, x: Tensor) -> Tensor:
    y = _wide(grad)
    for dim in range(x.ndim - count, x.ndim):
        places, lengths = adaptive_places(x.shape[dim], y.shape[dim])
        is_own = places - places[:, :1] == range(places.shape[1])
        y = _taken_back(y, dim, x.shape[dim], places, is_own / lengths[:, None])
    return y


for _count in (2, 3):
    _rows: dict[str, Callable[..., Any]] = {
        "max_pool{}d_with_indices": _max_pool,
        "max_pool{}d_with_indices_backward adaptive_max_pool{}d_backward": _max_pool_backward,
        "avg_pool{}d": lambda count, x, *rest: x._avg_pool(count, *rest),
        "avg_pool{}d_backward": _avg_pool_backward,
        "adaptive_max_pool{}d": lambda count, x, size: x._adaptive_max_pool(count, size, True),
        "_adaptive_avg_pool{}d": lambda count, x, size: x._adaptive_avg_pool(count, size),
        "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    }
    table({x.replace("{}", str(_count)): partial(f, _count) for x, f in _rows.items()})


def _resizings(
    mode: str, antialias: bool, olds: Any, news: Any, rest: Sequence[Any]
) -> list[Resizing]:
    """`rest` is align_corners, where the mode has it, and then any of the factors."""
    aligned, *factors = (False, *rest) if mode.startswith("nearest") else rest
    factors += [None] * (len(news) - len(factors))
    return [
        Resizing(as_expr(old), as_expr(new), factor, mode, aligned, antialias)
        for old, new, factor in zip(olds, news, factors, strict=True)
    ]


def _resize(mode: str, antialias: bool, x: Tensor, size: Any, *rest: Any) -> Tensor:
    return x._resized(_resizings(mode, antialias, x.shape[2:], size, rest))


def _resize_by(mode: str, antialias: bool, x: Tensor, _: Any, *rest: Any, like: Tensor) -> Tensor:
    return _resize(mode, antialias, x, like.shape[2:], *rest[:-1], *(rest[-1] or ()))


def _resize_backward(
    mode: str, antialias: bool, grad: Tensor, size: Any, shape: Any, *rest: Any
) -> Tensor:
    y = _wide(grad)
    for dim, how in enumerate(_resizings(mode, antialias, shape[2:], size, rest), 2):
        y = _taken_back(y, dim, how.old, *Tensor._taps(how, y.dtype))
    return y


for _names, _mode in MODES.items():
    for _name in _names.split():
        maps(f"{_name}.default")(partial(_resize, _mode, _name.endswith("_aa")))
        maps(f"{_name}.vec")(partial(_resize_by, _mode, _name.endswith("_aa")))
        maps(f"{_name}_backward")(partial(_resize_backward, _mode, _name.endswith("_aa")))


@maps("unfold_backward")
def _unfold_backward(grad: Tensor, shape: Any, dim: int, size: int, step: int) -> Tensor:
    if not shape:
        return grad.reshape(())
    return grad.overlap_add(dim, shape[dim], step)
