"""One answer, token by token, and the KV cache that it goes through."""

from collections.abc import Generator, Iterator, Sequence

from snell import Program
from snell.llm import graphs
from snell.llm.sampling import Sampler, drawn
from snell.llm.tokenizer import Decoder


class Cache:
    """A program's KV cache, and the tokens that it is known to hold.

    The keys of a text that is longer than `short` turn at other frequencies than a shorter one's.
    """

    def __init__(self, program: Program, context: int, short: int | None) -> None:
        self.program, self.context, self.short = program, context, short or context
        self.tokens: list[int] = []
        self.is_long = False

    def keep_start_of(self, text: Sequence[int]) -> None:
        """Its last token has to run in any case, for the logits."""
        pairs = enumerate(zip(self.tokens, text[:-1], strict=False))
        del self.tokens[next((n for n, (a, b) in pairs if a != b), len(text) - 1) :]

    def next_token(self, text: Sequence[int], sampler: Sampler) -> int:
        """`text` starts with the tokens that the cache holds."""
        if self.is_long != (len(text) > self.short):
            self.tokens, self.is_long = [], not self.is_long
        new, draw = text[len(self.tokens) :], sampler.draw()
        token = drawn(graphs.feed(self.program, new, len(self.tokens), draw))
        self.tokens += new
        if sampler.needs_logits:
            return sampler.pick(graphs.last_logits(self.program), text, draw)
        return token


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


class Generation(Iterator[str]):
    """Yields the text of each new token."""

    def __init__(
        self,
        cache: Cache,
        prompt: list[int],
        sampler: Sampler,
        decoder: Decoder,
        stop_tokens: frozenset[int],
        max_tokens: int | None,
    ) -> None:
        self.prompt_token_ids = prompt
        self.token_ids: list[int] = []  # with the stop token, if one came
        self.text = ""
        self.finish_reason: str | None = None  # "stop", "max_tokens" or "context"
        self._pieces = self._run(cache, sampler, decoder, stop_tokens, max_tokens)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Ends the answer where it is."""
        self._pieces.close()

    def _run(
        self,
        cache: Cache,
        sampler: Sampler,
        decoder: Decoder,
        stop_tokens: frozenset[int],
        max_tokens: int | None,
    ) -> Generator[str, None, None]:
        text, stops = list(self.prompt_token_ids), _Stops(sampler.settings.stop)
        cache.keep_start_of(text)
        while self.finish_reason is None:
            if stops.met:
                self.finish_reason = "stop"
            elif len(self.token_ids) == max_tokens:
                self.finish_reason = "max_tokens"
            elif len(text) > cache.context:
                self.finish_reason = "context"
            else:
                text.append(token := cache.next_token(text, sampler))
                self.token_ids.append(token)
                if token in stop_tokens:
                    self.finish_reason = "stop"
                else:
                    self.text += (piece := stops.step(decoder.step(token)))
                    yield piece
        if rest := stops.step(decoder.flush()) + stops.held:
            self.text += rest
            yield rest
