"""Contractions of two 1024 by 1024 matrices. Fails if a target is missed.

Matmuls, however spelled, stand beside NumPy's and PyTorch's. The others stand beside a loop that
issues only their own arithmetic, as often as they need it.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from timing import race, show

import snell
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.pool import Job, Pool
from snell.backends.cpu.targets import usable_targets
from snell.driver import settings
from snell.store.cache import Cache

SIZE = 1024
MATMULS = {  # the spelling, and the same for the peers if they need another
    "a @ b": None,
    "a @ b.T": None,
    "a.T @ b": None,
    "a.T @ b.T": None,
    "(a @ b).T": None,
    "einsum('ik,kj->ij', a, b)": "a @ b",
    "(a[:, :, None] * b).sum(1)": "a @ b",
    "(a[:, None] * b).sum(2)": "a @ b.T",
}
OTHERS = {  # and one step of each, in C
    "(a[:, :, None] + b).amax(1)": "WIDE(larger_f32)(sum, a + b)",
    "(a[:, None] - b).abs().sum(2)": "sum + __builtin_elementwise_abs(a - b)",
    "((a[:, None] - b) ** 2).sum(2)": "__builtin_elementwise_fma(a - b, a - b, sum)",
}


def function(text):
    return eval(f"lambda a, b: {text}", {"einsum": snell.einsum})


def issue_only(step):
    chosen = settings.resolve()
    builder = CpuBuilder(usable_targets()[0], chosen.threads, Cache(chosen.cache))
    lanes, chains = builder.hardware.lanes, builder.hardware.registers * 3 // 4
    macros = {"WIDTH": lanes, "CHAINS": chains, "STEP": step}
    text = "".join(f"#define {name} {x}\n" for name, x in macros.items())
    source = Path(__file__).with_name("issue_rate.c").read_text(encoding="utf-8")
    job = Job([[(builder.handwritten(text + source), [])]], 0, 2)
    job.dims[:] = chosen.threads, SIZE**3 // (lanes * chains * chosen.threads)
    pool = Pool.shared(builder.pool(), chosen.threads)
    return lambda: pool.run(job, 0)


def compare(text, budget):
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
    ours, peer = snell.jit(function(text), budget=budget), function(MATMULS.get(text) or text)
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    rivals = {"snell": lambda: ours(a, b)}
    if text in MATMULS:
        rivals |= {"NumPy": lambda: peer(a, b), "PyTorch": lambda: peer(x, y)}
        np.testing.assert_allclose(ours(a, b), peer(a, b), atol=1e-3)
    else:
        rivals |= {"arithmetic alone": issue_only(OTHERS[text])}
        np.testing.assert_allclose(ours(a, b)[::100], peer(x[::100], y), rtol=1e-5)
    return show(text, race(rivals)) >= (0.9 if text in MATMULS else 0.6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=15, help="seconds of search for each")
    budget = parser.parse_args().budget
    met = [compare(text, budget) for text in (*MATMULS, *OTHERS)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
