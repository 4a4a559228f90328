"""What a checkpoint says of its tokenizer beside tokenizer.json, read as transformers reads it."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from snell import ModelError
from snell.llm.text.chat_template import as_stored
from snell.models.files import Files

NAME = "tokenizer_config.json"
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_OLD_TEMPLATE_FILE = "chat_template.json"


def special_tokens(files: Files, config: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Those that a template may name, such as bos_token, and those that have no name."""
    if "added_tokens_decoder" not in config:  # a newer config leaves the older file stale
        config = {**config, **files.json("special_tokens_map.json")}
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    entries = {key: x for key, x in config.items() if key.endswith("_token")}
    entries |= extra if isinstance(extra, dict) else {}
    named = {key: text for key, x in entries.items() if (text := _content(x))}
    unnamed = map(_content, extra if isinstance(extra, list) else ())
    return named, [x for x in unnamed if x]


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def add_listed(native: tokenizers.Tokenizer, config: Mapping[str, Any], model: str) -> None:
    """Tokens that the config adds to tokenizer.json's, or changes. New ones must get its ids."""
    present = set(map(repr, native.get_added_tokens_decoder().values()))
    try:
        listed = config.get("added_tokens_decoder") or {}
        for number, fields in sorted((int(n), x) for n, x in listed.items()):
            token = tokenizers.AddedToken(**fields)
            if repr(token) in present:
                continue
            is_new = native.token_to_id(fields["content"]) is None
            native.add_tokens([token])
            if is_new and native.token_to_id(token.content) != number:
                raise ValueError(f"{token.content!r} can't have the id {number}")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"added_tokens_decoder of {model} is invalid: {error}") from None


def make_whole(native: tokenizers.Tokenizer, special: list[str]) -> None:
    """A special token that tokenizer.json has only as a piece of its vocabulary is never split."""
    added = {x.content for x in native.get_added_tokens_decoder().values()}
    if pieces := [x for x in special if x not in added and native.token_to_id(x) is not None]:
        native.add_special_tokens(pieces)


def chat_templates(files: Files, config: Mapping[str, Any]) -> object:
    """Templates in files of their own replace all that the config has."""
    own = as_stored({name: files.text(x) for name, x in _TEMPLATE_FILES.items()})
    found = own or config.get("chat_template")
    found = found or files.json(_OLD_TEMPLATE_FILE).get("chat_template")
    if not found and files.missed & {NAME, _OLD_TEMPLATE_FILE, *_TEMPLATE_FILES.values()}:
        return {}  # it may have one, so a prompt mustn't be taken as raw text
    return found or None
