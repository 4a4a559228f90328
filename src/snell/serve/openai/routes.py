"""The routes under /v1."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from snell.serve.batcher import Batcher
from snell.serve.models import Models, Served
from snell.serve.openai import prompts, requests
from snell.serve.openai.answers import ChatWriter, CompletionWriter, Writer
from snell.serve.replies import invalid, reply, unknown_model

router = APIRouter(prefix="/v1")


async def _until_sent() -> AsyncIterator[ExitStack]:
    with ExitStack() as stack:
        yield stack


UntilSent = Annotated[ExitStack, Depends(_until_sent)]


async def _client(request: Request) -> str:
    """It differs for each API key."""
    return str(request.state.client)


Client = Annotated[str, Depends(_client)]


def _language(models: Models, name: str | None) -> Batcher:
    """A request needn't name the only one."""
    if name is None and len(models.languages) != 1:
        raise invalid("model", "model is needed, unless the server has just one language model")
    return models.language(next(iter(models.languages)) if name is None else name)


@router.post("/chat/completions")
async def chat(body: requests.Chat, models: Served, client: Client, stack: UntilSent) -> Response:
    model, asked = _language(models, body.model), time.monotonic()
    stack.enter_context(model.places(body.n))
    choices = await asyncio.to_thread(prompts.for_chat, model, body, client)
    events = stack.enter_context(model.answering(choices, asked))
    writer = ChatWriter(model, choices, events, body.n, body.include_reasoning)
    return await _answer(writer, body)


@router.post("/completions")
async def complete(
    body: requests.Completion, models: Served, client: Client, stack: UntilSent
) -> Response:
    model, asked = _language(models, body.model), time.monotonic()
    given = requests.each(body.prompt, "prompt", requests.MOST_CHOICES // body.n)
    stack.enter_context(model.places(len(given) * body.n))
    choices = await asyncio.to_thread(prompts.for_completion, model, body, given, client)
    decode = model.source.tokenizer.native.decode
    texts = await asyncio.to_thread(lambda: [x if isinstance(x, str) else decode(x) for x in given])
    events = stack.enter_context(model.answering(choices, asked))
    return await _answer(CompletionWriter(model, choices, events, texts, body.echo), body)


async def _answer(writer: Writer, body: requests.Generating) -> Response:
    if not body.stream:
        return await writer.whole()
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    events = writer.stream(body.stream_options.include_usage)
    return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")


@router.get("/models")
async def list_models(models: Served) -> Response:
    return reply({"object": "list", "data": [_card(*x) for x in models.listed().items()]})


@router.get("/models/{name:path}")
async def describe_model(name: str, models: Served) -> Response:
    if (created := models.listed().get(name)) is None:
        raise unknown_model(name)
    return reply(_card(name, created))


def _card(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "snell"}
