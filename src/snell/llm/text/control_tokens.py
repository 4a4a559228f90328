"""Tokenising a chat so that only its template makes control tokens.

A chat is tokenised whole, as its model's own tools do it. If that makes a control token from a
caller's text, it is tokenised again by a twin of the tokenizer that knows each control token only
under a secret alias, with the aliases put where the template wrote the tokens.
"""

import json
import re
import secrets
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from snell.llm.text.authorship import outline


def _control_tokens(
    native: tokenizers.Tokenizer, templates: Iterable[str], named: Iterable[str]
) -> dict[int, str]:
    """The special tokens, and the markers of turns that some tokenizers forget to call special.

    A pair of tags such as <think> and </think> is markup within a turn, which answers hold as text.
    """
    added = native.get_added_tokens_decoder()
    spellings = {x.content for x in added.values()}
    markers = set(re.findall(r"<[^<>\s]+>|\[[^][\s]+\]", "\n".join(templates)))
    closings = {x for x in spellings | markers if x.startswith("</")}
    markers -= closings | {x.replace("</", "<") for x in closings}
    markers |= {x for x in spellings if re.fullmatch(r"<[|\uff5c].+[|\uff5c]>", x)}
    markers |= set(named) & spellings
    found = {n: x.content for n, x in added.items() if x.special or x.content in markers}
    return {n: x for n, x in found.items() if x.strip()}


class ControlTokens:
    def __init__(
        self, native: tokenizers.Tokenizer, templates: Iterable[str], named: Iterable[str]
    ) -> None:
        self.native, self.spellings = native, _control_tokens(native, templates, named)
        self._twin: _Twin | None = None
        self._making_twin = threading.Lock()

    def encode(self, text: str) -> list[int]:
        plain, own = str.__str__(text), outline(text)
        # The call for a batch is the one that lets other threads run.
        (encoding,) = self.native.encode_batch([plain], add_special_tokens=False)
        tokens: list[int] = encoding.ids
        places = (n for n, token in enumerate(tokens) if token in self.spellings)
        spans = (encoding.token_to_chars(n) or (0, len(plain)) for n in places)
        if all(plain[start:end] == own[start:end] for start, end in spans):
            return tokens
        del encoding, tokens
        with self._making_twin:
            self._twin = self._twin or _Twin(self.native, self.spellings)
        return self._twin.encode(plain, own)


class _Twin:
    def __init__(self, native: tokenizers.Tokenizer, spellings: Mapping[int, str]) -> None:
        secret = secrets.token_hex(12)
        self.aliases = {x: f"<{secret}:{n}>" for n, x in spellings.items()}
        longest_first = sorted(self.aliases, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)))
        described = json.loads(native.to_str())
        for token in described["added_tokens"]:
            token["content"] = self.aliases.get(token["content"], token["content"])
        _rename(described["model"], self.aliases)
        self.native = tokenizers.Tokenizer.from_str(json.dumps(described))

    def encode(self, text: str, own: str) -> list[int]:
        parts, position = list[str](), 0
        for found in self.pattern.finditer(own):
            if text.startswith(found[0], found.start()):
                parts += text[position : found.start()], self.aliases[found[0]]
                position = found.end()
        aliased = "".join([*parts, text[position:]])
        return list(self.native.encode_batch_fast([aliased], add_special_tokens=False)[0].ids)


def _rename(model: dict[str, Any], aliases: Mapping[str, str]) -> None:
    """A control token may also be in the vocabulary, where plain text could merge into it."""
    if isinstance(model["vocab"], list):
        model["vocab"] = [(aliases.get(piece, piece), score) for piece, score in model["vocab"]]
    else:
        model["vocab"] = {aliases.get(piece, piece): n for piece, n in model["vocab"].items()}
    if "merges" in model:
        apart = aliases.keys().isdisjoint
        model["merges"] = [(a, b) for a, b in model["merges"] if apart((a, b, a + b))]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
