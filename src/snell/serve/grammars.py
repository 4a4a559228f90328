"""Which tokens a JSON schema allows next. llguidance does the work."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from snell.llm.source import Source
from snell.serve.replies import RefusedError, invalid

# On one line: a small model can otherwise write white space for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any], strict: bool) -> str:
    """In llguidance's Lark. Unless it is `strict`, what can't be enforced is passed over."""
    return "%json " + json.dumps({**schema, "x-guidance": _STYLE | {"lenient": not strict}})


def literal(text: str) -> str:
    return json.dumps(text)


class Grammar:
    """And how far a text has got in it."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self.matcher, self.tokenizer = matcher, tokenizer

    def copy(self) -> "Grammar":
        return Grammar(self.matcher.deep_copy(), self.tokenizer)

    def allowed(self, count: int) -> NDArray[np.bool_]:
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._require_health()
        return np.unpackbits(bits, count=count, bitorder="little").view(np.bool_)

    def take(self, token: int) -> None:
        self.matcher.consume_token(token)
        self._require_health()

    def take_text(self, text: str) -> bool:
        return not text or self.matcher.consume_tokens(self.tokenizer.greedy_tokenize(text))

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def _require_health(self) -> None:
        if self.matcher.is_error():
            raise RefusedError(400, f"the schema can't be followed: {self.matcher.get_error()}")


class Vocabulary:
    def __init__(self, source: Source) -> None:
        native, ends = source.tokenizer.native, sorted(source.defaults.stop_tokens)
        size = max(source.vocabulary, native.get_vocab_size())
        try:
            self.tokenizer = LLTokenizer(native.to_str(), size, ends or None)
        except ValueError as error:
            message = f"this model's tokenizer allows no schema, tools or logprobs: {error}"
            raise invalid("model", message) from None

    def spelling(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token])

    def grammar(self, lark: str, param: str) -> Grammar:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, lark, log_level=0, limits=limits)
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise invalid(param, f"the schema in {param} can't be enforced: {cause}")
        return Grammar(matcher, self.tokenizer)
