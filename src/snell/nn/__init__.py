"""Building blocks of models, written in `Tensor` operations alone."""

from snell.nn.attention import KVCache, Rotary, attention
from snell.nn.layers import Embedding, Linear, RMSNorm
from snell.nn.quantised import Quantised, quantise

__all__ = [
    "Embedding",
    "KVCache",
    "Linear",
    "Quantised",
    "RMSNorm",
    "Rotary",
    "attention",
    "quantise",
]
