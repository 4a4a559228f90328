"""The one thread on which all models run, in turns. All else happens on the event loop."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from snell.driver.settings import Settings
from snell.runtime import cancellation
from snell.serve.metrics import Metrics

_T = TypeVar("_T")


class Device:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self.metrics = settings, metrics
        self.unrecorded: dict[str, Counter[str]] = {}  # use of each model that the store lacks
        self.is_wanted = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "snell-device")
        self._requests, self._last = 0, time.monotonic()

    async def run(
        self,
        model: str,
        work: Callable[[], _T],
        is_wanted: Callable[[], bool],
        limit: float = 0,
    ) -> _T:
        """Its seconds count from when its turn comes. It raises `cancellation.CancelledError` once
        nobody wants it, or they pass any `limit`."""
        seconds = 0.0

        def timed() -> _T:
            nonlocal seconds
            start = time.perf_counter()
            deadline = start + (limit or math.inf)
            try:
                with cancellation.when(lambda: not is_wanted() or time.perf_counter() > deadline):
                    cancellation.check()
                    return work()
            finally:
                seconds = time.perf_counter() - start

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, timed)
        finally:
            self.metrics.seconds.labels(model).inc(seconds)
            self.meter(model, execution_seconds=seconds, execution_count=1)

    def meter(self, model: str, **amounts: float) -> None:
        self.unrecorded.setdefault(model, Counter()).update(amounts)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._requests += 1
        self.is_wanted.set()
        try:
            yield
        finally:
            self._requests, self._last = self._requests - 1, time.monotonic()
            if not self._requests:
                self.is_wanted.clear()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._requests else time.monotonic() - self._last
