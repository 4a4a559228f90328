"""The graphs of a language model, and how each is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import snell
from snell import Graph, Program, nn
from snell.compiler.buckets import CUTS
from snell.ir.symbolic import Size, as_expr
from snell.llm import sampling
from snell.models.decoder import Decoder
from snell.models.step import SPAN_STEP, Pool, Slots, Step
from snell.models.weights import Weights
from snell.runtime import cancellation

CHUNK = 512  # tokens of a prompt in one call
PAGE = 64  # tokens
MAIN, ONE, BATCH, SCORE = "main", "one", "batch", "score"
FEW = CUTS[0][-1]  # tokens. All calls of two up to so many run the same kernels,
MANY = FEW + 1  # and so do all calls of so many or more
# The inputs that list a text's pages, and the slots that its state is read from and written to
TABLES = PAGES, WINDOW_PAGES, SLOTS = "pages", "window_pages", "slots"
SPAN = "span"

Tables = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Capacity:
    """What a model's graphs have room for."""

    context: int  # tokens in one text
    cache_tokens: int  # and in all of them together
    batch: int = 1  # texts in one call
    page: int = PAGE
    rows: int = 1  # tokens in one call of BATCH: one of each text, and any drafts
    window: int | None = None  # tokens that the layers see which have a smaller cache,
    window_pages: int = 0  # and its size
    slots: int = 0  # states of the recurrent layers: two for each text, and some to spare

    @property
    def entries(self) -> list[str]:
        """Those that the engine calls."""
        return [*self.text_entries, BATCH] if self.rows > 1 else self.text_entries

    @property
    def text_entries(self) -> list[str]:
        """Those that `feed` calls. A recurrent model takes one token with no loop."""
        return [MAIN, ONE] if self.slots else [MAIN]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)

    def pages_for_windows(self, window: int, texts: int) -> int:
        """A window starts within a page, a draft may reach one more, and one text reads a chunk."""
        return texts * (self.pages_for(window) + 2) + self.pages_for(CHUNK)


class Row(NamedTuple):
    """One token of a call of BATCH."""

    token: int
    position: int
    draw: NDArray[np.float32]
    tables: Tables


def traced(
    entry: str, model: Decoder, weights: Weights, capacity: Capacity, kv_dtype: str
) -> Graph:
    """MAIN takes tokens of one text and gives the next, and keeps its logits as state, which costs
    nothing to ignore. So does ONE. BATCH takes tokens that each list their own pages, and gives
    each one's next. SCORE gives each target's loss.
    """
    graph, most = weights.graph, capacity.rows if entry == BATCH else min(CHUNK, capacity.context)
    # What SCORE has fewer of is padded, which spares compiling for it.
    fewest = {MAIN: len(capacity.text_entries), BATCH: 2, SCORE: MANY}
    count = 1 if entry == ONE else graph.dim("count", min=min(fewest[entry], most), max=most)
    texts = (count,) if entry == BATCH else ()
    tokens, positions = (graph.input(x, (count,), snell.i32) for x in ("tokens", "positions"))
    length = graph.input("length", texts, snell.i32)
    span: Size = capacity.context
    if spans := model.spans:
        longest = min(max(_rounded(capacity.context), spans.start), spans.stop - 1)
        span = graph.dim(SPAN, min=spans.start, max=longest)
    listed = *texts, capacity.pages_for(as_expr(span).hi)
    pages, pooled = graph.input(PAGES, listed, snell.i32), capacity.pages_for(capacity.cache_tokens)
    if listed[-1] > pooled:  # a span may be longer than any text
        pages = pages.clamp(max=pooled - 1)
    pool = window_pool = Pool(pooled, nn.PageTable(pages, positions, capacity.page))
    if capacity.window:  # a text that takes the pages in order goes round and round this cache
        places = graph.input(WINDOW_PAGES, listed, snell.i32) % capacity.window_pages
        window_pool = Pool(capacity.window_pages, nn.PageTable(places, positions, capacity.page))
    slots = None
    if capacity.slots:
        slots = Slots(capacity.slots, *graph.input(SLOTS, (*texts, 2), snell.i32).unbind(-1))
    step = Step(tokens, positions, length, pool, window_pool, kv_dtype, span, slots)
    logits = model.logits(weights, step, every=entry not in (MAIN, ONE))
    if entry == SCORE:
        targets = graph.input("targets", (count,), snell.i32)
        graph.output("losses", logits.cross_entropy(targets, reduction="none"))
        return graph
    graph.output("token", sampling.in_graph(logits, graph.input("draw", (*texts, 2))))
    if entry == BATCH:
        graph.output("logits", logits)
    else:
        graph.update(graph.state("logits", np.zeros(model.vocabulary, np.float32)), logits)
    return graph


