"""A model of the real shapes with made-up weights, to measure speed with no checkpoint."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snell
from snell import Graph
from snell.llm.graphs import MAIN, Capacity, Extras, traced
from snell.llm.sources.source import default_kv_dtype
from snell.models import families
from snell.models.stored import Checkpoint, StoredTensor
from snell.models.weights import Weights

LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
DISTINCT = 1_000_003  # values in a tensor; a larger one repeats them, at this prime period


@dataclass(frozen=True)
class _Noise(StoredTensor):
    seed: int

    def read(self) -> NDArray[Any]:
        values = np.random.default_rng(self.seed).standard_normal(DISTINCT, np.float32)
        scaled = values * self.shape[-1] ** -0.5 if len(self.shape) > 1 else 1 + values / 8
        return np.resize(scaled.astype(self.dtype), self.shape)


class _Weights(Weights):
    def take(self, name: str, *shape: int) -> StoredTensor:
        self.taken.add(name)
        return _Noise(name, shape, snell.bf16.numpy, len(self.taken))

    def is_tied(self, tied: bool) -> bool:
        return tied


def graph(settings: dict[str, Any], quant: str) -> Graph:
    """`settings` are those of a config.json. The context is all that they allow."""
    model, kv_dtype = families.parse(settings), default_kv_dtype(quant)
    weights = _Weights(snell.Graph(), Checkpoint({}, (), str), quant)
    context = model.positions
    return traced(MAIN, model, Extras(), weights, Capacity(context, context), kv_dtype)
