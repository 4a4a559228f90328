"""Building blocks of models, written in `Tensor` operations alone."""

from snell.nn.attention import (
    KVCache,
    PagedKVCache,
    PageTable,
    QuantisedKVCache,
    Rotary,
    attention,
    soft_cap,
)
from snell.nn.experts import Routing
from snell.nn.formats import quantise
from snell.nn.ggml import from_gguf
from snell.nn.layers import Conv1d, Conv2d, Conv3d, Embedding, Linear
from snell.nn.minifloats import e2m1, e4m3, e5m2
from snell.nn.norms import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, RMSNorm
from snell.nn.parameters import Parameters
from snell.nn.quantised import Quantised
from snell.nn.recurrent import GRUCell, LSTMCell
from snell.nn.stateless import (
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    Dropout,
    L1Loss,
    MaxPool1d,
    MaxPool2d,
    MSELoss,
)
from snell.nn.transformer import MultiheadAttention, TransformerEncoderLayer

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "GRUCell",
    "GroupNorm",
    "KVCache",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MultiheadAttention",
    "PageTable",
    "PagedKVCache",
    "Parameters",
    "Quantised",
    "QuantisedKVCache",
    "RMSNorm",
    "Rotary",
    "Routing",
    "TransformerEncoderLayer",
    "attention",
    "e2m1",
    "e4m3",
    "e5m2",
    "from_gguf",
    "quantise",
    "soft_cap",
]
