"""A language model's queue, and the loop that steps its engine while anyone waits."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from snell.llm import LanguageModel
from snell.llm.constraints.grammars import Vocabulary
from snell.llm.engine import Progress
from snell.serve.calls import dialects
from snell.serve.choice import Choice, Delta
from snell.serve.device import Device
from snell.serve.metrics import Rate
from snell.serve.replies import busy

Events = asyncio.Queue[Delta | Exception]


class Batcher:
    def __init__(self, name: str, model: LanguageModel, device: Device, max_queue: int) -> None:
        self.name, self.source, self.engine = name, model._source, model._engine
        self.device, self.metrics, self.max_queue = device, device.metrics, max_queue
        self._choices: dict[Choice, tuple[Events, float]] = {}  # and when each was asked for
        self._ended: list[Choice] = []
        self._places, self._rate, self._has_work = 0, Rate(), asyncio.Event()
        self.metrics.rate.labels(name).set_function(self._rate)
        self.metrics.queue.labels(name).set_function(
            lambda: max(len(self._choices) - len(self.engine.holds), 0)
        )
        self._report(Progress())

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """It takes a second to make, and few requests need it."""
        return Vocabulary(self.source, dialects.with_tools(self.source.tokenizer).markup)

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """For so many answers, from before their prompts are even tokenised."""
        if self._places and self._places + count > self.max_queue + self.engine.capacity.batch:
            raise busy(self.name, self.max_queue)
        self._places += count
        try:
            yield
        finally:
            self._places -= count

    @contextlib.contextmanager
    def answering(self, choices: Sequence[Choice], asked: float) -> Iterator[Events]:
        """Those that are unfinished on leaving give their pages back."""
        events = Events()
        for choice in choices:
            if choice.finish_reason:
                events.put_nowait(Delta(choice.index, finish_reason=choice.finish_reason))
            else:
                self._choices[choice] = events, asked
        self._has_work.set()
        self.device.meter(self.name, inference_count=1)
        try:
            yield events
        finally:
            for choice in choices:
                self._end(choice)

    def _end(self, choice: Choice) -> None:
        if self._choices.pop(choice, None):
            self._ended.append(choice)
            self._has_work.set()

    async def run(self) -> None:
        while await self._has_work.wait():
            while self._ended:  # only between steps, or the step under way could take one up again
                self.engine.finish(self._ended.pop().answer.source)
            if not (choices := list(self._choices)):
                self._has_work.clear()
            found: dict[Choice, Delta | Exception]
            step, is_wanted = partial(self._step, choices), partial(self._is_wanted, choices)
            try:
                progress, found = await self.device.run(self.name, step, is_wanted)
            except Exception as error:
                progress, found = Progress(), dict.fromkeys(choices, error)
            for choice, event in found.items():
                self._deliver(choice, event)
            self._report(progress)

    def _is_wanted(self, choices: Sequence[Choice]) -> bool:
        """A step of no choices is the one that gives pages back."""
        return not choices or any(x in self._choices for x in choices)

    def _step(self, choices: Sequence[Choice]) -> tuple[Progress, dict[Choice, Delta | Exception]]:
        progress = self.engine.step([x.answer.source for x in choices])
        found: dict[Choice, Delta | Exception] = {}
        for choice in choices:
            if (result := progress.results.get(choice.answer.source)) is not None:
                try:
                    found[choice] = result if isinstance(result, Exception) else choice.take(result)
                except Exception as error:  # the others go on
                    found[choice] = error
        return progress, found

    def _deliver(self, choice: Choice, event: Delta | Exception) -> None:
        if choice not in self._choices:
            return
        events, asked = self._choices[choice]
        events.put_nowait(event)
        if len(choice.answer.token_ids) == 1:
            self.metrics.first_token.labels(self.name).observe(time.monotonic() - asked)
            self.metrics.reused.labels(self.name).inc(choice.answer.source.reused or 0)
        if isinstance(event, Exception) or event.finish_reason:
            self._end(choice)

    def _report(self, progress: Progress) -> None:
        metrics, name, pages = self.metrics, self.name, self.engine.pages
        self._rate.add(len(progress.results))
        metrics.generated.labels(name).inc(len(progress.results))
        metrics.drafted.labels(name).inc(progress.drafted)
        metrics.accepted.labels(name).inc(progress.accepted)
        metrics.read.labels(name).inc(progress.read)
        metrics.preemptions.labels(name).inc(progress.preempted)
        metrics.running.labels(name).set(len(self.engine.holds))
        if progress.decoded:
            metrics.batch_size.labels(name).observe(progress.decoded)
        counts = {"free": len(pages.free), "cached": len(pages.idle)}
        for state, count in (counts | {"held": pages.count - pages.available}).items():
            metrics.pages.labels(name, state).set(count)
