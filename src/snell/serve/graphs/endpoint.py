"""One version of a served graph: its queue, its batches, and its program while that is loaded."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from snell import Program
from snell.ir.dtypes import Array
from snell.runtime.cancellation import CancelledError
from snell.serve.device import Device
from snell.serve.graphs.interface import Arrays, Bound, Interface
from snell.serve.graphs.package import Deployment, Package
from snell.serve.replies import RefusedError, busy, invalid


@dataclass(eq=False)
class _Waiting:
    entry: str
    bound: Bound
    result: asyncio.Future[Arrays]


class Endpoint:
    def __init__(
        self,
        deployment: Deployment,
        package: Package,
        device: Device,
        max_queue: int,
        call_timeout: float = 0,
    ) -> None:
        self.deployment, self.package, self.name = deployment, package, deployment.name
        self.entry, self.encoder = package.entry, package.encoder
        self.device, self.max_queue = device, max_queue
        self.call_timeout = call_timeout
        self.program: Program | None = None
        self.is_tuned, self.last_used = False, time.monotonic()
        self._state: dict[str, Array] = {}  # while it is unloaded
        self._queue: list[_Waiting] = []
        self._places, self._turn = 0, asyncio.Lock()  # held to run, load or unload
        self._worker: asyncio.Task[None] | None = None

    @property
    def queue_length(self) -> int:
        return len(self._queue)

    def interface(self, entry: str) -> Interface:
        if entry not in (known := self.package.interfaces):
            raise invalid("entry", f"there is no entry point {entry!r}, only {list(known)}")
        return known[entry]

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """For one request, besides the one that is running."""
        if self._places > self.max_queue:
            raise busy(self.name, self.max_queue)
        self._places += 1
        try:
            yield
        finally:
            self._places, self.last_used = self._places - 1, time.monotonic()

    async def infer(self, entry: str, calls: Sequence[Mapping[str, Any]]) -> list[Arrays]:
        """Each call joins the first batch that it fits. None is ever held back to fill one."""
        interface, loop = self.interface(entry), asyncio.get_running_loop()
        own = [_Waiting(entry, interface.bind(x), loop.create_future()) for x in calls]
        self._queue += own
        self.device.meter(self.name, inference_count=1)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await asyncio.gather(*(x.result for x in own))

    async def _work(self) -> None:
        while self._queue:
            async with self._turn:
                try:
                    program = self.program or await self._load()
                except Exception as error:
                    failed, self._queue = self._queue, []
                    _settle(failed, [error] * len(failed))
                    continue
                if batch := self._next_batch():
                    _settle(batch, await self._results(program, batch))

    async def _results(
        self, program: Program, batch: Sequence[_Waiting]
    ) -> Sequence[Arrays | Exception]:
        def is_wanted() -> bool:
            return not all(x.result.done() for x in batch)

        self.device.metrics.batch_size.labels(self.name).observe(len(batch))
        work, limit = partial(self._run, program, batch), self.call_timeout
        try:
            return await self.device.run(self.name, work, is_wanted, limit)
        except CancelledError:  # whoever is still there has run out of time
            problem = f"the call was stopped after {limit:g} s (--call-timeout)"
            return [RefusedError(504, problem, "timeout")] * len(batch)

    def _next_batch(self) -> list[_Waiting]:
        waiting = [x for x in self._queue if not x.result.done()]  # the rest have hung up
        batch, self._queue = waiting[:1], []
        for other in waiting[1:]:
            joins = other.entry == batch[0].entry and self.interface(other.entry).can_join(
                [x.bound for x in batch], other.bound
            )
            (batch if joins else self._queue).append(other)
        return batch

    def _run(self, program: Program, batch: Sequence[_Waiting]) -> list[Arrays | Exception]:
        """A batch that fails is halved, until the fault is with one request."""
        entry, bounds, half = batch[0].entry, [x.bound for x in batch], len(batch) // 2
        interface = self.interface(entry)
        try:
            return [*interface.parted(bounds, program[entry](**interface.joined(bounds)))]
        except CancelledError:
            raise
        except Exception as error:
            if not half:
                return [error]
        return self._run(program, batch[:half]) + self._run(program, batch[half:])

    async def _load(self, program: Program | None = None) -> Program:
        """It gets the state that the last one had."""
        program = program or await asyncio.to_thread(self.package.program, self.device.settings)
        state = self.program.state if self.program else self._state

        def carry_over() -> None:
            for name in state:
                program.state[name] = state[name]

        await asyncio.to_thread(carry_over)
        self.program, self._state = program, {}
        return program

    async def load(self) -> None:
        with self.place():
            async with self._turn:
                _ = self.program or await self._load()

    async def unload(self) -> None:
        async with self._turn:
            if self.program:
                self._state = await asyncio.to_thread(lambda x: dict(x.state), self.program)
                self.program = None

    async def switch(self) -> None:
        """To what the records now give. The old program answers until the new one is ready."""
        if self.program:
            program = await asyncio.to_thread(self.package.program, self.device.settings)
            async with self._turn:
                await self._load(program)
        self.is_tuned = True

    def is_idle_for(self, seconds: float) -> bool:
        return not self._places and time.monotonic() - self.last_used >= seconds


def _settle(batch: Sequence[_Waiting], results: Sequence[Arrays | Exception]) -> None:
    for waiting, result in zip(batch, results, strict=True):
        if waiting.result.done():
            continue
        if isinstance(result, Exception):
            waiting.result.set_exception(result)
        else:
            waiting.result.set_result(result)
