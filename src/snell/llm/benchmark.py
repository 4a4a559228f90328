"""Times prefill and decoding apart, as llama-bench does."""

import random
import statistics
import time
from collections.abc import Sequence

from snell import Program
from snell.llm.graphs import feed


def rates(
    program: Program, vocabulary: int, prompt_tokens: int, gen_tokens: int, depth: int, repeats: int
) -> dict[str, float]:
    """Median tokens a second, each phase after `depth` tokens of context, and after a warm-up."""
    tokens = random.Random(0).choices(range(vocabulary), k=depth + max(prompt_tokens, gen_tokens))
    fresh = tokens[depth:]
    feed(program, tokens[: depth + prompt_tokens], 0)

    def rate(batches: Sequence[Sequence[int]]) -> float:
        start, position = time.perf_counter(), depth
        for batch in batches:
            feed(program, batch, position)
            position += len(batch)
        return (position - depth) / (time.perf_counter() - start)

    phases = {
        "prefill": [fresh[:prompt_tokens]],
        "decode": [[token] for token in fresh[:gen_tokens]],
    }
    return {
        f"{phase}_tokens_per_s": statistics.median(rate(batches) for _ in range(repeats))
        for phase, batches in phases.items()
    }
