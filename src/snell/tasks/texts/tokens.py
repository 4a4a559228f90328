"""From texts, or pairs of them, to tokens that fit the model."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from snell import ArgumentError
from snell.llm.text.chat_template import ChatTemplates
from snell.llm.tokenizer import encoded, require_text
from snell.tasks.texts.modules import Modules
from snell.tasks.traced import TracedEncoder

AT_ONCE = 256  # texts: the tokenizer's own records of them are large
CHARACTERS = 16  # for each token that fits, beyond which a text is shortened before it is read


class TruncationWarning(UserWarning):
    """A text has more tokens than the model reads, and the rest of it was left out."""


class Tokens(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int]  # which text of a pair each is from
    prompt: int = 0  # how many are the prompt's, or come before it
    is_cut: bool = False


class Reader:
    """It cuts what is too long as sentence-transformers does."""

    def __init__(self, modules: Modules, traced: TracedEncoder) -> None:
        self.stored = traced.tokenizer
        self.chat = modules.chat if self.stored.template else None
        self.longest, self.vocabulary = traced.longest, traced.vocabulary
        self.native = native = tokenizers.Tokenizer.from_str(self.stored.json)
        native.no_truncation()
        native.no_padding()
        native.encode_special_tokens = self.stored.splits_special
        if modules.lowers_case:
            own = [native.normalizer] if native.normalizer else []
            native.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        self.templates = ChatTemplates(modules.files.model, self.stored.template, self.stored.named)

    def texts(self, texts: Sequence[str], prompt: str) -> list[Tokens]:
        prompt = require_text(prompt, "the prompt")
        given = [self._shortened(x, f"text {n + 1}") for n, x in enumerate(texts)]
        if self.chat:
            return self._chats([{"user": x} for x in given], prompt)
        count = self._prompt_tokens(prompt)
        return [x._replace(prompt=count) for x in self._plain([prompt + x for x in given])]

    def pairs(self, query: str, texts: Sequence[str], prompt: str) -> list[Tokens]:
        prompt, query = require_text(prompt, "the prompt"), self._shortened(query, "the query")
        given = [self._shortened(x, f"text {n + 1}") for n, x in enumerate(texts)]
        if self.chat:
            return self._chats([{"query": query, "document": x} for x in given], prompt)
        return self._plain([(prompt + query, x) for x in given])

    def as_given(self, ids: Sequence[int]) -> Tokens:
        """Nothing is put around them."""
        kept = ids[: self.longest]
        return self._vetted(Tokens(kept, [0] * len(kept), is_cut=len(kept) < len(ids)))

    def limited_to(self, tokens: int) -> "Reader":
        twin = copy.copy(self)
        twin.longest = min(tokens, self.longest)
        return twin

    def start_of(self, text: str, tokens: int) -> str:
        """As much of it as so many tokens spell."""
        text = self._shortened(text, "a text")
        offsets = self.native.encode_batch([text], add_special_tokens=False)[0].offsets
        return text if len(offsets) <= tokens else text[: offsets[tokens - 1][1]]

    def _shortened(self, text: str, what: str) -> str:
        """Enough of it to be far too long still, so that a huge text costs little."""
        require_text(text, what)
        size = CHARACTERS * self.longest
        while size < len(text):
            part = text[-size:] if self.stored.cuts_start else text[:size]
            if len(encoded(self.native, part, special=False)) > 2 * self.longest:
                return part
            size *= 4
        return text

    def _prompt_tokens(self, prompt: str) -> int:
        ids = encoded(self.native, prompt, special=True) if prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self.stored.special_ids)

    def _plain(self, inputs: Sequence[Any]) -> list[Tokens]:
        groups = (inputs[start : start + AT_ONCE] for start in range(0, len(inputs), AT_ONCE))
        encodings = (x for group in groups for x in self.native.encode_batch_fast(group))
        return [self._vetted(self._fitted(x)) for x in encodings]

    def _fitted(self, encoding: tokenizers.Encoding) -> Tokens:
        """The special tokens stay."""
        ids, types = encoding.ids, encoding.type_ids
        if len(ids) <= self.longest:
            return Tokens(ids, types)
        owners = encoding.sequence_ids
        places = [[n for n, x in enumerate(owners) if x == owner] for owner in (0, 1, None)]
        first, second, kept = places
        if (room := self.longest - len(kept)) < 1:
            raise ArgumentError(f"{self.longest} tokens leave no room for a text")
        for own, share in zip(places, _shares(len(first), len(second), room), strict=False):
            kept += own[len(own) - share :] if self.stored.cuts_start else own[:share]
        kept.sort()
        return Tokens([ids[n] for n in kept], [types[n] for n in kept], is_cut=True)

    def _chats(self, chats: Sequence[dict[str, str]], prompt: str) -> list[Tokens]:
        """Each has a text for each role. What the template ends with stays, as a model answers
        at the last token."""
        system, found = {"system": prompt} if prompt else {}, []
        for chat in chats:
            ids = self._rendered(system | chat)
            if is_cut := len(ids) > self.longest:
                ending = self._ending(system, chat)[-self.longest :]
                ids = ids[: self.longest - len(ending)] + ending
            found.append(self._vetted(Tokens(ids, [0] * len(ids), is_cut=is_cut)))
        return found

    def _ending(self, system: dict[str, str], chat: dict[str, str]) -> list[int]:
        """The tokens that end a chat, whatever is said in it."""
        one, other = (self._rendered(system | dict.fromkeys(chat, x)) for x in ("0", "a b c"))
        count = 0
        while count < min(len(one), len(other)) and one[-count - 1] == other[-count - 1]:
            count += 1
        return one[len(one) - count :]

    def _rendered(self, chat: dict[str, str]) -> list[int]:
        assert self.chat
        messages: list[Any] = [
            {"role": role, "content": [{"type": "text", "text": x}] if self.chat.has_parts else x}
            for role, x in chat.items()
        ]
        variables = {"add_generation_prompt": False, **self.chat.variables}
        text = self.templates.render(messages, "", None, variables, False)
        return encoded(self.native, text, special=False)

    def _vetted(self, tokens: Tokens) -> Tokens:
        if not tokens.ids:
            raise ArgumentError("a text has no tokens, and this model adds none of its own")
        if (last := max(tokens.ids)) >= self.vocabulary:
            raise ArgumentError(f"the model has no token {last}")
        return tokens


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each of two texts keeps. The longer one gives way first."""
    if first > second:
        shorter, longer = _shares(second, first, room)
        return longer, shorter
    kept = min(first, room // 2)
    return kept, room - kept


def too_long(texts: Sequence[Tokens], longest: int) -> str | None:
    """A sentence that names those that were cut, if any were."""
    cut = [str(n + 1) for n, x in enumerate(texts) if x.is_cut]
    if not cut:
        return None
    listed = ", ".join(cut[:5]) + f" and {len(cut) - 5} more" * (len(cut) > 5)
    subject = f"text {listed} has" if len(cut) == 1 else f"texts {listed} have"
    return f"{subject} more tokens than the {longest} that the model reads"


def report_cuts(texts: Sequence[Tokens], longest: int, truncate: bool) -> None:
    """For a public method, whose caller the warning names."""
    if (problem := too_long(texts, longest)) and not truncate:
        raise ArgumentError(problem)
    if problem:
        warnings.warn(f"{problem}, and the rest is left out", TruncationWarning, stacklevel=3)
