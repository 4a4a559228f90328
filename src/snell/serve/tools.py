"""Tells a model of its tools, its earlier calls and their results.

A call is written as `<tool_call>{"name": …, "arguments": …}</tool_call>`. A chat template that has
this form does the telling itself. For any other, it is put into the words of the messages.
"""

import json
import re
from collections.abc import Sequence
from itertools import groupby

from snell import ModelError
from snell.llm.text.authorship import joined, own
from snell.llm.text.chat_template import Message
from snell.llm.tokenizer import Tokenizer
from snell.serve.calls import Tool
from snell.serve.grammars import CLOSING, OPENING

_INTRODUCTION = "You have these tools, each described by a line of JSON:"
_ADVICE = "When one would help, call it in this form, and its result will come back to you:"
_EXAMPLE = {"name": "the tool's name", "arguments": {"an argument's name": "its value"}}


def knows_calls(tokenizer: Tokenizer, with_tools: bool = True) -> bool:
    """Whether the model's template lists any tools, and writes a call in our form."""
    call = {"id": "call_0", "type": "function", "function": {"name": "made", "arguments": {}}}
    said: list[Message] = [{"role": "user", "content": "?"}]
    said.append({"role": "assistant", "content": "", "tool_calls": [call]})
    schema = {"type": "object", "properties": {}}
    tool = {"name": "a_listed_tool", "description": "", "parameters": schema}
    try:
        text = tokenizer.render(said, tools=wrapped([tool] if with_tools else []))
    except ModelError:
        return False
    is_listed = "a_listed_tool" in text or not with_tools
    return is_listed and bool(re.search(OPENING + r'\s*\{"name": "made"', text))


def wrapped(tools: Sequence[Tool]) -> list[Tool] | None:
    """As a template takes them."""
    return [{"type": "function", "function": x} for x in tools] or None


def instructions(tools: Sequence[Tool]) -> str:
    return _lines(_INTRODUCTION, *map(_line, tools), _ADVICE, _call(_EXAMPLE))


def in_words(messages: Sequence[Message]) -> list[Message]:
    """The same conversation, for a template that knows only system, user and assistant."""
    said = []
    for are_results, run in groupby(messages, lambda x: x["role"] == "tool"):
        if are_results:
            results = _lines(*(_result(x["content"]) for x in run))
            said.append({"role": "user", "content": results})
        else:
            said += map(_with_calls_in_words, run)
    return said


def _with_calls_in_words(message: Message) -> Message:
    calls = (_call(x["function"]) for x in message.get("tool_calls", ()))
    rest = {key: x for key, x in message.items() if key != "tool_calls"}
    return rest | {"content": _lines(message["content"], *calls)}


def _call(function: object) -> str:
    return _lines(own(OPENING), _line(function), own(CLOSING))


def _result(text: str) -> str:
    return joined((own("<tool_response>\n"), text, own("\n</tool_response>")))


def _lines(*parts: str) -> str:
    """Our own tags stay ours, so they count where they are special tokens, and a client's don't."""
    return own("\n").join(filter(None, parts))


def _line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
