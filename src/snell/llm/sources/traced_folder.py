"""A checkpoint whose architecture has no family, and is traced from transformers' own class."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snell import CheckError, ModelError, OutOfRangeError, Program, ResourceError
from snell.llm import graphs
from snell.llm.sources.folder import Folder
from snell.models import adapters, checkpoint
from snell.models.files import Files
from snell.models.stored import Checkpoint
from snell.models.traced import recalling
from snell.models.traced.decoder import TracedDecoder

CHECKED_SPAN = 4096  # far past the tokens, for a model that takes its last key for the token's
TOLERANCE = 5e-3  # of the spread of the logits. Rounding comes to a hundredth of that


def traced(files: Files, raw: Mapping[str, Any], why: str) -> TracedDecoder:
    """What can be refused is refused before the weights are fetched."""

    def is_causal() -> bool:
        recalling.require_extra(f"{why}, so snell traces the model")
        from snell.models.tracing.decoders import class_of

        return bool(class_of(raw))

    def trace() -> TracedDecoder:
        is_causal()
        from snell.models.tracing.decoders import trace_decoder

        return trace_decoder(raw, stored, key)

    recalling.recalled(recalling.trace_key(None, raw), is_causal)
    stored = checkpoint.read(files)
    key = recalling.trace_key(stored, raw)
    return recalling.recalled(key, trace)


class TracedFolder(Folder):
    """Its first program is held to the logits that transformers gave when it was traced."""

    model: TracedDecoder

    def program(self, entries: Sequence[str], budget: float | None, threads: int | None) -> Program:
        key = recalling.trace_key(None, "agrees", self.model.key)
        recalling.recalled(key, lambda: self._agrees(threads))
        return super().program(entries, budget, threads)

    def checkpoint(self) -> Checkpoint:
        plain = checkpoint.read(self.files)
        if self.adapter is None:
            return plain
        stored = adapters.from_peft(plain, self.adapter)
        for name in (x for x in stored.tensors if stored.tensors[x] != plain.tensors.get(x)):
            raise ModelError(
                f"the adapter replaces {name}, and a traced model takes only low-rank changes: "
                "merge it with PEFT's merge_and_unload"
            )
        return stored

    def _agrees(self, threads: int | None) -> bool:
        """With no rounding that the user asked for. A prompt is read, and then single tokens."""
        sample = self.model.sample
        context = max(self.context, len(sample.tokens))
        try:
            exact = TracedFolder(self.files, self.model, "none", context, "f32", self.device)
            program = exact.built(exact.capacity.text_entries, 0, threads, keeps_weights=False)
        except ResourceError:
            message = f"{self.name} wasn't compared with transformers, for lack of memory"
            warnings.warn(message, stacklevel=2)
            return False
        ends = range(max(len(sample.tokens) - 2, 1), len(sample.tokens) + 1)
        for start, end in zip([0, *ends], ends, strict=False):
            try:
                graphs.feed(program, sample.tokens[start:end], start, span=CHECKED_SPAN)
            except (OutOfRangeError, CheckError) as error:
                raise ModelError(f"snell's trace of {self.name} fails: {error}") from None
            self._require_close(graphs.last_logits(program), sample.logits[end - 1])
        return True

    def _require_close(self, ours: Any, theirs: Any) -> None:
        is_live = theirs > np.finfo(np.float32).min / 2  # a model may rule some tokens out
        if np.isnan(theirs).any() or not is_live.any():
            raise ModelError(f"the logits of {self.name} aren't finite: the weights are damaged")
        spread = np.ptp(theirs[is_live])
        error = np.abs(ours[is_live] - theirs[is_live]).max()
        if not error <= TOLERANCE * spread + 1e-6:
            raise ModelError(
                f"snell's trace of {self.raw['model_type']} disagrees with transformers: logits "
                f"that span {spread:.3g} differ by {error:.3g}. Its step for one token, with a "
                "cache of fixed length, isn't what it computes for a whole text"
            )
