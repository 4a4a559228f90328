"""The two graphs of a language model, and how each is called."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import snell
from snell import DType, Graph, Program
from snell.compiler.pipeline import BUCKETS
from snell.llm import sampling
from snell.models.families.llama import Llama, Step
from snell.models.weights import Weights

CHUNK = 512  # tokens of a prompt in one call
MAIN, SCORE = "main", "score"
_FEWEST_SCORED = BUCKETS[0][-1] + 1  # fewer tokens are padded, which spares compiling for them


def traced(entry: str, model: Llama, weights: Weights, context: int, kv_dtype: DType) -> Graph:
    """MAIN gives the next token, and keeps its logits as state, which costs nothing to ignore.
    SCORE gives the loss of each target."""
    graph, most = weights.graph, min(CHUNK, context)
    count = graph.dim("count", min=min(_FEWEST_SCORED, most) if entry == SCORE else 1, max=most)
    tokens, positions = (graph.input(x, (count,), snell.i32) for x in ("tokens", "positions"))
    step = Step(tokens, positions, graph.input("length", (), snell.i32), context, kv_dtype)
    logits = model.logits(weights, step, every=entry == SCORE)
    if entry == SCORE:
        targets = graph.input("targets", (count,), snell.i32)
        graph.output("losses", logits.cross_entropy(targets, reduction="none"))
    else:
        graph.output("token", sampling.in_graph(logits, graph.input("draw", (2,))))
        graph.update(graph.state("logits", np.zeros(model.vocabulary, np.float32)), logits)
    return graph


def feed(
    program: Program, tokens: Sequence[int], start: int, draw: NDArray[np.float32] = sampling.GREEDY
) -> NDArray[np.int32]:
    """Put tokens into a program's KV cache from position `start` on, and give the next."""
    run, length = program[MAIN], np.array(start + len(tokens), np.int32)
    for first in range(0, len(tokens), CHUNK):
        chunk = np.array(tokens[first : first + CHUNK], np.int32)
        positions = np.arange(start + first, start + first + len(chunk), dtype=np.int32)
        result = run(tokens=chunk, positions=positions, length=length, draw=draw)
    return result["token"]


def last_logits(program: Program) -> NDArray[np.float32]:
    return program.state["logits"]


def losses(program: Program, window: Sequence[int]) -> NDArray[np.float32]:
    """Of each token but the first, given those before it."""
    fewest = program._signatures[SCORE].function.dims[0].lo
    tokens = np.pad(np.array(window, np.int32), (0, max(fewest - len(window), 0)))
    found = program[SCORE](
        tokens=tokens,
        positions=np.arange(len(tokens), dtype=np.int32),
        length=np.array(len(window), np.int32),
        targets=np.roll(tokens, -1),
    )
    return found["losses"][: len(window) - 1]
