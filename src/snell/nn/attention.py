"""Attention as the mathematics has it. The compiler finds the one pass, and skips what is masked.

Queries, keys and values have the shape (heads, tokens, features).
"""

import math

import numpy as np

import snell
from snell import DType, Graph, Tensor


def attention(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """`visible` says which keys each query sees. Neighbouring heads may share keys and values."""
    groups = queries.unflatten(0, (keys.shape[0], -1))
    scores = groups @ keys[:, None].mT * (1 / math.sqrt(queries.shape[-1]))
    weights = snell.where(visible, scores, -math.inf).softmax(-1)
    return (weights @ values[:, None]).flatten(0, 1)


class Rotary:
    """Turns feature i of a head together with feature i + half, by an angle for each position."""

    def __init__(self, positions: Tensor, frequencies: Tensor) -> None:
        angles = positions.float()[:, None, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def __call__(self, x: Tensor) -> Tensor:
        halves = x.unflatten(-1, (2, -1))
        signs = snell.arange(-1, 2, 2, dtype=snell.f32)[:, None]
        return (halves * self.cos + halves.flip(-2) * signs * self.sin).flatten(-2)


class KVCache:
    """The keys, or the values, of every position so far, as state of the graph."""

    def __init__(self, graph: Graph, name: str, shape: tuple[int, int, int], dtype: DType) -> None:
        self.graph = graph
        self.state = graph.state(name, np.broadcast_to(np.zeros((), dtype.numpy), shape))

    def __call__(self, new: Tensor, positions: Tensor) -> Tensor:
        """Write `new` at `positions`, and give the whole cache."""
        whole = self.state.index_copy(1, positions, new.to(self.state.dtype))
        self.graph.update(self.state, whole)
        return whole.float()
