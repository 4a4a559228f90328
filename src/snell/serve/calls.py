"""Finds the tool calls in an answer. Once one opens, a grammar holds it to a tool's schema."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from snell.serve import schemas
from snell.serve.grammars import CLOSING, OPENING, Grammar, json_rule, literal

Tool = Mapping[str, Any]  # the `function` of one, as the API has it
_GAP = r"/[ \n]{1,2}/?"
OPENING_RULE = f"{literal(OPENING)} {_GAP}"  # a reader then goes on with the call's own grammar
_STARTS = [OPENING[:n] for n in reversed(range(len(OPENING)))]


@dataclass(frozen=True)
class Call:
    number: int  # within its answer
    id: str
    name: str
    arguments: str


def call_rules(tools: Sequence[Tool]) -> str:
    """The grammar of what follows a call's opening."""
    starts = (literal(f'{{"name": {json.dumps(x["name"])}, "arguments": ') for x in tools)
    calls = " | ".join(f"{start} tool_{n}" for n, start in enumerate(starts))
    rules = [f'start: {_GAP} ({calls}) "}}"']
    for n, tool in enumerate(tools):
        schema = schemas.closed(tool.get("parameters", {}))
        rules.append(f"tool_{n}: {json_rule(schema, bool(tool.get('strict')))}")
    return "\n".join(rules)


class CallReader:
    """Parts an answer into its words and its calls."""

    def __init__(self, grammar: Grammar, is_open: bool, several: bool) -> None:
        self.grammar, self.several = grammar, several
        self.is_open, self.is_done, self.calls = is_open, False, 0
        self.held, self.follows_call, self.is_formatted = "", False, False

    def take(self, piece: str, grammar: Grammar | None) -> tuple[str, Call | None, Grammar | None]:
        """The words that are now certain, a call if it is whole, and the next token's grammar."""
        self.held += piece
        words = ""
        if not self.is_open:
            words, grammar = self._read_words(grammar)
        if self.is_open and grammar and grammar.is_complete:
            return words, self._close(), None
        return words, None, grammar

    def release(self) -> str:
        """What is held, once no more of it will come. A call that was cut short is then words."""
        held, self.held = self.held, ""
        return "" if self.follows_call else OPENING * self.is_open + held

    def _read_words(self, grammar: Grammar | None) -> tuple[str, Grammar | None]:
        if self.follows_call:
            if CLOSING.startswith(self.held.strip()):
                return "", None
            self.held, self.follows_call = self.held.lstrip().removeprefix(CLOSING).lstrip(), False
        if grammar and not OPENING.startswith(self.held[: len(OPENING)]):
            self.is_formatted = True
        if self.is_formatted:  # its strings may quote anything
            return self.release(), grammar
        words, opening, begun = self.held.rpartition(OPENING)
        if opening and (own := self.grammar.after(begun)):
            self.is_open, self.held = True, begun
            return words, own
        begun = next(x for x in _STARTS if self.held.endswith(x))
        words, self.held = self.held.removesuffix(begun), begun
        return words, grammar

    def _close(self) -> Call:
        text, self.held = self.held, ""
        head, _, arguments = text.partition(', "arguments": ')
        name = json.loads(head + "}")["name"]
        self.is_open, self.follows_call, self.is_done = False, True, not self.several
        self.calls += 1
        return Call(self.calls - 1, f"call_{uuid.uuid4().hex[:24]}", name, arguments[:-1])
