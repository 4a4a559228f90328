"""An answer as a response with output items, whole or as a stream of events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from snell.serve.answering import Answers, Thought, Words
from snell.serve.calls.reader import Call
from snell.serve.openai.chats import Json
from snell.serve.replies import RESPONSES, error_event, named_event
from snell.serve.responses.items import SEALED
from snell.serve.responses.requests import Creating
from snell.serve.responses.store import item_id

# A response repeats these from its request.
_ECHOED = {"instructions", "previous_response_id", "parallel_tool_calls", "max_output_tokens"}
_ECHOED |= {"temperature", "top_p", "metadata", "truncation", "background", "reasoning"}


class _Kind(NamedTuple):
    """Of an item that holds text."""

    prefix: str
    item: Json
    part: Json
    in_events: Json  # what its text's events have besides the text


_REASONING = _Kind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _Kind(
    "msg",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)


class ResponseWriter:
    """`keep` stores a finished response, and tells whether it could."""

    def __init__(self, answers: Answers, body: Creating, keep: Callable[[Json], bool]) -> None:
        self.answers, self.body, self.keep = answers, body, keep
        self.id, self.created = f"resp_{uuid.uuid4().hex}", int(time.time())
        self.output: list[Json] = []
        self._open: _Kind | None = None
        self._texts: list[str] = []  # of the item that is open

    async def whole(self) -> Json:
        async for event in self._events():
            last = event
        return dict(last["response"])

    async def stream(self) -> AsyncIterator[bytes]:
        number = 0
        try:
            async for event in self._events():
                yield named_event(event | {"sequence_number": number})
                number += 1
        except Exception as error:
            yield error_event(error, RESPONSES, number)

    async def _events(self) -> AsyncIterator[Json]:
        begun = self._begun()
        yield {"type": "response.created", "response": begun}
        yield {"type": "response.in_progress", "response": begun}
        async for piece in self.answers.pieces():
            if piece is None:
                yield {"type": "response.in_progress", "response": begun}
                continue
            for event in self._called(piece) if isinstance(piece, Call) else self._said(piece):
                yield event
        is_cut = self.answers.choices[0].finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        for event in self._closed(status):
            yield event
        response = begun | {"status": status, "output": self.output, "usage": self._usage()}
        if is_cut:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        if self.body.store:  # before the last event, at which a client may go on from it
            response["store"] = await asyncio.to_thread(self.keep, response)
        yield {"type": f"response.{status}", "response": response}

    def _said(self, piece: Thought | Words) -> Iterator[Json]:
        kind = _REASONING if isinstance(piece, Thought) else _MESSAGE
        if self._open is not kind:
            yield from self._opened(kind.prefix, kind.item | {"content": []})
            self._open = kind
            yield self._in_part("content_part.added", part=kind.part | {"text": ""})
        self._texts.append(piece.text)
        yield self._in_part(f"{kind.part['type']}.delta", delta=piece.text, **kind.in_events)

    def _called(self, call: Call) -> Iterator[Json]:
        item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        yield from self._opened("fc", item)
        yield self._in_item("function_call_arguments.delta", delta=call.arguments)
        yield self._in_item(
            "function_call_arguments.done", name=call.name, arguments=call.arguments
        )
        yield self._done("completed", arguments=call.arguments)

    def _opened(self, prefix: str, item: Json) -> Iterator[Json]:
        yield from self._closed("completed")
        place = len(self.output)
        self.output.append({"id": item_id(prefix, self.id, place), **item, "status": "in_progress"})
        yield {"type": "response.output_item.added", "output_index": place, "item": self.output[-1]}

    def _closed(self, status: str) -> Iterator[Json]:
        if (kind := self._open) is None:
            return
        text, self._open, self._texts = "".join(self._texts), None, []
        part = kind.part | {"text": text}
        yield self._in_part(f"{part['type']}.done", text=text, **kind.in_events)
        yield self._in_part("content_part.done", part=part)
        is_sealed = kind is _REASONING and "reasoning.encrypted_content" in self.body.include
        sealed = {"encrypted_content": SEALED + text} if is_sealed else {}
        yield self._done(status, content=[part], **sealed)

    def _done(self, status: str, **fields: Any) -> Json:
        item = self.output[-1] = self.output[-1] | fields | {"status": status}
        place = len(self.output) - 1
        return {"type": "response.output_item.done", "output_index": place, "item": item}

    def _in_item(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self.output[-1]["id"], "output_index": len(self.output) - 1}
        return {"type": f"response.{name}", **place, **fields}

    def _in_part(self, name: str, **fields: Any) -> Json:
        return self._in_item(name, content_index=0, **fields)

    def _begun(self) -> Json:
        body = self.body
        head = {"id": self.id, "object": "response", "created_at": self.created}
        head |= {"model": self.answers.model.name, "status": "in_progress", "output": []}
        head |= dict.fromkeys(("error", "incomplete_details", "usage"))
        wanted = body.text.format.model_dump(by_alias=True, exclude_unset=True)
        asked = body.model_dump(include={*_ECHOED, "store", "tools", "tool_choice"})
        return head | asked | {"text": {"format": wanted}}

    def _usage(self) -> Json:
        usage = self.answers.usage()
        return {
            "input_tokens": usage.read,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.written,
            "output_tokens_details": {"reasoning_tokens": usage.thought},
            "total_tokens": usage.read + usage.written,
        }
