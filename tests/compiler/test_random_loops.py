"""Loops and branches, nested at random, give what Python's own give.

Values change places, pass unchanged and are returned twice, where memory might be shared wrongly.
"""

import random

import numpy as np
import pytest
import torch
from support.cases.loops import PYTHON
from support.devices import CUDA, on_webgpu

import snell

SIDE = 4


def _block(lib, seed, pool, depth, count):
    """`count` matrices, made from those in the pool. The same seed makes the same choices."""
    rng, pool = random.Random(seed), list(pool)
    for _ in range(rng.randint(1, 3)):
        kinds = [_arithmetic, *[_scan, _while, _cond] * bool(depth)]
        pool += rng.choice(kinds)(lib, random.Random(rng.random()), list(pool), depth - 1)
    return [rng.choice(pool[-5:] if rng.random() < 0.8 else pool) for _ in range(count)]


def _arithmetic(lib, rng, pool, _):
    a, b = rng.choice(pool[-4:]), rng.choice(pool)
    ways = (
        lambda: (a @ b).sin(),
        lambda: a + b,
        lambda: a.T,
        lambda: a.reshape(-1).reshape(SIDE, SIDE),
        lambda: a.index_copy(0, lib.arange(1), b[1:2]),
        lambda: a[0].expand(SIDE, SIDE),
    )
    return [rng.choice(ways)()]


def _scan(lib, rng, pool, depth):
    init, seed = rng.choices(pool, k=rng.randint(0, 2)), rng.random()

    def step(carries, row):
        *after, y = _block(
            lib, seed, [*pool, row.expand(SIDE, SIDE), *carries], depth, len(init) + 1
        )
        return after, y[1]

    last, ys = lib.scan(step, init, rng.choice(pool), reverse=rng.random() < 0.5)
    return [*last, ys]


def _while(lib, rng, pool, depth):
    init, seed, trips = rng.choices(pool, k=2), rng.random(), rng.randint(0, 3)

    def body(carry):
        return [carry[0] + 1, *_block(lib, seed, [*pool, *carry[1:]], depth, 2)]

    return lib.while_loop(lambda carry: carry[0] < trips, body, [pool[0][0, 0] * 0, *init])[1:]


def _cond(lib, rng, pool, depth):
    test, seeds = pool[0][rng.randrange(SIDE), 0] > 0, (rng.random(), rng.random())
    return lib.cond(test, *(lambda x=x: _block(lib, x, pool, depth, 2) for x in seeds))


def _check(seed, device):
    x, first, w = np.random.default_rng(seed).normal(size=(3, SIDE, SIDE)).astype(np.float32) / 2
    graph = snell.Graph()
    state = graph.state("state", first)
    pool = [graph.input("x", x.shape), graph.weight("w", w), state]
    *outputs, update = _block(snell, seed, pool, 2, 4)
    for n, y in enumerate(outputs):
        graph.output(str(n), y)
    graph.update(state, update)
    program, held = graph.compile(device=device), torch.tensor(first).double()
    for given in (x, -x):
        pool = [torch.tensor(given).double(), torch.tensor(w).double(), held]
        *expected, held = _block(PYTHON, seed, pool, 2, 4)
        got = [*program(x=given).values(), program.state["state"]]
        for ours, theirs in zip(got, [*expected, held], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("seed", range(12))
def test_on_the_reference(seed):
    _check(seed, "reference")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_on_a_cpu(seed):
    _check(seed, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "device", [pytest.param(CUDA, marks=pytest.mark.cuda), on_webgpu("webgpu")]
)
def test_on_a_gpu(device, seed):
    _check(seed, device)
