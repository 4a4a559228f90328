"""Which tokens a grammar, such as a JSON schema, allows next. llguidance does the work."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from snell.llm import thoughts
from snell.llm.sources.source import Source
from snell.serve import schemas
from snell.serve.replies import RefusedError, invalid

OPENING, CLOSING = "<tool_call>", "</tool_call>"
# On one line: a small model can otherwise write white space for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL = b"\xff"  # llguidance takes any token that starts with this byte for a special one


def json_rule(schema: Mapping[str, Any], strict: bool) -> str:
    """In llguidance's Lark. Unless it is `strict`, what can't be enforced is passed over."""
    enforced = schema if strict else schemas.loosened(schema)
    return "%json " + json.dumps({**enforced, "x-guidance": _STYLE | {"lenient": not strict}})


def literal(text: str) -> str:
    return json.dumps(text)


def pattern(regex: str) -> str:
    return f"/{regex_to_lark(regex, '')}/"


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

    def after(self, text: str) -> "Grammar | None":
        """A copy that has taken this text, if the grammar allows it."""
        later, tokens = self.copy(), self.tokenizer.greedy_tokenize(text)
        return later if not tokens or later.matcher.consume_tokens(tokens) else None

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def _require_health(self) -> None:
        if self.matcher.is_error():
            raise RefusedError(400, f"the schema can't be followed: {self.matcher.get_error()}")


class _Tokens:
    """A tokenizer as llguidance wants one, in which `tags` are text even if they are special.

    Its own reading of tokenizer.json would turn a schema's "<s>" into the special token.
    """

    def __init__(self, source: Source, tags: Collection[str]) -> None:
        native, self.ends = source.tokenizer.native, sorted(source.defaults.stop_tokens)
        size = max(source.vocabulary, native.get_vocab_size())
        self._read = LLTokenizer(native.to_str(), size, self.ends or None, slices=[])
        self.bos_token_id, self.eos_token_id = None, self._read.eos_token
        added = native.get_added_tokens_decoder()
        self.tokens = [self._read.decode_bytes([n]) for n in range(size)]
        self.special_token_ids = []
        for token in filter(self._read.is_special_token, range(size)):
            is_added = token in added
            if not is_added and native.id_to_token(token) is not None:
                self.tokens[token] = _SPECIAL + self.tokens[token]
            is_text = is_added and (not added[token].special or added[token].content in tags)
            if not is_text or token in self.ends:
                self.special_token_ids.append(token)
        self._special = frozenset(self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._read.tokenize_bytes(text)
        spelled = b"".join(self.tokens[x] for x in tokens if x not in self._special)
        return tokens if spelled == text else self._read.greedy_tokenize(text.decode())


class Vocabulary:
    """A grammar takes the `tags` of calls and thoughts as text, so a decoder must spell them."""

    def __init__(self, source: Source) -> None:
        self.tags = (OPENING, CLOSING, *(thoughts.tags_of(source.tokenizer) or ()))
        try:
            tokens = _Tokens(source, self.tags)
            self.tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.ends or None)
        except ValueError as error:
            message = f"this model's tokenizer allows no schema, tools or logprobs: {error}"
            raise invalid("model", message) from None
        self.spellings = tokens.tokens

    def grammar(self, lark: str, param: str) -> Grammar:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, lark, log_level=0, limits=limits)
        if matcher.is_error():
            cause = re.split(r"\n +\d+ \| ", matcher.get_error())[0]  # then it quotes the grammar
            raise invalid(param, f"the schema in {param} can't be enforced: {cause}")
        return Grammar(matcher, self.tokenizer)
