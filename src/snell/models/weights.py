"""Makes layers from a checkpoint's tensors, in the number format that the user asked for."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import snell
from snell import Graph, ModelError, Tensor, nn
from snell.models.stored import Checkpoint, StoredTensor, stacked
from snell.nn.formats import FORMATS

FLOATS = {"f32": snell.f32, "bf16": snell.bf16}
QUANTS = ("auto", "none", *FLOATS, *FORMATS)
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# What the config gives anyway, and what is for pictures.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.")


@dataclass(frozen=True)
class Weights:
    """Names are those that transformers uses, whichever the checkpoint does."""

    graph: Graph
    stored: Checkpoint
    quant: str
    prefix: str = ""
    taken: set[str] = field(default_factory=set)
    _made: dict[StoredTensor, Tensor] = field(default_factory=dict)

    def __truediv__(self, part: str) -> Weights:
        return replace(self, prefix=f"{self.name(part)}.")

    def name(self, part: str) -> str:
        return self.prefix + part

    def _has(self, name: str) -> bool:
        return self.stored.rename(name) in self.stored.tensors

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name == _EMBEDDING and not self._has(name) and self._has(_HEAD):
            name = _HEAD  # a tied pair may be saved under either name
        if (found := self.stored.tensors.get(name := self.stored.rename(name))) is None:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        if found.shape != shape:
            source = "the file's header" if self.stored.is_gguf else "config.json"
            raise ModelError(f"{name} has shape {found.shape}, but {source} calls for {shape}")
        if found.dtype.kind in "iub":
            raise ModelError(f"{name} has type {found.dtype}, which isn't supported")
        self.taken.add(name)
        return found

    def tensor(self, part: str, *shape: int) -> Tensor:
        """In floats, whatever the format."""
        return self.as_stored(self.take(self.name(part), *shape))

    def as_stored(self, found: StoredTensor) -> Tensor:
        """A name is that of the first tensor to have it. Its rearrangements are numbered."""
        if found not in self._made:
            namesakes = sum(x.name == found.name for x in self._made)
            name = f"{found.name} {namesakes}" if namesakes else found.name
            self._made[found] = self.graph.weight(name, found)
        return self._made[found]

    def matrix(self, part: str, rows: int, columns: int) -> Tensor | nn.Quantised:
        return self.converted(self.take(self.name(f"{part}.weight"), rows, columns))

    def converted(self, found: StoredTensor) -> Tensor | nn.Quantised:
        """Rows that aren't whole blocks stay as they are stored."""
        wanted = FORMATS.get(self.quant)
        fits = wanted is not None and found.shape[-1] % (wanted.block or 1) == 0
        if (
            found.kind
            and self.quant not in FLOATS
            and (not fits or found.kind == self.quant.upper())
        ):
            packed = nn.from_gguf(self.as_stored(found.packed()), found.kind)
            return replace(packed, rounds_inputs=self.quant != "none")
        dtype = FLOATS[self.quant].numpy if self.quant in FLOATS else found.dtype
        weight = self.as_stored(replace(found, dtype=dtype))
        return nn.quantise(weight, self.quant) if fits else weight

    def product(self, matrix: StoredTensor, is_exact: bool = False) -> Callable[[Tensor], Tensor]:
        return nn.Linear(self.as_stored(matrix) if is_exact else self.converted(matrix))

    def linear(self, part: str, outputs: int, inputs: int, bias: bool) -> nn.Linear:
        weight = self.matrix(part, outputs, inputs)
        return nn.Linear(weight, self.tensor(f"{part}.bias", outputs) if bias else None)

    def experts(self, part: str, count: int, rows: int, columns: int) -> Tensor | nn.Quantised:
        """One matrix of each expert, stacked. They may be stored so, apart, or gate with up."""
        name, fused = self.name(f"experts.{part}"), self.name("experts.gate_up_proj")
        if self.stored.is_gguf or self._has(name):
            found = self.take(name + ".weight" * self.stored.is_gguf, count, rows, columns)
        elif self._has(fused):
            start = rows if part == "up_proj" else 0
            found = self.take(fused, count, 2 * rows, columns).sliced(1, start, start + rows)
        else:
            names = (self.name(f"experts.{n}.{part}.weight") for n in range(count))
            found = stacked([self.take(x, rows, columns) for x in names])
        return self.converted(found if self.stored.is_gguf else found.named(name))

    def is_tied(self, tied: bool) -> bool:
        """A head that is stored though tied counts only if it differs, as in transformers."""
        if not self._has(_EMBEDDING) and not tied:
            raise ModelError(f"the checkpoint lacks the tensor {self.stored.rename(_EMBEDDING)}")
        if not (tied and self._has(_HEAD) and self._has(_EMBEDDING)):
            return tied
        head, table = (self.stored.tensors[self.stored.rename(x)] for x in (_HEAD, _EMBEDDING))
        self.taken.add(head.name)
        return np.array_equal(head, table)

    def require_all_taken(self) -> None:
        for name in (x for x in self.stored.tensors.keys() - self.taken if not _UNUSED.search(x)):
            source = "its header" if self.stored.is_gguf else "config.json"
            raise ModelError(
                f"the checkpoint has the tensor {name}, for which {source} has no place"
            )
