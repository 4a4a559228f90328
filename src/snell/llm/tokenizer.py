"""Text to tokens and back, with the model's own tokenizer and chat template."""

import datetime
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tokenizers

from snell import ArgumentError, ModelError
from snell.models.files import Files


class Tokenizer:
    def __init__(self, files: Files) -> None:
        self.model = files.model
        text = files.text("tokenizer.json", required=True)
        try:
            self.native = tokenizers.Tokenizer.from_str(text or "")
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"tokenizer.json of {files.model} can't be read: {error}") from None
        self.native.no_truncation()
        self.native.no_padding()
        config = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        named = {key: x.get("content") if isinstance(x, dict) else x for key, x in config.items()}
        self.special = {
            key: x for key, x in named.items() if key.endswith("_token") and isinstance(x, str)
        }
        template = files.text("chat_template.jinja") or config.get("chat_template")
        if isinstance(template, list):
            template = next(
                (x.get("template") for x in template if x.get("name") == "default"), None
            )
        self.template: str | None = template

    def encode(self, prompt: str, raw: bool) -> list[int]:
        """A chat template writes its own special tokens, so the tokenizer must not add more."""
        raw = raw or self.template is None
        text = prompt if raw else self._render([{"role": "user", "content": prompt}])
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the prompt isn't valid Unicode: {error.reason}") from None
        return list(self.native.encode(text, add_special_tokens=raw).ids)

    def decoder(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Gives the text that each next token adds, holding back a character until it is whole."""
        # Whether a token starts with a space can depend on there being one before it.
        tail = list(prompt[-8:])
        stream = tokenizers.decoders.DecodeStream(tail, skip_special_tokens=True)
        return lambda token: stream.step(self.native, token) or ""

    def _render(self, messages: Sequence[dict[str, str]]) -> str:
        import jinja2.sandbox  # only a chat needs it

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
            return json.dumps(
                value, ensure_ascii=ensure_ascii, **options
            )  # Jinja's own escapes HTML

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = to_json
        helpers = {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
        try:
            template = sandbox.from_string(self.template or "", helpers | self.special)
            return template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(
                f"the chat template of {self.model} failed: {error}; --raw skips it"
            ) from None
