"""`/v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
import contextlib
import threading
import zlib
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile

from snell import ArgumentError
from snell.runtime import cancellation
from snell.serve.answering import UntilSent
from snell.serve.bodies import MOST_FIELDS, Closed
from snell.serve.models import Models, Served
from snell.serve.replies import encoded, error_event, event_stream, invalid, reply
from snell.tasks import Transcriber, Transcript
from snell.tasks.speech import sound
from snell.tasks.speech.ctc import Ctc
from snell.tasks.speech.transcript import FORMATS, Asked, Heard
from snell.tasks.traced import Floats

router = APIRouter(prefix="/v1/audio")
_GRANULARITIES = "timestamp_granularities"


class Transcription(Closed):
    """The fields of a form, which come as strings."""

    model_config = ConfigDict(strict=False)
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    timestamp_granularities: list[Literal["segment", "word"]] = Field([])
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"


@router.post("/transcriptions")
async def transcribe(request: Request, models: Served, stack: UntilSent) -> Response:
    return await _answer(request, models, stack, translate=False)


@router.post("/translations")
async def translate(request: Request, models: Served, stack: UntilSent) -> Response:
    return await _answer(request, models, stack, translate=True)


async def _form(request: Request) -> tuple[bytes, Transcription]:
    """A field that is empty counts as absent."""
    async with request.form(max_files=1, max_fields=MOST_FIELDS) as form:
        if not isinstance(file := form.get("file"), UploadFile):
            raise invalid("file", "file is needed, as a file in a body of multipart/form-data")
        given = [(x.removesuffix("[]"), y) for x, y in form.multi_items() if x != "file" and y]
        listed = {_GRANULARITIES: [value for name, value in given if name == _GRANULARITIES]}
        return await file.read(), Transcription.model_validate(dict(given) | listed)


async def _answer(
    request: Request, models: Models, stack: contextlib.ExitStack, translate: bool
) -> Response:
    data, body = await _form(request)
    worker = models.worker(Transcriber, models.name_for(Transcriber, body.model))
    model, form = worker.model, body.response_format
    if "word" in body.timestamp_granularities and not isinstance(model._model, Ctc):
        raise invalid(_GRANULARITIES, "Whisper gives the times of segments, and not of words")
    if body.stream and form not in ("json", "text"):
        raise invalid("stream", f"a stream is of text, and can't be {form}")
    is_timed = form not in ("json", "text")
    asked = Asked(body.language, translate, body.prompt, is_timed, body.temperature)
    model._require_possible(asked)
    stack.enter_context(worker.place())
    await worker.room.acquire()
    stack.callback(worker.room.release)
    is_over = threading.Event()
    stack.callback(is_over.set)

    def decode() -> Floats:
        try:
            with cancellation.when(is_over.is_set):
                return sound.read(data, model.rate, None, models.options.max_seconds)
        except ArgumentError as error:
            raise invalid("file", str(error)) from None

    samples = await asyncio.to_thread(decode)
    windows = await asyncio.to_thread(model._windows, samples, asked)
    heard, duration = worker.heard(windows, lambda: not is_over.is_set()), len(samples) / model.rate
    if body.stream:
        return event_stream(_events(heard))
    whole = Transcript.of([x async for x in heard], duration)
    if form in FORMATS:
        return PlainTextResponse("".join(FORMATS[form](whole.segments)))
    answer = {"text": whole.text, "usage": {"type": "duration", "seconds": duration}}
    if form == "verbose_json":
        answer |= _details(whole, body, model) | {
            "task": "translate" if translate else "transcribe"
        }
    return reply(answer)


def _details(whole: Transcript, body: Transcription, model: Transcriber) -> dict[str, Any]:
    segments = []
    for n, segment in enumerate(whole.segments):
        text = segment.text.encode()
        fields = {name: x for name, x in asdict(segment).items() if name != "words"}
        fields |= {"id": n, "seek": 0, "temperature": body.temperature}
        segments.append(fields | {"compression_ratio": len(text) / len(zlib.compress(text))})
    code = whole.language or body.language or ""
    language = model._model.language_names.get(code, code)
    details = {"language": language, "duration": whole.duration, "segments": segments}
    if "word" in body.timestamp_granularities:
        details["words"] = [asdict(word) for x in whole.segments for word in x.words]
    return details


async def _events(heard: AsyncIterator[Heard]) -> AsyncIterator[bytes]:
    text = ""
    try:
        async for window in heard:
            yield b": heard\n\n"  # a comment, so that a long silence isn't taken for a stall
            for segment in window.segments:
                delta = segment.text if text else segment.text.lstrip()
                text += delta
                yield b"data: %b\n\n" % encoded({"type": "transcript.text.delta", "delta": delta})
        yield b"data: %b\n\n" % encoded({"type": "transcript.text.done", "text": text})
    except Exception as error:
        yield error_event(error)
