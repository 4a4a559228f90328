"""Scores how well texts answer a query, with a cross-encoder."""

import os
from collections.abc import Iterable, Mapping
from typing import Unpack

from snell import ModelError
from snell.tasks.building import Options
from snell.tasks.jobs import Job
from snell.tasks.texts.encoder import Encoder, listed
from snell.tasks.texts.tokens import report_cuts
from snell.tasks.traced import Floats


class Reranker:
    """`model` and the options are those of `snell rerank`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        max_tokens: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._encoder = encoder = Encoder(Job.RERANK, model, max_tokens, options)
        if encoder.features != 1:
            raise ModelError(
                f"{model} is a classifier with {encoder.features} labels, "
                "and a reranker gives one score"
            )
        self.max_tokens = encoder.longest
        self.prompts: Mapping[str, str] = encoder.modules.prompts

    def score(
        self,
        query: str,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
    ) -> Floats:
        """The logit of each text, in the order given. A higher one is a better answer."""
        encoder = self._encoder
        tokens = encoder.reader.pairs(query, listed(texts), encoder.prompt(prompt, prompt_name))
        report_cuts(tokens, self.max_tokens, truncate)
        return encoder(tokens)[:, 0]
