"""Naive mathematics through snell, beside the fastest way that we know to write it in PyTorch."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from timing import race
from torch import randn
from torch.nn import functional

import snell

BLOCK = 64  # steps, in the chunked forms that are written by hand


class Case(NamedTuple):
    naive: Callable
    by_hand: Callable | None  # if PyTorch has no better way than the naive one, that is its peer
    inputs: Callable[[], list[torch.Tensor]]


def linear_attention(q, k, v):
    return (q @ k.mT).tril() @ v


def decaying_attention(q, k, v, log_gate):
    total = log_gate.cumsum(-1)
    steps = torch.arange(q.shape[-2])
    decay = torch.where(steps <= steps[:, None], total[..., None] - total[:, None], -math.inf)
    return (q @ k.mT * decay.exp()) @ v


def chunked_attention(q, k, v, log_gate=None):
    state, results = torch.zeros(len(q), k.shape[-1], v.shape[-1]), []
    for start in range(0, q.shape[1], BLOCK):
        own = slice(start, start + BLOCK)
        a, b, c = q[:, own], k[:, own], v[:, own]
        if log_gate is None:
            results.append(a @ state + linear_attention(a, b, c))
            state = state + b.mT @ c
            continue
        total = log_gate[:, own].cumsum(-1)[..., None]
        results.append(a * total.exp() @ state + decaying_attention(a, b, c, log_gate[:, own]))
        state = total[:, -1:].exp() * state + (b * (total[:, -1:] - total).exp()).mT @ c
    return torch.cat(results, 1)


def gated_scan(*inputs):
    def step(state, token):
        q, k, v, log_gate = token
        state = log_gate.exp()[:, None, None] * state + k[:, :, None] * v[:, None]
        return state, (q[:, :, None] * state).sum(1)

    tokens = [x.transpose(0, 1) for x in inputs]
    return snell.scan(step, snell.zeros(8, 64, 64), tokens)[1].transpose(0, 1)


def gated_inputs():
    return [*randn(3, 8, 4096, 64), functional.logsigmoid(randn(8, 4096) + 5)]


def gru(x, w_in, w_hidden):
    def step(h, x):
        (xr, xz, xn), (hr, hz, hn) = (x @ w_in.T).chunk(3, -1), (h @ w_hidden.T).chunk(3, -1)
        new = (xn + (xr + hr).sigmoid() * hn).tanh()
        h = new + (xz + hz).sigmoid() * (h - new)
        return h, h

    return snell.scan(step, snell.zeros(x.shape[1:]), x)[1]


def library_gru(x, *weights):
    return torch.gru(x, torch.zeros(1, *x.shape[1:]), weights, False, 1, 0, False, False, False)[0]


def packed_attention(q, k, v, document):
    return torch.where(document[:, None] == document, q @ k.mT / 8, -math.inf).softmax(-1) @ v


def attention_of_each_document(q, k, v, document):
    lengths = document.bincount().tolist()
    pieces = zip(*(x.unsqueeze(0).split(lengths, 2) for x in (q, k, v)), strict=True)
    return torch.cat([functional.scaled_dot_product_attention(*x)[0] for x in pieces], 1)


def entropy(x, w):
    log_p = (x @ w.T).log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


CASES = {
    "3 x 3 convolution": Case(
        partial(functional.conv2d, padding=1),
        None,
        lambda: [randn(4, 192, 48, 48), randn(192, 192, 3, 3)],
    ),
    "3 x 3 x 3 convolution": Case(
        partial(functional.conv3d, padding=1),
        None,
        lambda: [randn(1, 96, 16, 32, 32), randn(96, 96, 3, 3, 3)],
    ),
    "Convolution of 5 taps": Case(
        partial(functional.conv1d, padding=2),
        None,
        lambda: [randn(8, 256, 2048), randn(256, 256, 5)],
    ),
    "Linear attention": Case(linear_attention, chunked_attention, lambda: [*randn(3, 8, 4096, 64)]),
    "With a decay": Case(decaying_attention, chunked_attention, gated_inputs),
    "The same as a scan": Case(gated_scan, chunked_attention, gated_inputs),
    "GRU": Case(gru, library_gru, lambda: [randn(1000, 8, 256), *randn(2, 768, 256) / 16]),
    "Packed documents": Case(
        packed_attention,
        attention_of_each_document,
        lambda: [*randn(3, 8, 4096, 64), (torch.rand(4096) < 1 / 400).cumsum(0)],
    ),
    "Nearest neighbours": Case(
        lambda q, keys: (q @ keys.T).topk(16).values,
        None,
        lambda: [randn(200, 96), randn(150_000, 96)],
    ),
    "Entropy of logits": Case(entropy, None, lambda: [randn(512, 128) / 4, randn(32_000, 128)]),
    "Mean of a layer": Case(
        lambda x, w: (x @ w).mean(0),
        lambda x, w: x.mean(0) @ w,
        lambda: [randn(4096, 1024), randn(1024, 2048)],
    ),
}


def measure(name, case, budget):
    torch.manual_seed(0)
    inputs, peer = case.inputs(), case.by_hand or case.naive
    ours, start = snell.jit(case.naive, budget=budget), time.perf_counter()
    got, compiling = ours(*inputs), time.perf_counter() - start
    expected = peer(*inputs)
    assert (got - expected).norm() < 1e-4 * expected.norm(), name
    times = race({"snell": partial(ours, *inputs), "peer": partial(peer, *inputs)})
    cells = (f"{times[side]:.3g} ms" for side in ("snell", "peer"))
    ratio = times["peer"] / times["snell"]
    print("|", " | ".join([name, *cells, f"{ratio:.2f}x", f"{compiling:.0f} s"]), "|", flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a part of the cases' names")
    parser.add_argument("--budget", type=float, default=0, help="seconds of search for each")
    args = parser.parse_args()
    for name, case in CASES.items():
        if args.pattern in name:
            measure(name, case, args.budget)


if __name__ == "__main__":
    main()
