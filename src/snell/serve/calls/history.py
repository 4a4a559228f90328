"""Tells a model of its tools, its earlier calls and their results.

A template that can do the telling gets the messages in the `Style` that it expects. What it can't
tell is put into the words of the messages.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from typing import Any

from snell.llm.probes import THOUGHT_FIELDS
from snell.llm.text.authorship import joined, own
from snell.llm.text.chat_template import Message
from snell.serve.calls.forms import CallForm, Tool, as_object

_INTRODUCTION = "You have these tools, each described by a line of JSON:"
_ADVICE = "When one would help, call it in this form, and its result will come back to you:"
_EXAMPLE = "the tool's name", {"an argument's name": "its value"}


class Ids(Enum):
    GIVEN = auto()
    SHORT = auto()  # nine letters and digits, on which Mistral's templates insist
    NAMED = auto()  # functions.NAME:NUMBER, which is all that some templates write of the name


@dataclass(frozen=True)
class Style:
    ids: Ids = Ids.GIVEN
    arguments_as_text: bool = False
    no_content: bool = False  # a message of calls needs None for its content
    one_call: bool = False  # in each message
    words_or_thought: bool = False  # a message of calls can't have both
    late_words: bool = False  # the template puts its words after the results, and ends the turn

    def presented(self, messages: Sequence[Message]) -> list[Message]:
        said: list[Message] = []
        made: dict[str, Message] = {}  # each call as it is presented, by the id that it came with
        count = 0
        asked = max((n for n, x in enumerate(messages) if x["role"] == "user"), default=-1)
        for place, message in enumerate(messages):
            if "tool_calls" in message:
                given = message["tool_calls"]
                calls = [self._call(x, count + n) for n, x in enumerate(given)]
                made |= {x["id"]: call for x, call in zip(given, calls, strict=True)}
                count += len(calls)
                said += self._with_calls(message, calls, is_current=place > asked)
            elif message["role"] == "tool" and (call := made.get(message.get("tool_call_id", ""))):
                named = {"name": call["function"]["name"]} | message
                said.append(named | {"tool_call_id": call["id"]})
            else:
                said.append(message)
        return list(_one_at_a_time(said)) if self.one_call else said

    def _call(self, call: Message, number: int) -> Message:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if self.arguments_as_text and not isinstance(arguments, str):
            arguments = _line(arguments)
        digest = hashlib.sha256(call["id"].encode(errors="replace")).hexdigest()
        ids = {Ids.SHORT: f"c{digest[:8]}", Ids.NAMED: f"functions.{name}:{number}"}
        function = {"name": name, "arguments": arguments}
        return call | {"id": ids.get(self.ids, call["id"]), "function": function}

    def _with_calls(
        self, message: Message, calls: list[Message], is_current: bool
    ) -> list[Message]:
        """Words that can't stay where they are join the thought. A turn `is_current` if the
        answer goes on with it."""
        found, words = message | {"tool_calls": calls}, message["content"]
        thought = message.get(THOUGHT_FIELDS[0], "")
        if words and ((self.words_or_thought and thought) or (self.late_words and is_current)):
            found |= dict.fromkeys(THOUGHT_FIELDS, _lines(thought, words)) | {"content": ""}
        if not self.no_content:
            return [found]
        spoken = [{"role": "assistant", "content": found["content"]}] if found["content"] else []
        return [*spoken, found | {"content": None}]


def _one_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call gets a message of its own, and its result follows it."""
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        results = []
        while position < len(messages) and messages[position]["role"] == "tool":
            results.append(messages[position])
            position += 1
        places = {call["id"]: n for n, call in enumerate(calls)}
        results.sort(key=lambda x: places.get(x.get("tool_call_id"), len(calls)))
        wordless = {"role": "assistant", "content": message["content"] and ""}
        for n, call in enumerate(calls):
            yield (wordless if n else message) | {"tool_calls": [call]}
            yield from results[n : n + 1]
        yield from results[len(calls) :]


def with_object_arguments(message: Message) -> Message:
    """A template of keyed calls fails on other arguments, or drops them."""
    calls = [
        x | {"function": x["function"] | {"arguments": as_object(x["function"]["arguments"])}}
        for x in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def wrapped(tools: Sequence[Tool]) -> list[Tool] | None:
    """As a template takes them."""
    return [{"type": "function", "function": x} for x in tools] or None


def completed(tool: Tool) -> Tool:
    """With the fields that the API lets a client leave out, and some templates don't."""
    parameters = {"type": "object", "properties": {}} | tool.get("parameters", {})
    return {"name": tool["name"], "description": "", **tool, "parameters": parameters}


def instructions(tools: Sequence[Tool], form: CallForm) -> str:
    return _lines(_INTRODUCTION, *map(_line, tools), _ADVICE, form.written([_EXAMPLE]))


def results_in_words(messages: Sequence[Message]) -> list[Message]:
    said: list[Message] = []
    for are_results, run in groupby(messages, lambda x: x["role"] == "tool"):
        if are_results:
            results = _lines(*(_result(x["content"]) for x in run))
            said.append({"role": "user", "content": results})
        else:
            said += run
    return said


def calls_in_words(message: Message, form: CallForm) -> Message:
    calls = [
        (x["function"]["name"], x["function"]["arguments"]) for x in message.get("tool_calls", ())
    ]
    if not calls:
        return message
    rest = {key: x for key, x in message.items() if key != "tool_calls"}
    return rest | {"content": _lines(message["content"], form.written(calls))}


def _result(text: str) -> str:
    return joined((own("<tool_response>\n"), text, own("\n</tool_response>")))


def _lines(*parts: str) -> str:
    """Our own tags stay ours, so they count where they are special tokens, and a client's don't."""
    return own("\n").join(filter(None, parts))


def _line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
