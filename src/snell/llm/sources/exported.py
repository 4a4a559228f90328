"""A language model as one `.snell` file. docs/format.md specifies what it adds to a program's."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from snell import ArgumentError, ModelError, Program
from snell.driver import saving, settings
from snell.driver.loading import load_entries
from snell.llm import end_tokens
from snell.llm.decoding.defaults import Defaults
from snell.llm.graphs import SCORE, Capacity
from snell.llm.sources import older_exports
from snell.llm.sources.source import Source
from snell.llm.tokenizer import Tokenizer
from snell.models.config import Config

FORMAT = 4
_MODEL, _TOKENIZER = "language model", "tokenizer.json"
_SIZES = "context", "cache_tokens", "batch", "page", "window", "window_pages", "slots"


def write(
    source: Source, path: str | os.PathLike[str], budget: float | None, threads: int | None
) -> None:
    if Path(path).suffix.lower() in (".gguf", ".safetensors"):  # it may be the model itself
        raise ArgumentError(f"{path} names another kind of file: export to a .snell file")
    text, entries = source.tokenizer, [*source.entries, SCORE]
    about = {x: getattr(source, x) for x in ("quant", "kv_dtype", "vocabulary", "short", "rereads")}
    about |= {x: getattr(source.capacity, x) for x in _SIZES}
    about |= {"format": FORMAT, "generation_config": source.defaults.stored}
    about |= {"special_tokens": text.special, "chat_bos": text.chat_bos}
    about["chat_template"] = text.templates.sources.get("default", text.template)
    about["tool_use_template"] = text.templates.sources.get("tool_use")
    extras = {_MODEL: json.dumps(about).encode(), _TOKENIZER: text.native.to_str().encode()}
    source.program(entries, budget, threads)._save(path, extras)


def is_language_model(file: saving.Saved) -> bool:
    return {_MODEL, _TOKENIZER} <= file.extras.keys()


class Exported(Source):
    def __init__(
        self, path: Path, quant: str, context: int | None, kv_dtype: str | None, device: str | None
    ) -> None:
        self.name, self.device, self.file = str(path), device, saving.Saved(path)
        if not is_language_model(self.file):
            raise ModelError(f"{path} holds a program, not a language model from `snell export`")
        self.about = about = Config(self._json(), self.name)
        if (version := about.count("format")) > FORMAT:
            raise ModelError(
                f"{path} has a model in the newer format {version}, and this snell reads {FORMAT}; "
                "upgrade snell"
            )
        self.quant, self.kv_dtype = str(about.get("quant")), str(about.get("kv_dtype"))
        self.vocabulary, most = about.count("vocabulary"), about.count("context")
        self.short = about.count("short", 0, zero=True) or None
        self.rereads = version == 1 or about.flag("rereads")
        # Format 1 has one page, of the whole context.
        sizes = {"cache_tokens": most, "batch": 1, "page": most}
        sizes = {name: about.count(name, usual) for name, usual in sizes.items()}
        if window := about.count("window", 0, zero=True):
            sizes |= {"window": window, "window_pages": about.count("window_pages")}
        self.stored = Capacity(most, **sizes, slots=about.count("slots", 0, zero=True))
        if 0 < self.stored.slots < 2 * self.stored.batch:
            about.refuse("slots", ": each text of a batch needs two")
        if window and self.stored.window_pages < self.stored.pages_for_windows(window, 1):
            about.refuse("window_pages", f": a window of {window} tokens needs more")
        self.draft_rows = min(self.draft_rows, self.stored.batch)
        for option, asked, held in (
            ("quant", quant, self.quant),
            ("kv-dtype", kv_dtype, self.kv_dtype),
        ):
            if asked not in (None, "auto", held):
                raise ArgumentError(
                    f"{path} was exported with --{option} {held}, so it can't be {asked}"
                )
        if context is not None and not (isinstance(context, int) and 1 <= context <= most):
            raise ArgumentError(
                f"the context must be from 1 to {most} for this export, not {context}"
            )
        self.capacity = replace(self.stored, context=context or most, batch=1)

    def widened(self, cache_tokens: int | None, batch: int | None) -> Capacity:
        for option, asked, held in (
            ("cache-tokens", cache_tokens, self.stored.cache_tokens),
            ("max-batch", batch, self.stored.batch),
        ):
            if (asked or 0) > held:
                raise ArgumentError(
                    f"{self.name} was exported with --{option} {held}, so it can't be {asked}"
                )
        tokens, batch = cache_tokens or self.stored.cache_tokens, batch or self.stored.batch
        return replace(self.capacity, cache_tokens=tokens, batch=batch, rows=batch)

    def _json(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.file.extras[_MODEL].read().tobytes()))
        except (TypeError, ValueError) as error:
            raise ModelError(f"{self.name} describes its model wrongly: {error}") from None

    def read_tokenizer(self) -> Tokenizer:
        try:
            native = tokenizers.Tokenizer.from_buffer(self.file.extras[_TOKENIZER].read().tobytes())
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"the tokenizer of {self.name} can't be read: {error}") from None
        special = dict(self.about.section("special_tokens").raw)
        template = self.about.get("chat_template")
        if isinstance(template, str) and (tool_use := self.about.get("tool_use_template")):
            template = {"default": template, "tool_use": tool_use}
        found = Tokenizer(self.name, native, template, special)
        if self._is_older:
            return older_exports.completed(found, self._settings)
        if self.about.get("chat_bos") is None:
            return found
        bos = self.about.count("chat_bos", most=self.vocabulary - 1, zero=True)
        return replace(found, chat_bos=bos)

    def read_defaults(self) -> Defaults:
        ends = older_exports.ends(self.tokenizer, self._settings) if self._is_older else []
        return Defaults.parse(end_tokens.added_to(self._settings, ends))

    @property
    def _settings(self) -> Mapping[str, Any]:
        return self.about.section("generation_config").raw

    @property
    def _is_older(self) -> bool:
        return "chat_bos" not in self.about.raw

    def program(self, entries: Sequence[str], budget: float | None, threads: int | None) -> Program:
        if missing := set(entries) - self.file.functions.keys():
            raise ModelError(f"{self.name} lacks the entry point {missing.pop()}")
        return load_entries(self.file, entries, settings.resolve(self.device, budget, threads))
