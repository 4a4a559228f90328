"""Normalisation layers. They compute in f32."""

import math
from dataclasses import dataclass
from typing import Self

from snell import Tensor
from snell.nn.parameters import Parameters


def _affine(p: Parameters, name: str, features: int) -> tuple[Tensor, Tensor]:
    return p.full(f"{name}.weight", [features], 1), p.full(f"{name}.bias", [features], 0)


@dataclass(frozen=True, eq=False)
class RMSNorm:
    weight: Tensor
    eps: float

    @classmethod
    def new(cls, p: Parameters, name: str, normalized_shape: int, eps: float = 2.0**-23) -> Self:
        return cls(p.full(f"{name}.weight", [normalized_shape], 1), eps)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float()
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight.float()


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Tensor
    bias: Tensor | None = None
    eps: float = 1e-5

    @classmethod
    def new(cls, p: Parameters, name: str, normalized_shape: int, eps: float = 1e-5) -> Self:
        return cls(*_affine(p, name, normalized_shape), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return x.float().layer_norm(self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True, eq=False)
class GroupNorm:
    num_groups: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5

    @classmethod
    def new(
        cls, p: Parameters, name: str, num_groups: int, num_channels: int, eps: float = 1e-5
    ) -> Self:
        return cls(num_groups, *_affine(p, name, num_channels), eps)

    def __call__(self, x: Tensor) -> Tensor:
        return x.float().group_norm(self.num_groups, self.weight, self.bias, self.eps)


@dataclass(frozen=True, eq=False)
class BatchNorm:
    """Over all dims but the second. With a momentum it trains, and updates its statistics."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    momentum: float | None = None

    @classmethod
    def new(
        cls, p: Parameters, name: str, num_features: int, eps: float = 1e-5, momentum: float = 0.1
    ) -> Self:
        mean = p.buffer(f"{name}.running_mean", [num_features], 0)
        var = p.buffer(f"{name}.running_var", [num_features], 1)
        return cls(
            mean, var, *_affine(p, name, num_features), eps, momentum if p.training else None
        )

    def __call__(self, x: Tensor) -> Tensor:
        x, running, dims = x.float(), (self.running_mean, self.running_var), [0, *range(2, x.ndim)]
        if self.momentum is not None:
            squares = (x - x.mean(dims, True)).square().sum(dims)  # which `batch_norm` shares
            variance = squares / (math.prod(x.shape[dim] for dim in dims) - 1)
            for old, new in zip(running, (x.mean(dims), variance), strict=True):
                old.graph.update(old, (old + (new - old) * self.momentum).type_as(old))
        training = self.momentum is not None
        return x.batch_norm(*running, self.weight, self.bias, training, eps=self.eps)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
