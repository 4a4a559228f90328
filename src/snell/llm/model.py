"""A loaded language model."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Unpack

import numpy as np

from snell import ArgumentError, Program
from snell.llm import asking, perplexity
from snell.llm.asking import Options
from snell.llm.chat import Chat
from snell.llm.engine import Engine
from snell.llm.generation import Generation
from snell.llm.graphs import CHUNK, MAIN, SCORE, page_tables, spanning, text_entry
from snell.llm.sources import exported
from snell.llm.sources.source import Source

if TYPE_CHECKING:
    from snell.explain import Report

PHASES = ("prefill", "decode")


def phase_tokens(
    context: int, prompt_tokens: int | None, depth: int, phase: str | None
) -> dict[str, int]:
    """The tokens in one call of each phase to explain."""
    if phase not in (None, *PHASES):
        raise ArgumentError(f"the phase is {' or '.join(PHASES)}, not {phase!r}")
    if not isinstance(depth, int) or not 0 <= depth < context:
        raise ArgumentError(f"the depth must be from 0 to {context - 1}, not {depth!r}")
    most = min(CHUNK, context - depth)
    count = most if prompt_tokens is None else prompt_tokens
    if not isinstance(count, int) or not 1 <= count <= most:
        why = "a longer prompt takes several calls: set the depth to see a later one"
        why = why if most == CHUNK else f"the context holds {context}"
        raise ArgumentError(f"prompt tokens must be from 1 to {most}, not {count!r}; {why}")
    return {name: n for name, n in zip(PHASES, (count, 1), strict=True) if phase in (None, name)}


@dataclass(frozen=True)
class LanguageModel:
    context: int
    vocabulary: int
    _engine: Engine
    _source: Source
    _threads: int | None

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        system: str | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Iterate over the result to get the answer piece by piece. `raw` skips the chat template.

        Several answers may be under way at once. They share the KV cache, and if it can't hold
        them all, those that are waiting are read again when they go on.
        """
        reply = asking.reply_to_prompt(self._source, prompt, raw, system, options)
        return Generation(self._engine, reply)

    def chat(self, system: str | None = None) -> Chat:
        return Chat(self._source, self._engine, system)

    def perplexity(self, text: str) -> float:
        """Over consecutive windows of 512 tokens. Each token but a window's first is scored."""
        windows = perplexity.windows(self._source, text)
        *_, last = perplexity.scores(self._scorer.clone(), windows)
        return last.perplexity

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one `.snell` file, which `load` takes: the program, weights and tokenizer."""
        exported.write(self._source.shared(), path, 0, self._threads)

    def explain(
        self, *, prompt_tokens: int | None = None, depth: int = 0, phase: str | None = None
    ) -> "Report":
        """The kernels of one call of prefill and one of decoding, each after `depth` tokens."""
        from snell.explain import Case  # generating shouldn't wait to import it

        cases, program = [], self._engine.program
        for name, count in phase_tokens(self.context, prompt_tokens, depth, phase).items():
            positions = np.arange(depth, depth + count, dtype=np.int32)
            summary = f"{count} token{'s' * (count != 1)} at depth {depth}"
            given: dict[str, object] = {"positions": positions, **page_tables(program, MAIN)}
            given |= spanning(program, MAIN, depth + count)
            cases.append(Case(name, text_entry(program, count), given, summary))
        return program._explain(cases, "language model")

    @cached_property
    def _scorer(self) -> Program:
        return self._source.program([SCORE], 0, self._threads)
