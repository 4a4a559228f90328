"""What surrounds the kernels: starting, calling, sampling, a busy neighbour, and large graphs."""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
import results
from cases import LANGUAGE_MODEL

import snell
from snell.driver import settings

TURNS = 21  # single runs stray by a tenth
LAYERS = 10, 100


def command(verb, *options):
    return [sys.executable, "-m", "snell", verb, LANGUAGE_MODEL, "--quant", "q8_0", *options]


def watched(tokens):
    """When each piece of an answer reaches a pipe, in seconds from the command's start."""
    words = command("generate", "--raw", "--prompt", "1, 2, 3, 4, 5, 6,", "--temperature", "0.3")
    began, times = time.perf_counter(), []
    words += ["--seed", "0", "--max-tokens", str(tokens)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, **streams) as process:
        while process.stdout.read1():
            times.append(time.perf_counter() - began)
        notice = process.stderr.read()
    assert b"stopped at --max-tokens" in notice, notice
    return times


def reported():
    output = subprocess.check_output(command("bench", "--prompt-tokens", "16", "--json"))
    return json.loads(output)["decode_tokens_per_s"]


def first_token():
    watched(1)
    return {"seconds": statistics.median(watched(1)[0] for _ in range(TURNS))}


def stopwatch():
    def seen():
        times = watched(129)
        return 128 / (times[-1] - times[0])

    return {"share": statistics.median(seen() / reported() for _ in range(TURNS))}


def busy_neighbour():
    def disturbed():
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                return reported()
            finally:
                neighbour.kill()

    return {"share": statistics.median(disturbed() / reported() for _ in range(3))}


def tiny_call():
    graph, a = snell.Graph(), np.ones(4, np.float32)
    graph.output("z", graph.input("x", (4,)) * 2 + graph.input("y", (4,)))
    program, jitted = graph.compile(), snell.jit(lambda x, y: x * 2 + y)
    calls = {"program_seconds": lambda: program(x=a, y=a), "jit_seconds": lambda: jitted(a, a)}
    return {x: statistics.median(timeit.repeat(f, number=2000)) / 2000 for x, f in calls.items()}


def compiled(layers):
    """Seconds and added bytes, with an empty cache. No two layers have the same width inside,
    and the widths cover the same range however many there are."""

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    with tempfile.TemporaryDirectory() as os.environ["SNELL_CACHE_DIR"]:
        snell.jit(lambda x: x.softmax(-1) @ x)(np.ones((9, 9), np.float32))  # loads the libraries
        began, before, graph = time.perf_counter(), peak(), snell.Graph()
        x = graph.input("x", (64, 64))
        for n in range(64, 864, 800 // layers):
            up, down = (graph.weight(f"{name}{n}", np.ones((n, 64), np.float32)) for name in "ud")
            x = x + (x.layer_norm((64,)) @ up.T).softmax(-1) @ down
        graph.output("y", x)
        graph.compile()
        return time.perf_counter() - began, peak() - before


def growth():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        seconds, nbytes = zip(*(pool.apply(compiled, [n]) for n in LAYERS), strict=True)
    return {"layers": LAYERS, "seconds": seconds, "bytes": nbytes}


def main():
    measures = {x.__name__: x for x in (first_token, stopwatch, busy_neighbour, tiny_call, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=measures, help=", ".join(measures))
    parser.add_argument("--json", default=results.PATH)
    args = parser.parse_args()
    for name in args.names:
        print(name, found := measures[name](), flush=True)
        results.add(args.json, settings.resolve().threads, "overheads", name, found)


if __name__ == "__main__":
    main()
