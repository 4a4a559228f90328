"""Operators that take each element alone."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from snell.interop.torch.tables.registry import maps, table
from snell.ir import dtypes
from snell.tensor.ops.arithmetic import result_type
from snell.tensor.tensor import Tensor, where

SAME = """
    abs neg sign reciprocal sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid
    floor ceil trunc round.default isnan isinf relu silu gelu maximum minimum fmod remainder pow
    floor_divide logical_not logical_and logical_or clamp clamp_min clamp_max
    tan asin acos atan atan2 sinh cosh asinh acosh atanh log10 hypot logaddexp logaddexp2 sinc
    xlogy erfc erfinv copysign signbit nextafter ldexp fmax fmin lgamma digamma i0 igamma igammac
    elu leaky_relu hardtanh hardsigmoid hardswish softplus mish lerp logit frac
"""
SPECIAL = """
    xlog1py zeta erfcx ndtri log_ndtr i0e i1 i1e bessel_j0 bessel_j1 bessel_y0 bessel_y1
    modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
    chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w
    shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
    shifted_chebyshev_polynomial_w
"""


def _promoting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A number may come first, and whole numbers become floats of PyTorch's default type."""

    def apply(*args: Any, like: Tensor, **kwargs: Any) -> Tensor:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if like.dtype.is_float and not any(x.dtype.is_float for x in tensors):
            args = tuple(x.to(like.dtype) if isinstance(x, Tensor) else x for x in args)
        first = (
            args[0] if isinstance(args[0], Tensor) else Tensor._tensor(args[0], result_type(args))
        )
        return function(first, *args[1:], **kwargs)

    return apply


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _compared(name: str, a: Tensor, b: Any) -> Any:
    """In eager, a whole number wraps to the dtype that it meets."""
    wraps = a.dtype.is_integer and type(b) is int
    return getattr(a, name)(a.dtype.convert(b) if wraps else b)


def _rounded(x: Tensor, *, decimals: int) -> Tensor:
    wide, unit = x.to(dtypes.widened(x.dtype)), 10.0 ** abs(decimals)
    return (wide * unit).round() / unit if decimals >= 0 else (wide / unit).round() * unit


ROWS: dict[str, Callable[..., Any]] = {
    **{x: getattr(Tensor, x.partition(".")[0]) for x in SAME.split()},
    **{f"special_{x}": getattr(Tensor, x) for x in SPECIAL.split()},
    **{x: partial(_compared, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    "prims::fma": lambda a, b, c: a * b + c,
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "mul": operator.mul,
    "div true_divide": Tensor.div,
    "logical_xor": lambda a, b: a.bool() != b.bool(),
    "bitwise_and __and__": operator.and_,
    "bitwise_or __or__": operator.or_,
    "bitwise_xor __xor__": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_left_shift __lshift__": operator.lshift,
    "bitwise_right_shift __rshift__": operator.rshift,
    "round.decimals": _rounded,
    "angle": Tensor.angle,
    "_neg_view": operator.neg,
}
table({names: _promoting(function) for names, function in ROWS.items()})
table(
    {
        "where.self": where,
        "masked_fill": Tensor.masked_fill,
        "polygamma": lambda n, x: x.polygamma(n),
        "frexp": lambda x: x.frexp(),
    }
)


@maps("_to_copy prims::convert_element_type clone lift_fresh_copy _conj_physical prims::device_put")
def _copy(x: Tensor, *_: Any, like: Tensor, **__: Any) -> Tensor:
    return x.to(like.dtype)


@maps("copy")
def _overwrite(_: Tensor, source: Any, non_blocking: bool = False, *, like: Tensor) -> Tensor:
    return Tensor._tensor(source, like.dtype).expand(like.shape)
