"""The grammar of a whole answer: any thought, and then the format that is asked for, or a call."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from snell.llm.thoughts import Place, ThoughtReader
from snell.serve.grammars import json_rule, literal, pattern
from snell.serve.openai import requests
from snell.serve.replies import invalid


class Format(NamedTuple):
    param: str  # that asked for it
    rule: str


def asked(body: requests.Generating) -> Format | None:
    found = list(_formats(body))
    if len(found) > 1:
        first, second = found[0].param, found[1].param
        raise invalid(second, f"{first} and {second} each ask for a format: give only one")
    return found[0] if found else None


def _formats(body: requests.Generating) -> Iterator[Format]:
    if rule := _response_rule(body.response_format):
        yield Format("response_format", rule)
    structured = body.structured_outputs
    if structured.json_object:
        yield Format("structured_outputs", json_rule({"type": "object"}, strict=True))
    for param, value, make in (
        ("json_schema", body.json_schema, _schema_rule),
        ("guided_json", body.guided_json, _schema_rule),
        ("guided_regex", body.guided_regex, pattern),
        ("guided_choice", body.guided_choice, _choice_rule),
        ("structured_outputs", structured.json_, _schema_rule),
        ("structured_outputs", structured.regex, pattern),
        ("structured_outputs", structured.choice, _choice_rule),
    ):
        if value is not None:
            try:
                yield Format(param, make(value))  # type: ignore[arg-type]
            except (ValueError, RecursionError) as error:
                raise invalid(param, f"{param} isn't valid: {error}") from None


def _response_rule(wanted: requests.ResponseFormat) -> str | None:
    match wanted.type, wanted.json_schema, wanted.schema_:
        case "text", None, None:
            return None
        case "json_schema", requests.JsonSchema() as given, None:
            return json_rule(given.schema_, given.strict)
        case "json_object", None, None:
            return _schema_rule({"type": "object"})
        case "json_object" | "json_schema", None, dict() as schema:
            return _schema_rule(schema)
    raise invalid("response_format", "json_schema and its type go together, in response_format")


def _schema_rule(schema: Mapping[str, Any] | str) -> str:
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(parsed, dict):
        raise ValueError("a schema is a JSON object")
    return json_rule(parsed, strict=False)


def _choice_rule(choices: Sequence[str]) -> str:
    return " | ".join(map(literal, choices))


def may_think(reader: ThoughtReader | None) -> bool:
    return reader is not None and reader.place is not Place.AFTER and not reader.was_skipped


def answer_rules(options: Sequence[str], reader: ThoughtReader | None) -> str:
    """One of these rules holds, once any thought has closed. The model can't end before then."""
    rules = [f"option_{n}: {x}" for n, x in enumerate(options)]
    rules.append("answer: " + " | ".join(f"option_{n}" for n in range(len(options))))
    if reader is None or not may_think(reader):
        return "\n".join(["start: answer", *rules])
    opening, closing = reader.tags
    rules.append(f"thought[lazy]: {pattern('(?s:.*)' + re.escape(closing))}")
    rules.append(r"rest_of_thought: thought /[ \n]{1,4}/?")
    is_open = reader.place is Place.INSIDE
    before = "rest_of_thought" if is_open else f"({literal(opening)} rest_of_thought)?"
    return "\n".join([f"start: {before} answer", *rules])
