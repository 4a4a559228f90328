"""transformers' `generate` under `torch.compile`, beside eager: each call's time, and decoding's.

The first calls show what compiling costs, and that the later ones don't stall.
"""

import argparse
import itertools
import re
import statistics
import time
from functools import partial

import torch
import transformers
from timing import REST, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLS = (12, 16), (40, 24), (7, 40), (200, 32), (1100, 16), (30, 64)  # prompt, and new tokens
PROMPT, TOKENS = 32, 64  # for the rate of decoding
CASES = {
    f"{cache} {dtype}{' frozen' * freeze}": (cache, dtype, freeze)
    for dtype, cache, freeze in itertools.product(
        ("bfloat16", "float32"), ("dynamic", "static"), (False, True)
    )
}


class Clock(transformers.StoppingCriteria):
    """Notes when each token comes."""

    def __init__(self):
        self.times = []

    def __call__(self, tokens, *_, **__):
        self.times.append(time.perf_counter())
        return torch.zeros(len(tokens), dtype=torch.bool)


def generate(model, forward, cache, length, count):
    """The seconds for the whole call, and for each token after the first."""
    prompt = torch.randint(1000, 9000, (1, length), generator=torch.Generator().manual_seed(length))
    model.forward, clock = forward, Clock()
    # Or else every static cache would be as long as the longest so far.
    vars(model).pop("_previous_max_cache_length", None)
    time.sleep(REST)
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
        cache_implementation=cache,
        stopping_criteria=[clock],
    )
    return time.perf_counter() - start, (clock.times[-1] - clock.times[0]) / (count - 1)


def measure(name, repository, turns):
    cache, dtype, freeze = CASES[name]
    torch.compiler.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=dtype)
    compiled = torch.compile(model.forward, backend="snell", options={"freeze": freeze})
    sides = {"snell": compiled, "eager": model.forward}
    sides = {side: partial(generate, model, forward, cache) for side, forward in sides.items()}
    print(name)
    for length, count in CALLS:
        times = {side: call(length, count)[0] * 1e3 for side, call in sides.items()}
        show(f"  {length} tokens, and {count} new", times)
    steps = {side: [] for side in sides}
    for _, (side, call) in itertools.product(range(turns), sides.items()):
        steps[side].append(call(PROMPT, TOKENS)[1] * 1e3)
    show("  decoding, for each token", {side: statistics.median(x) for side, x in steps.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the cases to run")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=5, help="of each side, for decoding")
    args = parser.parse_args()
    for name in filter(re.compile(args.pattern).search, CASES):
        measure(name, args.model, args.turns)


if __name__ == "__main__":
    main()
