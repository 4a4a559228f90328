"""Text to tokens and back, with the model's own tokenizer and chat template."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import tokenizers

from snell import ArgumentError, ModelError
from snell.llm.decoder import Decoder
from snell.models.files import Files

if TYPE_CHECKING:
    import jinja2

Message = dict[str, Any]  # a role, its content, and whatever else a template reads


def _special(config: Mapping[str, Any]) -> dict[str, str]:
    named = {key: x.get("content") if isinstance(x, dict) else x for key, x in config.items()}
    return {key: x for key, x in named.items() if key.endswith("_token") and isinstance(x, str)}


def read(files: Files) -> "Tokenizer":
    text = files.text("tokenizer.json", required=True)
    try:
        native = tokenizers.Tokenizer.from_str(text or "")
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"tokenizer.json of {files.model} can't be read: {error}") from None
    native.no_truncation()
    native.no_padding()
    config = files.json("tokenizer_config.json")
    _add_tokens(native, config.get("added_tokens_decoder") or {}, files.model)
    special = _special(config) | _special(files.json("special_tokens_map.json"))
    template = files.text("chat_template.jinja") or config.get("chat_template")
    template = template or files.json("chat_template.json").get("chat_template")
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(named, {}).get("template", template)
    return Tokenizer(files.model, native, template, special)


def _add_tokens(native: tokenizers.Tokenizer, listed: Any, model: str) -> None:
    """Tokens that only tokenizer_config.json knows. They must get its ids."""
    try:
        for number, fields in sorted((int(n), x) for n, x in listed.items()):
            if native.token_to_id(text := fields["content"]) is None:
                native.add_tokens([tokenizers.AddedToken(**fields)])
                if native.token_to_id(text) != number:
                    raise ValueError(f"{text!r} can't have the id {number}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"added_tokens_decoder of {model} is invalid: {error}") from None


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
    template: object
    special: Mapping[str, str]  # the tokens that a template may name, such as bos_token

    def encode(self, prompt: str, raw: bool) -> list[int]:
        require_text(prompt, "the prompt")
        if raw or self.template is None:
            return self.tokens(prompt, special=True)
        return self.encode_chat([{"role": "user", "content": prompt}], "; --raw does without one")

    def encode_chat(self, messages: Sequence[Message], advice: str = "") -> list[int]:
        """A chat template writes its own special tokens, so the tokenizer must not add more."""
        text = require_text(self.render(messages, advice), "what the chat template wrote")
        return self.tokens(text, special=False)

    def tokens(self, text: str, special: bool) -> list[int]:
        """With the tokenizer's own `special` ones around them, such as BOS."""
        return encoded(self.native, text, special)

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self.native.get_vocab()))

    def decoder(self, continues: bool) -> Decoder:
        """If the text `continues` a prompt, a space at its start is kept."""
        return Decoder(
            self.native, self.native.encode("a", add_special_tokens=False).ids * continues
        )

    def render(self, messages: Sequence[Message], advice: str = "", tools: object = None) -> str:
        if not isinstance(self.template, str):
            raise ModelError(f"{self.model} has no default chat template{advice}")
        try:
            return self._compiled.render(
                messages=messages, add_generation_prompt=True, tools=tools, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(f"the chat template of {self.model} failed: {error}{advice}") from None

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        import jinja2.sandbox  # only a chat needs it

        # This tag only marks the assistant's words for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", str(self.template))

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
            """Jinja's own filter escapes HTML."""
            return json.dumps(value, ensure_ascii=ensure_ascii, **options)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = to_json
        helpers = {"raise_exception": refuse, "strftime_now": time.strftime}
        return sandbox.from_string(source, {**helpers, **self.special})
