"""Ends a stream of text at its first stop string."""

from collections.abc import Sequence
from itertools import compress


class Stops:
    """Passes text on up to the first stop string, holding back what may be the start of one.

    A stop string is sought in the text that is shown, and in that text with its silent tokens
    spelled out. So `<|im_start|>user` is found, and a silent token within one doesn't hide it.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self.met = strings, False
        self.which: str | None = None  # was met
        self._spelled, self._is_shown = "", list[bool]()  # what is held, character by character

    @property
    def held(self) -> str:
        return "".join(compress(self._spelled, self._is_shown))

    def step(self, piece: str, silent: str = "") -> str:
        """`silent` is the spelling of a special token that follows the piece and isn't shown."""
        if not self.strings:
            return piece
        if self.met:
            return ""
        self._spelled += piece + silent
        self._is_shown += [True] * len(piece) + [False] * len(silent)
        spelled, shown = self._spelled, self.held
        places = [*compress(range(len(spelled)), self._is_shown), len(spelled)]
        found = self._whole(spelled) + [(places[n], x) for n, x in self._whole(shown)]
        if not found:
            return self._release(min(self._begun(spelled), places[self._begun(shown)]))
        start, self.which = min(found)
        text, self.met = self._release(start), True
        self.flush()
        return text

    def flush(self) -> str:
        return self._release(len(self._spelled))

    def _whole(self, text: str) -> list[tuple[int, str]]:
        """Each stop string that the text has, after the place where it first starts."""
        return [(text.find(x), x) for x in self.strings if x in text]

    def _begun(self, text: str) -> int:
        """Where an unfinished stop string may start, or else the text's length."""
        starts = range(max(len(text) - max(map(len, self.strings)), 0), len(text))
        begun = (n for n in starts if any(x.startswith(text[n:]) for x in self.strings))
        return next(begun, len(text))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._spelled[:count], self._is_shown))
        self._spelled, self._is_shown = self._spelled[count:], self._is_shown[count:]
        return text
