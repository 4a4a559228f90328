"""Tokens to text, one at a time."""

import codecs
import re
from collections.abc import Iterable

import tokenizers

_ONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # as SentencePiece spells a byte
_NOT_TEXT = "\ufffd"


def _byte_alphabet() -> dict[str, int]:
    """A byte-level vocabulary spells a printable byte as itself, and the others in order after."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(x) for x in letters if ord(x) < 256]
    others = sorted(set(range(256)).difference(printable))
    return dict(zip(letters, printable + others, strict=True))


_BYTES = _byte_alphabet()


class Decoder:
    """Turns tokens into text as they come, holding back only the bytes of an unfinished character.

    The library's own stream raises on bytes that aren't UTF-8, which a model may well sample.
    """

    def __init__(self, native: tokenizers.Tokenizer, before: list[int]) -> None:
        self.native = native
        self._before = before  # whether a token starts with a space can depend on there being one
        self._spelled = set[int | None]()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def spell(self, tokens: Iterable[str]) -> None:
        """Write these tokens out even if they are special, and so would be silent."""
        self._spelled.update(map(self.native.token_to_id, tokens))

    def step(self, token: int) -> str:
        return self._utf8.decode(self._bytes(token))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)

    def silent(self, token: int) -> str:
        """The spelling of a special token that `step` leaves out. It is empty for any other."""
        if token in self._spelled or self.native.decode([token]):
            return ""
        return str(self.native.decode([token], skip_special_tokens=False))

    def _bytes(self, token: int) -> bytes:
        spelling = self.native.id_to_token(token)  # a model may have more rows than tokens
        if spelling is None or self.silent(token):
            return b""
        alone = self._decoded([token])
        if _NOT_TEXT in alone:
            self._before = self._before or self.native.encode("a", add_special_tokens=False).ids
            if byte := _ONE_BYTE.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if set(spelling) <= _BYTES.keys():
                return bytes(_BYTES[x] for x in spelling)
        old, new = self._decoded(self._before), self._decoded([*self._before, token])
        self._before = [token]
        return (new[len(old) :] if new.startswith(old) else alone).encode()

    def _decoded(self, tokens: list[int]) -> str:
        return str(self.native.decode(tokens, skip_special_tokens=False))
