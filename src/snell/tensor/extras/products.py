"""The products other than `matmul` and `einsum`, and the layers that are made of them."""

# mypy: disable-error-code="no-any-return"

import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from snell.errors import ArgumentError, DTypeError
from snell.ir import dtypes
from snell.ir.graph import Op
from snell.tensor.base import fail
from snell.tensor.extras.synonyms import Synonyms, scaled
from snell.tensor.ops.arithmetic import Operand
from snell.tensor.ops.views import ONE


class Products(Synonyms):
    __slots__ = ()

    def _times(self, other: Operand) -> Self:
        product: Self = operator.matmul(self, other)
        return product

    def _need_dims(self, name: str, other: Operand, dims: tuple[int, int]) -> Self:
        """Gives the other operand as a tensor."""
        second = self._tensor(other)
        if (self.ndim, second.ndim) != dims:
            fail(
                f"{name} takes tensors of {dims[0]} and {dims[1]} dims, not shapes {self.shape} and"
                f" {second.shape}: use matmul or einsum"
            )
        return second

    def dot(self, tensor: Operand) -> Self:
        return self._times(self._need_dims("dot", tensor, (1, 1)))

    def mv(self, vec: Operand) -> Self:
        return self._times(self._need_dims("mv", vec, (2, 1)))

    def vdot(self, other: Operand) -> Self:
        return self.dot(other)

    def inner(self, other: Operand) -> Self:
        second = self._tensor(other)
        return self.tensordot(second, ([-1], [-1])) if self.ndim and second.ndim else self * second

    def tensordot(self, b: Operand, dims: int | Sequence[Any] = 2) -> Self:
        other = self._tensor(b)
        if isinstance(dims, int):
            if not 0 <= dims <= min(self.ndim, other.ndim):
                fail(f"shapes {self.shape} and {other.shape} don't both have {dims} dims to sum")
            dims = range(-dims, 0), range(dims)
        if self.dtype != other.dtype:
            fail(f"tensordot of {self.dtype} and {other.dtype}: cast one of them first", DTypeError)
        own, theirs = self._dims(dims[0]), other._dims(dims[1])
        if len(own) != len(theirs):
            fail(f"tensordot sums as many dims of each tensor, and got {dims}", ArgumentError)
        left, right = (x._moved_last(summed) for x, summed in ((self, own), (other, theirs)))
        kept, count = self.ndim - len(own), other.ndim - len(own)
        left = left.reshape(*left._shape[:kept], *[1] * count, *left._shape[kept:])
        return left._contract(right, range(kept + count, left.ndim))

    def _moved_last(self, dims: Sequence[int]) -> Self:
        return self.permute([*(dim for dim in range(self.ndim) if dim not in dims), *dims])

    def kron(self, other: Operand) -> Self:
        second = self._tensor(other)
        rank = max(self.ndim, second.ndim)
        outer, inner = ((ONE,) * (rank - x.ndim) + x._shape for x in (self, second))
        left = self.reshape([n for size in outer for n in (size, 1)])
        right = second.reshape([n for size in inner for n in (1, size)])
        dtype = self._common(self, second)[1]
        product = left.to(dtype) * right.to(dtype)
        return product.reshape([a * b for a, b in zip(outer, inner, strict=True)])

    def cross(self, other: Operand, dim: int | None = None) -> Self:
        """Along the first dim of size 3, unless one is given."""
        second = self._tensor(other)
        if dim is None:
            dim = self._shape.index(3) if 3 in self._shape else -1
        if self.ndim != second.ndim or not self.ndim or {self.size(dim), second.size(dim)} != {3}:
            fail(f"shapes {self.shape} and {second.shape} don't both have size 3 in dim {dim}")
        (a, b), dtype = self._widened(self, second)
        return (a * b.roll(-1, dim) - a.roll(-1, dim) * b).roll(-1, dim).to(dtype)

    def matrix_power(self, n: int) -> Self:
        if self.ndim < 2 or self._shape[-1] != self._shape[-2]:
            fail(f"only square matrices have powers, not shape {self.shape}")
        if n < 0:
            fail("a negative power needs an inverse: take that first", ArgumentError)
        if n < 2:
            return self if n else self._offsets().eq(0).to(self.dtype).expand(self._shape)
        half = self.matrix_power(n // 2)
        return half._times(half)._times(self) if n % 2 else half._times(half)

    def cdist(self, x2: Operand, p: float = 2) -> Self:
        """From each row of this tensor to each row of the other."""
        return (self.unsqueeze(-2) - self._tensor(x2).unsqueeze(-3)).norm(p, -1)

    # A product that is added to this tensor

    def _plus(self, product: Self, beta: Operand, alpha: Operand) -> Self:
        """With a beta of zero, not even a NaN in this tensor counts."""
        result = scaled(product, alpha)
        if beta != 0:
            result = result + scaled(self.to(product.dtype).expand(product._shape), beta)
        return result.to(self.dtype)

    def _product(self, name: str, a: Operand, b: Operand, dims: tuple[int, int]) -> Self:
        (left, right), _ = self._widened(a, b)
        return left._times(left._need_dims(name, right, dims))

    def addmm(self, mat1: Operand, mat2: Operand, *, beta: Operand = 1, alpha: Operand = 1) -> Self:
        return self._plus(self._product("addmm", mat1, mat2, (2, 2)), beta, alpha)

    def addmv(self, mat: Operand, vec: Operand, *, beta: Operand = 1, alpha: Operand = 1) -> Self:
        return self._plus(self._product("addmv", mat, vec, (2, 1)), beta, alpha)

    def addr(self, vec1: Operand, vec2: Operand, *, beta: Operand = 1, alpha: Operand = 1) -> Self:
        (left, right), _ = self._widened(vec1, vec2)
        return self._plus(left[:, None] * left._need_dims("addr", right, (1, 1)), beta, alpha)

    def baddbmm(
        self, batch1: Operand, batch2: Operand, *, beta: Operand = 1, alpha: Operand = 1
    ) -> Self:
        return self._plus(self._product("baddbmm", batch1, batch2, (3, 3)), beta, alpha)

    def addbmm(
        self, batch1: Operand, batch2: Operand, *, beta: Operand = 1, alpha: Operand = 1
    ) -> Self:
        return self._plus(self._product("addbmm", batch1, batch2, (3, 3)).sum(0), beta, alpha)

    # Layers

    def linear(self, weight: Operand, bias: Operand = None) -> Self:
        product = self._times(self._tensor(weight).t())
        return product if bias is None else product + bias

    def scaled_dot_product_attention(
        self,
        key: Operand,
        value: Operand,
        attn_mask: Operand = None,
        *,
        is_causal: bool = False,
        scale: Operand = None,
        enable_gqa: bool = False,
    ) -> Self:
        """This tensor holds the queries. One from which every key is hidden gives zeros."""
        self._need_floats("attention")
        (q, k, v), dtype = self._widened(self, key, value)
        if enable_gqa:
            k, v = (x.repeat_interleave(q._shape[-3] // x._shape[-3], -3) for x in (k, v))
        if scale is None:
            width = q._shape[-1]
            scale = (
                self._tensor(width, q.dtype).rsqrt() if width.leaves else max(width.lo, 1) ** -0.5
            )
        scores = q._times(k.mT) * scale
        if is_causal:
            scores = scores.masked_fill(scores._offsets() > 0, -math.inf)
        if attn_mask is None:
            return scores.softmax(-1)._times(v).to(dtype)
        mask = self._tensor(attn_mask)
        scores = scores.where(mask, -math.inf) if mask.dtype == dtypes.boolean else scores + mask
        lowest = float(np.finfo(scores.dtype.numpy).min)
        top = scores._reduce(Op.MAX_REDUCE, -1, True).maximum(lowest).detach()
        weights = (scores - top).exp()
        total = weights.sum(-1, True)
        return (weights._times(v) * self._select(total.eq(0), 0, total.reciprocal())).to(dtype)
