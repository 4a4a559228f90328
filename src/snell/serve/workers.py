"""The queue of a model that embeds, reranks or transcribes, and its turns on the device."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from snell.serve.device import Device
from snell.serve.replies import busy
from snell.tasks import Embedder, Reranker, Transcriber
from snell.tasks.speech.transcript import Heard
from snell.tasks.texts.tokens import Tokens
from snell.tasks.traced import Floats

ROUTES = {
    Embedder: "/v1/embeddings",
    Reranker: "/v1/rerank",
    Transcriber: "/v1/audio/transcriptions",
}
_Model = TypeVar("_Model", bound=Embedder | Reranker | Transcriber)
_Reader = TypeVar("_Reader", bound=Embedder | Reranker)


class Worker(Generic[_Model]):
    def __init__(self, name: str, model: _Model, device: Device, max_queue: int) -> None:
        self.model: _Model = model
        self.name, self.device, self.max_queue, self._places = name, device, max_queue, 0
        self.route = ROUTES[type(model)]
        device.metrics.queue.labels(name).set_function(lambda: max(self._places - 1, 0))

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """For one request, besides the one that is running."""
        if self._places > self.max_queue:
            raise busy(self.name, self.max_queue)
        self._places += 1
        self.device.meter(self.name, inference_count=1)
        try:
            yield
        finally:
            self._places -= 1


@dataclass(eq=False)
class _Share:
    """The part of a request that goes into one turn."""

    texts: Sequence[Tokens]
    result: asyncio.Future[Floats]

    @property
    def tokens(self) -> int:
        return sum(len(x.ids) for x in self.texts)


class TextWorker(Worker[_Reader]):
    """A request waits with one batch at a time, so a large one holds no other up for long. Small
    ones that wait at the same time are joined, and none is held back to fill a batch."""

    def __init__(self, name: str, model: _Reader, device: Device, max_queue: int) -> None:
        super().__init__(name, model, device, max_queue)
        self.encoder = model._encoder
        self._waiting: list[_Share] = []
        self._loop: asyncio.Task[None] | None = None

    async def rows(self, texts: Sequence[Tokens]) -> Floats:
        rows = np.empty((len(texts), self.encoder.features), np.float32)
        for places in self.encoder.batches(texts):
            share = _Share([texts[n] for n in places], asyncio.get_running_loop().create_future())
            self._waiting.append(share)
            if self._loop is None or self._loop.done():
                self._loop = asyncio.create_task(self._work())
            rows[places] = await share.result
        return rows

    async def _work(self) -> None:
        while shares := self._next_shares():
            self.device.metrics.batch_size.labels(self.name).observe(len(shares))
            await self._settle(shares)

    def _next_shares(self) -> list[_Share]:
        waiting = [x for x in self._waiting if not x.result.done()]  # the rest have hung up
        totals = np.cumsum([x.tokens for x in waiting])
        count = max(int((totals <= self.encoder.batch_tokens).sum()), 1)
        self._waiting = waiting[count:]
        return waiting[:count]

    async def _settle(self, shares: Sequence[_Share]) -> None:
        """If they fail together, each is run alone, so that only the one at fault fails."""
        work = partial(self.encoder, [text for x in shares for text in x.texts])
        try:
            rows = await self.device.run(
                self.name, work, lambda: not all(x.result.done() for x in shares)
            )
        except Exception as error:
            for share in (x for x in shares if not x.result.done()):
                if len(shares) > 1:
                    await self._settle([share])
                else:
                    share.result.set_exception(error)
            return
        for share in shares:
            own, rows = np.split(rows, [len(share.texts)])
            if not share.result.done():
                share.result.set_result(own)
        self.device.metrics.read.labels(self.name).inc(sum(x.tokens for x in shares))


class SpeechWorker(Worker[Transcriber]):
    """Requests take turns, a window at a time."""

    MOST_SOUNDS = 4  # that are held decoded at once, since each may be far larger than its file

    def __init__(self, name: str, model: Transcriber, device: Device, max_queue: int) -> None:
        super().__init__(name, model, device, max_queue)
        self.room = asyncio.Semaphore(self.MOST_SOUNDS)

    async def heard(
        self, windows: Iterator[Heard], is_wanted: Callable[[], bool]
    ) -> AsyncIterator[Heard]:
        while window := await self.device.run(self.name, lambda: next(windows, None), is_wanted):
            yield window


AnyWorker = TextWorker[Embedder] | TextWorker[Reranker] | SpeechWorker


def worker(
    name: str, model: Embedder | Reranker | Transcriber, device: Device, max_queue: int
) -> AnyWorker:
    match model:
        case Embedder():
            return TextWorker[Embedder](name, model, device, max_queue)
        case Reranker():
            return TextWorker[Reranker](name, model, device, max_queue)
    return SpeechWorker(name, model, device, max_queue)
