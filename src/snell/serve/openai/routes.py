"""The routes under /v1."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Response

from snell.serve.answering import Answers, Client, UntilSent
from snell.serve.models import Served
from snell.serve.openai import chats, prompts, requests
from snell.serve.openai.answers import ChatWriter, CompletionWriter, Writer
from snell.serve.replies import event_stream, reply, unknown_model

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
async def chat(body: requests.Chat, models: Served, client: Client, stack: UntilSent) -> Response:
    answers = await chats.begun(models, body, client, stack)
    return await _answer(ChatWriter(answers, body.include_reasoning), body)


@router.post("/completions")
async def complete(
    body: requests.Completion, models: Served, client: Client, stack: UntilSent
) -> Response:
    model, asked = models.language(body.model), time.monotonic()
    given = requests.each(body.prompt, "prompt", requests.MOST_CHOICES // body.n)
    stack.enter_context(model.places(len(given) * body.n))
    choices = await asyncio.to_thread(prompts.for_completion, model, body, given, client)
    decode = model.source.tokenizer.native.decode
    texts = await asyncio.to_thread(lambda: [x if isinstance(x, str) else decode(x) for x in given])
    events = stack.enter_context(model.answering(choices, asked))
    return await _answer(
        CompletionWriter(Answers(model, choices, events, body.n), texts, body.echo), body
    )


async def _answer(writer: Writer, body: requests.Generating) -> Response:
    if not body.stream:
        return await writer.whole()
    return event_stream(writer.stream(body.stream_options.include_usage))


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
