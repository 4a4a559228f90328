"""How a value is spelled in a call: as JSON, as Python, or with a special token for its quotes."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
QUOTED = r"""(?s:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
BARE_KEY = r"[A-Za-z0-9_$@.-]+"
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPES = dict(zip("nrtbf\\'\"/", "\n\r\t\b\f\\'\"/", strict=True))
_SPACE = re.compile(r"\s*")
_JSON = json.JSONDecoder(strict=False)


def kind_of(value: object) -> str:
    """Its type, as a schema names it."""
    return "null" if value is None else _KINDS.get(type(value), "object")


@dataclass(frozen=True)
class Notation:
    """Where the quote is a token, a string has no escapes and a key has no quotes."""

    quote: str

    @property
    def has_escapes(self) -> bool:
        return self.quote in ('"', "'")

    def written(self, value: Any) -> str:
        if self == JSON or (self == PYTHON and isinstance(value, str)):
            return json.dumps(value, ensure_ascii=False)
        comma = ", " if self.has_escapes else ","
        match value:
            case str():
                return self.quote + value + self.quote
            case list():
                return f"[{comma.join(map(self.written, value))}]"
            case dict():
                members = (self._written_key(key) + self.written(x) for key, x in value.items())
                return f"{{{comma.join(members)}}}"
        return repr(value) if self == PYTHON else json.dumps(value)

    def _written_key(self, key: str) -> str:
        return f"{self.written(key)}: " if self.has_escapes else f"{key}:"

    def read(self, text: str, at: int) -> tuple[Any, int]:
        """The value that starts here, and where it ends. It raises ValueError if none does."""
        with suppress(ValueError):
            if self.has_escapes or not text.startswith(("[", "{"), at):
                return _JSON.raw_decode(text, at)
        if text.startswith("[", at):
            return self._items(text, at + 1, "]")
        if text.startswith("{", at):
            members, end = self._items(text, at + 1, "}")
            return dict(members), end
        for word, value in WORDS.items():
            if text.startswith(word, at):
                return value, at + len(word)
        return self._string(text, at)

    def _items(self, text: str, at: int, closing: str) -> tuple[list[Any], int]:
        items: list[Any] = []
        read = self.read if closing == "]" else self._member
        while not text.startswith(closing, at := _after_space(text, at)):
            if items:
                at = _after(",", text, at)
            item, at = read(text, at)
            items.append(item)
        return items, at + 1

    def _member(self, text: str, at: int) -> tuple[tuple[str, Any], int]:
        if self.has_escapes:
            key, at = self._string(text, at)
        else:
            key, at = text[at : (colon := text.index(":", at))], colon
        value, at = self.read(text, _after(":", text, at))
        return (key, value), at

    def _string(self, text: str, at: int) -> tuple[str, int]:
        if not self.has_escapes and text.startswith(self.quote, at):
            end = text.index(self.quote, start := at + len(self.quote))
            return text[start:end], end + len(self.quote)
        if found := re.compile(QUOTED).match(text, at):
            halves = _ESCAPE.sub(_unescaped, found[0][1:-1]).encode("utf-16", "surrogatepass")
            return halves.decode("utf-16", "replace"), found.end()
        raise ValueError(f"no value starts at {at}")


JSON, PYTHON = Notation('"'), Notation("'")


def _unescaped(found: re.Match[str]) -> str:
    """As in Python, a backslash that starts no escape stays."""
    code = found[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPES.get(code, found[0])


def _after_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _after(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at):
        raise ValueError(f"{mark!r} is missing at {at}")
    return _after_space(text, at + 1)
