"""To and from quantised tensors, and products of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from snell import nn
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.nn import ggml
from snell.onnx import elements
from snell.onnx.sizes.questions import fitted
from snell.onnx.tables import integers
from snell.onnx.tables.integers import Coded
from snell.onnx.tables.pointwise import widely
from snell.onnx.tables.registry import MICROSOFT, operator
from snell.onnx.tables.views import axis_of
from snell.onnx.tables.windows import Numbers, Windows, by_channel, convolve_codes
from snell.tensor.tensor import Tensor, where

Types = Sequence[int | None]


def stored(x: Any) -> Any:
    """A scale or a zero point as a weight. As a constant it would give each layer its own code."""
    if isinstance(x, Tensor) and x._node.op is Op.CONST and x.numel() == 1 and x._node.attrs[0]:
        return Tensor._tensor(np.full(x.shape, x._node.attrs[0], x.dtype.numpy))
    return x


def _spread(parameter: Tensor | None, x: Tensor, axis: int, block: int = 0) -> Any:
    """One for the tensor, for each step of an axis, or for each block along it."""
    if parameter is None or (parameter.numel() == 1 and not block):
        return parameter if parameter is None else stored(parameter).reshape(())
    dim = axis_of(axis, x.ndim)
    if not block:
        return fitted(parameter, [x._shape[dim]]).reshape(
            [-1 if n == dim else 1 for n in range(x.ndim)]
        )
    return parameter.repeat_interleave(block, dim).narrow(dim, 0, x._shape[dim])


@operator("DequantizeLinear")
@operator("DequantizeLinear", MICROSOFT)
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = elements.dtype(output_dtype) if output_dtype else scale.dtype
    zero = None if zero is None or integers.is_zero(zero) else zero
    factor, offset = (_spread(y, x, axis, block_size) for y in (scale, zero))
    wide = dtypes.f32 if x.dtype.is_float else dtypes.i32
    levels = x if offset is None else x.to(wide) - offset.to(wide)
    values: Tensor = (levels.float() * factor.float()).to(dtype)
    if not block_size:
        integers.remember(values, Coded.of(x, offset, factor))
    return values


def _rounded(x: Tensor, zero: Tensor | None, element: int, saturate: bool = True) -> Tensor:
    if (limits := elements.integer_range(element)) is None:
        return elements.converted(x if zero is None else x + zero, element, saturate)
    steps = x.round().float()
    steps = steps if zero is None else steps + zero.float()
    # It is clamped again as an integer, for NaN, which also tells the compiler the range.
    return steps.clamp(*limits).int().clamp(*limits).to(elements.dtype(element))


@operator("QuantizeLinear")
@operator("QuantizeLinear", MICROSOFT)
def _quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    types: Types,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    element = output_dtype or (types[2] if zero is not None else None) or TensorProto.UINT8
    exact = elements.dtype(precision) if precision else scale.dtype
    zero = None if zero is None or (zero.dtype.is_float and integers.is_zero(zero)) else zero
    factor, offset = (_spread(y, x, axis, block_size) for y in (scale, zero))
    steps = x.to(exact) / factor.to(exact) if exact.is_float else x.float() / factor.float()
    return elements.typed(_rounded(widely(steps), offset, element, bool(saturate)), element)


def requantised(
    y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor | None = None
) -> Tensor:
    """With one scale, in the type of the zero point, or else of `like`."""
    element = elements.of(like if zero is None else zero)  # type: ignore[arg-type]
    return _rounded(y / stored(scale).float().reshape(()), _spread(zero, y, 0), element)


@operator("DynamicQuantizeLinear")
def quantise_dynamically(
    x: Tensor, dims: Sequence[int] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    high, low = (y._reduce(Op.MAX_REDUCE, dims, bool(dims)).maximum(0) for y in (x, -x))
    scale = where(high + low == 0, 1.0, (high + low) / 255)
    zero = (low / scale).clamp(0, 255).round()
    return _rounded(x / scale, zero, TensorProto.UINT8), scale, zero.to(dtypes.u8)


@operator("DequantizePacked")
def _unpack(x: Tensor, *, format: str, shape: list[int], output_dtype: int = 1) -> Tensor:  # noqa: A002
    kind = format.removeprefix("gguf:").upper()
    if kind not in ggml.TYPES:
        raise NotImplementedError(f"snell lacks the format {format!r}")
    if 0 in shape:
        return Tensor._filled(shape, 0, elements.dtype(output_dtype))
    return nn.from_gguf(x[None], kind).dequantise().reshape(shape).to(elements.dtype(output_dtype))


def rows(x: Tensor, zero: Tensor | None, scale: Any = 1.0) -> Coded:
    """The left operand of a matmul, whose zero point and scale may be one for each row."""

    def by_row(y: Any) -> Any:
        is_row = isinstance(y, Tensor) and y.ndim == 1 and y.numel() != 1
        return y[:, None] if is_row else columns_parameter(y)

    return Coded.of(x, by_row(zero), by_row(scale))


def columns_parameter(y: Any) -> Any:
    if not isinstance(y, Tensor):
        return y
    y = stored(y).reshape(()) if y.numel() == 1 else y
    return widely(y)


def columns(w: Tensor, zero: Tensor | None, scale: Any = 1.0) -> Coded:
    return Coded.of(w, columns_parameter(zero), columns_parameter(scale))


@operator("MatMulInteger")
def _matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return integers.matmul(rows(a, a_zero), columns(b, b_zero))


@operator("QLinearMatMul")
def _linear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if a.dtype.is_float or b.dtype.is_float or zero.dtype.is_float:
        raise NotImplementedError("it takes only integers")
    y = integers.scaled_matmul(rows(a, a_zero, a_scale), columns(b, b_zero, b_scale))
    return requantised(y, scale, zero)


@operator("ConvInteger")
def _convolve(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Tensor:
    windows = Windows.of(x._shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    return convolve_codes(columns(x, x_zero), columns(w, w_zero), windows, group)


@operator("QLinearConv")
def _linear_convolve(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = _convolve(x, w, x_zero, w_zero, **attributes)._biased(bias)
    factors = by_channel(columns_parameter(x_scale) * columns_parameter(w_scale), x.ndim)
    return requantised(sums.float() * factors, scale, zero)
