"""Every model that a server has: those that it was started with, and those in its store."""

import asyncio
import contextlib
import gc
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, overload

from fastapi import Depends, Request

from snell import ArgumentError, ModelError, ProgramFileError, SnellError, interchange, tasks
from snell.driver import settings
from snell.llm import loading
from snell.models.files import Files
from snell.serve import conversion
from snell.serve.batcher import Batcher
from snell.serve.device import Device
from snell.serve.graphs.endpoint import Endpoint
from snell.serve.graphs.package import Declared, Deployment, Package
from snell.serve.graphs.store import Store, UnreadableError
from snell.serve.graphs.tuning import Tuner
from snell.serve.metrics import Metrics
from snell.serve.options import MIB, Options
from snell.serve.replies import RefusedError, invalid, log, unknown_model
from snell.serve.workers import ROUTES, AnyWorker, SpeechWorker, TextWorker, worker
from snell.tasks import Embedder, Reranker, Transcriber
from snell.tasks.jobs import Job, job_of

MOST_UPLOADS = 8  # at once
UPKEEP_SECONDS = 1
RECORD_SECONDS = 10  # between writes of the meters


class Models:
    """Making it loads and compiles those that the options name."""

    def __init__(self, options: Options) -> None:
        chosen = settings.resolve(options.device, options.budget, options.threads)
        self.options, self.store, self.metrics = options, Store(options.store_folder), Metrics()
        self.device = Device(replace(chosen, budget=0), self.metrics)
        self.started = int(time.time())
        self.languages: dict[str, Batcher] = {}
        self.endpoints: dict[str, Endpoint] = {}
        self.workers: dict[str, AnyWorker] = {}
        self.uploading, self.compiling = asyncio.Semaphore(MOST_UPLOADS), asyncio.Lock()
        self._opening: dict[Deployment, asyncio.Task[Package]] = {}
        self._recording = asyncio.Lock()
        self._has_dropped = False  # an endpoint, since the last sweep
        self._files = contextlib.ExitStack()  # that ONNX models were saved as
        if options.dims and not any(map(interchange.is_onnx, options.models)):
            raise ArgumentError("--dim is for a .onnx file, and none is among the models")
        for name, model in zip(options.ids, options.models, strict=True):
            path = Path(model).expanduser()
            if conversion.holds_graphs(path):
                self._add_graph(name, path.absolute(), chosen)
            elif job_of(Files(model)) is Job.GENERATE:
                self._add_language(name, model)
            else:
                self._add_worker(name, model)

    def _add_language(self, name: str, model: str) -> None:
        options = self.options
        form = options.quant, options.context, options.kv_dtype, options.device
        found = loading.find(model, *form, options.chat_template, options.lora)
        source = found.shared(options.cache_tokens, options.max_batch)
        source.defaults = source.defaults.without(options.ignore_settings)
        source.defaults.require_supported()
        loaded = loading.compiled(source, options.budget, options.threads, options.draft)
        _ = source.tokenizer.longest_token
        with contextlib.suppress(ArgumentError, ModelError):  # which an image will be told of
            _ = source.eyes.program
        self.languages[name] = Batcher(name, loaded, self.device, options.max_queue)

    def _add_worker(self, name: str, model: str) -> None:
        given = self.options
        if given.lora is not None:
            raise ArgumentError(f"--lora is for a model that generates text, which {model} isn't")
        loaded = tasks.load(
            model,
            quant=given.quant,
            device=given.device,
            budget=given.budget,
            threads=given.threads,
        )
        self.workers[name] = worker(name, loaded, self.device, given.max_queue)

    def _add_graph(self, name: str, path: Path, chosen: settings.Settings) -> None:
        options, tokenizer = self.options, path.with_suffix(".tokenizer.json")
        declared = Declared(options.entry, options.batch_dim, options.pooling)
        form = (options.dims, options.quant) if interchange.is_onnx(path) else ({}, "auto")
        saved = self._files.enter_context(conversion.saved(path, *form, options.max_graph_memory))
        deployment = Deployment(name, saved, tokenizer if tokenizer.exists() else None, declared)
        try:
            package = Package(deployment)
            program = package.program(chosen, options.max_graph_memory * MIB)
        except ArgumentError as error:
            raise ArgumentError(f"{path} can't be served: {error}") from None
        self.endpoints[name] = self._endpoint(deployment, package)
        self.endpoints[name].program = program

    def _endpoint(self, deployment: Deployment, package: Package) -> Endpoint:
        limits = self.options.max_queue, self.options.call_timeout
        return Endpoint(deployment, package, self.device, *limits)

    def deployments(self) -> list[Deployment]:
        own = self.options.ids
        started = [self.endpoints[name].deployment for name in own if name in self.endpoints]
        return started + [x for x in self.store.all() if x.name not in own]

    def listed(self) -> dict[str, int]:
        """Each name, and since when it is there."""
        stored = {x.name: x.created or self.started for x in self.deployments()}
        return dict.fromkeys(self.options.ids, self.started) | stored

    def language(self, name: str | None) -> Batcher:
        """A request needn't name the only one."""
        if name is None and len(self.languages) != 1:
            raise invalid("model", "model is needed, unless the server has just one language model")
        name = next(iter(self.languages)) if name is None else name
        if name in self.languages:
            return self.languages[name]
        self._refuse_worker(name)
        if name in self.endpoints or self.store.find(name):
            raise invalid("model", f"{name!r} isn't a language model")
        raise unknown_model(name)

    def name_for(self, kind: type, name: str | None) -> str:
        """A request needn't name the only model of its kind."""
        own = [x.name for x in self.workers.values() if isinstance(x.model, kind)]
        if name is None and len(own) != 1:
            raise invalid("model", "model is needed, unless just one model does this job")
        return own[0] if name is None else name

    @overload
    def worker(self, kind: type[Embedder], name: str) -> TextWorker[Embedder]: ...
    @overload
    def worker(self, kind: type[Reranker], name: str) -> TextWorker[Reranker]: ...
    @overload
    def worker(self, kind: type[Transcriber], name: str) -> SpeechWorker: ...
    def worker(self, kind: Any, name: str) -> AnyWorker:
        if name in self.workers and isinstance(self.workers[name].model, kind):
            return self.workers[name]
        self._refuse_worker(name)
        if name in self.listed():
            raise invalid("model", f"{name!r} isn't a model for {ROUTES[kind]}")
        raise unknown_model(name)

    def _refuse_worker(self, name: str) -> None:
        if name in self.workers:
            raise invalid("model", f"{name!r} does another job: use {self.workers[name].route}")

    async def graph(self, name: str) -> Endpoint:
        """The store is asked each time, since another server may have changed it."""
        # A client drops the ./ from the URL of one that was started as ./file.
        name = (
            f"./{name}" if f"./{name}" in self.options.ids and name not in self.listed() else name
        )
        if name in self.languages:
            raise invalid("model", f"{name!r} is a language model: use /v1/chat/completions")
        self._refuse_worker(name)
        while name not in self.options.ids:
            if (deployment := self.store.find(name)) is None:
                raise unknown_model(name)
            if name in self.endpoints and self.endpoints[name].deployment == deployment:
                break
            await self._open(deployment)
        return self.endpoints[name]

    async def _open(self, deployment: Deployment) -> None:
        if deployment not in self._opening:
            self._opening[deployment] = asyncio.create_task(asyncio.to_thread(Package, deployment))
        task, name = self._opening[deployment], deployment.name
        await asyncio.wait([task])  # which leaves it running, if this client hangs up
        is_first = self._opening.pop(deployment, None)
        if isinstance(error := task.exception(), ProgramFileError | ArgumentError):
            if self.store.find(name) == deployment:  # else the next version has replaced its files
                raise RefusedError(503, f"the store's copy is unusable: {error}")
        elif is_first:
            self._has_dropped |= name in self.endpoints
            self.endpoints[name] = self._endpoint(deployment, task.result())

    async def usage(self, name: str) -> Counter[str]:
        """By all the servers that share the store, as far as they have written it."""
        async with self._recording:
            return self.store.usage(name) + self.device.unrecorded.get(name, Counter())

    def report(self) -> None:
        """Bring the gauges of the graphs up to date."""
        for name, x in self.endpoints.items():
            self.metrics.queue.labels(name).set(x.queue_length)
            self.metrics.loaded.labels(name).set(bool(x.program))
            self.metrics.tuned.labels(name).set(x.is_tuned)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await asyncio.to_thread(self.store.sweep)
        tuner = Tuner(self.device, self.options, self.endpoints.values)
        loops = (*(x.run() for x in self.languages.values()), tuner.run(), self._keep_up())
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._record()
            self._files.close()

    async def _keep_up(self) -> None:
        recorded = time.monotonic()
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            for name in list(self.endpoints):
                try:
                    await self._tidy(name, self.endpoints[name])
                except (SnellError, OSError, MemoryError) as error:
                    log.warning("%r can't be unloaded: %s", name, error)
            is_due = time.monotonic() - recorded >= RECORD_SECONDS
            if self._has_dropped or is_due:
                await self._sweep()
            if is_due:
                recorded = time.monotonic()
                await asyncio.shield(self._record())

    async def _sweep(self) -> None:
        """Windows removes a file only once every server has closed it, so this comes again."""
        if self._has_dropped:
            self._has_dropped = False
            gc.collect()
        await asyncio.to_thread(self.store.sweep)

    async def _tidy(self, name: str, endpoint: Endpoint) -> None:
        is_replaced = False
        with contextlib.suppress(UnreadableError):  # its requests are told
            is_replaced = (
                name not in self.options.ids and self.store.find(name) != endpoint.deployment
            )
        if is_replaced:
            if self.endpoints.get(name) is endpoint:  # its requests still have it
                del self.endpoints[name]
                self._has_dropped = True
                self.metrics.loaded.labels(name).set(0)
        elif endpoint.program and endpoint.is_idle_for(self.options.idle_unload):
            await endpoint.unload()
            gc.collect()

    async def _record(self) -> None:
        async with self._recording:
            for name in list(self.device.unrecorded):
                amounts = self.device.unrecorded.pop(name)
                try:
                    await asyncio.to_thread(self.store.add_usage, name, amounts)
                except (SnellError, OSError):  # a read-only store: this process still counts
                    self.device.meter(name, **amounts)


async def _served(request: Request) -> Models:
    models: Models = request.app.state.models
    return models


Served = Annotated[Models, Depends(_served)]
