"""Naive attention through snell, beside PyTorch's own kernels. Fails if a target is missed."""

import argparse
import math
import sys

import numpy as np
import torch
from timing import race, show
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

import snell

HEADS, TOKENS, FEATURES, CAP = 8, 2048, 64, 30


def plain(lib, q, k, v):
    return (q @ k.mT / math.sqrt(FEATURES)).softmax(-1) @ v


def causal(lib, q, k, v):
    seen = lib.arange(TOKENS) <= lib.arange(TOKENS)[:, None]
    return lib.where(seen, q @ k.mT / math.sqrt(FEATURES), -math.inf).softmax(-1) @ v


def capped(lib, q, k, v):
    return ((q @ k.mT / math.sqrt(FEATURES) / CAP).tanh() * CAP).softmax(-1) @ v


def compare(function, peers, budget):
    arrays = np.random.default_rng(0).standard_normal((3, 1, HEADS, TOKENS, FEATURES), np.float32)
    ours = snell.jit(lambda *x: function(snell, *x), budget=budget)
    tensors = torch.from_numpy(arrays).unbind()
    rivals = {"snell": lambda: ours(*arrays)}
    rivals |= {name: lambda peer=peer: peer(*tensors) for name, peer in peers.items()}
    expected = function(torch, *tensors).numpy()
    for rival in rivals.values():
        np.testing.assert_allclose(np.asarray(rival()), expected, atol=2e-5)
    return show(function.__name__, race(rivals))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=30, help="seconds of search for each")
    budget, flex = parser.parse_args().budget, torch.compile(flex_attention)
    compiled = {
        "Inductor": torch.compile(lambda *x: capped(torch, *x)),
        "FlexAttention": lambda *x: flex(*x, score_mod=lambda s, *_: (s / CAP).tanh() * CAP),
    }
    met = [
        compare(plain, {"SDPA": sdpa}, budget) >= 0.9,
        compare(causal, {"SDPA": lambda *x: sdpa(*x, is_causal=True)}, budget) >= 0.9,
        compare(capped, compiled, budget) >= 2,
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
