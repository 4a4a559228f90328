"""Strings that remember which of their characters a chat template wrote.

A template sees ordinary strings, so it computes what it would anywhere else. Any string that isn't
`Written` is a caller's, so an operation that isn't followed here can only lose authorship.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, SupportsIndex

_SPACES = {code: code for code in range(0x3001) if chr(code).isspace()}


class Written(str):
    """Text with its outline: the same text, with each character of a caller's blanked out."""

    __slots__ = ("_outline",)
    _outline: str

    def __new__(cls, text: str, outline: str | None = None) -> "Written":
        self = super().__new__(cls, str.__str__(text))
        self._outline = _blanked(text) if outline is None else outline
        return self

    def __str__(self) -> str:
        return self

    def __add__(self, other: str) -> str:
        if not isinstance(other, str) or hasattr(other, "__html__"):  # Markup has its own sum
            return NotImplemented
        return joined((self, other))

    def __radd__(self, other: str) -> str:
        return joined((other, self)) if isinstance(other, str) else NotImplemented

    def __mul__(self, times: SupportsIndex) -> str:
        return Written(str.__mul__(self, times), self._outline * times)

    __rmul__ = __mul__

    def __mod__(self, values: Any) -> str:
        if isinstance(values, tuple):
            return followed(lambda text, *each: str.__mod__(text, each), self, *values)
        return followed(str.__mod__, self, values)

    def __getitem__(self, where: SupportsIndex | slice) -> str:
        return Written(str.__getitem__(self, where), self._outline[where])

    def join(self, parts: Iterable[str]) -> str:
        parts = list(parts)
        return Written(str.join(self, parts), self._outline.join(map(outline, parts)))

    def replace(self, old: str, new: str, count: SupportsIndex = -1) -> str:
        if not old:
            return followed(str.replace, self, old, new, count)
        return written(new).join(self.split(old, count))

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(str.split(self, sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._located(str.rsplit(self, sep, maxsplit), sep)

    def splitlines(self, keepends: bool = False) -> list[str]:
        return self._located(str.splitlines(self, keepends))

    def partition(self, sep: str) -> tuple[str, str, str]:
        before, found, after = self._located(str.partition(self, sep))
        return before, found, after

    def rpartition(self, sep: str) -> tuple[str, str, str]:
        before, found, after = self._located(str.rpartition(self, sep))
        return before, found, after

    def strip(self, chars: str | None = None) -> str:
        return self.lstrip(chars).rstrip(chars)

    def lstrip(self, chars: str | None = None) -> str:
        return self._ending(str.lstrip(self, chars))

    def removeprefix(self, prefix: str) -> str:
        return self._ending(str.removeprefix(self, prefix))

    def rstrip(self, chars: str | None = None) -> str:
        return self[: len(str.rstrip(self, chars))]

    def removesuffix(self, suffix: str) -> str:
        return self[: len(str.removesuffix(self, suffix))]

    def upper(self) -> str:
        return followed(str.upper, self)

    def lower(self) -> str:
        return followed(str.lower, self)

    def capitalize(self) -> str:
        return followed(str.capitalize, self)

    def title(self) -> str:
        return followed(str.title, self)

    def _ending(self, end: str) -> str:
        return self[len(self) - len(end) :]

    def _located(self, pieces: Iterable[str], separator: str | None = None) -> list[str]:
        """Consecutive pieces of this text, each with its part of the outline."""
        found, position = [], 0
        for piece in pieces:
            start = self.find(piece, position)
            found.append(self[start : start + len(piece)])
            position = start + len(piece) + len(separator or "")
        return found


def own(text: str) -> Written:
    """Text that is the template's throughout, so that its control tokens count."""
    return Written(text, str.__str__(text))


def written(text: str) -> Written:
    return text if isinstance(text, Written) else Written(text)


def outline(text: str) -> str:
    return text._outline if isinstance(text, Written) else _blanked(text)


def _blanked(text: str) -> str:
    """White space stays, so that an outline is trimmed and indented as its text is."""
    return str.translate(text, defaultdict(int, _SPACES))


def split_at_own(text: str, mark: str) -> list[str]:
    """At each place where the template wrote `mark`. Where a caller did, it stays."""
    pieces, start = [], 0
    for length in map(len, outline(text).split(mark)):
        pieces.append(text[start : start + length])
        start += length + len(mark)
    return pieces


def joined(parts: Iterable[str]) -> str:
    return own("").join(parts)


def followed(function: Callable[..., str], *arguments: Any, **named: Any) -> str:
    """Call a function of strings, and again on their outlines to get the outline of its result."""
    text = function(*arguments, **named)
    try:
        shape = function(*map(_hidden, arguments), **{x: _hidden(y) for x, y in named.items()})
    except (TypeError, ValueError, LookupError):  # it depends on what the caller's text says
        return text
    if len(shape) != len(text) or hasattr(text, "__html__"):
        return text
    return Written(text, str.__str__(shape))


def _hidden(value: Any) -> Any:
    if isinstance(value, str):
        return outline(value)
    return value if value is None or isinstance(value, int | float) else _Outlined(value)


class _Outlined:
    """A list or a dictionary, of which a format string gets only outlines."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __getitem__(self, key: Any) -> Any:
        return _hidden(self._value[key])

    def __repr__(self) -> str:
        return _blanked(str(self._value))
