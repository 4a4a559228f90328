"""From `json_schema`, `regex` or `grammar`, as `generate` and `chat` take them, to a grammar."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from snell import ArgumentError
from snell.llm.constraints import rules
from snell.llm.constraints.grammars import Grammar, Vocabulary
from snell.llm.memo import remembered
from snell.llm.sources.source import Source
from snell.llm.text import small_files
from snell.llm.thoughts import ThoughtReader
from snell.llm.tokenizer import require_text


@remembered
def _vocabulary(source: Source) -> Vocabulary:
    return Vocabulary(source)


def grammar(source: Source, option: str, value: Any, reader: ThoughtReader | None) -> Grammar:
    """What a schema can't enforce is passed over, with a warning."""
    what = {"json_schema": "the schema", "regex": "the regex", "grammar": "the grammar"}[option]
    if isinstance(value, os.PathLike):
        value = small_files.read(value, what)

    def made(format_of: Callable[[Any], rules.Format]) -> Grammar:
        try:
            wanted = format_of(value)
        except (ValueError, TypeError, RecursionError) as error:
            raise ArgumentError(f"{what} isn't valid: {error}") from None
        lark = rules.answer_rules([wanted.rule], reader)
        return _vocabulary(source).grammar(lark, what, wanted.given)

    if option != "json_schema":
        require_text(value, what)
        return made(rules.of_regex if option == "regex" else rules.of_grammar)
    try:
        return made(partial(rules.of_schema, strict=True))
    except ArgumentError as error:
        lenient = made(rules.of_schema)
        warnings.warn(f"part of {error}", stacklevel=2)
        return lenient
