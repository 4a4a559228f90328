"""What a family's graph is given: the tokens of one call, and the caches that they go into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import snell
from snell import Graph, Tensor, nn
from snell.ir.symbolic import Size
from snell.nn.formats import FORMATS

_FLOATS = {"f32": snell.f32, "f16": snell.f16, "bf16": snell.bf16}
# The bits of an element, in each format that a KV cache may have.
KV_DTYPES = {name: float(x.bits) for name, x in _FLOATS.items()} | {"q8_0": FORMATS["q8_0"].bits}


SPAN_STEP = 64  # a span is a multiple of this, unless it is the largest
HIDDEN = "hidden"  # the cache of what the head reads, from which further tokens are drafted


class Pool(NamedTuple):
    """So many pages for each layer, and where the tokens lie in them."""

    pages: int
    table: nn.PageTable


class Slots(NamedTuple):
    """So many states for each recurrent layer, and those that a call reads and writes."""

    states: int
    source: Tensor
    target: Tensor


class Pictures(NamedTuple):
    """What each token has of a picture."""

    is_part: Tensor
    features: Tensor  # (tokens, depth, hidden): its embedding, and what follows the first layers
    span: Tensor | None  # the first and last positions that it sees, whatever the mask says


# From a state and a token's inputs, to the next state and that token's results
Recurrence = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]


@dataclass(frozen=True)
class Step:
    tokens: Tensor
    positions: Tensor
    length: Tensor  # of the whole text, or of each
    pool: Pool
    window_pool: Pool  # for layers that see only a window. It may be the same
    kv_dtype: str
    span: Size  # positions of the cache, which are at least those that its texts have filled
    slots: Slots | None = None
    keeps_hidden: bool = False
    pictures: Pictures | None = None
    coordinates: Tensor | None = None  # (tokens, 3), by which RoPE turns after a picture

    @property
    def is_batch(self) -> bool:
        return self.pool.table.is_batch

    def cached(self, graph: Graph, name: str, new: Tensor, slides: bool) -> Tensor:
        """Write a layer's new keys or values, and give those of the whole text, or of each."""
        heads, _, features = new.shape
        pool = self.window_pool if slides else self.pool
        return self._cache(graph, name, (heads, pool.pages, pool.table.size, features))(
            new, pool.table
        )

    def recalled(self, graph: Graph, name: str, features: int) -> Tensor:
        """What an earlier call cached for these tokens' positions, as one head."""
        pages, table = self.pool
        whole = self._cache(graph, name, (1, pages, table.size, features)).read(table)
        return whole[0].index_select(0, self.positions)

    def _cache(
        self, graph: Graph, name: str, shape: tuple[int, ...]
    ) -> nn.PagedKVCache | nn.QuantisedKVCache:
        if self.kv_dtype in _FLOATS:
            return nn.PagedKVCache(graph, name, shape, _FLOATS[self.kv_dtype])
        return nn.QuantisedKVCache(graph, name, shape)

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Of (heads, tokens, features) to what `cached` gave. The result has a row for a token."""
        here, context = self.positions[:, None], keys.shape[-2]
        if self.is_batch:
            queries, here = queries.transpose(0, 1)[:, :, None], here[:, None, None, None]
        places = snell.arange(context, dtype=snell.i32)
        span = self.pictures and self.pictures.span
        visible = places <= (here if span is None else span[:, 1:])
        if window and window < context:
            hidden = here - window if span is None else (here - window).minimum(span[:, :1] - 1)
            visible &= places > hidden
        mixed = nn.attention(queries, keys, values, visible, scale, cap, sinks)
        return (mixed if self.is_batch else mixed.transpose(0, 1)).flatten(1)

    def with_pictures(self, embedded: Tensor) -> Tensor:
        if self.pictures is None:
            return embedded
        return snell.where(self.pictures.is_part[:, None], self.pictures.features[:, 0], embedded)

    def after_layer(self, x: Tensor, layer: int) -> Tensor:
        """A picture may have features to add after the first few. Other tokens have zeros."""
        if self.pictures is None or layer + 1 >= self.pictures.features.shape[1]:
            return x
        return x + self.pictures.features[:, layer + 1]

    def scan(
        self,
        graph: Graph,
        name: str,
        shape: Sequence[int],
        advance: Recurrence,
        xs: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Take a layer's state through the tokens, and give the results of each.

        A text's state starts as zeros. In a batch, a token reads the slot that the one before it
        writes if it is of the same text, and each token's state is kept.
        """
        states = _States(graph, name, shape, self.slots)
        if self.is_batch:
            return self._scan_rows(states, advance, xs)
        first, count = states.stored(states.source, self.positions[0]), self.tokens.shape[0]
        if count == 1:
            last, own = advance(first, [x[0] for x in xs])
            ys = [y[None] for y in own]
        else:
            last, ys = snell.scan(advance, first, list(xs), count)
        states.write(last[None])
        return list(ys)

    def _scan_rows(
        self, states: "_States", advance: Recurrence, xs: Sequence[Tensor]
    ) -> list[Tensor]:
        def row(before: Tensor, given: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            goes_on, slot, position, *own = given
            after, ys = advance(snell.where(goes_on, before, states.stored(slot, position)), own)
            return after, [after, *ys]

        goes_on = states.source == states.target[:-1].pad((1, 0), value=-1)
        rows = [goes_on, states.source, self.positions, *xs]
        _, (each, *ys) = snell.scan(row, snell.zeros(*states.pool.shape[1:]), rows)
        states.write(each)
        return list(ys)

    def recent(self, graph: Graph, name: str, x: Tensor, count: int) -> Tensor:
        """For each token, the `x` of so many before it and then its own, along a new second dim."""
        shape = count, *x.shape[1:]
        if self.is_batch:

            def shift(before: Tensor, own: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
                window = snell.cat([before, own[0][None]])
                return window[1:], [window]

            return self.scan(graph, name, shape, shift, [x])[0]
        states = _States(graph, name, shape, self.slots)
        whole = snell.cat([states.stored(states.source, self.positions[0]), x])
        states.write(whole.narrow(0, x.shape[0], count)[None])
        return whole.unfold(0, count + 1, 1).movedim(-1, 1)


class _States:
    """Those of one layer, in every slot."""

    def __init__(self, graph: Graph, name: str, shape: Sequence[int], slots: Slots | None) -> None:
        assert slots
        count, self.source, self.target = slots
        self.graph = graph
        self.pool = graph.state(name, np.broadcast_to(np.float32(0), (count, *shape)))

    def stored(self, slot: Tensor, position: Tensor) -> Tensor:
        return snell.where(position == 0, 0.0, self.pool.index_select(0, slot[None])[0])

    def write(self, each: Tensor) -> None:
        self.graph.update(self.pool, self.pool.index_copy(0, self.target.reshape(-1), each))
