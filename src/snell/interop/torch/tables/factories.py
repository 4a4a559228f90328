"""Operators that make a tensor from numbers."""

from typing import Any

from snell.interop.torch.tables.registry import maps, table
from snell.ir import dtypes
from snell.tensor.tensor import Tensor, arange, full, where


def _filled(value: Any, like: Tensor) -> Tensor:
    return full(like.shape, value, dtype=like.dtype)


@maps("empty empty_strided empty_permuted empty_like new_empty new_empty_strided")
@maps("zeros zeros_like new_zeros _efficientzerotensor")
def _zeros(*_: Any, like: Tensor, **__: Any) -> Tensor:
    return like


def _steps(start: Any, step: Any, like: Tensor) -> Tensor:
    """Floats are computed in f64, as PyTorch does."""
    at: Tensor = arange(like.shape[0])
    if like.dtype.is_float and (isinstance(start, float) or isinstance(step, float)):
        at = at.to(dtypes.f64)
    else:
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    return at.mul(step).add(start)


@maps("linspace")
def spaced(start: Any, end: Any, steps: Any, *, like: Tensor, **_: Any) -> Tensor:
    """Each half counts from its own end. The ends of whole numbers are made whole first."""
    first, last = (Tensor._tensor(x, like.dtype).double() for x in (start, end))
    at, step = arange(steps), (last - first) / Tensor._tensor(steps - 1, dtypes.f64).maximum(1)
    is_early = (at < steps // 2) | at.eq(0)
    return where(is_early, first + step * at, last - step * (steps - 1 - at))


@maps("logspace")
def _powers(
    start: Any, end: Any, steps: Any, base: float = 10, *, like: Tensor, **_: Any
) -> Tensor:
    ends = like.double() if like.dtype.is_float else like
    return spaced(start, end, steps, like=ends).__rpow__(base)


table(
    {
        "ones ones_like new_ones": lambda *_, like, **__: _filled(1, like),
        "full full_like fill": lambda _, value, *, like, **__: _filled(value, like),
        "new_full": lambda _, size, value, *, like, **__: _filled(value, like),
        "scalar_tensor": lambda value, *, like, **_: _filled(value, like),
        "arange.default": lambda end, *, like, **_: _steps(0, 1, like),
        "arange": lambda start, end, step=1, *, like, **_: _steps(start, step, like),
        "prims::iota": lambda length, *, start, step, like, **_: _steps(start, step, like),
    }
)
