"""Learns how a model writes by showing its chat template made-up messages.

A template writes an earlier answer as the model was trained to write it. So whatever it puts around
a made-up thought or call is the markup to expect in a new answer.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from snell import ModelError
from snell.llm import end_tokens
from snell.llm.text.chat_template import Message
from snell.llm.tokenizer import Tokenizer

SWITCHES = "enable_thinking", "thinking"  # the variables by which templates turn thinking on or off
THOUGHT_FIELDS = "reasoning_content", "thinking", "reasoning"  # a template reads one of these
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z][A-Z_ ]{2,}\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)

# Each is one word, which no template has any reason to write or to change.
QUESTION, WORDS, THOUGHT = "zqquestion", "zqwords", "zqthought"
NAMES, LISTED = ("zqfirst", "zqsecond"), "zqlisted"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
TOOLS = [
    {"type": "function", "function": {"name": x, "description": LISTED, "parameters": _SCHEMA}}
    for x in NAMES
]


def atoms(text: str) -> list[str]:
    """Its tags, its words and its other characters. Markup is never cut within one of these."""
    return _ATOM.findall(text)


def shared_start(*texts: str) -> str:
    columns = zip(*map(atoms, texts), strict=False)
    return "".join(x[0] for x in takewhile(lambda x: len(set(x)) == 1, columns))


class Probe:
    """Its methods give what the template writes after a question, or None if it refuses to."""

    def __init__(self, tokenizer: Tokenizer, with_tools: bool = False) -> None:
        self.tokenizer, self.tools = tokenizer, TOOLS if with_tools else None
        added = [x.content for x in tokenizer.native.get_added_tokens_decoder().values()]
        self.known = "\n".join([*tokenizer.templates.sources.values(), *added])
        self.ends = self._ends()

    def whole(self, messages: Sequence[Message], **variables: Any) -> str | None:
        try:
            text = self.tokenizer.render(messages, tools=self.tools, variables=variables)
        except ModelError:
            return None
        return str.__str__(text)

    def prompt(self, thinks: bool) -> str | None:
        return self._after_question([], thinks, add_generation_prompt=True)

    def answer(self, fields: Mapping[str, Any], *later: Message) -> str | None:
        said = [{"role": "assistant", **fields}, *later]
        return self._after_question(said, thinks=True, add_generation_prompt=False)

    def before_end(self, text: str) -> str:
        """As far as a model would write it: up to the first token that ends an answer."""
        return text[: min((text.find(x) for x in self.ends if x in text), default=len(text))]

    def _after_question(self, said: Sequence[Message], thinks: bool, **more: Any) -> str | None:
        variables = dict.fromkeys(SWITCHES, thinks) | more
        text = self.whole([{"role": "user", "content": QUESTION}, *said], **variables)
        return text and text.rpartition(QUESTION)[2]

    def _ends(self) -> list[str]:
        """The known ones, or if an answer has none of these, the last tag that follows it."""
        ends = end_tokens.spellings(self.known)
        ends += filter(None, [self.tokenizer.special.get("eos_token")])
        _, words, ending = (self.answer({"content": WORDS}) or "").partition(WORDS)
        if words and not any(x in ending for x in ends):
            ends += TAG.findall(ending)[-1:]
        return ends
