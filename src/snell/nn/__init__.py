"""Building blocks of models, written in `Tensor` operations alone."""

from snell.nn.attention import KVCache, Rotary, attention, soft_cap
from snell.nn.experts import Routing
from snell.nn.formats import quantise
from snell.nn.ggml import from_gguf
from snell.nn.layers import Embedding, Linear, RMSNorm
from snell.nn.minifloats import e2m1, e4m3, e5m2
from snell.nn.quantised import Quantised

__all__ = [
    "Embedding",
    "KVCache",
    "Linear",
    "Quantised",
    "RMSNorm",
    "Rotary",
    "Routing",
    "attention",
    "e2m1",
    "e4m3",
    "e5m2",
    "from_gguf",
    "quantise",
    "soft_cap",
]
