"""Found, not dictated: the search, with the heuristics replaced by a seeded shuffle.

Every decision's options come in a random order, and the cache is empty. The best known schedule is
the fastest of the first candidate, the winner of an ordinary search, and the shuffled search's own.
It fails unless each kernel reaches 90% of that speed.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cases import normal
from matplotlib.figure import Figure

import snell
from snell import nn
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.targets import usable_targets
from snell.compiler.pipeline import compile_functions
from snell.compiler.search.candidates import propose
from snell.driver import settings
from snell.store.cache import Cache
from snell.tuning.bench import Bench
from snell.tuning.experience import Experience
from snell.tuning.rounds import KernelSubject, Tuning, search

ENOUGH = 0.9


def attention(g):
    q, k, v = (g.input(name, (4, 512, 64)) for name in "qkv")
    return nn.attention(q, k, v, snell.arange(512) <= snell.arange(512)[:, None])


def matrix_vector(g):
    weight = nn.quantise(g.weight("w", *normal((4096, 2048))), "q4_0")
    return nn.Linear(weight)(g.input("x", (1, 2048)))


def convolution(g):
    return g.input("x", (1, 64, 57, 57)).conv2d(g.weight("w", *normal((128, 64, 3, 3))), stride=2)


KERNELS = {
    "f32 matmul": lambda g: g.input("a", (768, 768)) @ g.input("b", (768, 768)),
    "q4_0 matrix-vector": matrix_vector,
    "convolution": convolution,
    "causal attention": attention,
    "max-plus product": lambda g: (g.input("a", (512, 512, 1)) + g.input("b", (512, 512))).amax(1),
}


@contextlib.contextmanager
def fresh():
    with tempfile.TemporaryDirectory() as folder:
        builder = CpuBuilder(usable_targets()[0], settings.resolve().threads, Cache(Path(folder)))
        with Bench(builder, cold=False) as bench:
            yield Tuning(builder.scheduler, builder.records, bench, Experience(builder.records))


def heaviest(build, tuning):
    graph = snell.Graph()
    graph.output("y", build(graph))
    found = compile_functions({"main": graph._function()}, tuning.scheduler, tuning.records)
    return max(found.tunable, key=lambda kernel: tuning.scheduler.workload(kernel).serial)


def searched(build, seconds, shuffled=None):
    """The subject, when it began, and how long it took."""
    with fresh() as tuning:
        subject = KernelSubject(heaviest(build, tuning), tuning, shuffled)
        start, tuning.bench.deadline = time.time(), time.monotonic() + seconds
        search([subject], tuning.bench.deadline)
    return subject, start, time.time() - start


def contest(name, build, args):
    """Prints its row. Gives the share of the best known speed, and the moments and times so far."""
    guided, _, took = searched(build, args.guided)
    shuffled, start, _ = searched(build, args.budget, args.seed)
    with fresh() as tuning:
        field = shuffled.best, guided.best, propose(guided.kernel, tuning.scheduler)
        turns = np.array([tuning.bench.measure([x.schedule for x in field]) for _ in range(9)])
    speeds = np.median(turns[:, :1] / turns, 0)
    share, trials = 1 / speeds.max(), [x for x in shuffled.record.trials.values() if x.seconds]
    tree, best = guided.proposer.tree, shuffled.record.trials[shuffled.best.label].seconds * share
    rates = (x / took for x in (tree.ranked, tree.built, len(guided.record.trials)))
    print(
        f"{name:20}from {best / trials[0].seconds:6.1%} to {share:4.0%} in {len(trials):4} trials;",
        "unshuffled, {:.0f} ranked, {:.0f} built and {:.1f} timed a second".format(*rates),
        flush=True,
    )
    so_far = np.maximum.accumulate([best / x.seconds for x in trials])
    return share, [x.at - start for x in trials], np.minimum(so_far, share)


def plot(results, budget, path):
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, (_, moments, shares) in results.items():
        axes.step([0, *moments], 100 * np.array([shares[0], *shares]), where="post", label=name)
    axes.axhline(100 * ENOUGH, c="grey", ls=":")
    axes.set(xlabel="seconds of search", ylabel="% of the best known speed")
    axes.set(xlim=(0, budget), ylim=(0, 104))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="PNG")
    parser.add_argument("--budget", type=float, default=120, help="seconds for each, shuffled")
    parser.add_argument("--guided", type=float, default=20, help="and with the heuristics")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    results = {name: contest(name, build, args) for name, build in KERNELS.items()}
    if args.plot:
        plot(results, args.budget, args.plot)
    shares = [share for share, *_ in results.values()]
    print(f"the least is {min(shares):.0%}, and the mean {statistics.geometric_mean(shares):.0%}")
    sys.exit(bool(min(shares) < ENOUGH))


if __name__ == "__main__":
    main()
