"""From the messages of a chat to the text of its prompt."""

import contextlib
import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from snell import ArgumentError, ModelError
from snell.llm import thoughts
from snell.llm.probes import SWITCHES, THOUGHT_FIELDS
from snell.llm.text.authorship import own
from snell.llm.text.chat_template import Message
from snell.llm.tokenizer import Tokenizer
from snell.serve.calls import dialects, history
from snell.serve.calls.dialects import Dialect, Listing
from snell.serve.calls.forms import Tool
from snell.serve.openai import requests
from snell.serve.replies import invalid

_PROBE = "A_PROBE_OF_THE_SYSTEM_PROMPT"


class Conversation:
    def __init__(self, tokenizer: Tokenizer, body: requests.Chat) -> None:
        self.tokenizer, self.variables = tokenizer, _variables(body)
        self.messages = [_message(x) for x in body.messages]
        self.continues = _continues(body, last := self.messages[-1])
        if self.continues and last == {"role": "assistant", "content": ""} and self.messages[:-1]:
            self.messages, self.continues = self.messages[:-1], False
        offered = [] if body.tool_choice == "none" else body.tools
        self.tools = [x.function.model_dump(exclude_none=True, exclude={"strict"}) for x in offered]
        wanted = body.response_format.json_schema
        self.format_description = wanted.description if wanted else ""

    @property
    def begun(self) -> str:
        """The start of the answer, with which the prompt ends."""
        return str(self.messages[-1]["content"]) if self.continues else ""

    def prompt(self) -> str:
        try:
            text = self._rendered()
        except (ModelError, ArgumentError) as error:
            raise invalid("messages", str(error)) from None
        is_off = any(self.variables.get(x) is False for x in SWITCHES)
        return (
            thoughts.switched_off(self.tokenizer, text) if is_off and not self.continues else text
        )

    def _rendered(self) -> str:
        described = self.format_description
        notes = [f"Answer in JSON. Its format is for this: {described}"] if described else []
        has_calls = any("tool_calls" in x or x["role"] == "tool" for x in self.messages)
        if not (self.tools or has_calls or notes):
            return self._render(self.messages)
        dialect = (dialects.with_tools if self.tools else dialects.without_tools)(self.tokenizer)
        if dialect.is_native:
            for tools in (self.tools, [history.completed(x) for x in self.tools]):
                with contextlib.suppress(ModelError):
                    return self._natively(dialect, notes, tools)
        return self._in_words(dialect, notes)

    def _natively(self, dialect: Dialect, notes: list[str], tools: Sequence[Tool]) -> str:
        """The template tells all that it can."""
        form, said = dialect.forms[0], self.messages
        if dialect.style is None:
            said = [history.calls_in_words(x, form) for x in said]
        else:
            said = [history.with_object_arguments(x) for x in said] if form.keyed else said
            said = dialect.style.presented(said)
        said = said if dialect.takes_results else history.results_in_words(said)
        if tools and dialect.listing is Listing.WORDS:
            notes = [*notes, history.instructions(tools, form)]
        if tools and dialect.listing is Listing.FIELD:
            first, *rest = _with_system(said, [*notes, ""])
            return self._render([first | {"tools": json.dumps(tools, ensure_ascii=False)}, *rest])
        return self._render(self._system_shown(_with_system(said, notes), tools), tools)

    def _in_words(self, dialect: Dialect, notes: list[str]) -> str:
        """For a template that knows only system, user and assistant, or refuses this chat."""
        form = dialect.forms[0]
        notes = [*notes, history.instructions(self.tools, form)] if self.tools else notes
        said = history.results_in_words([history.calls_in_words(x, form) for x in self.messages])
        return self._render(self._system_shown(_alternating(_with_system(said, notes))))

    def _system_shown(self, said: list[Message], listed: Sequence[Tool] = ()) -> list[Message]:
        """The user says what the template won't take as a system prompt: a later one, or any."""
        for kept in (len(said), 1):
            found = _as_user(said, kept)
            if self._shows_system(found, listed):
                return found
        return _as_user(said, 0)

    def _render(self, messages: Sequence[Message], listed: Sequence[Tool] = ()) -> str:
        return self.tokenizer.render(
            messages,
            tools=history.wrapped(listed),
            variables=self.variables,
            continues=self.continues,
        )

    def _shows_system(self, messages: Sequence[Message], listed: Sequence[Tool]) -> bool:
        """Some templates refuse a system prompt, and some drop it, if only in some places."""
        count = sum(x["role"] == "system" for x in messages)
        probed = [x | {"content": _PROBE} if x["role"] == "system" else x for x in messages]
        try:
            return not count or self._render(probed, listed).count(_PROBE) >= count
        except ModelError:
            return False


