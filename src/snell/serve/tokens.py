"""/tokenize and /detokenize, in the shapes of both llama.cpp and vLLM."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from snell.llm.text import long_text
from snell.serve import results
from snell.serve.batcher import Batcher
from snell.serve.bodies import Closed, Items
from snell.serve.models import Served
from snell.serve.openai import chats, requests
from snell.serve.replies import invalid, reply

router = APIRouter()


class Tokenize(Closed):
    model: str | None = None
    add_special: bool | None = Field(
        default=None, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    # llama.cpp's
    content: str | None = None
    parse_special: bool = True
    with_pieces: bool = False
    # vLLM's: a prompt, or a chat
    prompt: str | None = None
    return_token_strs: bool = False
    messages: Items[dict[str, Any]] | None = None
    tools: Items[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class Detokenize(Closed):
    model: str | None = None
    tokens: Annotated[Items[requests.Token], Field(max_length=4 * chats.MOST_COUNTED)]


@router.post("/tokenize")
async def tokenize(body: Tokenize, models: Served) -> Response:
    model = models.language(body.model)
    if sum(x is not None for x in (body.content, body.prompt, body.messages)) != 1:
        raise invalid("prompt", "give one of content, prompt and messages")
    if body.messages is None:
        with model.places(1):
            tokens = await asyncio.to_thread(_of_text, model, body)
    elif body.add_special:
        raise invalid("add_special_tokens", "a chat's template writes its special tokens itself")
    else:
        fields = body.model_dump(include=set(requests.Chat.model_fields))
        tokens = await chats.tokens(models, requests.Chat.model_validate(fields))
    return results.as_json(await asyncio.to_thread(_described, model, body, tokens), len(tokens))


def _of_text(model: Batcher, body: Tokenize) -> list[int]:
    """By default, vLLM adds tokens such as BOS, and llama.cpp doesn't."""
    tokenizer = model.source.tokenizer
    text = chats.countable(model.source, body.prompt or body.content or "")
    adds = body.prompt is not None if body.add_special is None else body.add_special
    if body.parse_special:
        return tokenizer.tokens(text, special=adds)
    before, after = long_text.surrounding(tokenizer.native) if adds else ([], [])
    return [*before, *tokenizer.controls.encode(text), *after]


def _described(model: Batcher, body: Tokenize, tokens: list[int]) -> dict[str, Any]:
    found: dict[str, Any] = {"tokens": tokens, "count": len(tokens)}
    found |= {"max_model_len": model.source.context, "token_strs": None}
    if body.return_token_strs:
        found["token_strs"] = list(map(model.source.tokenizer.native.id_to_token, tokens))
    if body.with_pieces:
        spellings = model.vocabulary.spellings
        found["tokens"] = [{"id": x, "piece": _piece(spellings[x])} for x in tokens]
    return found


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:  # part of a character
        return list(spelling)


@router.post("/detokenize")
async def detokenize(body: Detokenize, models: Served) -> Response:
    model = models.language(body.model)
    if (last := max(body.tokens, default=0)) >= (count := model.source.vocabulary):
        raise invalid("tokens", f"tokens has the token {last}, and the model has {count}")
    decode = model.source.tokenizer.native.decode
    with model.places(1):
        text = await asyncio.to_thread(decode, body.tokens, skip_special_tokens=False)
    return reply({"content": text, "prompt": text})
