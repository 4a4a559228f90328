"""Makes layers from a checkpoint's tensors, in the number format that the user asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

import snell
from snell import Graph, ModelError, Tensor, nn
from snell.models.checkpoint import StoredTensor
from snell.models.config import Config
from snell.nn.quantised import BLOCK, FORMATS

FLOATS = {"f32": snell.f32, "bf16": snell.bf16}
QUANTS = ("auto", "none", *FLOATS, *FORMATS)
_DERIVED = "rotary_emb.inv_freq"  # older checkpoints hold it, and the config gives it
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclass(frozen=True)
class Weights:
    graph: Graph
    stored: Mapping[str, StoredTensor]
    quant: str
    prefix: str = ""
    taken: set[str] = field(default_factory=set)

    def __truediv__(self, part: str) -> Weights:
        return replace(self, prefix=f"{self.name(part)}.")

    def name(self, part: str) -> str:
        return self.prefix + part

    def tensor(self, part: str, *shape: int) -> Tensor:
        name = self.name(part)
        if name == _EMBEDDING and name not in self.stored and _HEAD in self.stored:
            name = _HEAD  # a tied pair may be saved under either name
        if (found := self.stored.get(name)) is None:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        if found.shape != shape:
            raise ModelError(f"{name} has shape {found.shape}, but config.json calls for {shape}")
        self.taken.add(name)
        converts = self.quant in FLOATS and len(shape) > 1
        return self.graph.weight(
            name, replace(found, dtype=FLOATS[self.quant].numpy) if converts else found
        )

    def matrix(self, part: str, rows: int, columns: int) -> Tensor | nn.Quantised:
        """Rows that aren't whole blocks stay as they are stored."""
        weight = self.tensor(f"{part}.weight", rows, columns)
        return (
            nn.quantise(weight, self.quant)
            if self.quant in FORMATS and columns % BLOCK == 0
            else weight
        )

    def linear(self, part: str, outputs: int, inputs: int, bias: bool) -> nn.Linear:
        return nn.Linear(
            self.matrix(part, outputs, inputs),
            self.tensor(f"{part}.bias", outputs) if bias else None,
        )

    def rms_norm(self, part: str, size: int, eps: float) -> nn.RMSNorm:
        return nn.RMSNorm(self.tensor(f"{part}.weight", size), eps)

    def is_tied(self, config: Config) -> bool:
        """A head that is stored though tied counts only if it differs, as in transformers."""
        if _EMBEDDING not in self.stored and not config.tied:
            raise ModelError(f"the checkpoint lacks the tensor {_EMBEDDING}")
        if not config.tied or not {_HEAD, _EMBEDDING} <= self.stored.keys():
            return config.tied
        self.taken.add(_HEAD)
        return np.array_equal(self.stored[_HEAD], self.stored[_EMBEDDING])

    def require_all_taken(self) -> None:
        for name in self.stored:
            if name not in self.taken and not name.endswith(_DERIVED):
                raise ModelError(
                    f"the checkpoint has the tensor {name}, for which config.json has no place"
                )
