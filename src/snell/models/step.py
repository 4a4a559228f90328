"""What a family's graph is given: the tokens of one call, and the caches that they go into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import snell
from snell import Graph, Tensor, nn
from snell.nn.formats import FORMATS

_FLOATS = {"f32": snell.f32, "f16": snell.f16, "bf16": snell.bf16}
# The bits of an element, in each format that a KV cache may have.
KV_DTYPES = {name: float(x.bits) for name, x in _FLOATS.items()} | {"q8_0": FORMATS["q8_0"].bits}


class Pool(NamedTuple):
    """So many pages for each layer, and where the tokens lie in them."""

    pages: int
    table: nn.PageTable


class Slots(NamedTuple):
    """So many states for each recurrent layer, and those that a call reads and writes."""

    states: int
    source: Tensor
    target: Tensor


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
    context: int  # the most tokens in a text
    slots: Slots | None = None

    @property
    def is_batch(self) -> bool:
        return self.pool.table.is_batch

    def cached(self, graph: Graph, name: str, new: Tensor, slides: bool) -> Tensor:
        """Write a layer's new keys or values, and give those of the whole text, or of each."""
        pages, table = self.window_pool if slides else self.pool
        heads, _, features = new.shape
        shape = heads, pages, table.size, features
        if self.kv_dtype in _FLOATS:
            return nn.PagedKVCache(graph, name, shape, _FLOATS[self.kv_dtype])(new, table)
        return nn.QuantisedKVCache(graph, name, shape)(new, table)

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
        assert self.slots
        count, source, target = self.slots
        states = graph.state(name, np.broadcast_to(np.float32(0), (count, *shape)))

        def stored(slot: Tensor, position: Tensor) -> Tensor:
            return snell.where(position == 0, 0.0, states.index_select(0, slot[None])[0])

        if not self.is_batch:
            first = stored(source, self.positions[0])
            last, ys = snell.scan(advance, first, list(xs), self.tokens.shape[0])
            graph.update(states, states.index_copy(0, target[None], last[None]))
            return list(ys)

        def row(before: Tensor, given: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
            goes_on, slot, position, *own = given
            after, ys = advance(snell.where(goes_on, before, stored(slot, position)), own)
            return after, [after, *ys]

        goes_on = source == target[:-1].pad((1, 0), value=-1)
        rows = [goes_on, source, self.positions, *xs]
        _, (each, *ys) = snell.scan(row, snell.zeros(*shape), rows)
        graph.update(states, states.index_copy(0, target, each))
        return list(ys)
