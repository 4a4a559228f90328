"""Writes rules in llguidance's Lark: those of a format, and of the whole answer around it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from snell import ArgumentError
from snell.llm.constraints import gbnf, schemas
from snell.llm.thoughts import Place, ThoughtReader

GIVEN = "given"  # the name by which rules refer to a caller's own grammar
ANYTHING = "(?s:.*)"
# llguidance follows references by recursion, and a chain of some thousands overflows its stack.
MOST_LINKS = 1500
# On one line: a small model can otherwise write white space for ever.
_SPACED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EITHER = _SPACED | {"item_separator": ", ?", "key_separator": ": ?"}


class Format(NamedTuple):
    rule: str
    given: str | None = None  # the grammar that the rule refers to


def require_few_links(schema: Mapping[str, Any]) -> None:
    if schemas.links(schema) > MOST_LINKS:
        raise ArgumentError(f"a schema has over {MOST_LINKS} parts that hold a $ref")


def json_rule(schema: Mapping[str, Any], strict: bool, may_be_compact: bool = False) -> str:
    """Unless it is `strict`, what can't be enforced is passed over."""
    require_few_links(schema)
    enforced = schema if strict else schemas.loosened(schema)
    style = _EITHER if may_be_compact else _SPACED
    return "%json " + json.dumps({**enforced, "x-guidance": style | {"lenient": not strict}})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def pattern(regex: str) -> str:
    return f"/{regex_to_lark(regex, '')}/"


def escaped(text: str) -> str:
    """A regex that matches this text, both in llguidance and in Python."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def of_schema(schema: Mapping[str, Any] | str, strict: bool = False) -> Format:
    """This and the other formats raise ValueError for what is malformed."""
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(parsed, Mapping):
        raise ValueError("a schema is a JSON object")
    return Format(json_rule(dict(parsed), strict))


def of_regex(regex: str) -> Format:
    if not regex:
        raise ValueError("it is empty")
    return Format(pattern(regex))


def of_choices(choices: Sequence[str]) -> Format:
    return Format(" | ".join(map(literal, choices)))


def of_grammar(text: str) -> Format:
    """In GBNF or in Lark."""
    text = text.removeprefix("\ufeff")
    lark = gbnf.as_lark(text) if gbnf.is_gbnf(text) else text
    if sum(map(lark.count, ":([")) > MOST_LINKS:
        raise ValueError(f"it has over {MOST_LINKS} rules and brackets")
    return Format(f"@{GIVEN}", lark)


def answer_rules(options: Sequence[str], reader: ThoughtReader | None) -> str:
    """One of these rules holds, once any thought has closed. The model can't end before then."""
    rules = [f"option_{n}: {x}" for n, x in enumerate(options)]
    rules.append("answer: " + " | ".join(f"option_{n}" for n in range(len(options))))
    if reader is None:
        return "\n".join(["start: answer", *rules])
    start = ["answer"]
    if reader.wrappers:
        start.insert(0, f"({' | '.join(map(literal, reader.wrappers))})?")
    if reader.may_think:
        opening, closing = reader.tags
        rules.append(f"thought[lazy]: {pattern(ANYTHING + escaped(closing))}")
        rules.append(r"rest_of_thought: thought /[ \n]{1,4}/?")
        is_open = reader.place is Place.INSIDE
        opened = pattern(r"[ \n]?" + escaped(opening))
        start.insert(0, "rest_of_thought" if is_open else f"({opened} rest_of_thought)?")
    return "\n".join([f"start: {' '.join(start)}", *rules])