def _variables(body: requests.Chat) -> dict[str, Any]:
    for name in body.chat_template_kwargs.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise invalid("chat_template_kwargs", f"chat_template_kwargs can't set {name}")
    found: dict[str, Any] = {} if body.documents is None else {"documents": body.documents}
    if (effort := body.reasoning_effort) is not None:
        found |= {"reasoning_effort": effort} | dict.fromkeys(SWITCHES, effort != "none")
    return found | body.chat_template_kwargs


def _continues(body: requests.Chat, last: Message) -> bool:
    """Whether the answer goes on with the last message, rather than take a turn of its own."""
    is_begun = last["role"] == "assistant" and "tool_calls" not in last
    continues = body.continue_final_message
    if continues is None:
        continues = is_begun and not body.add_generation_prompt
    if continues and not is_begun:
        problem = "continue_final_message needs a last message from the assistant, with no calls"
        raise invalid("continue_final_message", problem)
    if body.add_generation_prompt == continues:
        problem = "add_generation_prompt must be false if the last message is continued, else true"
        raise invalid("add_generation_prompt", problem)
    return continues


def _message(message: requests.Message) -> Message:
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid("messages", f"a message of the role {message.role} needs content")
    found = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    found["role"] = "system" if message.role == "developer" else message.role
    text = _content(content) if isinstance(content, list) else content
    found["content"] = text or message.refusal or ""
    if thought := message.reasoning_content or message.reasoning:
        found |= dict.fromkeys(THOUGHT_FIELDS, thought)
    for call in message.tool_calls:
        function = {"name": call.function.name, "arguments": _parsed(call.function.arguments)}
        found.setdefault("tool_calls", []).append(call.model_dump() | {"function": function})
    return found


def _content(parts: Sequence[requests.Part]) -> str:
    """The images of every API arrive here."""
    texts = []
    for part in parts:
        if isinstance(part, requests.ImagePart):
            raise invalid("messages", "this model takes no images: send only text")
        texts.append(part.text)
    return "\n".join(texts)


def _parsed(arguments: str | dict[str, Any]) -> Any:
    """Templates take an object. What isn't JSON stays as a model once wrote it."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _with_system(messages: Sequence[Message], notes: Sequence[str]) -> list[Message]:
    """The notes go at the end of the system prompt."""
    first, *rest = messages
    added = [{"role": "system", "content": x} for x in notes]
    if first["role"] == "system":
        return [_merged([first, *added]), *rest]
    return [*_alternating(added), *messages]


def _as_user(messages: Sequence[Message], kept: int) -> list[Message]:
    """Each system message after the first `kept` messages joins the user's turn."""
    later = messages[kept:]
    if all(x["role"] != "system" for x in later):
        return list(messages)
    said = [
        *messages[:kept],
        *(x | {"role": "user"} if x["role"] == "system" else x for x in later),
    ]
    runs = groupby(said, lambda x: x["role"] == "user")
    return [x for is_user, run in runs for x in ([_merged(list(run))] if is_user else run)]


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Many templates refuse two turns in a row from one role."""
    return [_merged(list(run)) for _, run in groupby(messages, lambda x: x["role"])]


def _merged(run: Sequence[Message]) -> Message:
    fields = {key: value for x in run for key, value in x.items()}
    return fields | {"content": own("\n\n").join(x["content"] for x in run if x["content"])}
