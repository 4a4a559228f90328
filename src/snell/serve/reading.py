"""Parts the text of an answer into its thought, its words and its calls, up to a stop string.

Stop strings are sought last, since none counts in a call. A call inside a thought isn't one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from snell.llm.constraints.grammars import Grammar
from snell.llm.text.stops import Stops
from snell.llm.thoughts import Parts, Place, ThoughtReader
from snell.serve.calls.reader import Call, CallReader


class Said(NamedTuple):
    thought: str
    words: str
    calls: tuple[Call, ...] = ()


class Reader:
    def __init__(
        self, stop: Sequence[str], thoughts: ThoughtReader | None, calls: CallReader | None
    ) -> None:
        self.thoughts, self.calls = thoughts, calls
        self._thought_stops, self._stops = Stops(stop), Stops(stop)
        self._space = ""  # after the words so far. It is dropped if a call follows

    @property
    def is_thinking(self) -> bool:
        return self.thoughts is not None and self.thoughts.place is Place.INSIDE

    @property
    def is_done(self) -> bool:
        is_stopped = self._thought_stops.met or self._stops.met
        return is_stopped or bool(self.calls and self.calls.is_done)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if any did."""
        return self._thought_stops.which or self._stops.which

    def take(self, piece: str, silent: str, grammar: Grammar | None) -> tuple[Said, Grammar | None]:
        """What is now certain, and the next token's grammar. `silent` is as for `Stops`."""
        was_thinking = self.is_thinking
        is_calling = self.calls is not None and self.calls.is_open
        parts = (
            self.thoughts.take(piece) if self.thoughts and not is_calling else Parts(words=piece)
        )
        thought = self._thought_stops.step(parts.thought, silent if self.is_thinking else "")
        if self.thoughts and not self.is_thinking and (was_thinking or parts.thought):
            thought += self._thought_stops.step("", self.thoughts.tags.closing)
            thought += self._thought_stops.flush()
        if self.is_thinking or self._thought_stops.met:
            return Said(thought, ""), grammar
        words, calls, grammar = self._read_words(parts.words, silent, grammar)
        return Said(thought, words, tuple(calls)), grammar

    def flush(self) -> Said:
        """What was held back, at the end."""
        thought, words = self.thoughts.flush() if self.thoughts else Parts()
        thought = self._thought_stops.step(thought) + self._thought_stops.flush()
        if self._thought_stops.met:
            return Said(thought, "")
        if self.calls and self.calls.is_open and not self._stops.met:
            return Said(thought, self._space + self.calls.release())
        words = self.calls.release() + words if self.calls else words
        return Said(thought, self._space + self._stops.step(words) + self._stops.flush())

    def _read_words(
        self, piece: str, silent: str, grammar: Grammar | None
    ) -> tuple[str, list[Call], Grammar | None]:
        if self.calls is None:
            return self._stops.step(piece, silent), [], grammar
        words, calls, grammar = self.calls.take(piece, grammar)
        if self.calls.is_open or calls:
            words = self._stops.step(words) + self._stops.flush()
        else:
            words += self.calls.release() if silent else ""
            words = self._stops.step(words, silent)
        text = self._space + words
        words = text.rstrip()
        self._space = "" if calls and not self._stops.met else text[len(words) :]
        return words, [] if self._stops.met else calls, grammar
