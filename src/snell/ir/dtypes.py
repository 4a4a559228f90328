"""The element types of tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from snell.errors import DTypeError

Array = NDArray[Any]
Scalar = bool | int | float
Range = tuple[int, int]  # both ends included


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "uint", "int", "float"]
    bits: int
    scalar_type: type

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        """Each also equals PyTorch's dtype of the same elements."""
        if type(other) is DType:
            return self is other
        return type(other).__module__ == "torch" and str(other) == f"torch.{self.numpy.name}"

    __hash__ = object.__hash__

    def __reduce__(self) -> str:
        """There is one of each, so a pickle refers to it by name."""
        return "boolean" if self.kind == "bool" else self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(self.scalar_type)

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_field(self) -> bool:
        """Whether it is part of a byte, in a quantised format. Cast it to compute with it."""
        return 1 < self.bits < 8

    @cached_property
    def itemsize(self) -> int:
        """Bytes for one element, where no layout packs it tighter."""
        return max(self.bits // 8, 1)

    @cached_property
    def range(self) -> Range:
        """The values of an integer or boolean type."""
        half = 1 << self.bits - 1
        return (-half, half - 1) if self.kind == "int" else (0, 2 * half - 1)

    def holds(self, values: Range) -> bool:
        return not self.is_float and self.range[0] <= values[0] and values[1] <= self.range[1]

    def convert(self, value: Scalar) -> Scalar:
        """The element that stands for a Python number: floats round, and integers wrap."""
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(self.scalar_type(float(value)))
        low, high = self.range
        return bool(value) if self.kind == "bool" else (int(value) - low) % (high - low + 1) + low


boolean = DType("bool", "bool", 1, np.bool_)
u4 = DType("u4", "uint", 4, ml_dtypes.uint4)
u2, u3, u5, u6 = (DType(f"u{n}", "uint", n, np.uint8) for n in (2, 3, 5, 6))  # only casts make them
u8 = DType("u8", "uint", 8, np.uint8)
u16 = DType("u16", "uint", 16, np.uint16)
u32 = DType("u32", "uint", 32, np.uint32)
u64 = DType("u64", "uint", 64, np.uint64)
i8 = DType("i8", "int", 8, np.int8)
i16 = DType("i16", "int", 16, np.int16)
i32 = DType("i32", "int", 32, np.int32)
i64 = DType("i64", "int", 64, np.int64)
f16 = DType("f16", "float", 16, np.float16)
bf16 = DType("bf16", "float", 16, ml_dtypes.bfloat16)
f32 = DType("f32", "float", 32, np.float32)
f64 = DType("f64", "float", 64, np.float64)

DTYPES = (boolean, u4, u8, u16, u32, u64, i8, i16, i32, i64, f16, bf16, f32, f64)
SIGNED = {8: i8, 16: i16, 32: i32, 64: i64}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype not in _BY_NUMPY:
        raise DTypeError(f"dtype {dtype} isn't supported; snell has {', '.join(map(str, DTYPES))}")
    return _BY_NUMPY[dtype]


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done before its result is rounded."""
    return f32 if dtype in (f16, bf16) else u8 if dtype.is_field else dtype
