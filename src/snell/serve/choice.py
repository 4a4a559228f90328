"""One answer to a request: how its tokens are picked, and what the client is sent for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from snell.llm.generation import Answer
from snell.llm.sampling import Sampler, Sampling
from snell.serve.grammars import Grammar
from snell.serve.replies import RefusedError
from snell.serve.tools import Call, CallReader

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Steering:
    """What the API can ask for besides a model's own sampling."""

    bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0
    presence_penalty: float = 0
    top_logprobs: int | None = None  # None asks for no logprobs at all


@dataclass(frozen=True)
class Logprobs:
    """By the model alone, before any bias, mask or temperature."""

    token: int
    own: float
    best: list[tuple[int, float]]


class SteeredSampler(Sampler):
    def __init__(self, settings: Sampling, seed: int | None, steering: Steering) -> None:
        super().__init__(settings, seed)
        self.steering, self.picked = steering, list[int]()
        self.grammar: Grammar | None = None
        self.logprobs: Logprobs | None = None  # of the last token

    @property
    def needs_logits(self) -> bool:
        return super().needs_logits or self.grammar is not None or self.steering != Steering()

    def pick(self, logits: Floats, seen: Sequence[int], draw: Floats) -> int:
        steering, steered = self.steering, logits.copy()
        steered[list(steering.bias)] += np.array(list(steering.bias.values()), np.float32)
        if self.picked and (steering.frequency_penalty or steering.presence_penalty):
            tokens, counts = np.unique(self.picked, return_counts=True)
            steered[tokens] -= counts * steering.frequency_penalty + steering.presence_penalty
        if self.grammar:
            steered[~self.grammar.allowed(len(logits))] = -np.inf
            if steered.max() == -np.inf:
                raise RefusedError(400, "the schema allows none of the model's tokens here")
        self.picked.append(token := super().pick(steered, seen, draw))
        if self.grammar:
            self.grammar.take(token)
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
    call: Call | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class Choice:
    def __init__(
        self, index: int, answer: Answer, sampler: SteeredSampler, reader: CallReader | None
    ) -> None:
        self.index, self.answer, self.sampler, self.reader = index, answer, sampler, reader
        self.finish_reason = answer.finish_reason and "length"

    def take(self, token: int) -> Delta:
        answer, sampler, reader, call = self.answer, self.sampler, self.reader, None
        text = answer.take(token, may_stop=not (reader and reader.is_open))
        if reader:
            text, call, sampler.grammar = reader.take(token, text, sampler.grammar)
        if (sampler.grammar and sampler.grammar.is_complete) or (reader and reader.is_done):
            text += answer.end("stop")
        if answer.finish_reason:
            text += reader.rest() if reader else ""
            stopped = "tool_calls" if reader and reader.calls else "stop"
            self.finish_reason = stopped if answer.finish_reason == "stop" else "length"
        logprobs = None if token in answer.stop_tokens else sampler.logprobs
        return Delta(self.index, text, call, logprobs, self.finish_reason)
