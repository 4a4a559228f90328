"""Products, and normalisation layers."""

from typing import Any

from snell import linalg
from snell.ir import dtypes
from snell.onnx import elements
from snell.onnx.sizes.questions import aligned, broadcast_shape, dims, fitted, spreadable
from snell.onnx.tables import integers
from snell.onnx.tables.pointwise import widely
from snell.onnx.tables.registry import operator, table
from snell.onnx.tables.views import axis_of
from snell.tensor.tensor import Tensor, _subscripts, einsum


def matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """With the sizes that have to agree made the same."""
    batch = broadcast_shape(a._shape[:-2], b._shape[:-2], ())
    a, b = (spreadable(x, (*batch, *x._shape[-2:])) for x in (a, b))
    inner = b._shape[max(b.ndim - 2, 0)]
    return fitted(a, [inner]), b


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if pair := integers.sources(a, b, weight_dim=b.ndim - 1):
        return integers.scaled_matmul(*pair).to(a.dtype)
    a, b = matrices(a, b)
    return a @ b


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    if a.ndim == 2 and (pair := integers.sources(a, b, weight_dim=0 if transB else 1)):
        x, w = (
            own.transposed() if turns else own
            for own, turns in zip(pair, (transA, transB), strict=True)
        )
        y = integers.scaled_matmul(x, w)
    else:
        y = matmul(widely(a.mT if transA and a.ndim > 1 else a), widely(b.T if transB else b))
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y, c = aligned(y, widely(c))
        y = y + (c if beta == 1 else c * beta)
    return y.to(a.dtype)


@operator("Einsum")
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    inputs, _ = _subscripts(equation, [x.ndim for x in operands])
    pairs = list(zip(operands, inputs, strict=True))
    sizes = {c: n for x, own in pairs for c, n in zip(own, x._shape, strict=True) if n != 1}
    shapes = [
        tuple(sizes.get(c, n) for c, n in zip(own, x._shape, strict=True)) for x, own in pairs
    ]
    return einsum(equation, *map(spreadable, operands, shapes))


table({"Det": lambda x: linalg.det(widely(x)).to(x.dtype)})


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Statistics are taken in at least f32."""
    return x.double() if elements.dtype(stash_type) == dtypes.f64 else widely(x)


def _affine(y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None:
        y, scale = aligned(y, scale)
        y = y * scale.to(y.dtype)
    if bias is not None:
        y, bias = aligned(y, bias)
        y = y + bias.to(y.dtype)
    return y


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    along = range(axis_of(axis, x.ndim), x.ndim)
    y, *statistics = _stashed(x, stash_type)._standardised(along, epsilon)
    kept = (own.to(elements.dtype(stash_type)) for own in statistics)
    return _affine(y, scale, bias).to(x.dtype), *kept


@operator("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, ...]:
    wide, along = _stashed(x, stash_type), range(axis_of(axis, x.ndim), x.ndim)
    factor = (wide.square().mean(along, True) + epsilon).rsqrt()
    return _affine(wide * factor, scale, None).to(scale.dtype), factor


def _by_channel(x: Tensor, parameter: Tensor) -> Tensor:
    return fitted(x, [parameter._shape[0], *[None] * (x.ndim - 2)]) if x.ndim > 1 else x


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if not spatial:
        raise NotImplementedError("it has statistics for each position")
    x = _by_channel(x, scale)
    y = x.batch_norm(mean, variance, scale, bias, bool(training_mode), eps=epsilon)
    if not training_mode:
        return y
    others = [0, *range(2, x.ndim)]
    pairs = (mean, x.mean(others)), (variance, x.var(others, correction=0))
    return y, *((old * momentum + new * (1 - momentum)).to(old.dtype) for old, new in pairs)


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return _by_channel(x, scale).instance_norm(weight=scale, bias=bias, eps=epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    opset: int,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """Before opset 21, a group has one scale and one bias."""
    if opset < 21:
        each = dims().fixed(x._shape[1]) // dims().fixed(scale._shape[0])
        scale, bias = scale.repeat_interleave(each), bias.repeat_interleave(each)
    return _by_channel(x, scale).group_norm(num_groups, scale, bias, epsilon)


@operator("LpNormalization")
def _normalise(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = widely(x).norm(p, axis, True)
    return (widely(x) / norm).masked_fill(norm == 0, 0).to(x.dtype)


@operator("LRN")
def _local_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = widely(x).square().movedim(1, -1).pad(((size - 1) // 2, size // 2))
    sums = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return (widely(x) * ((sums * (alpha / size) + bias).log2() * -beta).exp2()).to(x.dtype)
