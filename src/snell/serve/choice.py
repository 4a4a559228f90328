"""One answer to a request: how its tokens are picked, and what the client is sent for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from snell.llm.constraints.sampler import ConstrainedSampler
from snell.llm.decoding.settings import Sampling
from snell.llm.generation import Answer
from snell.llm.text.decoder import Decoder
from snell.serve.calls.reader import Call
from snell.serve.reading import Reader
from snell.serve.replies import RefusedError

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Steering:
    """What the API can ask for besides a model's own sampling."""

    bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None asks for no logprobs at all


@dataclass(frozen=True)
class Logprobs:
    """By the model alone, before any bias, mask or temperature."""

    token: int
    own: float
    best: list[tuple[int, float]]


class SteeredSampler(ConstrainedSampler):
    def __init__(self, settings: Sampling, seed: int | None, steering: Steering) -> None:
        super().__init__(settings, seed)
        self.steering = steering
        self.logprobs: Logprobs | None = None  # of the last token

    @property
    def needs_logits(self) -> bool:
        return super().needs_logits or self.steering != Steering()

    def pick(self, logits: Floats, seen: Sequence[int], draw: Floats) -> int:
        steering, steered = self.steering, logits.copy()
        steered[list(steering.bias)] += np.array(list(steering.bias.values()), np.float32)
        if steered.max() == -np.inf:
            raise RefusedError(400, "logit_bias allows none of the model's tokens")
        token = super().pick(steered, seen, draw)
        if steering.top_logprobs is not None:
            self.logprobs = _logprobs(logits, token, min(steering.top_logprobs, len(logits)))
        return token


def _logprobs(logits: Floats, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    scores = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999)  # JSON has no infinity
    best = np.sort(np.argpartition(scores, -count)[-count:]).tolist() if count else []
    ranked = sorted(((x, float(scores[x])) for x in best), key=lambda x: -x[1])
    return Logprobs(token, float(scores[token]), ranked)


@dataclass(frozen=True)
class Delta:
    index: int
    text: str = ""
    thought: str = ""
    calls: tuple[Call, ...] = ()
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class Choice:
    """Its `answer` has no stop strings: the reader applies them."""

    def __init__(
        self, index: int, answer: Answer, sampler: SteeredSampler, decoder: Decoder, reader: Reader
    ) -> None:
        self.index, self.answer, self.sampler = index, answer, sampler
        self.decoder, self.reader = decoder, reader
        self.finish_reason = answer.finish_reason and "length"
        self.thought_tokens = 0

    def take(self, token: int) -> Delta:
        answer, sampler, reader = self.answer, self.sampler, self.reader
        was_thinking, silent = reader.is_thinking, self.decoder.silent(token)
        piece = answer.take(token)
        (thought, text, calls), sampler.grammar = reader.take(piece, silent, sampler.grammar)
        self.thought_tokens += was_thinking or reader.is_thinking
        if reader.is_done or (sampler.grammar and sampler.grammar.is_complete):
            answer.end("stop")
        if answer.finish_reason:
            rest = reader.flush()
            thought, text = thought + rest.thought, text + rest.words
            self.finish_reason = self._finish_reason()
        logprobs = None if token in answer.stop_tokens else sampler.logprobs
        return Delta(self.index, text, thought, calls, logprobs, self.finish_reason)

    def _finish_reason(self) -> str:
        if self.answer.finish_reason != "stop" and not self.reader.is_done:
            return "length"
        return "tool_calls" if self.reader.calls and self.reader.calls.calls else "stop"
