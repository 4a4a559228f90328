"""A loaded language model, and one run of generation from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snell import ArgumentError, Program
from snell.llm.sampling import Sampler
from snell.llm.tokenizer import Tokenizer

CHUNK = 512  # tokens of a prompt in one call


def require_room(prompt_tokens: int, context: int) -> None:
    if not prompt_tokens:
        raise ArgumentError("the prompt has no tokens")
    if prompt_tokens > context:
        raise ArgumentError(
            f"the prompt has {prompt_tokens} tokens, and the context holds {context}"
        )


@dataclass(frozen=True)
class LanguageModel:
    context: int
    vocabulary: int
    _program: Program
    _tokenizer: Tokenizer
    _stop_tokens: frozenset[int]
    _temperature: float

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> "Generation":
        """Iterate over the result to get the answer piece by piece.

        `raw` skips the chat template. Temperature zero is greedy; the default is the model's.
        """
        if max_tokens is not None and max_tokens < 0:
            raise ArgumentError(f"max_tokens must be zero or more, not {max_tokens}")
        sampler = Sampler(self._temperature if temperature is None else temperature, seed)
        tokens = self._tokenizer.encode(prompt, raw)
        require_room(len(tokens), self.context)
        return Generation(self, tokens, sampler, max_tokens)

    def _new_cache(self) -> Program:
        """The model's own program never runs, so its copies start empty and cost nothing."""
        return self._program.clone()


def feed(program: Program, tokens: Sequence[int], start: int) -> NDArray[np.float32]:
    """Put tokens into a program's KV cache from position `start` on, and give the next logits."""
    for first in range(0, len(tokens), CHUNK):
        chunk = np.array(tokens[first : first + CHUNK], np.int32)
        positions = np.arange(start + first, start + first + len(chunk), dtype=np.int32)
        logits = program(tokens=chunk, positions=positions)["logits"]
    return logits


class Generation(Iterator[str]):
    """Yields the text of each new token. Each has its own KV cache, so several can run at once."""

    def __init__(
        self, model: LanguageModel, prompt: list[int], sampler: Sampler, max_tokens: int | None
    ) -> None:
        self.prompt_token_ids = prompt
        self.token_ids: list[int] = []  # with the stop token, if one came
        self.text = ""
        self.finish_reason: str | None = None  # "stop", "max_tokens" or "context"
        self._pieces = self._run(model, sampler, max_tokens)

    def __next__(self) -> str:
        return next(self._pieces)

    def _run(self, model: LanguageModel, sample: Sampler, max_tokens: int | None) -> Iterator[str]:
        program, decode = model._new_cache(), model._tokenizer.decoder(self.prompt_token_ids)
        pending, position = self.prompt_token_ids, 0
        while self.finish_reason is None:
            if len(self.token_ids) == max_tokens:
                self.finish_reason = "max_tokens"
            elif position + len(pending) > model.context:
                self.finish_reason = "context"
            else:
                token = sample(feed(program, pending, position))
                pending, position = [token], position + len(pending)
                self.token_ids.append(token)
                if token in model._stop_tokens:
                    self.finish_reason = "stop"
                else:
                    self.text += (piece := decode(token))
                    yield piece
