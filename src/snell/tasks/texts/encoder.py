"""What an embedder and a reranker share: a compiled transformer, and the modules that follow it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from snell import ArgumentError, ModelError
from snell.backends import registry
from snell.models.stored import Checkpoint
from snell.runtime import cancellation
from snell.tasks import jobs
from snell.tasks.building import Compiled, Options
from snell.tasks.jobs import Job
from snell.tasks.texts import modules
from snell.tasks.texts.batches import batches
from snell.tasks.texts.tokens import Reader, Tokens
from snell.tasks.traced import IDS, MAIN, MASK, TYPES, Floats, TracedEncoder

# For each text of the device's usual batch. On a CPU, a batch's activations then stay in the cache.
BATCH_TOKENS = 64


class Encoder:
    def __init__(
        self, job: Job, model: str | os.PathLike[str], max_tokens: int | None, options: Options
    ) -> None:
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens >= 4):
            raise ArgumentError(f"a text's tokens can be limited to 4 or more, not {max_tokens!r}")
        self.modules = own = modules.read(jobs.files_for(job, model), job)
        reading = replace(own.reading, longest=max_tokens or own.reading.longest)

        def trace(stored: Checkpoint) -> TracedEncoder:
            from snell.tasks.tracing.encoders import trace_encoder

            return trace_encoder(
                own.config, stored, own.files.folder, reading, own.tokenizer_options
            )

        details = reading, own.tokenizer_options
        self._compiled = Compiled(own.files, own.config, trace, details, options)
        traced = self._compiled.traced
        self.longest, self._padding = traced.longest, traced.padding
        if max_tokens and max_tokens > self.longest:
            raise ArgumentError(f"{model} reads up to {self.longest} tokens, not {max_tokens}")
        self.reader = Reader(own, traced)
        self.batch_tokens = BATCH_TOKENS * registry.backend(self._compiled.device).usual_batch
        self._pooled = traced.features * (len(own.pooling.modes) if own.pooling else 1)
        try:
            self.features = self._finished(np.ones((1, self._pooled), np.float32)).shape[-1]
        except ValueError as error:
            raise ModelError(f"the sizes of the modules of {model} don't fit: {error}") from None

    def __call__(self, texts: Sequence[Tokens]) -> Floats:
        """A row for each."""
        pooling, pooled = self.modules.pooling, np.empty((len(texts), self._pooled), np.float32)
        for places in self.batches(texts):
            cancellation.check()
            results = self._run([texts[n] for n in places])
            for n, result in zip(places, results, strict=True):
                text = texts[n]
                pooled[n] = pooling(result[: len(text.ids)], text.prompt) if pooling else result
        return self._finished(pooled)

    def batches(self, texts: Sequence[Tokens]) -> Iterator[list[int]]:
        return batches([len(x.ids) for x in texts], self.batch_tokens, self._padding is not None)

    def prompt(self, text: str | None, name: str | None) -> str:
        """The one that is given, or named, or else the model's default."""
        prompts: Mapping[str, str] = self.modules.prompts
        if text is not None and name is not None:
            raise ArgumentError("give a prompt or the name of one, not both")
        if text is not None:
            return text
        if name is not None and name not in prompts:
            known = f"only {', '.join(prompts)}" if prompts else "and its files have none"
            raise ArgumentError(f"the model has no prompt named {name!r:.80}, {known}")
        name = self.modules.default_prompt if name is None else name
        return "" if name is None else prompts[name]

    def _run(self, texts: Sequence[Tokens]) -> Floats:
        shape = len(texts), max(len(x.ids) for x in texts)
        ids = np.full(shape, self._padding or 0, np.int64)
        types, mask = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for row, text in enumerate(texts):
            own = row, slice(len(text.ids))
            ids[own], types[own], mask[own] = text.ids, text.types, 1
        return self._compiled(MAIN, **{IDS: ids, TYPES: types, MASK: mask})

    def _finished(self, rows: Floats) -> Floats:
        for layer in self.modules.layers:
            rows = layer(rows)
        return rows


def listed(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise ArgumentError(f"the texts must be a list of strings, not {type(texts).__name__}")
    return list(texts)
