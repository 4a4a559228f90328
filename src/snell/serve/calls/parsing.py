"""Reads a whole section of calls. Each argument gets the type that its tool's schema gives it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from snell.llm.constraints.rules import escaped
from snell.llm.constraints.schemas import Schema
from snell.serve.calls import values
from snell.serve.calls.forms import NAME, CallForm, Keyed, regex
from snell.serve.calls.notations import BARE_KEY, JSON, kind_of


def calls(form: CallForm, schemas: Mapping[str, Schema], text: str) -> list[tuple[str, str]]:
    """Each one's name, and its arguments as JSON. Another form raises ValueError."""
    section, found = _Section(form, text.strip()), []
    section.require(regex(form.opening))
    longest_first = sorted(schemas, key=len, reverse=True)
    while True:
        name = next(
            (x for x in longest_first if section.skip(regex(NAME + form.after_name, x))), ""
        )
        if not name:
            raise ValueError("the call names no tool")
        found.append((name, section.arguments(schemas[name])))
        if section.skip(regex(form.closing) + r"\Z"):
            return found
        if form.between is None:
            raise ValueError("the call isn't closed")
        section.require(regex(form.between))


class _Section:
    def __init__(self, form: CallForm, text: str) -> None:
        self.form, self.text, self.at = form, text, 0

    def skip(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(pattern).match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def require(self, pattern: str) -> re.Match[str]:
        if (found := self.skip(pattern)) is None:
            raise ValueError(f"the call's markup is missing at {self.at}")
        return found

    def arguments(self, schema: Schema) -> str:
        if (keyed := self.form.keyed) is None:
            start = self.at
            _, self.at = JSON.read(self.text, start)
            return self.text[start : self.at]
        objects = [x for x in values.alternatives(schema, schema) if x["type"] == "object"]
        declared = {key for x in objects for key in values.properties(x)}
        keys = "|".join([*map(escaped, sorted(declared, key=len, reverse=True)), BARE_KEY])
        befores = "|".join(escaped(x.before) for x in keyed.marks.values())
        found: dict[str, Any] = {}
        while key := self.skip(
            f"{regex(keyed.next if found else keyed.first)}({keys})(?={befores})"
        ):
            members = (values.member(x, key[1]) for x in objects)
            kinds = {x["type"] for each in members for x in values.alternatives(each, schema)}
            found[key[1]] = self._value(keyed, kinds)
        return json.dumps(found, ensure_ascii=False, allow_nan=False)

    def _value(self, keyed: Keyed, kinds: set[str]) -> Any:
        """A bare value is a string only if it reads as no other of these types."""
        start = self.at
        for kind in (x for x in values.KINDS if x in kinds):
            if kind == "string" and keyed.has_bare_strings:
                continue
            before, after = keyed.marks[kind]
            with suppress(ValueError):
                self.require(escaped(before))
                value, self.at = keyed.notation.read(self.text, self.at)
                self.require(regex(after))
                if _is_of(kind, value):
                    return value
            self.at = start
        if not keyed.has_bare_strings:
            raise ValueError(f"the value at {start} has the wrong type")
        return self._bare_string(keyed)

    def _bare_string(self, keyed: Keyed) -> str:
        before, after = keyed.marks["string"]
        mark = after.lstrip()
        text = self.require(f"{escaped(before)}((?s:.*?)){escaped(mark)}")[1]
        text = text.removesuffix(after.removesuffix(mark))
        if (guard := keyed.guard) and text.startswith(guard.before) and text.endswith(guard.after):
            return text.removeprefix(guard.before).removesuffix(guard.after)
        return text


def _is_of(kind: str, value: object) -> bool:
    """A schema counts 1 as a number, and 1.0 as an integer."""
    if kind == "integer" and isinstance(value, float):
        return value.is_integer()
    return kind_of(value) == kind or (kind, kind_of(value)) == ("number", "integer")
