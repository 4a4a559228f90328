"""ONNX's element types. Those that snell lacks are held, exactly, in a wider dtype."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from snell.errors import UnsupportedError
from snell.ir import dtypes
from snell.ir.dtypes import Array, DType
from snell.ir.graph import Op
from snell.ir.symbolic import as_expr
from snell.tensor.tensor import Tensor, where
from snell.tensor.triangles import triangle_of

_NARROW_INTEGERS = {
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
}
_FLOAT8 = ("FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT8E8M0")
_NARROW_FLOATS = {getattr(TensorProto, x): 8 for x in _FLOAT8} | {TensorProto.FLOAT4E2M1: 4}
NARROW = _NARROW_INTEGERS | _NARROW_FLOATS  # with the bits of each
_ELEMENTS: dict[DType, int] = {
    x: helper.np_dtype_to_tensor_dtype(x.numpy) for x in dtypes.DTYPES if not x.is_field
}
_DTYPES = {element: x for x, element in _ELEMENTS.items()}
_DTYPES |= dict.fromkeys(_NARROW_INTEGERS, dtypes.i8) | dict.fromkeys(_NARROW_FLOATS, dtypes.f32)
KNOWN = frozenset(_DTYPES)
MOST_COPIED = 64  # elements of a constant that is named by its values, and not as in the file


@dataclass(frozen=True, eq=False)
class Narrow:
    """A tensor of a type that is among `NARROW`."""

    wide: Tensor
    element: int


def name(element: int) -> str:
    names: dict[int, str] = {number: text.lower() for text, number in TensorProto.DataType.items()}
    return names.get(element, f"the type {element}")


def bits(element: int) -> int:
    return NARROW.get(element) or 8 * dtype(element).itemsize


def dtype(element: int) -> DType:
    """That holds it."""
    if element not in _DTYPES:
        raise UnsupportedError(f"snell has no tensors of {name(element)}")
    return _DTYPES[element]


def numpy(element: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(element)


def of(value: Tensor | Narrow | DType) -> int:
    if isinstance(value, Narrow):
        return value.element
    return _ELEMENTS[value if isinstance(value, DType) else value.dtype]


def typed(x: Tensor, element: int) -> Tensor | Narrow:
    return Narrow(x, element) if element in NARROW else x


def integer_range(element: int) -> tuple[int, int] | None:
    if dtype(element).is_float:
        return None
    info = ml_dtypes.iinfo(numpy(element))  # type: ignore[no-untyped-call]
    return int(info.min), int(info.max)


def constant(array: Array, name: str) -> Tensor | Narrow:
    """One of a narrow type stays as small as it is in the file."""
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    if element not in NARROW:
        return _plain(array, name)
    if array.size <= MOST_COPIED:
        return Narrow(_plain(array.astype(dtype(element).numpy), name), element)
    if limits := integer_range(element):
        codes = (array.astype(np.int8) - limits[0]).astype(ml_dtypes.uint4)
        return Narrow(weight(codes, name).to(dtypes.i8) + limits[0], element)
    table = np.arange(1 << bits(element), dtype=np.uint8).view(array.dtype).astype(np.float32)
    return Narrow(Tensor._tensor(table)._gather([weight(array.view(np.uint8), name)]), element)


def _plain(array: Array, name: str) -> Tensor:
    if array.size <= 1:
        value = array.item() if array.size else 0
        shape = tuple(map(as_expr, array.shape))
        return Tensor._const(value, dtypes.from_numpy(array.dtype), shape)
    if array.size <= MOST_COPIED or triangle_of(array):
        return Tensor._tensor(array)
    return weight(array, name)


def weight(array: Array, name: str) -> Tensor:
    """It belongs to no graph, so it can join those of all of a session's stages."""
    shape = tuple(map(as_expr, array.shape))
    return Tensor._make(Op.WEIGHT, (), shape, dtypes.from_numpy(array.dtype), [name, array])


def converted(x: Tensor, element: int, saturate: bool = True, mode: str = "up") -> Tensor:
    """As ONNX's `Cast` gives it, in the dtype that holds the type."""
    if element not in NARROW:
        return x.to(dtype(element))
    if limits := integer_range(element):
        low, high = limits
        whole = x.to(dtypes.i32 if x.dtype.is_float else x.dtype).to(dtypes.i8)
        return ((whole - low) & (high - low)) + low
    wide = x if x.dtype == dtypes.f64 else x.float()
    if element == TensorProto.FLOAT8E8M0:
        return _power_of_two(wide.double(), saturate, mode).float()
    return _small_float(wide, element, saturate or bits(element) < 8).float()


def _binade(x: Tensor) -> Tensor:
    """The largest power of two that isn't above a magnitude."""
    mask = 0x7FF << 52 if x.dtype == dtypes.f64 else 0xFF << 23
    return (x.view(dtypes.SIGNED[x.dtype.bits]) & mask).view(x.dtype)


def _small_float(x: Tensor, element: int, saturate: bool) -> Tensor:
    kind = numpy(element)
    info = ml_dtypes.finfo(kind)  # type: ignore[no-untyped-call]
    largest, smallest = float(info.max), float(info.smallest_normal)
    step = _binade(x).clamp(smallest, 2 * largest) * float(info.eps)
    rounded = (x / step).round() * step
    if not np.signbit(np.array(-0.0).astype(kind).astype(float)):
        rounded = rounded.masked_fill(rounded == 0, 0.0)
    if bits(element) < 8:  # it has no NaN either
        rounded = rounded.masked_fill(rounded.isnan(), -0.0)
    if saturate:
        return rounded.clamp(-largest, largest)
    beyond = float(np.array(np.inf).astype(kind).astype(float))  # an infinity, or NaN
    return where(rounded.abs() > largest, rounded * beyond, rounded)


def _power_of_two(x: Tensor, saturate: bool, mode: str) -> Tensor:
    below = _binade(x)
    rises = {"up": x.abs() > below, "down": False, "nearest": x.abs() >= below * 1.5}[mode]
    power = where(x.isnan(), x, where(rises, below * 2, below))
    inside = power.clamp(2.0**-127, 2.0**127)
    return inside if saturate else inside.masked_fill(inside != power, np.nan)
