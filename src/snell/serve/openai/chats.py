"""The one path of a chat. The other APIs translate their requests into a `Chat`, and take it."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from snell import ArgumentError
from snell.llm import room
from snell.llm.sources.source import Source
from snell.llm.tokenizer import require_text
from snell.serve.answering import Answers
from snell.serve.models import Models
from snell.serve.openai import prompts, requests
from snell.serve.openai.conversations import Conversation

Json = dict[str, Any]
MOST_COUNTED = 1 << 18  # tokens of a text that is only tokenised, if the context holds fewer


async def begun(models: Models, body: requests.Chat, client: str, stack: ExitStack) -> Answers:
    """The answers go on until the stack is closed."""
    model, asked = models.language(body.model), time.monotonic()
    stack.enter_context(model.places(body.n))
    choices = await asyncio.to_thread(prompts.for_chat, model, body, client)
    events = stack.enter_context(model.answering(choices, asked))
    return Answers(model, choices, events, body.n)


async def tokens(models: Models, body: requests.Chat) -> list[int]:
    """Of its prompt, which needn't fit in the context."""
    model = models.language(body.model)
    tokenizer = model.source.tokenizer

    def encoded() -> list[int]:
        prompt = Conversation(tokenizer, body).prompt()
        return tokenizer.encode_rendered(countable(model.source, prompt))

    with model.places(1):
        return await asyncio.to_thread(encoded)


def countable(source: Source, text: str) -> str:
    """Tokenising takes far more memory than the text, so this refuses one that is very long."""
    most = max(source.context, MOST_COUNTED)
    require_text(text, "the text")
    try:
        room.require_short(source.tokenizer, text, most)
    except ArgumentError:
        raise ArgumentError(f"the text has over {most} tokens: count it in parts") from None
    return text


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str = "auto") -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def call(name: str, arguments: str | Json, call_id: str) -> Json:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, **fields: Any) -> Json:
    return {"type": "function", "function": {"name": name, **fields}}


def in_turns(messages: Iterable[Mapping[str, Any]]) -> list[Json]:
    """Joins the messages that make up one turn, since the other APIs give a turn in pieces.

    Each has a list of parts for its `content`. Only the first can be the system's: many templates
    refuse a later one, so that becomes the user's.
    """
    turns: list[Json] = []
    for message in messages:
        role = message["role"]
        if role == "system" and any(x["role"] != "system" for x in turns[-1:]):
            role = "user"
        if not turns or role == "tool" or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turn = turns[-1]
        turn["content"] += message.get("content", ())
        if "tool_call_id" in message:
            turn["tool_call_id"] = message["tool_call_id"]
        if calls := message.get("tool_calls"):
            turn.setdefault("tool_calls", []).extend(calls)
        if thought := message.get("reasoning_content"):
            turn.setdefault("reasoning_content", []).append(thought)
    for turn in (x for x in turns if "reasoning_content" in x):
        turn["reasoning_content"] = "\n".join(turn["reasoning_content"])
    return turns
