"""Answers as OpenAI's API writes them, whole or as a stream of events."""

import asyncio
import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from fastapi import Response

from snell.serve import results
from snell.serve.answering import Answers
from snell.serve.choice import Delta, Logprobs
from snell.serve.replies import encoded, error_event, reply

Json = dict[str, Any]


class Writer(ABC):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the kind of a whole answer, and of an event

    def __init__(self, answers: Answers) -> None:
        self.answers, self.model, self.choices = answers, answers.model, answers.choices
        name = f"{self.prefix}-{uuid.uuid4().hex}"
        self.head = {"id": name, "created": int(time.time()), "model": self.model.name}

    @abstractmethod
    def fields(self, index: int, deltas: Sequence[Delta], streaming: bool) -> Json:
        """What a choice says in these deltas."""

    def opening(self, index: int) -> Json | None:
        """What a choice's stream starts with, before any token."""
        return None

    async def whole(self) -> Response:
        deltas: list[list[Delta]] = [[] for _ in self.choices]
        async for delta in self.answers.deltas():
            deltas[delta.index].append(delta)
        logprobs = sum(1 + len(x.logprobs.best) for own in deltas for x in own if x.logprobs)
        if logprobs <= results.NUMBERS:
            return reply(self._whole(deltas))
        return results.as_json(await asyncio.to_thread(self._whole, deltas), logprobs)

    def _whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        choices = [self._choice(own, streaming=False) for own in deltas]
        return self.head | {"object": self.objects[0], "choices": choices, "usage": self._usage()}

    async def stream(self, with_usage: bool) -> AsyncIterator[bytes]:
        def event(*choices: Json, usage: Json | None = None) -> bytes:
            body = self.head | {"object": self.objects[1], "choices": choices}
            return b"data: %b\n\n" % encoded(body | {"usage": usage} if with_usage else body)

        unopened = set(range(len(self.choices)))
        try:
            async for delta in self.answers.deltas():
                if delta.index in unopened and (first := self.opening(delta.index)):
                    yield event({"index": delta.index, "finish_reason": None} | first)
                unopened.discard(delta.index)
                if delta != Delta(delta.index):
                    yield event(self._choice([delta], streaming=True))
        except Exception as error:
            yield error_event(error)
            return
        if with_usage:
            yield event(usage=self._usage())
        yield b"data: [DONE]\n\n"

    def _choice(self, deltas: Sequence[Delta], streaming: bool) -> Json:
        last = deltas[-1]
        ending = {"index": last.index, "finish_reason": last.finish_reason}
        return ending | self.fields(last.index, deltas, streaming)

    def _usage(self) -> Json:
        read, cached, written, thought = self.answers.usage()
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    def _logprobs(self, index: int, deltas: Sequence[Delta]) -> list[Logprobs] | None:
        is_asked = self.choices[index].sampler.steering.top_logprobs is not None
        return [x.logprobs for x in deltas if x.logprobs] if is_asked else None


class ChatWriter(Writer):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, answers: Answers, with_thoughts: bool = True) -> None:
        super().__init__(answers)
        self.with_thoughts = with_thoughts

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def fields(self, index: int, deltas: Sequence[Delta], streaming: bool) -> Json:
        text, calls = "".join(x.text for x in deltas), []
        for call in (call for x in deltas for call in x.calls):
            function = {"name": call.name, "arguments": call.arguments}
            place = {"index": call.number} if streaming else {}
            calls.append({**place, "id": call.id, "type": "function", "function": function})
        said: Json = {"content": text} if text else {}
        if not streaming:
            said = {"role": "assistant", "content": None if calls else "", "refusal": None} | said
        thought = "".join(x.thought for x in deltas) if self.with_thoughts else ""
        said |= {"reasoning_content": thought} if thought else {}
        said |= {"tool_calls": calls} if calls else {}
        logprobs = None
        if (found := self._logprobs(index, deltas)) is not None:
            tops = ([self._entry(*pair) for pair in x.best] for x in found)
            pairs = zip(found, tops, strict=True)
            logprobs = {
                "content": [self._entry(x.token, x.own) | {"top_logprobs": y} for x, y in pairs]
            }
        return {"delta" if streaming else "message": said, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self.model.vocabulary.spellings[token]
        return {"token": _shown(spelling), "logprob": logprob, "bytes": list(spelling)}


class CompletionWriter(Writer):
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, answers: Answers, prompts: Sequence[str], echo: bool) -> None:
        super().__init__(answers)
        n = answers.n
        self.echoes = [x * echo for x in prompts for _ in range(n)]
        self.offsets = [_Offset(len(x)) for x in prompts for _ in range(n)]

    def fields(self, index: int, deltas: Sequence[Delta], streaming: bool) -> Json:
        text, self.echoes[index] = self.echoes[index] + "".join(x.text for x in deltas), ""
        if (found := self._logprobs(index, deltas)) is None:
            return {"text": text, "logprobs": None}
        spellings, silent = self.model.vocabulary.spellings, self.choices[index].decoder.silent
        written = (b"" if silent(x.token) else spellings[x.token] for x in found)
        offsets = [self.offsets[index].before(x) for x in written]
        tops = ([*x.best, (x.token, x.own)] for x in found)
        logprobs = {
            "tokens": [_shown(spellings[x.token]) for x in found],
            "token_logprobs": [x.own for x in found],
            "top_logprobs": [{_shown(spellings[token]): x for token, x in top} for top in tops],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}


class _Offset:
    """A place in a prompt and its answer. A character counts from its first byte."""

    def __init__(self, characters: int) -> None:
        self.characters = characters
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def before(self, spelling: bytes) -> int:
        """Where a token starts. The place then moves past it."""
        unfinished, _ = self.utf8.getstate()
        start = self.characters + bool(unfinished)
        self.characters += len(self.utf8.decode(spelling))
        return start


def _shown(spelling: bytes) -> str:
    return spelling.decode(errors="backslashreplace")
