"""From a request to its grammars: of the format that it asks for, and of its calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from snell import ArgumentError
from snell.llm.constraints import rules, schemas
from snell.llm.constraints.grammars import Grammar
from snell.llm.constraints.rules import Format
from snell.llm.thoughts import ThoughtReader
from snell.serve.batcher import Batcher
from snell.serve.calls import dialects
from snell.serve.calls.forms import Tool
from snell.serve.calls.reader import CallReader, Triggers
from snell.serve.calls.rules import SECTION, section_rules
from snell.serve.openai import requests
from snell.serve.replies import invalid


class _Asked(NamedTuple):
    param: str  # that asked for it
    format: Format


class Constraints(NamedTuple):
    grammar: Grammar | None = None  # that an answer starts under
    thoughts: ThoughtReader | None = None
    calls: CallReader | None = None


def for_completion(model: Batcher, body: requests.Completion) -> Constraints:
    wanted = _asked(body)
    return Constraints(wanted and _formatted(model, wanted, None))


def for_chat(
    model: Batcher, body: requests.Chat, thoughts: ThoughtReader | None, begun: str
) -> Constraints:
    """If the prompt ends with the start of the answer, `begun` is this start."""
    wanted, (tools, must_call) = _asked(body), _callable(body)
    calls, section = None, ""
    if tools:
        # A format wouldn't hold after a call, and a call that is named is made once.
        is_single = (wanted and not must_call) or isinstance(body.tool_choice, requests.Tool)
        several = body.parallel_tool_calls and not is_single
        with _blaming("tools"):
            calls, section = _calls(model, tools, must_call, several, thoughts)
    if calls and must_call:
        lark = f"{rules.answer_rules([SECTION], thoughts)}\n{section}"
        grammar = model.vocabulary.grammar(lark, "tool_choice") if thoughts else calls.grammar
        return Constraints(grammar, thoughts, calls)
    if wanted is None:
        return Constraints(None, thoughts, calls)
    grammar = _formatted(model, wanted, thoughts, section)
    words = begun.rpartition(thoughts.tags.closing)[2] if thoughts else begun
    may_resume = words.strip() and not (thoughts and thoughts.may_think)
    if may_resume and (later := grammar.after(words.lstrip())):
        return Constraints(later)  # the answer has begun in its format, and goes on from there
    return Constraints(grammar, thoughts, calls)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, UnicodeEncodeError) as error:
        raise invalid(param, str(error)) from None


def _formatted(
    model: Batcher, wanted: _Asked, thoughts: ThoughtReader | None, section: str = ""
) -> Grammar:
    """With the rules of a `section`, the answer may be calls instead."""
    options = [wanted.format.rule, SECTION] if section else [wanted.format.rule]
    lark = f"{rules.answer_rules(options, thoughts)}\n{section}"
    with _blaming(wanted.param):
        return model.vocabulary.grammar(lark, f"the format in {wanted.param}", wanted.format.given)


def _calls(
    model: Batcher,
    tools: list[Tool],
    must_call: bool,
    several: bool,
    thoughts: ThoughtReader | None,
) -> tuple[CallReader, str]:
    """A reader, and the rules of its grammar."""
    forms = dialects.with_tools(model.source.tokenizer).forms
    closed = {x["name"]: schemas.closed(x.get("parameters", {})) for x in tools}
    strict = {x["name"] for x in tools if x.get("strict")}
    if forms[0].keyed:  # snell reads these schemas itself, and not only llguidance
        closed = {name: x if name in strict else schemas.loosened(x) for name, x in closed.items()}
    section = section_rules(forms, closed, strict, several)
    grammar = model.vocabulary.grammar(f"start: {SECTION}\n{section}", "the schema in tools")
    triggers = Triggers(forms, list(closed), thoughts.markup if thoughts else ())
    return CallReader(forms, closed, triggers, grammar, must_call, several), section


def _callable(body: requests.Chat) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    offered = {x.function.name: x.function.model_dump(exclude_none=True) for x in body.tools}
    match body.tool_choice:
        case requests.Tool() as tool:
            names, mode = [tool.function.name], "required"
        case requests.AllowedTools(allowed_tools=allowed):
            names, mode = [x.function.name for x in allowed.tools], allowed.mode
        case str() as mode:
            names = [] if mode == "none" else list(offered)
    if not set(names) <= offered.keys() or (mode == "required" and not names):
        raise invalid("tool_choice", "tool_choice asks for a call, and tools has no such tool")
    return [offered[x] for x in dict.fromkeys(names)], mode == "required"


def _asked(body: requests.Generating) -> _Asked | None:
    found = list(_formats(body))
    if len(found) > 1:
        first, second = found[0].param, found[1].param
        raise invalid(second, f"{first} and {second} each ask for a format: give only one")
    return found[0] if found else None


def _formats(body: requests.Generating) -> Iterator[_Asked]:
    if wanted := _response_format(body.response_format):
        yield _Asked("response_format", wanted)
    structured = body.structured_outputs
    if structured.json_object:
        yield _Asked("structured_outputs", rules.of_schema({"type": "object"}, strict=True))
    for param, value, make in (
        ("json_schema", body.json_schema, rules.of_schema),
        ("grammar", body.grammar or None, rules.of_grammar),  # llama.cpp's clients send ""
        ("guided_json", body.guided_json, rules.of_schema),
        ("guided_regex", body.guided_regex, rules.of_regex),
        ("guided_choice", body.guided_choice, rules.of_choices),
        ("guided_grammar", body.guided_grammar, rules.of_grammar),
        ("structured_outputs", structured.json_, rules.of_schema),
        ("structured_outputs", structured.regex, rules.of_regex),
        ("structured_outputs", structured.choice, rules.of_choices),
        ("structured_outputs", structured.grammar, rules.of_grammar),
    ):
        if value is not None:
            try:
                yield _Asked(param, make(value))  # type: ignore[arg-type]
            except (ValueError, RecursionError) as error:
                raise invalid(param, f"{param} isn't valid: {error}") from None


def _response_format(wanted: requests.ResponseFormat) -> Format | None:
    match wanted.type, wanted.json_schema, wanted.schema_:
        case "text", None, None:
            return None
        case "json_schema", requests.JsonSchema() as given, None:
            return rules.of_schema(given.schema_, given.strict)
        case "json_object", None, None:
            return rules.of_schema({"type": "object"})
        case "json_object" | "json_schema", None, dict() as schema:
            return rules.of_schema(schema)
    raise invalid("response_format", "json_schema and its type go together, in response_format")
