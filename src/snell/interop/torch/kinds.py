"""Which of PyTorch's dtypes, layouts and devices snell has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from snell.errors import DTypeError, UnsupportedError
from snell.ir import dtypes
from snell.ir.dtypes import DType
from snell.runtime import arrays
from snell.tensor.complex.parts import ComplexType
from snell.tensor.complex_numbers import view_as_complex
from snell.tensor.tensor import Tensor, zeros

TO_TORCH = {x: getattr(torch, x.numpy.name) for x in dtypes.DTYPES if x != dtypes.u4}
_FROM_TORCH = {theirs: ours for ours, theirs in TO_TORCH.items()}


def element_type(value: torch.dtype | torch.Tensor) -> Any:
    """A dtype, which may be complex."""
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return ComplexType(_part_type(value)) if dtype.is_complex else dtype_of(value)


def held(make: Callable[[list[Any], DType], Tensor], shape: Sequence[Any], like: Any) -> Any:
    """A tensor of `like`'s dtype, from the real one that `make` gives for a shape and a dtype."""
    if like.is_complex():
        return view_as_complex(make([*shape, 2], _part_type(like)))
    return make(list(shape), dtype_of(like))


def resident(make: Callable[[Any], Tensor], x: torch.Tensor) -> Any:
    """Likewise from the real one that `make` gives for an array, as a weight or a state."""
    x = x.detach().cpu()
    if x.is_complex():
        return view_as_complex(make(arrays.to_pairs(x)))
    return make(x)


def blank(shape: Sequence[Any], like: torch.Tensor) -> Any:
    return zeros(shape, dtype=_part_type(like)).to(element_type(like))


def dtype_of(value: torch.dtype | torch.Tensor) -> DType:
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    if dtype.is_complex:
        raise DTypeError(f"snell has no dtype for {dtype}")
    return _part_type(value)


def _part_type(value: torch.dtype | torch.Tensor) -> DType:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise UnsupportedError("snell has no sparse or nested tensors")
        if value.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"snell has no device {value.device.type}")
        value = value.dtype
    value = value.to_real()
    if value not in _FROM_TORCH:
        raise DTypeError(f"snell has no dtype for {value}")
    return _FROM_TORCH[value]
