"""Turns a program's output into the tensor that eager would have given, with its strides.

A call comes back to cold caches, in which each question to a traced tensor takes microseconds. So
all that the sizes settle is worked out once.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from snell.interop.torch import symbols
from snell.interop.torch.translate import memory_order, traced
from snell.runtime import arrays


def geometry(
    node: fx.Node, values: Mapping[symbols.Symbol, Any]
) -> tuple[list[int], list[int], int]:
    """Its shape, its strides and its offset."""
    x = traced(node)
    shape, strides = ([symbols.value(n, values) for n in each] for each in (x.shape, x.stride()))
    return shape, strides, symbols.value(x.storage_offset(), values)


class Result:
    def __init__(
        self, node: fx.Node, order: Sequence[int], values: Mapping[symbols.Symbol, Any]
    ) -> None:
        """The program writes its dims in this `order`."""
        self.name, self.order, self.example = node.name, list(order), traced(node)
        self.device, self.is_complex = self.example.device, self.example.is_complex()
        self.shape, self.strides, self.offset = shape, strides, offset = geometry(node, values)
        own, is_dense = memory_order([shape[n] for n in order], [strides[n] for n in order])
        self.fits = 0 in shape or (is_dense and own == sorted(own) and not offset)
        row_major = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        is_as_written = self.order == sorted(order) and strides == row_major and not offset
        is_ordinary = self.device.type == "cpu" and not self.is_complex and 0 not in shape
        self.is_plain = is_as_written and is_ordinary

    def tensor(self, output: Any) -> torch.Tensor:
        x: torch.Tensor = arrays.like(output, self.example)
        if self.is_plain and type(output) is np.ndarray:
            return x
        x = x.to(self.device)
        x = arrays.from_pairs(x).detach() if self.is_complex else x
        if self.fits:
            return x.as_strided_(self.shape, self.strides, 0)
        steps = zip(self.shape, self.strides, strict=True)
        spaced = x.new_empty(self.offset + sum((n - 1) * step for n, step in steps) + 1)
        spaced.as_strided(self.shape, self.strides, self.offset).permute(self.order).copy_(x)
        return spaced.as_strided_(self.shape, self.strides, self.offset)
