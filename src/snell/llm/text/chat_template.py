"""A model's chat templates: from messages and tools to the text of a prompt."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from snell import ArgumentError, ModelError
from snell.llm.text import small_files
from snell.llm.text.authorship import own, split_at_own

if TYPE_CHECKING:
    import jinja2

Message = dict[str, Any]  # a role, its content, and whatever else a template reads

# Some templates spell a control token from a role, as "<|" + role + "|>".
_ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython", "model"
_OPEN_END = "CONTINUE_FINAL_MESSAGE_TAG"
_PROBE = "A_PROBE_OF_THE_CONTENT"
IMAGE = own("\ufffc")  # stands for an image in a message. A caller's own character never does


def by_name(stored: object) -> dict[str, str]:
    """A model stores one template, a mapping from names, or a list of names and templates."""
    if isinstance(stored, list):
        entries = (x for x in stored if isinstance(x, dict))
        stored = {str(x.get("name")): x.get("template") for x in entries}
    named = stored if isinstance(stored, dict) else {"default": stored}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def as_stored(named: Mapping[str, Any]) -> object:
    """The reverse, for templates of which some may be missing."""
    found = {name: source for name, source in named.items() if source}
    return found["default"] if found.keys() == {"default"} else found or None


def given_template(given: str | os.PathLike[str]) -> str:
    """One to use in place of a model's own: a file, or the Jinja itself."""
    from jinja2 import TemplateSyntaxError

    from snell.llm.text import template_sandbox

    if not isinstance(given, str | os.PathLike):
        raise ArgumentError(f"chat_template is a file or Jinja text, not {type(given).__name__}")
    if isinstance(given, str) and _is_jinja(given):
        source, named = given, "the chat template"
    else:
        source, named = small_files.read(given, "the chat template"), f"the chat template {given}"
    if not _is_jinja(source) or "messages" not in source:
        raise ArgumentError(f"{named} isn't Jinja that reads `messages`")
    if re.match(r'\s*\{\s*"', source):
        raise ArgumentError(f"{named} is JSON: save its chat_template as a file of its own")
    try:
        template_sandbox.compiled(source)
    except TemplateSyntaxError as error:
        raise ArgumentError(f"{named} is invalid at line {error.lineno}: {error.message}") from None
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class ChatTemplates:
    def __init__(self, model: str, stored: object, special: Mapping[str, str]) -> None:
        self.model, self.sources = model, by_name(stored)
        self.special = {name: own(x) for name, x in special.items()}
        self._only_parts: dict[str, bool] = {}
        self._compiled: dict[str, jinja2.Template] = {}

    def source(self, with_tools: bool = False) -> str | None:
        name = "tool_use" if with_tools and "tool_use" in self.sources else "default"
        return self.sources.get(name)

    def render(
        self,
        messages: Sequence[Message],
        advice: str,
        tools: object,
        variables: Mapping[str, Any],
        continues: bool,
    ) -> str:
        if (source := self.source(tools is not None)) is None:
            raise ModelError(f"{self.model} has no default chat template{advice}")
        for name in variables.keys() & {"messages", "tools"}:
            raise ArgumentError(f"a chat template's variable can't be named {name}")
        said = [_with_own_role(x) for x in messages]
        if continues:
            said[-1:] = [_tagged(said)]
        said = [_in_parts(x, always=self._takes_only_parts(source)) for x in said]
        text = self._rendered(source, said, advice, tools, variables, continues)
        return self._left_open(text) if continues else text

    def _takes_only_parts(self, source: str) -> bool:
        """The template of a model that sees may pass over a message that is a plain string."""

        def shows(content: object) -> bool:
            said = [{"role": "user", "content": content}]
            try:
                return _PROBE in self._rendered(source, said, "", None, {}, continues=False)
            except ModelError:
                return False

        if source not in self._only_parts:
            parts = [{"type": "text", "text": _PROBE}]
            self._only_parts[source] = "image" in source and not shows(_PROBE) and shows(parts)
        return self._only_parts[source]

    def _rendered(
        self,
        source: str,
        said: Sequence[Message],
        advice: str,
        tools: object,
        variables: Mapping[str, Any],
        continues: bool,
    ) -> str:
        usual = {**self.special, "documents": None, "add_generation_prompt": not continues}
        given = {**usual, **variables, "messages": said, "tools": tools}
        try:
            return self._template(source).render(given)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(f"the chat template of {self.model} failed: {error}{advice}") from None

    def _template(self, source: str) -> "jinja2.Template":
        from snell.llm.text import template_sandbox  # only a chat waits to import Jinja

        if source not in self._compiled:
            self._compiled[source] = template_sandbox.compiled(source)
        return self._compiled[source]

    def _left_open(self, text: str) -> str:
        before, found, after = text.rpartition(_OPEN_END)
        if not found:
            raise ModelError(
                f"the chat template of {self.model} drops the end of the last message, "
                "so it can't be continued"
            )
        is_trimmed = not after.startswith(" ")
        return before.rstrip() if is_trimmed else before


def _with_own_role(message: Message) -> Message:
    role = message.get("role")
    return {**message, "role": own(role)} if role in _ROLES else message


def _in_parts(message: Message, always: bool) -> Message:
    """With its content as a list of texts and images, if it has an image."""
    content = message.get("content")
    if not isinstance(content, str):
        return message
    texts = split_at_own(content, IMAGE) if IMAGE in content else [content]
    if len(texts) == 1 and not always:
        return message
    parts: list[Message] = []
    for text in texts:
        parts += {"type": "text", "text": text}, {"type": "image"}
    return {**message, "content": [x for x in parts[:-1] if x.get("text") != "" or not content]}


def _tagged(messages: Sequence[Message]) -> Message:
    """The last message, with a tag that shows where it ends and whether the template trims it."""
    content = messages[-1].get("content") if messages else None
    if not isinstance(content, str):
        raise ArgumentError("only a last message that has text can be continued")
    return {**messages[-1], "content": content + f"{_OPEN_END} "}
