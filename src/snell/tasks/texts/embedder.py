"""Turns texts into vectors."""

import os
from collections.abc import Iterable, Mapping
from typing import Unpack

from snell import ArgumentError
from snell.tasks.building import Options
from snell.tasks.jobs import Job
from snell.tasks.texts.encoder import Encoder, listed
from snell.tasks.texts.heads import normalised
from snell.tasks.texts.tokens import report_cuts
from snell.tasks.traced import Floats


class Embedder:
    """`model` and the options are those of `snell embed`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_tokens: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._encoder = encoder = Encoder(Job.EMBED, model, max_tokens, options)
        self.max_tokens = encoder.longest
        self.dimensions = min(encoder.modules.dimensions or encoder.features, encoder.features)
        self.prompts: Mapping[str, str] = encoder.modules.prompts

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool = False,
        truncate: bool = True,
    ) -> Floats:
        """A row for each text, or one vector for a string."""
        self._require_dimensions(dimensions)
        given = [texts] if isinstance(texts, str) else listed(texts)
        tokens = self._encoder.reader.texts(given, self._encoder.prompt(prompt, prompt_name))
        report_cuts(tokens, self.max_tokens, truncate)
        vectors = self._shortened(self._encoder(tokens), dimensions, normalize)
        return vectors[0] if isinstance(texts, str) else vectors

    def _require_dimensions(self, dimensions: int | None) -> None:
        most = self._encoder.features
        if dimensions is not None and not (isinstance(dimensions, int) and 1 <= dimensions <= most):
            raise ArgumentError(f"dimensions must be from 1 to {most}, not {dimensions!r}")

    def _shortened(self, vectors: Floats, dimensions: int | None, normalize: bool) -> Floats:
        """Unit vectors stay so if the caller asks for fewer dimensions."""
        were_unit = self._encoder.modules.layers[-1:] == (normalised,)
        vectors = vectors[:, : dimensions or self.dimensions].copy()
        return normalised(vectors) if normalize or (dimensions and were_unit) else vectors
