"""Layers that hold weights. They compute in f32, however their weights are stored."""

from dataclasses import dataclass

from snell import Tensor
from snell.nn.quantised import Quantised


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor | Quantised  # (outputs, inputs)
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        y = weight.times(x) if isinstance(weight, Quantised) else x.float() @ weight.float().mT
        return y if self.bias is None else y + self.bias.float()


@dataclass(frozen=True, eq=False)
class Embedding:
    weight: Tensor | Quantised  # (tokens, features)

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.weight.index_select(0, tokens.flatten())
        found = rows.dequantise() if isinstance(rows, Quantised) else rows.float()
        return found.reshape(*tokens.shape, found.shape[-1])


@dataclass(frozen=True, eq=False)
class RMSNorm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float()
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight.float()
