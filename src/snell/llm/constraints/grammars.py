"""Which tokens a grammar allows next."""

import json
import re
from collections.abc import Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from snell import ArgumentError
from snell.llm.constraints.rules import GIVEN
from snell.llm.sources.source import Source
from snell.llm.thought_forms import thought_form

_SPECIAL = b"\xff"  # llguidance takes any token that starts with this byte for a special one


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
            raise ArgumentError(f"the grammar can't be followed: {self.matcher.get_error()}")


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
    """A grammar takes the `tags` as text, so a decoder must spell them.

    They are the special tokens of a thought's markup, and of any further `markup`.
    """

    def __init__(self, source: Source, markup: Sequence[str] = ()) -> None:
        form = thought_form(source.tokenizer)
        self.tags = source.tokenizer.tokens_within([*markup, *(form.markup if form else ())])
        try:
            tokens = _Tokens(source, self.tags)
            self.tokenizer = LLTokenizer(TokenizerWrapper(tokens), eos_token=tokens.ends or None)
        except ValueError as error:
            problem = "this model's tokenizer allows no grammar, schema, tools or logprobs"
            raise ArgumentError(f"{problem}: {error}") from None
        self.spellings = tokens.tokens

    def grammar(self, lark: str, what: str, given: str | None = None) -> Grammar:
        """The rules may refer to a caller's own grammar, which is `given` apart from them."""
        # Where two tags start alike, llguidance would force that start as ordinary tokens.
        options = '%llguidance {"no_forcing": true}\n' if self.tags else ""
        parts = [{"lark_grammar": options + lark}]
        parts += [] if given is None else [{"name": GIVEN, "lark_grammar": given}]
        limits = LLParserLimits(verbose_errors=False)
        whole = json.dumps({"grammars": parts})
        matcher = LLMatcher(self.tokenizer, whole, log_level=0, limits=limits)
        if matcher.is_error():
            cause = re.split(r"\n +\d+ \| ", matcher.get_error())[0]  # then it quotes the grammar
            raise ArgumentError(f"{what} can't be enforced: {cause}")
        return Grammar(matcher, self.tokenizer)
