"""Logit processors: the biases, penalties and bans that depend on the text so far."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snell.llm.decoding.settings import OFF, Sampling, Tokens

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Bounds:
    """Where an answer starts, and what ends it."""

    start: int = 0  # the prompt's length
    limit: int | None = None  # the length that the whole text may reach
    ends: frozenset[int] = frozenset()


@dataclass
class Step:
    """What a processor reads, and the `scores` that it changes."""

    settings: Sampling
    bounds: Bounds
    seen: Tokens
    logits: Floats  # as they came
    scores: Floats

    @cached_property
    def text(self) -> Ids:
        return np.array(self.seen, np.int64)

    @property
    def new_tokens(self) -> int:
        return len(self.seen) - self.bounds.start

    def recent(self, tokens: Ids) -> Ids:
        count = self.settings.penalty_last_n
        return tokens if count < 0 else tokens[max(len(tokens) - count, 0) :]

    def follows(self, tokens: Tokens) -> bool:
        return not tokens or list(self.seen[-len(tokens) :]) == list(tokens)

    def known(self, tokens: Iterable[int]) -> list[int]:
        return [x for x in tokens if x < len(self.scores)]

    def ban(self, tokens: Iterable[int]) -> None:
        self.scores[self.known(tokens)] = -np.inf

    def force(self, tokens: Tokens) -> None:
        """Unless a grammar has ruled them out."""
        if allowed := [x for x in self.known(tokens) if self.logits[x] > -np.inf]:
            self.scores[:] = -np.inf
            self.scores[allowed] = 0

    def divide(self, tokens: Ids, penalty: float) -> None:
        scores = self.scores[tokens]
        self.scores[tokens] = np.where(scores < 0, scores * penalty, scores / penalty)


Processor = Callable[[Step, Any], None]
_PROCESSORS: dict[str, Processor] = {}  # by their settings, in the order of transformers


def active(settings: Sampling) -> list[str]:
    return [x for x in _PROCESSORS if getattr(settings, x) != getattr(OFF, x)]


def processed(logits: Floats, seen: Tokens, settings: Sampling, bounds: Bounds) -> Floats:
    """If the bans would leave no token, as they can under a grammar, they give way."""
    if not (names := active(settings)):
        return logits
    step = Step(settings, bounds, seen, logits, logits.copy())
    for name in names:
        _PROCESSORS[name](step, getattr(settings, name))
    return step.scores if step.scores.max() > -np.inf else logits


def _processor(setting: str) -> Callable[[Processor], Processor]:
    return lambda function: _PROCESSORS.setdefault(setting, function)


@_processor("sequence_bias")
def _bias(step: Step, biases: Sequence[tuple[Tokens, float]]) -> None:
    for word, bias in dict(biases).items():
        if step.follows(word[:-1]):
            step.scores[step.known(word[-1:])] += bias


@_processor("encoder_repetition_penalty")
def _favour_the_prompt(step: Step, penalty: float) -> None:
    step.divide(step.text[: step.bounds.start], 1 / penalty)


@_processor("repetition_penalty")
def _repetition(step: Step, penalty: float) -> None:
    step.divide(step.recent(step.text), penalty)


@_processor("frequency_penalty")
def _frequency(step: Step, penalty: float) -> None:
    tokens, counts = np.unique(step.recent(step.text[step.bounds.start :]), return_counts=True)
    step.scores[tokens] -= counts * penalty


@_processor("presence_penalty")
def _presence(step: Step, penalty: float) -> None:
    step.scores[np.unique(step.recent(step.text[step.bounds.start :]))] -= penalty


def _ban_ngrams(step: Step, known: Ids, size: int) -> None:
    """The next token may not complete a run of `size` tokens that `known` has."""
    if len(known) >= size:
        runs = np.lib.stride_tricks.sliding_window_view(known, size)
        begun = step.text[len(step.text) - size + 1 :]
        step.ban(runs[(runs[:, :-1] == begun).all(-1), -1])


@_processor("no_repeat_ngram_size")
def _repeated_ngrams(step: Step, size: int) -> None:
    _ban_ngrams(step, step.text, size)


@_processor("encoder_no_repeat_ngram_size")
def _prompt_ngrams(step: Step, size: int) -> None:
    _ban_ngrams(step, step.text[: step.bounds.start], size)


@_processor("bad_words_ids")
def _bad_words(step: Step, words: Sequence[Tokens]) -> None:
    """An end token alone is never one."""
    banned = (x for x in words if len(x) > 1 or x[0] not in step.bounds.ends)
    step.ban(x[-1] for x in banned if step.follows(x[:-1]))


@_processor("min_length")
def _min_length(step: Step, length: int) -> None:
    if len(step.seen) < length:
        step.ban(step.bounds.ends)


@_processor("min_new_tokens")
def _min_new_tokens(step: Step, count: int) -> None:
    if step.new_tokens < count:
        step.ban(step.bounds.ends)


@_processor("forced_bos_token_id")
def _forced_second(step: Step, tokens: Tokens) -> None:
    if len(step.seen) == 1:
        step.force(tokens)


@_processor("forced_eos_token_id")
def _forced_last(step: Step, tokens: Tokens) -> None:
    if len(step.seen) + 1 == step.bounds.limit:
        step.force(tokens)


@_processor("exponential_decay_length_penalty")
def _length_decay(step: Step, decay: tuple[int, float]) -> None:
    start, factor = decay
    if step.new_tokens <= start:
        return
    ends = [x for x in step.known(step.bounds.ends) if step.scores[x] > -np.inf]
    with np.errstate(over="ignore"):
        growth = min(np.float64(factor) ** (step.new_tokens - start), 1e20)  # to stay finite
    step.scores[ends] += np.abs(step.scores[ends]) * (growth - 1)


@_processor("suppress_tokens")
def _suppress(step: Step, tokens: Tokens) -> None:
    step.ban(tokens)


@_processor("begin_suppress_tokens")
def _suppress_first(step: Step, tokens: Tokens) -> None:
    forced = 1 if step.bounds.start == 1 and step.settings.forced_bos_token_id else 0
    if step.new_tokens == forced:
        step.ban(tokens)
