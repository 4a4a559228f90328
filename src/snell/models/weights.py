"""Makes layers from a checkpoint's tensors, in the number format that the user asked for."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

import snell
from snell import ArgumentError, Graph, ModelError, Tensor, nn
from snell.models import packings
from snell.models.stored import Checkpoint, LowRank, StoredTensor, adapter_key, stacked
from snell.nn.formats import FORMATS

FLOATS = {"f32": snell.f32, "bf16": snell.bf16}
QUANTS = ("auto", "none", *FLOATS, *FORMATS)
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_OTHER_SENSES = re.compile(  # what is for pictures or sound
    r"(model\.)?(vision_(tower|model)|visual|audio_tower|multi_modal_projector|connector|"
    r"embed_(vision|audio))\."
)
_DERIVED = "rotary_emb.inv_freq"  # which the config gives anyway

Layer = Callable[[Tensor], Tensor]


def require_quant(quant: str) -> None:
    if quant not in QUANTS:
        raise ArgumentError(f"quant is one of {', '.join(QUANTS)}, not {quant!r}")


@dataclass(frozen=True)
class Weights:
    """Names are those that transformers uses, whichever the checkpoint does."""

    graph: Graph
    stored: Checkpoint
    quant: str
    prefix: str = ""
    taken: set[str] = field(default_factory=set)
    _made: dict[str, dict[StoredTensor, Tensor]] = field(default_factory=dict)
    _adapted: set[str] = field(default_factory=set)

    def __truediv__(self, part: str) -> Weights:
        return replace(self, prefix=f"{self.name(part)}.")

    def name(self, part: str) -> str:
        return self.prefix + part

    def has(self, part: str) -> bool:
        return self._has(self.name(part))

    def _has(self, name: str) -> bool:
        return self.stored.rename(name) in self.stored.tensors

    def take(self, name: str, *shape: int) -> StoredTensor:
        """Files differ in whether they keep dims of size one."""
        if name == _EMBEDDING and not self._has(name) and self._has(_HEAD):
            name = _HEAD  # a tied pair may be saved under either name
        if (found := self.stored.tensors.get(name := self.stored.rename(name))) is None:
            raise ModelError(f"the checkpoint lacks the tensor {name}")
        if [n for n in found.shape if n != 1] != [n for n in shape if n != 1]:
            source = "the file's header" if self.stored.is_gguf else "config.json"
            raise ModelError(f"{name} has shape {found.shape}, but {source} calls for {shape}")
        if found.dtype.kind in "iub" or found.dtype.itemsize == 1:
            raise ModelError(f"{name} has type {found.dtype}, which isn't supported")
        self.taken.add(name)
        return found.reshaped(*shape)

    def tensor(self, part: str, *shape: int) -> Tensor:
        """In floats, whatever the format."""
        return self.as_stored(self.take(self.name(part), *shape))

    def as_stored(self, found: StoredTensor) -> Tensor:
        """A name is that of the first tensor to have it. Its rearrangements get longer ones."""
        namesakes = self._made.setdefault(found.name, {})
        if found not in namesakes:
            namesakes[found] = self.graph.weight(found.name + "'" * len(namesakes), found)
        return namesakes[found]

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
            packed = packings.decoded(self.as_stored(found.packed()), found.kind)
            return replace(packed, rounds_inputs=self.quant != "none")
        dtype = FLOATS[self.quant].numpy if self.quant in FLOATS else found.dtype
        weight = self.as_stored(replace(found, dtype=dtype))
        return nn.quantise(weight, self.quant) if fits else weight

    def product(self, matrix: StoredTensor, is_exact: bool = False) -> Layer:
        layer = nn.Linear(self.as_stored(matrix) if is_exact else self.converted(matrix))
        return self._with(self._adapter(matrix.name, matrix.shape), layer)

    def linear(self, part: str, outputs: int, inputs: int, bias: bool) -> Layer:
        return self._rows(part, range(outputs), outputs, inputs, bias)

    def linears(
        self, fused: str, outputs: Mapping[str, int], inputs: int, bias: bool
    ) -> Callable[[str], Layer]:
        """Each of several layers by its name. They may be stored apart, or as the rows of one."""

        def one(part: str) -> Layer:
            if not self.has(f"{fused}.weight"):
                return self.linear(part, outputs[part], inputs, bias)
            start = sum(list(outputs.values())[: list(outputs).index(part)])
            rows = range(start, start + outputs[part])
            return self._rows(fused, rows, sum(outputs.values()), inputs, bias)

        return one

    def _rows(self, part: str, rows: range, outputs: int, inputs: int, bias: bool) -> Layer:
        def own(whole: StoredTensor) -> StoredTensor:
            return whole.sliced(0, rows.start, rows.stop)

        matrix = self.take(self.name(f"{part}.weight"), outputs, inputs)
        weight = self.converted(own(matrix))
        added = self.as_stored(own(self.take(self.name(f"{part}.bias"), outputs))) if bias else None
        adapter = self._adapter(matrix.name, matrix.shape)
        return self._with(
            adapter and adapter._replace(up=own(adapter.up)), nn.Linear(weight, added)
        )

    def adapted(self, part: str, layer: nn.Linear) -> Layer:
        """For a layer whose matrix isn't its own."""
        name = self.stored.rename(self.name(f"{part}.weight"))
        return self._with(self._adapter(name), layer)

    def _adapter(self, name: str, shape: tuple[int, ...] | None = None) -> LowRank | None:
        if (found := self.stored.adapters.get(key := adapter_key(name))) is None:
            return None
        own = found.up.shape[0], found.down.shape[1]
        if shape not in (None, own):
            raise ModelError(f"the adapter of {name} has shape {own}, and the model has {shape}")
        self._adapted.add(key)
        return found

    def _with(self, adapter: LowRank | None, layer: Layer) -> Layer:
        """An adapter stays apart, so the matrix keeps its format and the sum isn't rounded."""
        if adapter is None:
            return layer
        down, up = (nn.Linear(self.as_stored(x)) for x in (adapter.down, adapter.up))
        return lambda x: layer(x) + up(down(x) * adapter.scale)

    def experts(self, part: str, count: int, rows: int, columns: int) -> Tensor | nn.Quantised:
        """One matrix of each expert, stacked. They may be stored so, apart, or gate with up."""
        name, fused = self.name(f"experts.{part}"), self.name("experts.gate_up_proj")
        if self._has(name):
            found = self.take(name, count, rows, columns)
        elif self._has(fused) and part != "down_proj":
            start = rows if part == "up_proj" else 0
            found = self.take(fused, count, 2 * rows, columns).sliced(1, start, start + rows)
        elif self.stored.is_gguf:
            raise ModelError(f"the checkpoint lacks the tensor {self.stored.rename(name)}")
        else:
            names = (self.name(f"experts.{n}.{part}.weight") for n in range(count))
            found = stacked([self.take(x, rows, columns) for x in names]).named(name)
        return self.converted(found)

    def is_tied(self, tied: bool) -> bool:
        """A head that is stored though tied counts only if it differs, as in transformers."""
        if not self._has(_EMBEDDING) and not tied:
            raise ModelError(f"the checkpoint lacks the tensor {self.stored.rename(_EMBEDDING)}")
        if not (tied and self._has(_HEAD) and self._has(_EMBEDDING)):
            return tied
        head, table = (self.stored.tensors[self.stored.rename(x)] for x in (_HEAD, _EMBEDDING))
        self.taken.add(head.name)
        return np.array_equal(head, table)

    def require_all_taken(self, is_spare: Callable[[str], bool]) -> None:
        left = (x for x in self.stored.tensors.keys() - self.taken if not _OTHER_SENSES.match(x))
        for name in sorted(x for x in left if not (x.endswith(_DERIVED) or is_spare(x))):
            source = "its header" if self.stored.is_gguf else "config.json"
            raise ModelError(
                f"the checkpoint has the tensor {name}, for which {source} has no place"
            )
        self.require_adapters_used()

    def require_adapters_used(self, for_pictures: bool = False) -> None:
        left = self.stored.adapters.keys() - self._adapted
        for key in sorted(x for x in left if bool(_OTHER_SENSES.match(x)) == for_pictures):
            raise ModelError(f"the adapter changes {key}, which isn't a linear layer of this model")
