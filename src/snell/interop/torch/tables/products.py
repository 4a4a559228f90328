"""Matrix products, distances and attention."""

import math
from collections.abc import Sequence
from typing import Any

from snell.interop.torch.tables.reductions import safe_softmax
from snell.interop.torch.tables.registry import maps, table
from snell.ir import dtypes
from snell.tensor.tensor import Tensor, arange, where


def _wide(x: Tensor) -> Tensor:
    return x.to(dtypes.widened(x.dtype))


def _added(x: Tensor, result: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a beta of zero, not even a NaN in `x` counts. So a dim can't stand for beta."""
    beta, alpha = (float(beta), alpha) if x.dtype.is_float else (int(beta), int(alpha))
    result = result if alpha == 1 else result * alpha
    return result if beta == 0 else result + (_wide(x) if beta == 1 else _wide(x) * beta)


table(
    {
        "mm.default bmm.default mv dot": Tensor.matmul,
        "_int_mm": lambda a, b: a.int() @ b.int(),
        "addmm.default baddbmm.default": lambda x, a, b, *, beta=1, alpha=1: _added(
            x, _wide(a) @ _wide(b), beta, alpha
        ),
        "addbmm": lambda x, a, b, *, beta=1, alpha=1: _added(
            x, (_wide(a) @ _wide(b)).sum(0), beta, alpha
        ),
        "_cdist_forward": lambda a, b, p, _: (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, -1),
    }
)


@maps("_trilinear")
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Tensor:
    factors = []
    for x, added in zip((a, b, c), dims, strict=False):
        for dim in sorted(added):
            x = x.unsqueeze(dim)
        factors.append(x)
    return (factors[0] * factors[1] * factors[2]).sum(dims[3])


class _Attention:
    """Heads are grouped by the keys that they share: (batch, group, head, token, feature)."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        is_causal: bool,
        mask: Tensor | None,
        scale: float | None,
    ) -> None:
        if dropout:
            raise NotImplementedError("it has no dropout in fused attention")
        self.groups, self.scale = k.shape[1], 1 / math.sqrt(q.shape[-1]) if scale is None else scale
        self.q, self.k, self.v = map(self.split, (q, k, v))
        self.scores = self.q @ self.k.mT * self.scale
        if mask is not None:
            self.scores += self.split(mask.expand(*q.shape[:3], k.shape[2]))
        if is_causal:
            visible = arange(k.shape[2]) <= arange(q.shape[2])[:, None]
            self.scores = where(visible, self.scores, -math.inf)

    def split(self, x: Tensor) -> Tensor:
        return _wide(x).unflatten(1, (self.groups, x.shape[1] // self.groups))


@maps("_scaled_dot_product_flash_attention_for_cpu")
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Sequence[Tensor]:
    own = _Attention(q, k, v, dropout, is_causal, attn_mask, scale)
    weights, share, top = safe_softmax(own.scores, -1)
    logsumexp = where(share.eq(0), 0, top - share.log())
    return (weights @ own.v * share).flatten(1, 2), logsumexp.flatten(1, 2).squeeze(-1)


@maps("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attend_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Sequence[Tensor]:
    own = _Attention(q, k, v, dropout, is_causal, attn_mask, scale)
    grad, weights = own.split(grad), (own.scores - own.split(logsumexp).unsqueeze(-1)).exp()
    slopes = weights * (grad @ own.v.mT - (grad * own.split(out)).sum(-1, True)) * own.scale
    return (slopes @ own.k).flatten(1, 2), (slopes.mT @ own.q).sum(2), (weights.mT @ grad).sum(2)
