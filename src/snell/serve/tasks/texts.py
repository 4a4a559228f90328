"""What requests to embed and to rerank share: what becomes of a text that is too long."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AliasChoices, Field

from snell.serve.bodies import Closed
from snell.serve.replies import RefusedError
from snell.tasks.texts.encoder import Encoder
from snell.tasks.texts.tokens import Reader, Tokens, too_long

MOST_TEXTS = 2048  # in one request


class Cutting(Closed):
    truncate: bool | None = Field(None, validation_alias=AliasChoices("truncate", "truncation"))
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None  # vLLM's. -1 is what fits

    def cuts(self, by_default: bool) -> bool:
        stated = by_default if self.truncate is None else self.truncate
        return stated or bool(self.truncate_prompt_tokens)

    def reader(self, encoder: Encoder) -> Reader:
        most = self.truncate_prompt_tokens or -1
        return encoder.reader if most < 0 else encoder.reader.limited_to(most)


def require_fit(texts: Sequence[Tokens], longest: int, param: str) -> None:
    if problem := too_long(texts, longest):
        message = f'{problem}: shorten the {param}, or send "truncate": true'
        raise RefusedError(400, message, "context_length_exceeded", param)
