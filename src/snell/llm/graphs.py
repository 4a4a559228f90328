"""The graphs of a language model, and how each is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snell
from snell import DType, Graph, Program, nn
from snell.compiler.buckets import CUTS
from snell.llm import sampling
from snell.models.families.llama import Llama, Step
from snell.models.weights import Weights

CHUNK = 512  # tokens of a prompt in one call
PAGE = 64  # tokens
MAIN, BATCH, SCORE = "main", "batch", "score"
MANY = CUTS[0][-1] + 1  # tokens. All calls of so many or more run the same kernels


@dataclass(frozen=True)
class Capacity:
    """What a model's graphs have room for."""

    context: int  # tokens in one text
    cache_tokens: int  # and in all of them together
    batch: int = 1  # texts in one call
    page: int = PAGE

    @property
    def entries(self) -> list[str]:
        """Those that the engine calls."""
        return [MAIN, BATCH] if self.batch > 1 else [MAIN]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)


def traced(
    entry: str, model: Llama, weights: Weights, capacity: Capacity, kv_dtype: DType
) -> Graph:
    """MAIN takes tokens of one text and gives the next, and keeps its logits as state, which costs
    nothing to ignore. BATCH takes a token of each of several texts. SCORE gives each target's loss.
    """
    graph, most = weights.graph, capacity.batch if entry == BATCH else min(CHUNK, capacity.context)
    # What SCORE has fewer of is padded, which spares compiling for it.
    count = graph.dim("count", min=min({MAIN: 1, BATCH: 2, SCORE: MANY}[entry], most), max=most)
    texts = (count,) if entry == BATCH else ()
    tokens, positions = (graph.input(x, (count,), snell.i32) for x in ("tokens", "positions"))
    length = graph.input("length", texts, snell.i32)
    pages = graph.input("pages", (*texts, capacity.pages_for(capacity.context)), snell.i32)
    table = nn.PageTable(pages, positions, capacity.page)
    step = Step(
        tokens, positions, length, table, capacity.pages_for(capacity.cache_tokens), kv_dtype
    )
    logits = model.logits(weights, step, every=entry != MAIN)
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


def page_table(program: Program, entry: str, pages: Sequence[int] | None = None) -> dict[str, Any]:
    """The argument that lists a text's pages: by default the first ones, in order.

    A model that was exported in format 1 has one page, and takes no such argument.
    """
    if (node := program._signatures[entry].inputs.get("pages")) is None:
        return {}
    table = np.arange(node.shape[-1].lo, dtype=np.int32)
    if pages is not None:
        table[: len(pages)], table[len(pages) :] = pages, pages[0]  # and never another text's
    return {"pages": table}


def feed(
    program: Program,
    tokens: Sequence[int],
    start: int,
    draw: NDArray[np.float32] = sampling.GREEDY,
    pages: Sequence[int] | None = None,
    length: int | None = None,
) -> NDArray[np.int32]:
    """Put tokens into the KV cache from position `start` on, and give the next.

    `length` is that of the whole text, if it goes on after them.
    """
    run, whole = program[MAIN], np.array(length or start + len(tokens), np.int32)
    table = page_table(program, MAIN, pages)
    for first in range(0, len(tokens), CHUNK):
        chunk = np.array(tokens[first : first + CHUNK], np.int32)
        positions = np.arange(start + first, start + first + len(chunk), dtype=np.int32)
        result = run(tokens=chunk, positions=positions, length=whole, draw=draw, **table)
    return result["token"]


def feed_each(
    program: Program,
    texts: Sequence[Sequence[int]],
    draws: Sequence[NDArray[np.float32]],
    pages: Sequence[Sequence[int]],
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Put each text's last token into the cache, and give its next, with the logits."""
    lengths = np.array([len(text) for text in texts], np.int32)
    found = program[BATCH](
        tokens=np.array([text[-1] for text in texts], np.int32),
        positions=lengths - 1,
        length=lengths,
        pages=np.array([page_table(program, BATCH, own)["pages"] for own in pages]),
        draw=np.array(draws),
    )
    return found["token"], found["logits"]


def last_logits(program: Program) -> NDArray[np.float32]:
    return program.state["logits"]


def losses(program: Program, window: Sequence[int]) -> NDArray[np.float32]:
    """Of each token but the first, given those before it."""
    fewest = program._signatures[SCORE].inputs["tokens"].shape[0].lo
    tokens = np.pad(np.array(window, np.int32), (0, max(fewest - len(window), 0)))
    found = program[SCORE](
        tokens=tokens,
        positions=np.arange(len(tokens), dtype=np.int32),
        length=np.array(len(window), np.int32),
        targets=np.roll(tokens, -1),
        **page_table(program, SCORE),
    )
    return found["losses"][: len(window) - 1]
