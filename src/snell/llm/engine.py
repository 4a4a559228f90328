"""Continuous batching: any number of texts grow a token at a time, through one paged KV cache.

In a step, the texts that lack only their last token are decoded together, and then a chunk of
prompts is read. If pages run out, the latest text gives its own up, and is read again later.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from snell import ModelError, Program
from snell.llm import graphs
from snell.llm.graphs import CHUNK, MANY, Capacity
from snell.llm.pages import Hold, Pages
from snell.llm.sampling import GREEDY, Sampler, drawn
from snell.runtime import cancellation, forks

BUSY_CHUNK = 128  # tokens of prompts in a step, while other texts wait for their next
Floats = NDArray[np.float32]


@dataclass(eq=False)
class Text:
    """A prompt, to which the engine appends."""

    tokens: list[int]
    sampler: Sampler
    shares: bool  # whether it uses what other texts left in the cache, and leaves its own
    scope: bytes = b""  # it shares only with texts of the same scope, and can't tell of others
    reused: int | None = None  # tokens of the prompt that were there already


@dataclass
class Progress:
    """Of one step."""

    results: dict[Text, int | Exception] = field(default_factory=dict)  # a new token, or why not
    decoded: int = 0  # texts in the batch
    read: int = 0  # tokens of prompts
    preempted: int = 0


class Engine:
    """`variant` tells, from a text's length, at which frequencies its keys turn. With `rereads`,
    a text that grows into another variant is read anew."""

    def __init__(
        self, program: Program, capacity: Capacity, variant: Callable[[int], int], rereads: bool
    ) -> None:
        self.program, self.capacity = program, capacity
        self.variant, self.rereads = variant, rereads
        self.pages = Pages(capacity.pages_for(capacity.cache_tokens), capacity.page)
        self.holds: dict[Text, Hold] = {}
        self._finished, self._lock = deque[Text](), forks.renewed(threading.Lock())
        self._is_tainted = False

    def finish(self, text: Text) -> None:
        """Its pages go back before the next step. This never waits, so a finaliser may call it."""
        self._finished.append(text)

    def step(self, texts: Sequence[Text]) -> Progress:
        """The most urgent text comes first. One that isn't here waits, and may lose its pages."""
        progress = Progress()
        # A call that is cancelled has only written keys past those that count as filled.
        with self._lock, cancellation.without_rollback():
            while self._finished:
                self._release(self._finished.popleft())
            try:
                self._decode(texts, progress)
                self._read_prompts(texts, progress)
            finally:
                if self._is_tainted:
                    self._clear()
        return progress

    def _clear(self) -> None:
        """A mask hides what is left in a page only if that is finite."""
        self.program.reset()
        self.pages, self.holds = Pages(self.pages.count, self.pages.size), {}
        self._is_tainted = False

    def _decode(self, texts: Sequence[Text], progress: Progress) -> None:
        batch = []
        for text in texts:
            length, hold = len(text.tokens), self.holds.get(text)
            if not hold or hold.filled != length - 1:
                continue
            if self.rereads and self.variant(length) != self.variant(length - 1):
                self._release(text)
            elif self._make_room(text, texts, progress):
                batch.append(text)
        progress.decoded = len(batch)
        if len(batch) == 1:
            self._read(batch[0], 1, progress)
        elif batch:
            draws, pages = [x.sampler.draw() for x in batch], [self._numbers(x) for x in batch]
            found = graphs.feed_each(self.program, [x.tokens for x in batch], draws, pages)
            for n, (text, draw) in enumerate(zip(batch, draws, strict=True)):
                self._filled(text, 1)
                self._append(text, found[0][n], partial(found[1].__getitem__, n), draw, progress)

    def _make_room(self, text: Text, texts: Sequence[Text], progress: Progress) -> bool:
        """For its last token. False if it is the one that has to give way."""
        needed, hold = self.capacity.pages_for(len(text.tokens)), self.holds[text]
        while needed - len(hold.pages) > self.pages.available:
            absent = [x for x in self.holds if x not in texts]
            self._release(loser := (absent or [x for x in texts if x in self.holds])[-1])
            progress.preempted += 1
            if loser is text:
                return False
        self.pages.grow(hold, needed)
        return True

    def _read_prompts(self, texts: Sequence[Text], progress: Progress) -> None:
        most, is_full = BUSY_CHUNK if progress.decoded else CHUNK, False
        for text in (x for x in texts if x not in progress.results):
            if progress.read >= most:
                return
            if text not in self.holds and (is_full := is_full or not self._admit(text, texts)):
                continue  # and no later text jumps the queue
            left = len(text.tokens) - self.holds[text].filled
            count = left if left <= most else min(most, left - MANY)
            self._read(text, count, progress)
            progress.read += count
            if count < left:
                return

    def _admit(self, text: Text, texts: Sequence[Text]) -> bool:
        """If the batch has a place, and each text in it would still have a page to grow into.

        A prompt's last MANY tokens always run, and no chunk is shorter. So the same kernels compute
        it whatever the cache held, and a seed repeats.
        """
        length, running = len(text.tokens), sum(x in self.holds for x in texts)
        if running >= self.capacity.batch:
            return False
        needed = self.capacity.pages_for(length)
        lineage = (text.scope, self.variant(length)) if text.shares else None
        hold = self.pages.hold(text.tokens[:-MANY], lineage)
        while needed - len(hold.pages) + running > self.pages.available:
            if (absent := next((x for x in self.holds if x not in texts), None)) is None:
                self.pages.release(hold, text.tokens)
                return False
            self._release(absent)
        self.pages.grow(hold, needed)
        self.holds[text] = hold
        text.reused = hold.filled if text.reused is None else text.reused
        return True

    def _read(self, text: Text, count: int, progress: Progress) -> None:
        start, length = self.holds[text].filled, len(text.tokens)
        tokens, is_last = text.tokens[start : start + count], start + count == length
        draw = text.sampler.draw() if is_last else GREEDY
        token = graphs.feed(self.program, tokens, start, draw, self._numbers(text), length)
        self._filled(text, count)
        if is_last or token < 0:
            self._append(text, token, partial(graphs.last_logits, self.program), draw, progress)

    def _filled(self, text: Text, count: int) -> None:
        hold = self.holds[text]
        hold.filled += count
        self.pages.share(hold, text.tokens)

    def _append(
        self,
        text: Text,
        in_graph: NDArray[np.int32],
        logits: Callable[[], Floats],
        draw: Floats,
        progress: Progress,
    ) -> None:
        try:
            token = drawn(in_graph)
            if text.sampler.needs_logits:
                token = text.sampler.pick(logits(), text.tokens, draw)
        except Exception as error:  # it is this text's alone, and the batch goes on
            progress.results[text] = error
            self._is_tainted |= isinstance(error, ModelError)
            self._release(text)
        else:
            text.tokens.append(token)
            progress.results[text] = token

    def _numbers(self, text: Text) -> list[int]:
        return [page.number for page in self.holds[text].pages]

    def _release(self, text: Text) -> None:
        if hold := self.holds.pop(text, None):
            self.pages.release(hold, text.tokens)
