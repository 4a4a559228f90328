"""One answer, token by token."""

import time
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING

from snell import ArgumentError
from snell.llm.decoding.processors import Bounds
from snell.llm.decoding.settings import Sampling
from snell.llm.engine import Engine, Text
from snell.llm.text.decoder import Decoder
from snell.llm.text.stops import Stops
from snell.llm.thoughts import Parts, ThoughtReader

if TYPE_CHECKING:
    from snell.llm.constraints.grammars import Grammar


def own_max_tokens(settings: Sampling, prompt_tokens: int) -> int | None:
    """The limit that a model sets on its answer, if it does."""
    if settings.max_new_tokens is not None or settings.max_length is None:
        return settings.max_new_tokens
    if prompt_tokens >= settings.max_length:
        raise ArgumentError(
            f"the prompt has {prompt_tokens} tokens, and the model sets a max_length of "
            f"{settings.max_length}; give max_tokens (--max-tokens) to go past it"
        )
    return settings.max_length - prompt_tokens


class Answer:
    """Turns the tokens that the engine appends to a text into words, and knows when to end.

    Where `max_tokens` or `stop` is None, that of the sampler's settings holds.
    """

    def __init__(
        self,
        text: Text,
        decoder: Decoder,
        stop_tokens: frozenset[int],
        max_tokens: int | None,
        context: int,
        stop: Sequence[str] | None = None,
    ) -> None:
        settings, start = text.sampler.settings, len(text.tokens)
        self.prompt_token_ids = list(text.tokens)
        self.token_ids: list[int] = []  # with the stop token, if one came
        self.text = ""
        self.source, self.stop_tokens = text, stop_tokens
        self._decoder, self._stops = decoder, Stops(settings.stop if stop is None else stop)
        self._max_tokens = own_max_tokens(settings, start) if max_tokens is None else max_tokens
        self._room = context - start
        self._max_time, self._started = settings.max_time, time.monotonic()
        self.finish_reason = self._limit_reached()  # or "stop"
        limit = context if self._max_tokens is None else min(start + self._max_tokens, context)
        text.sampler.bounds = Bounds(start, limit, stop_tokens)

    def take(self, token: int) -> str:
        """The words that are now certain."""
        self.token_ids.append(token)
        is_end = token in self.stop_tokens
        piece = self._decoder.flush() if is_end else self._decoder.step(token)
        piece = self._stops.step(piece, self._decoder.silent(token))
        self.text += piece
        reason = "stop" if is_end or self._stops.met else self._limit_reached()
        return piece + self.end(reason) if reason else piece

    def end(self, reason: str) -> str:
        """The words that were held back."""
        rest = self._stops.step(self._decoder.flush()) + self._stops.flush()
        self.finish_reason = "stop" if self._stops.met else reason
        self.text += rest
        return rest

    def _limit_reached(self) -> str | None:
        count = len(self.token_ids)
        if count == self._max_tokens:
            return "max_tokens"
        if count >= self._room:
            return "context"
        if count and self._max_time is not None:
            return "max_time" if time.monotonic() - self._started > self._max_time else None
        return None


class Reply:
    """An answer, parted into its words and the thought that a reasoning model starts with.

    It ends once the `grammar` that its sampler follows allows nothing more.
    """

    def __init__(
        self, answer: Answer, reader: ThoughtReader | None, grammar: "Grammar | None"
    ) -> None:
        self.answer, self._reader, self._grammar = answer, reader, grammar
        self.words = self.thought = ""

    def take(self, token: int) -> str:
        """The words that are now certain."""
        piece, reader = self.answer.take(token), self._reader
        if self._grammar and self._grammar.is_complete:
            piece += self.answer.end("stop")
        parts = [reader.take(piece) if reader else Parts(words=piece)]
        if reader and self.answer.finish_reason:
            parts.append(reader.flush())
        words = "".join(x.words for x in parts)
        self.words += words
        self.thought += "".join(x.thought for x in parts)
        return words


class Generation(Iterator[str]):
    """Yields the text of each new token, which is empty while the model thinks."""

    def __init__(self, engine: Engine, reply: Reply) -> None:
        self._reply, self._answer, self._pieces = reply, reply.answer, _pieces(engine, reply)

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._answer.prompt_token_ids

    @property
    def token_ids(self) -> list[int]:
        """With those of a thought, and the stop token if one came."""
        return self._answer.token_ids

    @property
    def text(self) -> str:
        return self._reply.words

    @property
    def reasoning_content(self) -> str:
        """What the model has thought so far, which is no part of the text."""
        return self._reply.thought

    @property
    def finish_reason(self) -> str | None:
        """It becomes "stop", "max_tokens", "context", or "max_time" if the model sets one."""
        return self._answer.finish_reason

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Ends the answer where it is."""
        self._pieces.close()


def _pieces(engine: Engine, reply: Reply) -> Generator[str, None, None]:
    answer, text = reply.answer, reply.answer.source
    try:
        while answer.finish_reason is None:
            token = engine.step([text]).results.get(text)
            if isinstance(token, Exception):
                raise token
            if token is None:
                continue
            if (piece := reply.take(token)) or token not in answer.stop_tokens:
                yield piece
    finally:
        engine.finish(text)
