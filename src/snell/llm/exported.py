"""A language model as one `.snell` file. docs/format.md specifies what it adds to a program's."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from snell import ArgumentError, ModelError, Program
from snell.llm.defaults import Defaults
from snell.llm.graphs import MAIN, SCORE
from snell.llm.source import Source
from snell.llm.tokenizer import Tokenizer
from snell.models.config import Config
from snell.runtime import saving, settings

FORMAT = 1
_MODEL, _TOKENIZER = "language model", "tokenizer.json"


def write(
    source: Source, path: str | os.PathLike[str], budget: float | None, threads: int | None
) -> None:
    if Path(path).suffix.lower() in (".gguf", ".safetensors"):  # it may be the model itself
        raise ArgumentError(f"{path} names another kind of file: export to a .snell file")
    text = source.tokenizer
    about = {x: getattr(source, x) for x in ("quant", "kv_dtype", "context", "vocabulary", "short")}
    about |= {"format": FORMAT, "generation_config": source.defaults.stored}
    about |= {"chat_template": text.template, "special_tokens": text.special}
    extras = {_MODEL: json.dumps(about).encode(), _TOKENIZER: text.native.to_str().encode()}
    saving.save(source.program([MAIN, SCORE], budget, threads), path, extras)


class Exported(Source):
    def __init__(
        self, path: Path, quant: str, context: int | None, kv_dtype: str | None, device: str | None
    ) -> None:
        self.name, self.device, self.file = str(path), device, saving.Saved(path)
        if not {_MODEL, _TOKENIZER} <= self.file.extras.keys():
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
        self.context = context or most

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
        return Tokenizer(self.name, native, self.about.get("chat_template"), special)

    def read_defaults(self) -> Defaults:
        return Defaults.parse(self.about.section("generation_config").raw)

    def program(self, entries: Sequence[str], budget: float | None, threads: int | None) -> Program:
        if missing := set(entries) - self.file.functions.keys():
            raise ModelError(f"{self.name} lacks the entry point {missing.pop()}")
        return self.file.program(settings.resolve(self.device, budget, threads), entries)
