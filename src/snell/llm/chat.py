"""A conversation, whose pages of the KV cache last from turn to turn."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple, Unpack

from snell import ArgumentError
from snell.llm import asking
from snell.llm.asking import Options
from snell.llm.engine import Engine, Text
from snell.llm.generation import Generation
from snell.llm.room import require_room
from snell.llm.sources.source import Source
from snell.llm.text.chat_template import Message


class _Turn(NamedTuple):
    question: str
    answer: Generation

    @property
    def messages(self) -> list[Message]:
        answer = {"role": "assistant", "content": self.answer.text}
        if self.answer.reasoning_content:
            answer["reasoning_content"] = self.answer.reasoning_content
        return [{"role": "user", "content": self.question}, answer]


class Chat:
    def __init__(self, source: Source, engine: Engine, system: str | None) -> None:
        self._source, self._engine = source, engine
        self._turns: list[_Turn] = []
        self.system = system

    @property
    def system(self) -> str | None:
        """The system prompt, which may be changed between turns."""
        return self._opening[0]["content"] if self._opening else None

    @system.setter
    def system(self, text: str | None) -> None:
        self._opening = asking.opening(self._source, text)

    @property
    def messages(self) -> list[Message]:
        """Those that the model still sees. An unfinished answer counts as far as it got."""
        return self._messages(self._turns)

    def send(self, message: str, **options: Unpack[Options]) -> Generation:
        """Iterate over the result to get the answer. The options are those of `generate`.

        The oldest turns are dropped, with a warning, until the answer has a quarter of the context.
        """
        return self._answer(self._turns, message, options)

    def regenerate(self, **options: Unpack[Options]) -> Generation:
        """Another answer to the last message, in place of the one that it has."""
        if not self._turns:
            raise ArgumentError("there is no answer to regenerate yet")
        return self._answer(self._turns[:-1], self._turns[-1].question, options)

    def clear(self) -> None:
        """Forget every turn. The system prompt stays."""
        self._go_on_with([])

    def _messages(self, turns: Sequence[_Turn]) -> list[Message]:
        return [*self._opening, *(message for turn in turns for message in turn.messages)]

    def _go_on_with(self, turns: list[_Turn]) -> None:
        if self._turns:
            self._turns[-1].answer.close()
        self._turns = turns

    def _answer(self, turns: Sequence[_Turn], question: str, options: Options) -> Generation:
        source, max_tokens = self._source, options.get("max_tokens")
        sampler = asking.sampler_for(source, options)
        message = asking.said(source, "user", question, "the message")
        wanted = sampler.settings.max_new_tokens if max_tokens is None else max_tokens
        context = source.context
        if wanted is None:
            wanted = context = min(context, sampler.settings.max_length or context)
        room = min(wanted, max(context // 4, 1))
        for dropped in range(len(turns) + 1):
            messages = [*self._messages(turns[dropped:]), message]
            tokens = asking.chat_tokens(source.tokenizer, messages, options.get("think"))
            if len(tokens) + room <= context:
                break
        require_room(len(tokens), source.context, max_tokens, "the message, in its template,")
        reply = asking.reply(source, Text(tokens, sampler, shares=True), options, is_chat=True)
        if dropped:
            _warn_of(turns[:dropped], context)
        answer = Generation(self._engine, reply)
        self._go_on_with([*turns[dropped:], _Turn(question, answer)])
        return answer


def _warn_of(dropped: Sequence[_Turn], context: int) -> None:
    openings = ", ".join(f"{x[:40]!r}{'…' * (len(x) > 40)}" for x, _ in dropped)
    which = "the oldest turn" if len(dropped) == 1 else f"the {len(dropped)} oldest turns"
    problem = f"the chat outgrew its context of {context} tokens"
    warnings.warn(f"{problem}, so it dropped {which}: {openings}", stacklevel=4)
