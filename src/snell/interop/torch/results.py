"""Turns a program's output into the tensor that eager would have given, with its strides.

A call comes back to cold caches, in which each question to a traced tensor takes microseconds. So
all that the sizes settle is worked out once, and for all the outputs of one form.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from snell.interop.torch import symbols
from snell.interop.torch.dims import Dims
from snell.interop.torch.translate import memory_order, traced
from snell.runtime import arrays


def geometry(
    node: fx.Node, values: Mapping[symbols.Symbol, Any]
) -> tuple[list[int], list[int], int]:
    """Its shape, its strides and its offset."""
    x = traced(node)
    shape, strides = ([symbols.value(n, values) for n in each] for each in (x.shape, x.stride()))
    return shape, strides, symbols.value(x.storage_offset(), values)


class Outputs:
    """Those of one program."""

    def __init__(self, nodes: Sequence[fx.Node], dims: Dims) -> None:
        firsts, leaders = dict[Hashable, fx.Node](), dims.leaders
        self._examples = {node: firsts.setdefault(_form(node, leaders), node) for node in nodes}
        self._symbols = list(dims.values)
        self._results = functools.lru_cache(maxsize=256)(self._results_at)
        orders = {x: memory_order(*geometry(x, dims.values)[:2])[0] for x in firsts.values()}
        self.orders = {node: orders[x] for node, x in self._examples.items()}  # to write dims in

    def tensors(
        self, outputs: Mapping[str, Any], sizes: Sequence[Any]
    ) -> dict[fx.Node, torch.Tensor]:
        """From what the program gave, in a call with these values of the symbols."""
        results = self._results(tuple(sizes))
        return {node: results[x].tensor(outputs[node.name]) for node, x in self._examples.items()}

    def _results_at(self, sizes: tuple[Any, ...]) -> dict[fx.Node, "Result"]:
        values = dict(zip(self._symbols, sizes, strict=True))
        return {x: Result(x, self.orders[x], values) for x in set(self._examples.values())}


def _form(node: fx.Node, leaders: Mapping[symbols.Symbol, symbols.Symbol]) -> Hashable:
    """The same for nodes that one `Result` serves. `leaders` has one symbol for each tie."""
    x = traced(node)
    numbers = (*x.shape, *x.stride(), x.storage_offset())
    tied = (
        n.node.expr.xreplace(leaders) if isinstance(n, symbols.SYMBOLIC) else n for n in numbers
    )
    return x.dtype, x.device, *tied


class Result:
    def __init__(
        self, node: fx.Node, order: Sequence[int], values: Mapping[symbols.Symbol, Any]
    ) -> None:
        """The program writes its dims in this `order`."""
        self.order, self.example = list(order), traced(node)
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
