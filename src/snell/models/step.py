"""What a family's graph is given: the tokens of one call, and the KV cache that they go into."""

from dataclasses import dataclass
from typing import NamedTuple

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


@dataclass(frozen=True)
class Step:
    tokens: Tensor
    positions: Tensor
    length: Tensor  # of the whole text, or of each
    pool: Pool
    window_pool: Pool  # for layers that see only a window. It may be the same
    kv_dtype: str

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
