"""Text to tokens and back, with the model's own tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import tokenizers

from snell import ArgumentError, ModelError
from snell.llm.text import tokenizer_config
from snell.llm.text.chat_template import ChatTemplates, Message
from snell.llm.text.control_tokens import ControlTokens
from snell.llm.text.decoder import Decoder
from snell.models.files import Files

UNUSED = "\uffffunused "  # and its id spell a token that has no text
_NONE: Mapping[str, Any] = MappingProxyType({})


def read(files: Files) -> "Tokenizer":
    text = files.text("tokenizer.json", required=True)
    try:
        native = tokenizers.Tokenizer.from_str(text or "")
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"tokenizer.json of {files.model} can't be read: {error}") from None
    native.no_truncation()
    native.no_padding()
    config = files.json(tokenizer_config.NAME)
    named, unnamed = tokenizer_config.special_tokens(files, config)
    tokenizer_config.add_listed(native, config, files.model)
    tokenizer_config.make_whole(native, [*named.values(), *unnamed])
    return Tokenizer(files.model, native, tokenizer_config.chat_templates(files, config), named)


def require_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{what} isn't valid Unicode: {error.reason}") from None
    return text


def encoded(native: tokenizers.Tokenizer, text: str, special: bool) -> list[int]:
    """The call for a batch is the one that lets other threads run."""
    return list(native.encode_batch_fast([text], add_special_tokens=special)[0].ids)


@dataclass(frozen=True)
class Tokenizer:
    model: str
    native: tokenizers.Tokenizer
    template: object  # as the model stores it: one, several by name, or None
    special: Mapping[str, str]  # the tokens that a template may name, such as bos_token
    chat_bos: int | None = None  # what a chat starts with, whether or not its template writes it

    def encode(self, prompt: str, raw: bool) -> list[int]:
        require_text(prompt, "the prompt")
        if raw or self.template is None:
            return self.tokens(prompt, special=True)
        return self.encode_chat([{"role": "user", "content": prompt}], "; --raw does without one")

    def encode_chat(
        self,
        messages: Sequence[Message],
        advice: str = "",
        tools: object = None,
        *,
        variables: Mapping[str, Any] = _NONE,
        continues: bool = False,
    ) -> list[int]:
        text = self.render(messages, advice, tools, variables=variables, continues=continues)
        return self.encode_rendered(text)

    def render(
        self,
        messages: Sequence[Message],
        advice: str = "",
        tools: object = None,
        *,
        variables: Mapping[str, Any] = _NONE,
        continues: bool = False,
    ) -> str:
        """The text of a chat's prompt, which remembers what the template wrote itself.

        The template also gets `variables`. If the answer `continues` the last message, that
        message is left open. `advice` ends the message of an error.
        """
        return self.templates.render(messages, advice, tools, variables, continues)

    def encode_rendered(self, text: str) -> list[int]:
        """The tokens of what `render` gave. Only the template's own text makes control tokens."""
        tokens = self.controls.encode(require_text(text, "what the chat template wrote"))
        if self.chat_bos is None or tokens[:1] == [self.chat_bos]:
            return tokens
        return [self.chat_bos, *tokens]

    @cached_property
    def templates(self) -> ChatTemplates:
        return ChatTemplates(self.model, self.template, self.special)

    @cached_property
    def controls(self) -> ControlTokens:
        return ControlTokens(self.native, self.templates.sources.values(), self.special.values())

    def tokens(self, text: str, special: bool) -> list[int]:
        """With the tokenizer's own `special` ones around them, such as BOS."""
        return encoded(self.native, text, special)

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.native.get_vocab()))

    def tokens_within(self, markup: Sequence[str]) -> list[str]:
        """The spellings of the added tokens that these texts have."""
        text = "\0".join(markup)
        return [x for x in self._added if x in text]

    @cached_property
    def _added(self) -> list[str]:
        return [x.content for x in self.native.get_added_tokens_decoder().values()]

    def decoder(self, continues: bool) -> Decoder:
        """If the text `continues` a prompt, a space at its start is kept."""
        return Decoder(
            self.native, self.native.encode("a", add_special_tokens=False).ids * continues
        )
