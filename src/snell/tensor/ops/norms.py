"""Vector norms and normalisation layers, with the arguments of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from typing import Self

from snell.ir.symbolic import Size
from snell.tensor.base import as_shape, fail
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.functions import floating
from snell.tensor.ops.indexing import Indexing
from snell.tensor.ops.reductions import Dims

_EPSILONS = {"f32": 2.0**-23, "f64": 2.0**-52}


class Norms(Indexing):
    __slots__ = ()

    @floating
    def norm(self, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Self:
        """Of the elements along `dim`, taken as one vector."""
        if p == 2:
            return self.square().sum(dim, keepdim)._root()
        sizes = self.__abs__()
        if abs(p) == math.inf:
            return (sizes.amax if p > 0 else sizes.amin)(dim, keepdim)
        if p == 0:
            return self.ne(0).sum(dim, keepdim, dtype=self.dtype)
        return (sizes**p).sum(dim, keepdim)._root(p)

    @floating
    def normalize(self, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Self:
        return self / self.norm(p, dim, True).clamp_min(eps)

    def _standardised(self, dims: Sequence[int], eps: float) -> tuple[Self, Self, Self]:
        """With the mean, and the reciprocal of the deviation."""
        mean = self.mean(dims, True)
        centred = self - mean
        scale = (centred.square().mean(dims, True) + eps).rsqrt()
        return centred * scale, mean, scale

    def _affine(self, weight: Operand, bias: Operand, trailing: int = 0) -> Self:
        """`trailing` dims follow those that the weight and the bias have."""
        if weight is not None:
            self = self * self._tensor(weight, self.dtype)[(..., *[None] * trailing)]
        if bias is not None:
            self = self + self._tensor(bias, self.dtype)[(..., *[None] * trailing)]
        return self

    def _last(self, normalized_shape: Size | Sequence[Size]) -> range:
        shape = as_shape([normalized_shape])
        if not shape or self._shape[-len(shape) :] != shape:
            fail(f"shape {self.shape} doesn't end in the normalised shape {shape}")
        return range(self.ndim - len(shape), self.ndim)

    @floating
    def layer_norm(
        self,
        normalized_shape: Size | Sequence[Size],
        weight: Operand = None,
        bias: Operand = None,
        eps: float = 1e-5,
    ) -> Self:
        return self._standardised(self._last(normalized_shape), eps)[0]._affine(weight, bias)

    @floating
    def rms_norm(
        self,
        normalized_shape: Size | Sequence[Size],
        weight: Operand = None,
        eps: float | None = None,
    ) -> Self:
        power = self.square().mean(self._last(normalized_shape), True)
        scale = (power + (_EPSILONS[self.dtype.name] if eps is None else eps)).rsqrt()
        return (self * scale)._affine(weight, None)

    def _grouped(
        self, groups: Size, weight: Operand, bias: Operand, eps: float
    ) -> tuple[Self, Self, Self]:
        if self.ndim < 2 or self._shape[1] % groups != 0:
            fail(f"the channels of shape {self.shape} don't divide into {groups} groups")
        split = self.unflatten(1, (groups, self._shape[1] // groups))
        y, mean, scale = split._standardised(range(2, split.ndim), eps)
        return y.flatten(1, 2)._affine(weight, bias, self.ndim - 2), mean, scale

    @floating
    def group_norm(
        self, num_groups: int, weight: Operand = None, bias: Operand = None, eps: float = 1e-5
    ) -> Self:
        return self._grouped(num_groups, weight, bias, eps)[0]

    @floating
    def instance_norm(
        self, *, weight: Operand = None, bias: Operand = None, eps: float = 1e-5
    ) -> Self:
        return self._grouped(self.size(1), weight, bias, eps)[0]

    @floating
    def batch_norm(
        self,
        running_mean: Operand,
        running_var: Operand,
        weight: Operand = None,
        bias: Operand = None,
        training: bool = False,
        *,
        eps: float = 1e-5,
    ) -> Self:
        """In training it uses the batch's own statistics, and leaves the running ones alone."""
        trailing = self.ndim - 2
        if training:
            y = self._standardised([0, *range(2, self.ndim)], eps)[0]
            return y._affine(weight, bias, trailing)
        mean, variance = (self._tensor(x, self.dtype) for x in (running_mean, running_var))
        scale = (variance + eps).rsqrt()._affine(weight, None)
        return self._affine(None, -mean, trailing)._affine(scale, bias, trailing)
