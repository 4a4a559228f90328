"""Continuous batching: any number of texts grow a token at a time, through one paged KV cache.

In a step, the texts that lack only their last token are decoded together, and then a chunk of
prompts is read. If pages run out, the latest text gives its own up, and is read again later.

A step may also feed a draft of a text's next tokens. Each token is still picked in a step of its
own, from the model's logits and with the text's own random numbers. While it is the drafted one,
the logits after it are already known, and the next step has nothing to compute.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snell import ModelError, Program
from snell.llm import graphs
from snell.llm.drafting.guesses import Guesser
from snell.llm.drafting.policy import Drafting, Prospect
from snell.llm.graphs import CHUNK, MANY, Capacity, Row
from snell.llm.pages import Hold
from snell.llm.paging import pages_of
from snell.llm.sampling import GREEDY, Sampler, drawn
from snell.runtime import forks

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
    may_draft: bool = True


@dataclass
class Progress:
    """Of one step."""

    results: dict[Text, int | Exception] = field(default_factory=dict)  # a new token, or why not
    decoded: int = 0  # texts in the batch
    read: int = 0  # tokens of prompts
    preempted: int = 0
    drafted: int = 0  # tokens that were tried
    accepted: int = 0  # tokens of an earlier step's drafts, that turned out right


class _Outcome(NamedTuple):
    """What the model makes of one token."""

    fed: int
    in_graph: NDArray[np.int32]  # the next, as the graph picks it
    logits: Floats


class Engine:
    """`variant` tells, from a text's length, at which frequencies its keys turn. With `rereads`,
    a text that grows into another variant is read anew."""

    def __init__(
        self,
        program: Program,
        capacity: Capacity,
        variant: Callable[[int], int],
        rereads: bool,
        drafting: Drafting | None = None,
    ) -> None:
        self.program, self.capacity, self.drafting = program, capacity, drafting
        self.variant, self.rereads = variant, rereads
        self.pages = pages_of(capacity)
        self.holds: dict[Text, Hold] = {}
        self._guessers: dict[Text, Guesser] = {}
        self._ahead: dict[Text, deque[_Outcome]] = {}  # of its last token, and the rest of a draft
        self._finished, self._lock = deque[Text](), forks.renewed(threading.Lock())
        self._is_tainted = False

    def finish(self, text: Text) -> None:
        """Its pages go back before the next step. This never waits, so a finaliser may call it."""
        self._finished.append(text)

    def step(self, texts: Sequence[Text]) -> Progress:
        """The most urgent text comes first. One that isn't here waits, and may lose its pages."""
        progress = Progress()
        with self._lock:
            while self._finished:
                self._release(self._finished.popleft())
            try:
                self._advance(texts, progress)
            finally:
                if self._is_tainted:
                    self._clear()
        return progress

    def _advance(self, texts: Sequence[Text], progress: Progress) -> None:
        """Drafts are used up first, so that the next call of the model serves every text."""
        ahead = [text for text in texts if text in self._ahead]
        for text in ahead:
            self._take_outcome(text, progress)
        progress.accepted = len(ahead)
        if not ahead:
            self._decode(texts, progress)
            self._read_prompts(texts, progress)

    def _clear(self) -> None:
        """A mask hides what is left in a page only if that is finite."""
        self.program.reset()
        for text in list(self.holds):
            self._release(text)
        self.pages, self._is_tainted = pages_of(self.capacity), False

    def _decode(self, texts: Sequence[Text], progress: Progress) -> None:
        batch = []
        for text in texts:
            length, hold = len(text.tokens), self.holds.get(text)
            if not hold or hold.filled != length - 1:
                continue
            if self.rereads and self.variant(length) != self.variant(length - 1):
                self._release(text)
            elif self._make_room(text, length, texts, progress):
                batch.append(text)
        drafts = self._drafts(batch)
        progress.decoded, progress.drafted = len(batch), sum(map(len, drafts.values()))
        if len(batch) + progress.drafted == 1:
            self._read(batch[0], 1, progress)
        elif batch:
            self._decode_together(drafts, progress)

    def _decode_together(self, drafts: dict[Text, list[int]], progress: Progress) -> None:
        rows = [row for text, draft in drafts.items() for row in self._rows(text, draft)]
        found = map(_Outcome, (row.token for row in rows), *graphs.feed_each(self.program, rows))
        for text, draft in drafts.items():
            outcomes = deque(itertools.islice(found, 1 + len(draft)))
            if draft and any(x.in_graph < 0 for x in outcomes):
                # A token that would never have come may be to blame, so it is read again with none.
                text.may_draft, self._is_tainted = False, True
                self._release(text)
            else:
                self._ahead[text] = outcomes
                self._take_outcome(text, progress)

    def _rows(self, text: Text, draft: list[int]) -> list[Row]:
        tokens, hold = [text.tokens[-1], *draft], self.holds[text]
        draws, tables = text.sampler.upcoming(len(tokens)), partial(self.pages.tables, hold)
        return [Row(x, hold.filled + n, draws[n], tables(n)) for n, x in enumerate(tokens)]

    def _take_outcome(self, text: Text, progress: Progress) -> None:
        outcomes = self._ahead.pop(text)
        _, in_graph, logits = outcomes.popleft()
        self.pages.advance(self.holds[text], 1, text.tokens)
        self._append(text, in_graph, lambda: logits, text.sampler.draw(), progress)
        if outcomes and outcomes[0].fed == progress.results[text]:
            self._ahead[text] = outcomes
        elif text in self.holds:
            self.pages.drop_draft(self.holds[text])

    def _drafts(self, batch: Sequence[Text]) -> dict[Text, list[int]]:
        """For each text, though most may be empty."""
        drafts: dict[Text, list[int]] = {text: [] for text in batch}
        spare = self.drafting.spare(len(batch)) if self.drafting and batch else 0
        if not self.drafting or not spare:
            return drafts
        for text in (x for x in batch if x not in self._guessers):
            self._guessers[text] = self.drafting.follow(text.tokens)
        counts = self.drafting.counts([self._prospect(text, spare) for text in batch])
        for text, count in zip(batch, counts, strict=True):
            if count and self._has_room_to_draft(text, count, len(batch)):
                drafts[text] = self._guessers[text].draft(count)
        return drafts

    def _prospect(self, text: Text, spare: int) -> Prospect:
        """The token after a draft has to be wanted too, and its keys to turn as the text's do."""
        length, guesser = len(text.tokens), self._guessers[text]
        limit = text.sampler.bounds.limit or self.capacity.context
        most = min(spare, limit - length - 1) if text.may_draft else 0
        while self.rereads and most > 0 and self.variant(length + most) != self.variant(length):
            most -= 1
        return Prospect(length, guesser.chances(most), guesser.token_seconds())

    def _has_room_to_draft(self, text: Text, count: int, running: int) -> bool:
        """No text gives way for a draft, or loses the page that it could grow into."""
        hold, stop = self.holds[text], len(text.tokens) + count
        fits = self.capacity.pages_for(stop) <= len(hold.pages)
        has_pages = fits or self.pages.available >= running
        return has_pages and self.pages.extend(hold, stop, is_draft=True)

    def _make_room(self, text: Text, stop: int, texts: Sequence[Text], progress: Progress) -> bool:
        """For its tokens up to `stop`. False if it is the one that has to give way."""
        while not self.pages.extend(self.holds[text], stop):
            absent = [x for x in self.holds if x not in texts]
            self._release(loser := (absent or [x for x in texts if x in self.holds])[-1])
            progress.preempted += 1
            if loser is text:
                return False
        return True

    def _read_prompts(self, texts: Sequence[Text], progress: Progress) -> None:
        most, is_full = BUSY_CHUNK if progress.decoded else CHUNK, False
        for text in (x for x in texts if x not in progress.results):
            if progress.read >= most or self._is_tainted:
                return
            if text not in self.holds and (is_full := is_full or not self._admit(text, texts)):
                continue  # and no later text jumps the queue
            left = len(text.tokens) - self.holds[text].filled
            count = left if left <= most else min(most, left - MANY)
            count = self.pages.chunk(self.holds[text], count)
            if not self._make_room(text, self.holds[text].filled + count, texts, progress):
                return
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
        tables = self.pages.tables(self.holds[text])
        token = graphs.feed(self.program, tokens, start, draw, tables, length)
        self.pages.advance(self.holds[text], count, text.tokens)
        if is_last or token < 0:
            self._append(text, token, partial(graphs.last_logits, self.program), draw, progress)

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

    def _release(self, text: Text) -> None:
        self._ahead.pop(text, None)
        if guesser := self._guessers.pop(text, None):
            guesser.close()
        if hold := self.holds.pop(text, None):
            self.pages.release(hold, text.tokens)
