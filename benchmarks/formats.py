"""Size, speed, memory and perplexity in each number format, beside llama.cpp on the same file.

Each figure comes from a process of its own, with default options and no search.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import results
from cases import LANGUAGE_MODEL, NEW_TOKENS, PROMPT_TOKENS
from peers import llama_file

WIDE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # its rows are whole blocks of K-quants
# A name in capitals is that of a GGUF file; any other is given to --quant.
FORMATS = {
    LANGUAGE_MODEL: (
        *("F16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL"),
        *("bf16", "fp8_e4m3", "fp8_e5m2", "nvfp4", "mxfp4"),
    ),
    WIDE_MODEL: ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"),
}
TEXT = topics["execmodel"]  # from Python's language reference
WINDOW = 512
RATES = "prefill_tokens_per_s", "decode_tokens_per_s"


def measured(*words):
    """What a Python command prints as JSON, and its peak memory."""
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE)
    output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{words} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return json.loads(output) | {"peak_bytes": peak}


def peer(path, task):
    """What `snell bench` or `snell perplexity` would say, if it were llama.cpp."""
    import llama_cpp

    threads = dict.fromkeys(("n_threads", "n_threads_batch"), results.machine()["threads"])
    options = {"flash_attn": task != "plain", "logits_all": task == "perplexity"}
    model = llama_cpp.Llama(path, n_ctx=WINDOW, verbose=False, **threads, **options)

    def rate(batches):
        model.reset()
        start = time.perf_counter()
        for batch in batches:
            model.eval(batch)
        return sum(map(len, batches)) / (time.perf_counter() - start)

    if task != "perplexity":
        tokens = random.Random(0).choices(range(model.n_vocab()), k=PROMPT_TOKENS)
        rate([tokens[:32]])
        return dict(
            zip(RATES, (rate([tokens]), rate([[x] for x in tokens[:NEW_TOKENS]])), strict=True)
        )
    tokens, losses = model.tokenize(TEXT.encode()), []
    for window in (tokens[n : n + WINDOW] for n in range(0, len(tokens), WINDOW)):
        rate([window])
        logits = model.scores[: len(window) - 1].astype(np.float64)
        logits -= logits.max(1, keepdims=True)
        losses += [*np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), window[1:]]]
    return {"perplexity": np.exp(np.mean(losses)), "scored_tokens": len(losses)}


def summary(runs):
    medians = {key: statistics.median(x[key] for x in runs) for key in RATES}
    return medians | {"peak_bytes": max(x["peak_bytes"] for x in runs)}


def measure(model, name, folder, turns):
    (text := folder / "text.txt").write_text(TEXT, encoding="utf-8")
    with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts from its parent's
        path = name.isupper() and apart.submit(llama_file.quantised, model, name, folder).result()
    given = [path] if path else [model, "--quant", name]
    with tempfile.TemporaryDirectory() as os.environ["SNELL_CACHE_DIR"]:
        bench = "-m", "snell", "bench", *given, "--repeats", 1, "--json"
        first = measured(*bench, "--prompt-tokens", 1, "--gen-tokens", 1)
        size = measured("-m", "snell", "cache", "info", "--json")["compiled"]["weight_bytes"]
        runs = {"snell": [], "flash": [], "plain": []} if path else {"snell": []}
        for side in [*runs] * turns:
            words = bench if side == "snell" else (__file__, "--peer", path, side)
            runs[side].append(measured(*words))
        score = measured("-m", "snell", "perplexity", *given, "--file", text, "--json")
    ours, *others = map(summary, runs.values())
    ours |= {
        "perplexity": score["perplexity"],
        "bytes": size,
        "first_peak_bytes": first["peak_bytes"],
    }
    if not path:
        return {"snell": ours}
    best = {key: max(x[key] for x in others) for key in RATES}
    best["peak_bytes"] = min(x["peak_bytes"] for x in others)
    their_score = measured(__file__, "--peer", path, "perplexity")
    assert their_score["scored_tokens"] == score["scored_tokens"]
    best |= {"perplexity": their_score["perplexity"], "bytes": path.stat().st_size}
    return {"snell": ours, "llama.cpp": best}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the models or formats to run")
    parser.add_argument("--files", type=Path, help="a folder in which to keep the GGUF files")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--json", default=results.NUMBER_FORMATS)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        return print(json.dumps(peer(*args.peer)))
    with tempfile.TemporaryDirectory() as scratch:
        for model, name in ((x, y) for x, names in FORMATS.items() for y in names):
            if re.search(args.pattern, title := f"{Path(model).name} {name}"):
                found = measure(model, name, args.files or Path(scratch), args.turns)
                results.add(args.json, results.machine()["threads"], "formats", title, found)
                print(title, found, flush=True)


if __name__ == "__main__":
    main()
