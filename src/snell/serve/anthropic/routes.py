"""The routes under /v1/messages."""

import asyncio

from fastapi import APIRouter, Response

from snell.serve.answering import Client, UntilSent
from snell.serve.anthropic.answers import MessageWriter
from snell.serve.anthropic.requests import Counting, Creating
from snell.serve.models import Served
from snell.serve.openai import chats
from snell.serve.replies import MESSAGES, event_stream, reply

router = APIRouter(prefix=MESSAGES)


@router.post("")
async def create_message(
    body: Creating, models: Served, client: Client, stack: UntilSent
) -> Response:
    answers = await chats.begun(models, await asyncio.to_thread(body.chat), client, stack)
    writer = MessageWriter(answers, body.thinks and body.thinking.display != "omitted")
    return event_stream(writer.stream()) if body.stream else reply(await writer.whole())


@router.post("/count_tokens")
async def count_tokens(body: Counting, models: Served) -> Response:
    tokens = await chats.tokens(models, await asyncio.to_thread(body.chat))
    return reply({"input_tokens": len(tokens)})
