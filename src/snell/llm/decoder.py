"""Tokens to text, one at a time."""

import tokenizers

LONGEST_HOLD = 32  # tokens, after which bytes that never became a character are let go


class Decoder:
    """Turns tokens into text as they come, holding back a character until it is whole.

    The library's own stream raises on bytes that aren't UTF-8, which a model may well sample.
    """

    def __init__(self, native: tokenizers.Tokenizer, before: list[int]) -> None:
        self.native, self.before, self.held = native, before, list[int]()

    def step(self, token: int) -> str:
        self.held.append(token)
        unfinished = self.native.decode(self.held).endswith("\ufffd")
        return "" if unfinished and len(self.held) < LONGEST_HOLD else self.flush()

    def flush(self) -> str:
        # Whether a token starts with a space can depend on there being one before it.
        old, new = self.native.decode(self.before), self.native.decode(self.before + self.held)
        text: str = new[len(old) :] if new.startswith(old) else self.native.decode(self.held)
        self.before, self.held = self.held if text else self.before + self.held, []
        return text
