"""The quantised operators of `com.microsoft`, which ONNX Runtime's tools write."""

# ruff: noqa: N803

from collections.abc import Callable
from functools import partial
from typing import Any

from snell.ir import dtypes
from snell.nn.ggml import Shifted
from snell.nn.ggml_fields import fields
from snell.nn.quantised import Quantised
from snell.onnx.sizes.questions import aligned, fitted
from snell.onnx.tables import integers, recurrent
from snell.onnx.tables.attention import merged_attention
from snell.onnx.tables.indexing import gather
from snell.onnx.tables.quantised import columns, dequantise, quantise_dynamically, requantised, rows
from snell.onnx.tables.reductions import normalised
from snell.onnx.tables.registry import MICROSOFT, operator, table, with_absent
from snell.onnx.tables.views import axis_of, concatenate
from snell.onnx.tables.windows import average_pool, global_average
from snell.tensor.tensor import Tensor, where

FIELDS = {2: dtypes.u2, 4: dtypes.u4, 8: dtypes.u8}
IN_INT8 = 4  # the accuracy level at which activations may be rounded
# bitsandbytes' two sets of 16 values: small floats, and quantiles of a normal distribution
_FP4 = 0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


def _between(
    function: Callable[..., Tensor], x: Tensor, *parameters: Any, **attributes: Any
) -> Tensor:
    """A float operator, between a dequantisation and a quantisation."""
    x_scale, x_zero, scale, zero = with_absent(parameters, 4)
    return requantised(function(dequantise(x, x_scale, x_zero), **attributes), scale, zero, x)


def _of_two(function: Callable[..., Tensor], *given: Any) -> Tensor:
    scale, zero = with_absent(given[6:], 2)
    return requantised(
        function(*aligned(dequantise(*given[:3]), dequantise(*given[3:6]))), scale, zero, given[0]
    )


def _channels_first(
    function: Callable[..., Tensor], x: Tensor, channels_last: int = 0, **rest: Any
) -> Tensor:
    return (
        function(x.movedim(-1, 1), **rest).movedim(1, -1) if channels_last else function(x, **rest)
    )


@operator("QLinearSoftmax", MICROSOFT)
def _softmax(x: Tensor, *parameters: Any, **attributes: Any) -> Tensor:
    return _between(
        partial(normalised, Tensor.softmax), x, *parameters, **{"axis": -1} | attributes
    )


ROWS: dict[str, Callable[..., Tensor]] = {
    "QLinearAdd": partial(_of_two, Tensor.__add__),
    "QLinearMul": partial(_of_two, Tensor.__mul__),
    "QLinearSigmoid": partial(_between, Tensor.sigmoid),
    "QLinearLeakyRelu": partial(_between, lambda x, alpha=0.01: x.leaky_relu(alpha)),
    "QLinearAveragePool": partial(_between, partial(_channels_first, average_pool)),
    "QLinearGlobalAveragePool": partial(_between, partial(_channels_first, global_average)),
    "QLinearWhere": lambda test, *rest: _of_two(lambda a, b: where(*aligned(test, a, b)), *rest),
}
table(ROWS, MICROSOFT)


@operator("QLinearConcat", MICROSOFT)
def _concatenate(scale: Tensor, zero: Tensor, *given: Any, axis: int) -> Tensor:
    parts = (dequantise(*given[n : n + 3]) for n in range(0, len(given), 3))
    return requantised(concatenate(*parts, axis=axis), scale, zero)


@operator("QGemm", MICROSOFT)
def _gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, w = (
        rows(a.T if transA else a, a_zero, a_scale),
        columns(b.T if transB else b, b_zero, b_scale),
    )
    y = _biased(integers.matmul(x, w), bias).float() * (x.scale * w.scale * alpha)
    return y if scale is None else requantised(y, scale, zero, a)


@operator("MatMulIntegerToFloat", MICROSOFT)
def _to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = integers.scaled_matmul(rows(a, a_zero, a_scale), columns(b, b_zero, b_scale))
    return _biased(y, bias).to(a_scale.dtype)


@operator("DynamicQuantizeMatMul", MICROSOFT)
def _dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantise_dynamically(a)
    return _to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QAttention", MICROSOFT)
def _attention(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    return merged_attention(
        _to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias), mask, past, **attributes
    )


@operator("DynamicQuantizeLSTM", MICROSOFT)
def _lstm(x: Tensor, w: Tensor, r: Tensor, *rest: Any, **attributes: Any) -> tuple[Tensor, ...]:
    *usual, w_scale, w_zero, r_scale, r_zero = rest
    products = (
        lambda y, n: _dynamic_matmul(y, w[n], w_scale[n], w_zero[n]),
        lambda h, n, _: _dynamic_matmul(h, r[n], r_scale[n], r_zero[n]),
    )
    return recurrent.lstm(x, products, *usual, **attributes | {"hidden_size": r.shape[1]})


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """Each byte holds neighbouring elements, from its lowest bits up."""
    if bits not in FIELDS:
        raise NotImplementedError(f"it has {bits} bits, where snell takes 2, 4 or 8")
    return packed if bits == 8 else fields(packed, bits, 1).to(FIELDS[bits])


@operator("MatMulNBits", MICROSOFT)
def _matmul_in_blocks(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    if groups is not None or weight_prepacked:
        raise NotImplementedError("its weights are reordered")
    count = -(-K // block_size)
    codes, scales = _unpacked(b.reshape(N, count, -1), bits), scales.reshape(N, count)
    own: dict[str, Any] = {"zero": 1 << bits - 1, "rounds_inputs": accuracy_level == IN_INT8}
    weight = Quantised(codes, scales, **own)
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        zeros = zeros if zeros.dtype.is_float else _unpacked(zeros, bits)[:, :count]
        weight = Shifted(
            codes, scales, minima=(own["zero"] - zeros.float()) * scales.float(), **own
        )
    y = weight.times(fitted(a, [K]).pad((0, count * block_size - K)))
    return _biased(y, bias).to(a.dtype)


@operator("MatMulBnb4", MICROSOFT)
def _matmul_by_table(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Tensor:
    codes = _unpacked(b, 4).unflatten(0, (-1, 2)).flip(1).flatten()[: N * K].to(dtypes.u8)
    levels = a.new_tensor(_NF4 if quant_type else [*_FP4, *(-x for x in _FP4)]).float()
    values = levels.gather_nd([codes]) * scales.float().repeat_interleave(block_size)[: N * K]
    w = values.reshape(N, K)
    return (a.float() @ (w.T if transB else w)).to(a.dtype)


@operator("GatherBlockQuantized", MICROSOFT)
def _gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    dim, along = axis_of(gather_axis, data.ndim), axis_of(quantize_axis, data.ndim)
    is_packed = data.dtype == dtypes.u8
    if is_packed:
        data = _unpacked(data, bits).to(dtypes.u8)
        zeros = (
            zeros
            if zeros is None
            else _unpacked(zeros, bits).to(dtypes.u8).narrow(along, 0, scales._shape[along])
        )
    if is_packed and zeros is None:
        zeros = Tensor._const(1 << bits - 1, dtypes.u8, scales._shape)
    values = dequantise(data, scales, zeros, along, block_size or data.shape[along])
    is_inside = (indices >= -data._shape[dim]) & (indices < data._shape[dim])
    picked = gather(values, indices.where(is_inside, 0), dim)
    return picked.where(Tensor._along(is_inside, picked._shape, dim), 0)