def page_tables(
    program: Program, entry: str, tables: Tables | None = None
) -> dict[str, NDArray[np.int32]]:
    """The arguments that list a text's pages: by default the first ones, and the first slot.

    A model that was exported in format 1 has one page, and takes no such argument.
    """
    inputs, found = program._signatures[entry].inputs, {}
    for name in (x for x in TABLES if x in inputs):
        found[name] = table = np.arange(inputs[name].shape[-1].lo, dtype=np.int32)
        if own := tables[name] if tables else [0] * (name == SLOTS):
            table[: len(own)], table[len(own) :] = own, own[0]  # and never another text's
    return found


def spanning(program: Program, entry: str, length: int) -> dict[str, int]:
    """The argument that says how much of the cache a call has to look at, if it takes one."""
    dim = program._signatures[entry].dims.get(SPAN)
    return {SPAN: min(max(_rounded(length), dim.lo), dim.hi)} if dim else {}


def _rounded(length: int) -> int:
    return -(-length // SPAN_STEP) * SPAN_STEP


def text_entry(program: Program, count: int) -> str:
    return ONE if count == 1 and ONE in program._signatures else MAIN


def _call(program: Program, entry: str, **arguments: object) -> dict[str, NDArray[Any]]:
    """One that is cancelled has only written pages and slots that don't count as filled."""
    with cancellation.without_rollback():
        return program[entry](**arguments)


def feed(
    program: Program,
    tokens: Sequence[int],
    start: int,
    draw: NDArray[np.float32] = sampling.GREEDY,
    tables: Tables | None = None,
    length: int | None = None,
    span: int = 0,
) -> NDArray[np.int32]:
    """Put tokens into the KV cache from position `start` on, and give the next.

    `length` is that of the whole text, if it goes on after them. `span` is the least to look at.
    """
    whole = np.array(length or start + len(tokens), np.int32)
    listed = page_tables(program, MAIN, tables)
    for first in range(0, len(tokens), CHUNK):
        chunk = np.array(tokens[first : first + CHUNK], np.int32)
        positions = np.arange(start + first, start + first + len(chunk), dtype=np.int32)
        entry = text_entry(program, len(chunk))
        dims = spanning(program, entry, max(start + first + len(chunk), span))
        given = {"tokens": chunk, "positions": positions, "length": whole, "draw": draw}
        result = _call(program, entry, **given, **listed, **dims)
    return result["token"]


def feed_each(
    program: Program, rows: Sequence[Row]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Put each token into the cache, and give its next, with the logits.

    All are written before any attends, so a token sees the earlier rows of its own text.
    """
    positions = np.array([row.position for row in rows], np.int32)
    tables = [page_tables(program, BATCH, row.tables) for row in rows]
    found = _call(
        program,
        BATCH,
        tokens=np.array([row.token for row in rows], np.int32),
        positions=positions,
        length=positions + 1,
        draw=np.array([row.draw for row in rows]),
        **{name: np.array([own[name] for own in tables]) for name in tables[0]},
        **spanning(program, BATCH, int(positions.max()) + 1),
    )
    return found["token"], found["logits"]


def last_logits(program: Program) -> NDArray[np.float32]:
    return program.state["logits"]


def losses(program: Program, window: Sequence[int]) -> NDArray[np.float32]:
    """Of each token but the first, given those before it."""
    fewest = program._signatures[SCORE].inputs["tokens"].shape[0].lo
    tokens = np.pad(np.array(window, np.int32), (0, max(fewest - len(window), 0)))
    found = _call(
        program,
        SCORE,
        tokens=tokens,
        positions=np.arange(len(tokens), dtype=np.int32),
        length=np.array(len(window), np.int32),
        targets=np.roll(tokens, -1),
        **page_tables(program, SCORE),
        **spanning(program, SCORE, len(tokens)),
    )
    return found["losses"][: len(window) - 1]
