"""The routes under /v1/responses."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from snell.serve.answering import Client, UntilSent
from snell.serve.models import Served
from snell.serve.openai import chats
from snell.serve.openai.requests import Chat
from snell.serve.replies import RESPONSES, RefusedError, event_stream, reply
from snell.serve.responses import items
from snell.serve.responses.answers import ResponseWriter
from snell.serve.responses.requests import Counting, Creating
from snell.serve.responses.store import Store

router = APIRouter(prefix=RESPONSES)
_PARAMS: dict[str | None, str] = {"messages": "input", "response_format": "text.format"}


async def _store(request: Request) -> Store:
    store: Store = request.app.state.responses
    return store


Stored = Annotated[Store, Depends(_store)]


@contextmanager
def _in_own_words() -> Iterator[None]:
    """A refusal from the chat path names that API's parameter."""
    try:
        yield
    except RefusedError as error:
        error.param = _PARAMS.get(error.param, error.param)
        raise


def _translated(body: Counting, store: Store, client: str) -> tuple[list[items.Whole], Chat]:
    conversation = store.conversation(client, body.previous_response_id, body.input_items)
    return conversation, body.chat(conversation)


@router.post("")
async def create_response(
    body: Creating, models: Served, store: Stored, client: Client, stack: UntilSent
) -> Response:
    conversation, chat = await asyncio.to_thread(_translated, body, store, client)
    with _in_own_words():
        answers = await chats.begun(models, chat, client, stack)
    writer = ResponseWriter(answers, body, lambda x: store.keep(client, x, conversation))
    return event_stream(writer.stream()) if body.stream else reply(await writer.whole())


@router.post("/input_tokens")
async def count_input_tokens(
    body: Counting, models: Served, store: Stored, client: Client
) -> Response:
    _, chat = await asyncio.to_thread(_translated, body, store, client)
    with _in_own_words():
        tokens = await chats.tokens(models, chat)
    return reply({"object": "response.input_tokens", "input_tokens": len(tokens)})


@router.get("/{response_id}")
async def get_response(response_id: str, store: Stored, client: Client) -> Response:
    return reply(await asyncio.to_thread(store.response, client, response_id))


@router.delete("/{response_id}")
async def delete_response(response_id: str, store: Stored, client: Client) -> Response:
    store.delete(client, response_id)
    return reply({"id": response_id, "object": "response", "deleted": True})
