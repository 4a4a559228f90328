"""Tool calls, written as `<tool_call>{"name": …, "arguments": …}</tool_call>`.

A chat template that has this form describes the tools itself. For any other, the system prompt
does. Once a call has opened, a grammar holds it to a real tool and to that tool's schema.
"""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snell import ModelError
from snell.llm.tokenizer import Message, Tokenizer
from snell.serve.grammars import Grammar, json_rule, literal

OPENING, CLOSING = "<tool_call>", "</tool_call>"
Tool = Mapping[str, Any]  # the `function` of one, as the API has it
_INSTRUCTIONS = f"""You have these tools, each described by a line of JSON:
{{tools}}
When one would help, call it in this form, and its result will come back to you:
{OPENING}
{{{{"name": "the tool's name", "arguments": {{{{"an argument's name": "its value"}}}}}}}}
{CLOSING}"""


@dataclass(frozen=True)
class Call:
    number: int  # within its answer
    id: str
    name: str
    arguments: str


def knows_calls(tokenizer: Tokenizer) -> bool:
    """Whether the model's template lists tools, and writes a call in our form."""
    call = {"id": "call_0", "type": "function", "function": {"name": "made", "arguments": {}}}
    said: list[Message] = [{"role": "user", "content": "?"}]
    said.append({"role": "assistant", "content": "", "tool_calls": [call]})
    tool = {"name": "a_listed_tool", "description": "", "parameters": {"type": "object"}}
    try:
        text = tokenizer.render(said, tools=[{"type": "function", "function": tool}])
    except ModelError:
        return False
    return "a_listed_tool" in text and bool(re.search(OPENING + r'\s*\{"name": "made"', text))


def in_words(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The same conversation, for a template that knows only system, user and assistant."""
    said: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        calls = (_line(x["function"]) for x in message.get("tool_calls", ()))
        parts = [message["content"], *(f"{OPENING}\n{x}\n{CLOSING}" for x in calls)]
        text = "\n".join(filter(None, parts))
        if message["role"] != "tool":
            said.append({**message, "content": text})
            said[-1].pop("tool_calls", None)
            continue
        text = f"<tool_response>\n{text}\n</tool_response>"
        if previous and previous["role"] == "tool":  # a template may insist that roles alternate
            text = f"{said.pop()['content']}\n{text}"
        said.append({"role": "user", "content": text})
    if tools:
        first = said[0]["content"] + "\n\n" if said[0]["role"] == "system" else ""
        text = first + _INSTRUCTIONS.format(tools="\n".join(map(_line, tools)))
        said[: bool(first)] = [{"role": "system", "content": text}]
    return said


def _line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_rules(tools: Sequence[Tool]) -> str:
    """The grammar of what follows a call's opening."""
    starts = (literal(f'{{"name": {json.dumps(x["name"])}, "arguments": ') for x in tools)
    calls = " | ".join(f"{start} tool_{n}" for n, start in enumerate(starts))
    rules = [f'start: /[ \\n]/? ({calls}) "}}"']
    for n, tool in enumerate(tools):
        schema = {"type": "object", **(tool.get("parameters") or {"additionalProperties": False})}
        rules.append(f"tool_{n}: {json_rule(schema, bool(tool.get('strict')))}")
    return "\n".join(rules)


class CallReader:
    """Parts an answer into its words and its calls.

    `marks` has the tokens that stand for a call's opening or closing, and that decoding may drop.
    """

    def __init__(
        self, grammar: Grammar, marks: Mapping[int, str], is_open: bool, several: bool
    ) -> None:
        self.grammar, self.marks, self.several = grammar, marks, several
        self.is_open, self.is_done, self.calls = is_open, False, 0
        self.held, self.follows_call, self.is_json = "", False, False

    def take(
        self, token: int, piece: str, grammar: Grammar | None
    ) -> tuple[str, Call | None, Grammar | None]:
        """The words that are now certain, a call if it is whole, and the next token's grammar."""
        self.held += piece or self.marks.get(token, "")
        if self.is_open:
            if not (grammar and grammar.is_complete):
                return "", None, grammar
            return "", self._close(), None
        if self.follows_call:
            if CLOSING.startswith(self.held.strip()):
                return "", None, None
            self.held, self.follows_call = self.held.lstrip().removeprefix(CLOSING).lstrip(), False
        if grammar and (self.is_json or not OPENING.startswith(self.held)):
            self.is_json, self.held, words = True, "", self.held  # its strings may quote anything
            return words, None, grammar
        words, opening, begun = self.held.partition(OPENING)
        if opening and (own := self.grammar.copy()).take_text(begun):
            self.is_open, self.held = True, begun
            self.several &= grammar is None  # the answer's own schema wouldn't hold after a call
            return words.rstrip(), None, own
        ends = (n for n in range(len(self.held) + 1) if OPENING.startswith(self.held[n:].lstrip()))
        words, self.held = self.held[: (cut := next(ends))], self.held[cut:]
        return words, None, grammar

    def _close(self) -> Call:
        text, self.held = self.held, ""
        head, _, arguments = text.partition(', "arguments": ')
        name = json.loads(head + "}")["name"]
        self.is_open, self.follows_call, self.is_done = False, True, not self.several
        self.calls += 1
        return Call(self.calls - 1, f"call_{uuid.uuid4().hex[:24]}", name, arguments[:-1])

    def rest(self) -> str:
        """At the end. A call that was cut short comes out as words."""
        return "" if self.follows_call else OPENING * self.is_open + self.held
