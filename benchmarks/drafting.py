"""Greedy answers with `--draft auto` beside `--draft none`, and the cost of a few tokens."""

import argparse
import statistics
import time
from pydoc_data.topics import topics

from timing import REST

import snell.llm

PASSAGE = " ".join(topics["execmodel"].split()[5:125])
PROMPTS = {  # each with whether it is raw
    "Copying": (f"Text:\n{PASSAGE}\n\nThe same text again:\n{PASSAGE[:20]}", True),
    "A story": ("Write a story about a lighthouse keeper who finds a letter.", False),
}


def answered(model, prompt, raw, tokens):
    """Its tokens, and how many come in a second once the prompt has been read."""
    time.sleep(REST)
    answer = model.generate(prompt, raw=raw, max_tokens=tokens, temperature=0)
    next(answer)
    start = time.perf_counter()
    "".join(answer)
    return answer.token_ids, (len(answer.token_ids) - 1) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", default="q8_0")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=11)
    args = parser.parse_args()
    models = [snell.llm.load(args.model, quant=args.quant, draft=x) for x in ("none", args.draft)]
    costs = models[1]._engine.drafting.costs
    steps = zip(costs.counts, costs.seconds, strict=True)
    print("A step, over one token's:", *(f"{n}: {x / costs.seconds[0]:.2f}" for n, x in steps))
    for name, (prompt, raw) in PROMPTS.items():
        turns = [[answered(x, prompt, raw, args.tokens) for x in models] for _ in range(args.turns)]
        plain, drafted = (statistics.median(turn[n][1] for turn in turns) for n in (0, 1))
        ratio = statistics.median(turn[1][1] / turn[0][1] for turn in turns)
        texts = {tuple(tokens) for turn in turns for tokens, _ in turn}
        sameness = "the same text" if len(texts) == 1 else f"{len(texts)} texts"
        print(f"{name}: {plain:.0f} and {drafted:.0f} tokens/s, {ratio:.2f}x, {sameness}")


if __name__ == "__main__":
    main()
