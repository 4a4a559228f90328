"""A transformer's layers, as PyTorch has them with `batch_first=True`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import snell
from snell import ArgumentError, ShapeError, Tensor
from snell.nn.layers import Linear
from snell.nn.norms import LayerNorm
from snell.nn.parameters import Parameters
from snell.nn.stateless import Dropout

Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {"relu": Tensor.relu, "gelu": Tensor.gelu}


@dataclass(frozen=True, eq=False)
class MultiheadAttention:
    """It gives the result alone, since the weights are what the compiler avoids storing."""

    in_proj_weight: Tensor  # for queries, keys and values
    in_proj_bias: Tensor
    out_proj: Linear
    num_heads: int
    dropout: Activation

    @classmethod
    def new(
        cls, p: Parameters, name: str, embed_dim: int, num_heads: int, dropout: float = 0.0
    ) -> Self:
        if num_heads < 1 or embed_dim % num_heads:
            raise ShapeError(f"{embed_dim} features don't divide into {num_heads} heads")
        xavier = 4 * embed_dim / 6  # the fan that gives Glorot and Bengio's bound
        weight = p.uniform(f"{name}.in_proj_weight", (3 * embed_dim, embed_dim), xavier)
        bias = p.full(f"{name}.in_proj_bias", [3 * embed_dim], 0)
        out = p.uniform(f"{name}.out_proj.weight", (embed_dim, embed_dim), embed_dim)
        out_proj = Linear(out, p.full(f"{name}.out_proj.bias", [embed_dim], 0))
        return cls(weight, bias, out_proj, num_heads, Dropout(p, dropout))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """A mask hides where it is true, or if it holds floats, is added to the scores."""
        parts = zip(self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        q, k, v = (
            Linear(*part)(x).unflatten(-1, (self.num_heads, -1)).transpose(-2, -3)
            for part, x in zip(parts, (query, key, value), strict=True)
        )
        scores = q @ k.mT * (1 / math.sqrt(q.shape[-1]))
        masks = [snell.arange(k.shape[-2]) > snell.arange(q.shape[-2])[:, None]] * is_causal
        if key_padding_mask is not None:
            masks.append(key_padding_mask[..., None, None, :])
        if attn_mask is not None:
            masks.append(attn_mask.view_as(scores) if attn_mask.ndim == 3 else attn_mask)
        for mask in masks:
            scores = scores + mask if mask.dtype.is_float else scores.masked_fill(mask, -math.inf)
        mixed = self.dropout(scores.softmax(-1)) @ v
        return self.out_proj(mixed.transpose(-2, -3).flatten(-2))


@dataclass(frozen=True, eq=False)
class TransformerEncoderLayer:
    self_attn: MultiheadAttention
    linear1: Linear
    linear2: Linear
    norm1: LayerNorm
    norm2: LayerNorm
    dropout: Activation
    activation: Activation
    norm_first: bool

    @classmethod
    def new(
        cls,
        p: Parameters,
        name: str,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = "relu",
        layer_norm_eps: float = 1e-5,
        *,
        norm_first: bool = False,
    ) -> Self:
        if isinstance(activation, str) and activation not in ACTIVATIONS:
            raise ArgumentError(f"an activation is 'relu', 'gelu' or a function: {activation!r}")
        return cls(
            MultiheadAttention.new(p, f"{name}.self_attn", d_model, nhead, dropout),
            Linear.new(p, f"{name}.linear1", d_model, dim_feedforward),
            Linear.new(p, f"{name}.linear2", dim_feedforward, d_model),
            LayerNorm.new(p, f"{name}.norm1", d_model, layer_norm_eps),
            LayerNorm.new(p, f"{name}.norm2", d_model, layer_norm_eps),
            Dropout(p, dropout),
            ACTIVATIONS[activation] if isinstance(activation, str) else activation,
            norm_first,
        )

    def __call__(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            masks = {"attn_mask": src_mask, "key_padding_mask": src_key_padding_mask}
            return self.self_attn(x, x, x, is_causal=is_causal, **masks)

        def feed(x: Tensor) -> Tensor:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        x = src
        for part, norm in ((attend, self.norm1), (feed, self.norm2)):
            change = self.dropout(part(norm(x) if self.norm_first else x))
            x = x + change if self.norm_first else norm(x + change)
        return x
