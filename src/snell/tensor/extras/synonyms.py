"""PyTorch's other names for operations, and its small element-wise and summary methods."""

# An operand is of any type, and mypy takes a method with a second name for a variable.
# mypy: disable-error-code="misc, no-any-return"

import math
from typing import Any, NamedTuple, Self

import numpy as np

from snell.errors import DTypeError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.ir.graph import Op
from snell.tensor.base import as_shape, fail
from snell.tensor.ops.arithmetic import Operand, result_type
from snell.tensor.ops.losses import Losses
from snell.tensor.ops.norms import Norms
from snell.tensor.ops.placing import Placing
from snell.tensor.ops.reductions import Dims


class Bounds(NamedTuple):
    min: Any
    max: Any


def scaled(x: Any, factor: Operand) -> Any:
    return x if type(factor) is int and factor == 1 else x * factor


def _has_only_numbers(data: Any) -> bool:
    if isinstance(data, list | tuple | range):
        return all(map(_has_only_numbers, data))
    return type(data) in (bool, int, float)


class Synonyms(Placing, Norms, Losses):
    __slots__ = ()

    def clone(self) -> Self:
        """The same values, which a write to either tensor leaves as they are in the other."""
        return self._unary(Op.CAST, None)

    @property
    def data(self) -> Self:
        return self.detach()

    def nelement(self) -> Any:
        return self.numel()

    def ndimension(self) -> int:
        return self.ndim

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_float

    def cpu(self) -> Self:
        """A program runs on the device that it is compiled for, so this does nothing."""
        return self

    def cuda(self, device: object = None) -> Self:
        return self

    def type(self, dtype: DType) -> Self:
        return self.to(dtype)

    def short(self) -> Self:
        return self.to(dtypes.i16)

    def char(self) -> Self:
        return self.to(dtypes.i8)

    def byte(self) -> Self:
        return self.to(dtypes.u8)

    # New tensors of this one's dtype

    def new_full(self, size: Any, fill_value: Operand, *, dtype: DType | None = None) -> Self:
        return self._filled(size, fill_value, dtype or self.dtype)

    def new_zeros(self, *sizes: Any, size: Any = (), dtype: DType | None = None) -> Self:
        return self.new_full(as_shape(sizes or [size]), 0, dtype=dtype)

    def new_ones(self, *sizes: Any, size: Any = (), dtype: DType | None = None) -> Self:
        return self.new_full(as_shape(sizes or [size]), 1, dtype=dtype)

    def new_tensor(self, data: Any, *, dtype: DType | None = None) -> Self:
        return self._from_data(data, dtype or self.dtype).detach().clone()

    new_empty = new_zeros

    @classmethod
    def _from_data(cls, data: Any, dtype: DType | None) -> Self:
        """From a number, an array or a tensor, or from nested lists of those."""
        if isinstance(data, np.generic):
            data = np.array(data)
        if not isinstance(data, list | tuple | range):
            return cls._tensor(data, dtype)
        if _has_only_numbers(data):
            try:
                array = np.array(data)
            except ValueError:
                fail("the lists that make a tensor must have equal lengths")
            if array.dtype == object:
                fail("no dtype holds these numbers", DTypeError)
            dtype = dtype or (dtypes.f32 if array.dtype.kind == "f" else None)
            return cls._tensor(array.astype(dtype.numpy) if dtype else array)
        items = [cls._from_data(item, dtype) for item in data]
        if len({item._shape for item in items}) > 1:
            fail("the lists that make a tensor must have equal lengths")
        dtype = result_type([item.unsqueeze(0) for item in items])
        return cls._joined([item.to(dtype).unsqueeze(0) for item in items], 0)

    # Arithmetic

    def add(self, other: Operand, *, alpha: Operand = 1) -> Self:
        return self + scaled(other, alpha)

    def sub(self, other: Operand, *, alpha: Operand = 1) -> Self:
        return self - scaled(other, alpha)

    def addcmul(self, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Self:
        (x, a, b), dtype = self._widened(self, tensor1, tensor2)
        return (x + scaled(a, value) * b).to(dtype)

    def addcdiv(self, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Self:
        (x, a, b), dtype = self._widened(self, tensor1, tensor2)
        x._need_floats("addcdiv")
        return (x + scaled(a, value) / b).to(dtype)

    @classmethod
    def _widened(cls, *operands: Operand) -> tuple[list[Self], DType]:
        """In the type that they are computed in together, with the type of the result."""
        found, dtype = cls._common(*operands)
        return [cls._tensor(x, dtypes.widened(dtype)) for x in found], dtype

    def true_divide(self, other: Operand) -> Self:
        return self / other

    def __pos__(self) -> Self:
        return self

    def float_power(self, exponent: Operand) -> Self:
        return self.to(dtypes.f64) ** exponent

    def deg2rad(self) -> Self:
        return self * (math.pi / 180)

    def rad2deg(self) -> Self:
        return self * (180 / math.pi)

    def logical_xor(self, other: Operand) -> Self:
        return self.to(dtypes.boolean) ^ self._tensor(other, dtypes.boolean)

    def bitwise_not(self) -> Self:
        return ~self

    subtract, positive = sub, __pos__
    multiply, divide, negative = Losses.mul, Losses.div, Losses.neg
    absolute, clip, fix, sgn = Losses.abs, Losses.clamp, Losses.trunc, Losses.sign
    arcsin, arccos, arctan = Losses.asin, Losses.acos, Losses.atan
    arcsinh, arccosh, arctanh = Losses.asinh, Losses.acosh, Losses.atanh
    arctan2, not_equal = Losses.atan2, Losses.ne
    less, less_equal = Losses.lt, Losses.le
    greater, greater_equal = Losses.gt, Losses.ge
    bitwise_and, bitwise_or = Losses.__and__, Losses.__or__
    bitwise_xor = Losses.__xor__
    bitwise_left_shift, bitwise_right_shift = Losses.__lshift__, Losses.__rshift__

    # Summaries

    def count_nonzero(self, dim: Dims = None) -> Self:
        return self.ne(0).sum(dim)

    def nansum(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> Self:
        return self.masked_fill(self.isnan(), 0).sum(dim, keepdim, dtype=dtype)

    def nanmean(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
    ) -> Self:
        self._need_floats("nanmean")
        return self.nansum(dim, keepdim, dtype=dtype) / (~self.isnan()).sum(dim, keepdim)

    def aminmax(self, *, dim: int | None = None, keepdim: bool = False) -> Bounds:
        return Bounds(self.amin(dim, keepdim), self.amax(dim, keepdim))

    def dist(self, other: Operand, p: float = 2) -> Self:
        return (self - other).norm(p)

    def sum_to_size(self, *size: Any) -> Self:
        shape = as_shape(size)
        own = (1,) * (self.ndim - len(shape)) + shape
        self._const(0, self.dtype, shape).expand(self._shape)  # which says if it doesn't fit
        dims = [dim for dim, n in enumerate(self._shape) if own[dim] != n]
        return (self.sum(dims) if dims else self).reshape(shape)
