"""Trains a layer of gated linear attention, written as a plain scan, at two lengths."""

import argparse
import time
from functools import partial

import numpy as np
from timing import race

import snell
from snell import nn, optim
from snell.runtime import calls

WIDTH, HEADS = 256, 4


def attention(p, x):
    def heads(name):
        return nn.Linear.new(p, name, WIDTH, WIDTH)(x).unflatten(1, (HEADS, -1))

    def step(state, token):
        q, k, v, gate = token
        state = gate[:, :, None] * state + k[:, :, None] * v[:, None]
        return state, (q[:, :, None] * state).sum(1)

    tokens = heads("q"), heads("k"), heads("v"), (heads("gate") + 3).sigmoid()
    _, y = snell.scan(step, snell.zeros(HEADS, WIDTH // HEADS, WIDTH // HEADS), tokens)
    return nn.Linear.new(p, "out", WIDTH, WIDTH)(y.flatten(1) / WIDTH)


def training(length):
    """Each token learns to recall the one before it."""
    graph = snell.Graph()
    p, x = nn.Parameters(graph, seed=0), graph.input("x", (length, WIDTH))
    loss = (attention(p, x)[1:] - x[:-1]).square().mean()
    optim.AdamW(p, 1e-3).minimise(loss)
    graph.output("loss", loss)
    return graph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 40960])
    parser.add_argument("--budget", type=float, default=0)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    steps, notes = {}, {}
    for length in args.lengths:
        start = time.perf_counter()
        program = training(length).compile(budget=args.budget)
        compiling, executable = time.perf_counter() - start, program._engine.executable
        x = np.random.default_rng(0).standard_normal((length, WIDTH), np.float32)
        steps[length] = partial(program, x=x)
        mib = calls.arena_bytes(executable.entries["main"]) / 2**20
        (form,) = executable.rivals.values()
        notes[length] = f"{mib:6.0f} MiB, compiled in {compiling:.0f} s as {form}"
    first = {length: step()["loss"] for length, step in steps.items()}
    for length, milliseconds in race(steps, args.turns, calls=1).items():
        assert steps[length]()["loss"] < first[length]
        print(f"{length:6} tokens: {milliseconds:7.1f} ms, {notes[length]}", flush=True)


if __name__ == "__main__":
    main()
