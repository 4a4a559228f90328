"""A conversation, whose pages of the KV cache last from turn to turn."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Unpack

from snell import ArgumentError
from snell.llm.generation import Generation
from snell.llm.tokenizer import Message, Tokenizer, require_text

if TYPE_CHECKING:
    from snell.llm.model import LanguageModel, Options


class Chat:
    def __init__(self, model: LanguageModel, system: str | None) -> None:
        self._model = model
        self._system = opening(model._source.tokenizer, system)
        self._turns: list[tuple[str, Generation]] = []

    @property
    def messages(self) -> list[Message]:
        """Those that the model still sees. An unfinished answer counts as far as it got."""
        return self._messages(0)

    def _messages(self, dropped: int) -> list[Message]:
        turns = ((_said("user", x), _said("assistant", y.text)) for x, y in self._turns[dropped:])
        return [*self._system, *(message for turn in turns for message in turn)]

    def send(self, message: str, **options: Unpack[Options]) -> Generation:
        """Iterate over the result to get the answer. The options are those of `generate`.

        The oldest turns are dropped, with a warning, until the answer has a quarter of the context.
        """
        model, context = self._model, self._model.context
        wanted = options.get("max_tokens")
        room = min(wanted if isinstance(wanted, int) else context, context // 4)
        for dropped in range(len(self._turns) + 1):
            messages = [*self._messages(dropped), _said("user", message)]
            if len(tokens := model._source.tokenizer.encode_chat(messages)) + room <= context:
                break
        if len(tokens) > context:
            raise ArgumentError(
                f"the message takes {len(tokens)} tokens, and the context holds {context}"
            )
        answer = model._generation(tokens, False, True, options)
        if dropped:
            openings = ", ".join(
                f"{x[:40]!r}{'…' * (len(x) > 40)}" for x, _ in self._turns[:dropped]
            )
            which = "the oldest turn" if dropped == 1 else f"the {dropped} oldest turns"
            problem = f"the chat outgrew its context of {context} tokens"
            warnings.warn(f"{problem}, so it dropped {which}: {openings}", stacklevel=2)
        for _, earlier in self._turns[-1:]:
            earlier.close()
        self._turns = [*self._turns[dropped:], (message, answer)]
        return answer


def opening(tokenizer: Tokenizer, system: str | None) -> list[Message]:
    """What comes before the first turn. It raises unless a template takes it."""
    messages = [] if system is None else [_said("system", system)]
    tokenizer.encode_chat([*messages, _said("user", "Hello")])
    return messages


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": require_text(content, f"the {role}'s message")}
