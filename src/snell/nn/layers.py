"""Layers that hold weights. They compute in f32, however their weights are stored.

`new` makes one whose weights are parameters, with PyTorch's arguments and names.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from snell import ShapeError, Tensor
from snell.nn.parameters import Parameters
from snell.nn.quantised import Quantised

Each = int | tuple[int, ...]  # one number for all spatial dims, or one for each


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor | Quantised  # (outputs, inputs)
    bias: Tensor | None = None

    @classmethod
    def new(
        cls, p: Parameters, name: str, in_features: int, out_features: int, bias: bool = True
    ) -> Self:
        weight = p.uniform(f"{name}.weight", (out_features, in_features), in_features)
        return cls(weight, p.uniform(f"{name}.bias", [out_features], in_features) if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        y = weight.times(x) if isinstance(weight, Quantised) else x.float() @ weight.float().mT
        return y if self.bias is None else y + self.bias.float()


@dataclass(frozen=True, eq=False)
class Embedding:
    weight: Tensor | Quantised  # (tokens, features)

    @classmethod
    def new(
        cls, p: Parameters, name: str, num_embeddings: int, embedding_dim: int, std: float = 1.0
    ) -> Self:
        return cls(p.normal(f"{name}.weight", (num_embeddings, embedding_dim), std))

    def __call__(self, tokens: Tensor) -> Tensor:
        rows = self.weight.index_select(0, tokens.flatten())
        found = rows.dequantise() if isinstance(rows, Quantised) else rows.float()
        return found.reshape(*tokens.shape, found.shape[-1])


@dataclass(frozen=True, eq=False)
class _Convolution:
    weight: Tensor  # (outputs, inputs in a group, *kernel)
    bias: Tensor | None = None
    stride: Each = 1
    padding: Each | str = 0
    dilation: Each = 1
    groups: int = 1
    dims: ClassVar[int]

    @classmethod
    def new(
        cls,
        p: Parameters,
        name: str,
        in_channels: int,
        out_channels: int,
        kernel_size: Each,
        stride: Each = 1,
        padding: Each | str = 0,
        dilation: Each = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> Self:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ShapeError(f"{in_channels} and {out_channels} channels aren't {groups} groups")
        kernel = (kernel_size,) * cls.dims if isinstance(kernel_size, int) else kernel_size
        fan_in = math.prod(each := (in_channels // groups, *kernel))
        weight = p.uniform(f"{name}.weight", (out_channels, *each), fan_in)
        offset = p.uniform(f"{name}.bias", [out_channels], fan_in) if bias else None
        return cls(weight, offset, stride, padding, dilation, groups)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.float()
        convolve = (x.conv1d, x.conv2d, x.conv3d)[self.dims - 1]
        options = self.stride, self.padding, self.dilation, self.groups
        return convolve(self.weight.float(), self.bias, *options)


class Conv1d(_Convolution):
    dims = 1


class Conv2d(_Convolution):
    dims = 2


class Conv3d(_Convolution):
    dims = 3
