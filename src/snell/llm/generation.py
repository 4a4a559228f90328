"""One answer, token by token."""

from collections.abc import Generator, Iterator, Sequence

from snell.llm.decoder import Decoder
from snell.llm.engine import Engine, Text


class _Stops:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self.held, self.met = strings, "", False

    def step(self, piece: str) -> str:
        text = "" if self.met else self.held + piece
        if found := [at for x in self.strings if (at := text.find(x)) >= 0]:
            self.held, self.met = "", True
            return text[: min(found)]
        starts = (n for n in range(len(text)) if any(x.startswith(text[n:]) for x in self.strings))
        cut = next(starts, len(text))
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


class Answer:
    """Turns the tokens that the engine appends to a text into words, and knows when to end."""

    def __init__(
        self,
        text: Text,
        decoder: Decoder,
        stop_tokens: frozenset[int],
        max_tokens: int | None,
        context: int,
    ) -> None:
        self.prompt_token_ids = list(text.tokens)
        self.token_ids: list[int] = []  # with the stop token, if one came
        self.text = ""
        # "stop", "max_tokens" or "context"
        self.finish_reason: str | None = "max_tokens" if max_tokens == 0 else None
        self.source, self._decoder, self._stops = text, decoder, _Stops(text.sampler.settings.stop)
        self.stop_tokens, self._max_tokens, self._context = stop_tokens, max_tokens, context

    def take(self, token: int, may_stop: bool = True) -> str:
        """The words that are now certain. Unless it `may_stop`, no stop string counts in them."""
        self.token_ids.append(token)
        is_end = token in self.stop_tokens
        piece = "" if is_end else self._decoder.step(token)
        self.text += (piece := self._stops.step(piece) if may_stop else self._stops.flush() + piece)
        if is_end or self._stops.met:
            return piece + self.end("stop")
        if len(self.token_ids) == self._max_tokens:
            return piece + self.end("max_tokens")
        is_full = len(self.prompt_token_ids) + len(self.token_ids) > self._context
        return piece + self.end("context") if is_full else piece

    def end(self, reason: str) -> str:
        """The words that were held back."""
        self.finish_reason = reason
        self.text += (rest := self._stops.step(self._decoder.flush()) + self._stops.flush())
        return rest


class Generation(Iterator[str]):
    """Yields the text of each new token."""

    def __init__(self, engine: Engine, answer: Answer) -> None:
        self._answer, self._pieces = answer, _pieces(engine, answer)

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._answer.prompt_token_ids

    @property
    def token_ids(self) -> list[int]:
        """With the stop token, if one came."""
        return self._answer.token_ids

    @property
    def text(self) -> str:
        return self._answer.text

    @property
    def finish_reason(self) -> str | None:
        """It becomes "stop", "max_tokens" or "context"."""
        return self._answer.finish_reason

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Ends the answer where it is."""
        self._pieces.close()


def _pieces(engine: Engine, answer: Answer) -> Generator[str, None, None]:
    text = answer.source
    try:
        while answer.finish_reason is None:
            token = engine.step([text]).results.get(text)
            if isinstance(token, Exception):
                raise token
            if token is None:
                continue
            if (piece := answer.take(token)) or token not in answer.stop_tokens:
                yield piece
    finally:
        engine.finish(text)
