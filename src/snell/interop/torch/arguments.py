"""Passes a call's tensors to a program as arrays on the same memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from snell.interop.torch.translate import memory_order
from snell.ir.dtypes import Array
from snell.runtime import arrays
from snell.tensor.tensor import Tensor


@dataclass(frozen=True)
class Strided:
    """How a tensor that isn't contiguous is passed as one that is, on the same memory."""

    order: tuple[int, ...] = ()
    repeated: tuple[int, ...] = ()  # dims with a stride of zero
    strides: tuple[int, ...] | None = None  # if it has gaps or overlaps

    @classmethod
    def of(cls, x: torch.Tensor, is_fixed: bool) -> "Strided | None":
        if x.is_contiguous():
            return None
        sizes = [n if step else 1 for n, step in zip(x.shape, x.stride(), strict=True)]
        order, is_dense = memory_order(sizes, x.stride())
        if not is_dense and is_fixed:
            return cls(strides=x.stride())
        return cls(tuple(order), tuple(n for n, step in enumerate(x.stride()) if not step))

    def pack(self, x: torch.Tensor) -> torch.Tensor:
        if self.strides:
            return x.as_strided(self.shape(x.shape), (1,))
        for dim in self.repeated:
            x = x.narrow(dim, 0, 1)
        return x.permute(self.order)

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        if self.strides:
            return [1 + sum((n - 1) * step for n, step in zip(sizes, self.strides, strict=True))]
        return [1 if dim in self.repeated else sizes[dim] for dim in self.order]

    def unpack(self, x: Tensor, sizes: Sequence[Any]) -> Tensor:
        if self.strides:
            return x.as_strided(sizes, self.strides)
        return x.permute([self.order.index(dim) for dim in range(x.ndim)]).expand(sizes)


def is_plain(x: torch.Tensor) -> bool:
    """Whether its array is its own memory, in its own order."""
    is_real = not (x.is_complex() or x.is_neg())
    return x.is_cpu and x.is_contiguous() and is_real and bool(x.data_ptr())


class Arguments:
    """The inputs of one program. Each is known by its place among a call's tensors."""

    def __init__(self) -> None:
        self._others: list[tuple[int, str, bool, Strided | None]] = []
        # Parameters are most of them, and seldom move. So their arrays are kept, and are checked
        # with no loop in Python. Dynamo's guards answer for their shapes and dtypes.
        self._parameters: dict[int, str] = {}
        self._kept: tuple[list[int], dict[str, Array]] = [], {}  # their addresses, and the arrays
        self._last: list[int] = []  # the addresses in the last call that had others

    def add(
        self, place: int, name: str, x: torch.Tensor, is_fixed: bool, is_parameter: bool
    ) -> Strided | None:
        layout = Strided.of(x, is_fixed)
        if is_parameter and is_fixed and is_plain(x):
            self._parameters[place] = name
        else:
            self._others.append((place, name, is_fixed, layout))
        return layout

    def fit(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these lie in memory as those did that the program was compiled for."""
        if not all(map(torch.Tensor.is_contiguous, map(tensors.__getitem__, self._parameters))):
            return False
        return all(Strided.of(tensors[n], is_fixed) == x for n, _, is_fixed, x in self._others)

    def by_name(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """They are good for as long as the caller holds the tensors."""
        found: dict[str, Any] = dict(self._of_parameters(tensors))
        for place, name, _, layout in self._others:
            x = layout.pack(tensors[place]) if layout else tensors[place]
            x = arrays.to_pairs(x) if x.is_complex() else x
            found[name] = arrays.to_numpy(x, name) if x.is_cpu else x  # which binds sooner
        return found

    def _of_parameters(self, tensors: Sequence[torch.Tensor]) -> dict[str, Array]:
        given = list(map(tensors.__getitem__, self._parameters))
        addresses, (known, kept) = list(map(torch.Tensor.data_ptr, given)), self._kept
        if addresses == known:
            return kept
        named = zip(self._parameters.values(), given, strict=True)
        found = {name: arrays.to_numpy(x, name) for name, x in named}
        if addresses == self._last:  # and so it isn't one of several modules that take turns
            self._kept = addresses, {name: _unowned(x) for name, x in found.items()}
        self._last = addresses
        return found


def _unowned(array: Array) -> Array:
    """The same memory, which this doesn't keep alive. A graph may outlive its model."""
    raw = SimpleNamespace(__array_interface__=array.view(f"u{array.itemsize}").__array_interface__)
    return np.asarray(raw).view(array.dtype)
