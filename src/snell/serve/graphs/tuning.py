"""Tunes the served graphs while no request is under way, and stops the moment that one comes."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from filelock import FileLock, Timeout

from snell.backends import registry
from snell.ir.digest import digest
from snell.serve.device import Device
from snell.serve.graphs import workshop
from snell.serve.graphs.endpoint import Endpoint
from snell.serve.options import MIB, Options
from snell.serve.replies import log

QUIET = 1  # second without a request, before a search starts
START = 5  # seconds of a search that don't count if it is stopped: it has timed little by then
LAST_BUDGET = 0.01  # seconds: a search whose budget is spent still has to compile the winners


class Tuner:
    """The records and a note that a file is tuned go to the cache, for every server that shares it
    and has the same hardware. Only one of them searches a file at a time."""

    def __init__(
        self, device: Device, options: Options, endpoints: Callable[[], Iterable[Endpoint]]
    ) -> None:
        self.device, self.options, self.endpoints = device, options, endpoints
        self.left = WeakKeyDictionary[Endpoint, float]()  # seconds of each one's budget

    async def run(self) -> None:
        if not self.options.idle_budget or self.device.settings.device == registry.REFERENCE:
            return
        self.builder = await asyncio.to_thread(registry.builder, self.device.settings)
        while self.builder.can_time:
            await asyncio.sleep(QUIET / 4)
            untuned = [x for x in self.endpoints() if not x.is_tuned and self.left.get(x) != 0]
            for endpoint in untuned:
                try:
                    await self._tune(endpoint)
                except Exception as error:
                    log.warning("%r stays as it is, as tuning failed: %s", endpoint.name, error)
                    self.left[endpoint] = 0

    async def _tune(self, endpoint: Endpoint) -> None:
        cache, checksum = self.builder.cache, endpoint.package.saved.checksum
        note = self.builder.entry("programs", f"tuned {checksum}")
        if not cache.get(note) and self.device.idle_seconds >= QUIET:
            lock = FileLock(cache.folder / "tuning" / f"{digest(note)}.lock", 0)
            with contextlib.suppress(Timeout), lock:
                if await self._search(endpoint):
                    cache.put(note, True)
        if cache.get(note):
            await endpoint.switch()

    async def _search(self, endpoint: Endpoint) -> bool:
        """Whether it came to its end."""
        left = self.left.get(endpoint, self.options.idle_budget)
        start = time.monotonic()
        settings = replace(self.device.settings, budget=left, strict=False)
        limit = self.options.max_graph_memory * MIB
        search = asyncio.create_task(workshop.prepare(endpoint.deployment, settings, limit))
        request = asyncio.create_task(self.device.is_wanted.wait())
        try:
            done, _ = await asyncio.wait([search, request], return_when=asyncio.FIRST_COMPLETED)
        finally:
            search.cancel()
            request.cancel()
            await asyncio.wait([search])
        if search in done:
            search.result()
            return True
        spent = max(time.monotonic() - start - START, 0)
        self.left[endpoint] = max(left - spent, LAST_BUDGET)
        return False
