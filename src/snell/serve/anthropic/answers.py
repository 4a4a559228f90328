"""An answer as a message of content blocks, whole or as a stream of events."""

import json
import uuid
from collections.abc import AsyncIterator, Iterator

from snell.serve.answering import Answers, Thought, Words
from snell.serve.calls.reader import Call
from snell.serve.openai.chats import Json
from snell.serve.replies import MESSAGES, error_event, named_event

SIGNATURE = "unsigned"  # clients send a thought back only if it has one, and none is checked


class MessageWriter:
    def __init__(self, answers: Answers, with_thoughts: bool) -> None:
        self.answers, self.with_thoughts = answers, with_thoughts
        self.id = f"msg_{uuid.uuid4().hex}"
        self.blocks: list[Json] = []
        self._texts: list[str] = []  # of the block that is open, if one is

    async def whole(self) -> Json:
        async for _ in self._events():
            pass
        return self._message() | {"content": self.blocks} | self._ending()

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            async for event in self._events():
                yield named_event(event)
        except Exception as error:
            yield error_event(error, MESSAGES)

    async def _events(self) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self._message()}
        async for piece in self.answers.pieces():
            if piece is None:
                yield {"type": "ping"}
            elif self.with_thoughts or not isinstance(piece, Thought):
                for event in self._called(piece) if isinstance(piece, Call) else self._said(piece):
                    yield event
        for event in self._closed():
            yield event
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _said(self, piece: Thought | Words) -> Iterator[Json]:
        kind = "thinking" if isinstance(piece, Thought) else "text"
        if not self._texts or self.blocks[-1]["type"] != kind:
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._opened({"type": kind, kind: "", **unsigned})
        self._texts.append(piece.text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: piece.text})

    def _called(self, call: Call) -> Iterator[Json]:
        named = {"type": "tool_use", "id": call.id.replace("call", "toolu"), "name": call.name}
        yield from self._opened(named | {"input": {}})
        self.blocks[-1]["input"] = json.loads(call.arguments)
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
        yield self._event("delta", delta=delta)
        yield self._event("stop")

    def _opened(self, block: Json) -> Iterator[Json]:
        yield from self._closed()
        self.blocks.append(dict(block))
        yield self._event("start", content_block=block)

    def _closed(self) -> Iterator[Json]:
        if not self._texts:
            return
        block = self.blocks[-1]
        block[block["type"]], self._texts = "".join(self._texts), []
        if block["type"] == "thinking":
            block["signature"] = SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield self._event("stop")

    def _event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self.blocks) - 1, **fields}

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant"}
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {**head, "model": self.answers.model.name, **unfinished, "usage": self._usage()}

    def _ending(self) -> Json:
        (choice,) = self.answers.choices
        stop = choice.reader.stop_string if choice.finish_reason == "stop" else None
        if choice.finish_reason == "length":
            is_full = choice.answer.finish_reason == "context"
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif choice.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self.answers.usage()
        return {
            "input_tokens": usage.read - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.written,
        }
