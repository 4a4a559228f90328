"""Attention as the mathematics has it. The compiler finds the one pass, and skips what is masked.

Queries, keys and values have the shape (heads, tokens, features), after any batch dims.
"""

import math

import numpy as np

import snell
from snell import DType, Graph, Tensor
from snell.nn.formats import FORMATS


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x * (1 / cap)).tanh() * cap


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`visible` says which keys each query sees. Neighbouring heads may share keys and values.

    A head's sink is one more score, of a key whose value is zero.
    """
    groups = queries.unflatten(-3, (keys.shape[-3], -1))
    scale = 1 / math.sqrt(queries.shape[-1]) if scale is None else scale
    scores = soft_cap(groups @ keys.unsqueeze(-3).mT * scale, cap)
    scores = snell.where(visible, scores, -math.inf)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        column = sinks.float().reshape(keys.shape[-3], -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = snell.cat([scores, column], -1).softmax(-1)[..., :-1]
    return (weights @ values.unsqueeze(-3)).flatten(-4, -3)


class Rotary:
    """Turns feature i of a head together with feature i + half, by an angle for each position.

    A position may be a row, with a number for each frequency.
    """

    def __init__(self, positions: Tensor, frequencies: Tensor, magnitude: float = 1) -> None:
        angles = positions.float().reshape(positions.shape[0], 1, -1) * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()
        if magnitude != 1:
            self.cos, self.sin = self.cos * magnitude, self.sin * magnitude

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


class PageTable:
    """Where some tokens lie in a paged cache. `pages` lists those of their text, in order.

    With a row of `pages` for each token, each is of another text.
    """

    def __init__(self, pages: Tensor, positions: Tensor, size: int) -> None:
        self.pages, self.size, self.is_batch = pages, size, pages.ndim == 2
        number = positions // size
        rows = [snell.arange(pages.shape[0])] if self.is_batch else []
        self.page, self.slot = pages.gather_nd([*rows, number]), positions % size


class PagedKVCache:
    """A cache that several texts share. Its shape is (heads, pages, tokens in a page, features)."""

    def __init__(self, graph: Graph, name: str, shape: tuple[int, ...], dtype: DType) -> None:
        self.graph = graph
        self.state = graph.state(name, np.broadcast_to(np.zeros((), dtype.numpy), shape))

    def __call__(self, new: Tensor, table: PageTable) -> Tensor:
        """Write `new`, and give all of its text, or a batch of all their texts."""
        heads, _, _, features = self.state.shape
        places = snell.arange(heads)[:, None, None], table.page[:, None], table.slot[:, None]
        whole = self.state.scatter_nd((*places, snell.arange(features)), new.to(self.state.dtype))
        self.graph.update(self.state, whole)
        pages = whole.index_select(1, table.pages.flatten()).unflatten(1, table.pages.shape)
        return pages.movedim(0, -4).flatten(-3, -2).float()


class QuantisedKVCache:
    """A paged cache in q8_0. A head that isn't whole blocks of 32 is one block."""

    def __init__(self, graph: Graph, name: str, shape: tuple[int, ...]) -> None:
        *places, features = shape
        whole, rest = divmod(features, FORMATS["q8_0"].block or features)
        self.blocks = 1 if rest else whole
        self.codes = PagedKVCache(graph, name, shape, snell.i8)
        self.scales = PagedKVCache(graph, f"{name}.scales", (*places, self.blocks), snell.f16)

    def __call__(self, new: Tensor, table: PageTable) -> Tensor:
        packed = FORMATS["q8_0"].encode(new.float().unflatten(-1, (self.blocks, -1)))
        codes = self.codes(packed.codes.flatten(-2), table).unflatten(-1, (self.blocks, -1))
        return (codes * self.scales(packed.scales, table)[..., None]).flatten(-2)
