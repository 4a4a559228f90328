"""The layers of `com.microsoft` that stand for several operators, and are taken apart again."""

# ruff: noqa: N803

from collections.abc import Sequence
from typing import Any

from snell.ir import dtypes
from snell.onnx.sizes.questions import aligned
from snell.onnx.tables.indexing import gather
from snell.onnx.tables.layers import gemm, layer_norm, matmul, rms_norm
from snell.onnx.tables.pointwise import ACTIVATIONS, clip, widely
from snell.onnx.tables.registry import MICROSOFT, operator, table
from snell.onnx.tables.windows import convolve
from snell.tensor.tensor import Tensor


def _added(*terms: Tensor | None) -> Tensor:
    first, *rest = aligned(*(widely(x) for x in terms if x is not None))
    return sum(rest, first)


def _split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = _added(x, bias).chunk(2, -1)
    return (values * gates.gelu()).to(x.dtype)


table(
    {
        "Gelu": lambda x: x.gelu(),
        "BiasGelu": lambda x, bias: _added(x, bias).gelu().to(x.dtype),
        "FastGelu": lambda x, bias=None: _added(x, bias).gelu("tanh").to(x.dtype),
        "QuickGelu": lambda x, alpha=1.702: ACTIVATIONS["Swish"](x, alpha),
        "BiasSplitGelu": _split_gelu,
        "BiasAdd": lambda x, bias, skip: _added(x, bias, skip).to(x.dtype),
    },
    MICROSOFT,
)


@operator("SkipLayerNormalization", MICROSOFT)
def _skip_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _added(x, bias, skip)
    y, *statistics = layer_norm(total, scale, shift, epsilon=epsilon)
    return y.to(x.dtype), *statistics, total.to(x.dtype)


@operator("SkipSimplifiedLayerNormalization", MICROSOFT)
def _skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = _added(x, bias, skip)
    y, factor = rms_norm(total, scale, epsilon=epsilon)
    return y.to(x.dtype), factor.new_zeros(factor._shape), factor, total.to(x.dtype)


@operator("EmbedLayerNormalization", MICROSOFT)
def _embed(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    own = (
        positions.narrow(0, 0, ids._shape[1])
        if position_ids is None
        else gather(positions, position_ids)
    )
    of_segments = None if segments is None or segment_ids is None else gather(segments, segment_ids)
    total = _added(gather(words, ids), own, of_segments)
    lengths = ids.new_zeros(ids._shape[0]) if mask is None else (mask == 1).sum(1)
    y = layer_norm(total, scale, shift, epsilon=epsilon)[0]
    return y.to(words.dtype), lengths.to(dtypes.i32), total.to(words.dtype)


@operator("GroupNorm", MICROSOFT)
def _group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    y = (x.movedim(-1, 1) if channels_last else x).group_norm(groups, scale, shift, epsilon)
    y = y.silu() if activation else y
    return y.movedim(1, -1) if channels_last else y


@operator("FusedMatMul TransposeMatMul", MICROSOFT)
def _matmul(
    a: Tensor,
    b: Tensor,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, moves_batch: int, transposes: int) -> Tensor:
        x = x.movedim(0, -2) if moves_batch else x
        return x.mT if transposes and x.ndim > 1 else x

    y = matmul(turned(a, transBatchA, transA), turned(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


def _activated(y: Tensor, name: str, parameters: Sequence[float | None]) -> Tensor:
    function = clip if name == "Clip" else ACTIVATIONS[name]
    return function(y, *(x for x in parameters if x is not None))


@operator("FusedGemm", MICROSOFT)
def _gemm(
    *operands: Any,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Tensor:
    parameters = activation_alpha, activation_beta, activation_gamma
    return _activated(gemm(*operands, **attributes), activation, parameters)


@operator("FusedConv", MICROSOFT)
def _convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = _added(convolve(x, w, bias, **attributes), skip).to(x.dtype)
    return _activated(y, activation, activation_params) if activation else y
