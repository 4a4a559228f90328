"""The tree search against random sampling of the same space. Fails if it isn't twice as quick.

Both start from the naive loop nest, and neither is told which options the recipe likes best. What
counts is the trials until one is within 10% of the best known time, when timed in turns with it.
"""

import argparse
import math
import random
import statistics
import sys
from contextlib import suppress
from itertools import chain, islice

import numpy as np
from matplotlib.figure import Figure

import snell
from snell import nn
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.targets import usable_targets
from snell.compiler.decisions import IllegalError, Options
from snell.compiler.pipeline import compile_functions
from snell.compiler.search import cost_model
from snell.compiler.search.candidates import Candidate, propose
from snell.compiler.search.heuristics import BATCH
from snell.compiler.search.records import Record
from snell.compiler.search.rounds import Subject, Tuning
from snell.driver import settings
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.store.cache import Cache
from snell.tuning.bench import Bench

SEEDS, NEAR = range(3), 1.1
FEWEST, MOST = 32, 128  # trials in a run, which stops between them once it is near
SUSPECT = 1.35  # of the best known time: a trial under this is timed again


def attention(g):
    q, k, v = (g.input(name, (4, 512, 64)) for name in "qkv")
    return nn.attention(q, k, v, snell.arange(512) <= snell.arange(512)[:, None])


def quantised(g):
    weight = nn.quantise(g.weight("w", np.ones((768, 576), np.float32)), "q8_0")
    return nn.Linear(weight)(g.input("x", (128, 576)))


KERNELS = {
    "f32 matmul": lambda g: g.input("a", (384, 384)) @ g.input("b", (384, 384)).T,
    "q8_0 linear": quantised,
    "causal attention": attention,
    "max-plus product": lambda g: (g.input("a", (256, 256, 1)) + g.input("b", (256, 256))).amax(1),
    "abk,kcb->ca": lambda g: snell.einsum(
        "abk,kcb->ca", g.input("a", (256, 12, 40)), g.input("b", (40, 320, 12))
    ),
}


class Memory(dict):
    """Records that start empty, and go nowhere."""

    def get(self, key):
        return super().get(key, Record())

    put = dict.__setitem__


def heaviest(build, scheduler):
    graph = snell.Graph()
    graph.output("y", build(graph))
    found = compile_functions({"main": graph._function()}, scheduler, Memory())
    return max(found.tunable, key=lambda kernel: scheduler.workload(kernel).serial)


def likely(options):
    return options.ranked[: options.likely or None]


def at_random(kernel, scheduler, choices, rng):
    """A candidate with these choices, and any likely option at each other decision."""
    for _ in range(2):  # a decision may open others
        space = propose(kernel, scheduler, choices).space
        choices = {name: rng.choice(likely(x)) for name, x in space.items()} | choices
    return propose(kernel, scheduler, choices)


def unordered(kernel, scheduler, seed):
    """The likely options in a shuffled order, with the naive loop nest at the root."""
    rng, start = random.Random(seed), {"start": Options(("naive", "rewritten"), likely=2)}

    def shuffled(name, options):
        labels = random.Random(f"{seed} {name}").sample(options, len(options))
        return Options(tuple(labels), len(labels))

    def build(choices):
        if choices.get("start") != "rewritten":
            naive = CpuSchedule.naive(kernel, scheduler.hardware)
            return Candidate((naive,), {"start": "naive"}, start)
        found = at_random(kernel, scheduler, dict(choices), rng)
        space = {name: shuffled(name, likely(x)) for name, x in found.space.items()}
        return Candidate(found.schedules, {"start": "rewritten", **found.choices}, start | space)

    return build


def tree_search(subject):
    """Each candidate in turn, with its seconds."""
    kinds = len(subject.sample(subject.best).counts)
    while batch := subject.challengers(cost_model.fit_costs([subject.history(kinds)], kinds)):
        subject.round(batch)
        yield from ((x.schedule, subject.record.trials[x.label].seconds or math.inf) for x in batch)


def random_search(kernel, scheduler, seed):
    rng, seen = random.Random(seed), set()
    while True:
        with suppress(IllegalError):
            schedule = at_random(kernel, scheduler, {}, rng).schedule
            if schedule.label not in seen:
                seen.add(schedule.label)
                yield schedule


class Judge:
    """Times everything against the best known schedule."""

    def __init__(self, bench, runs):
        leaders = (sorted(run, key=lambda x: x[1])[:2] for run in runs)
        field = [schedule for pair in leaders for schedule, _ in pair]
        seconds = np.median([bench.measure(field) for _ in range(3)], 0)
        self.bench, self.best, self.seconds = bench, field[seconds.argmin()], seconds.min()

    def against_best(self, schedules):
        best, *others = self.bench.measure([self.best, *schedules])
        return np.array(others) / best

    def ratios(self, schedules):
        found = self.against_best(schedules)
        if suspects := [n for n, ratio in enumerate(found) if ratio < SUSPECT]:
            again = [self.against_best([schedules[n] for n in suspects]) for _ in range(2)]
            found[suspects] = np.median([found[suspects], *again], 0)
        return list(found)

    def follow(self, schedules):
        """A run's ratios, trial by trial."""
        ratios = []
        while len(ratios) < MOST and (len(ratios) < FEWEST or min(ratios) > NEAR):
            ratios += self.ratios(list(islice(schedules, BATCH)))
        return ratios


def trials_needed(ratios):
    """A run that never gets near counts as needing one trial more than it may take."""
    return next((n for n, x in enumerate(ratios, 1) if x <= NEAR), MOST + 1)


def contest(kernel, scheduler, bench):
    builds = [unordered(kernel, scheduler, x) for x in SEEDS]
    builds.append(lambda choices: propose(kernel, scheduler, choices))  # only to find the best time
    searches = [
        tree_search(Subject(kernel.record, x, scheduler, 1, Tuning(Memory(), bench)))
        for x in builds
    ]
    starts = [list(islice(x, FEWEST)) for x in searches]
    judge = Judge(bench, starts)
    tree = [judge.follow(x for x, _ in chain(starts[seed], searches[seed])) for seed in SEEDS]
    sampled = [judge.follow(random_search(kernel, scheduler, x)) for x in SEEDS]
    return judge.seconds, {"tree search": tree, "random sampling": sampled}


def plot(results, path):
    figure = Figure(figsize=(13, 3), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (name, (seconds, runs)) in zip(panels, results.items(), strict=True):
        for (method, each), colour in zip(runs.items(), ("#0b6bcb", "#d9730d"), strict=True):
            for seed, ratios in enumerate(each):
                best, label = np.minimum.accumulate(ratios), None if seed else method
                axes.step(range(1, len(best) + 1), best, where="post", c=colour, label=label)
        axes.axhline(NEAR, c="grey", ls=":")
        axes.set(title=f"{name}, {seconds * 1e3:.2f} ms", xlabel="trials", ylim=(0.9, 8))
        axes.set(xscale="log", yscale="log")
        axes.minorticks_off()
        axes.set_xticks(ticks := [1, 4, 16, 64], ticks)
        axes.set_yticks(ticks := [1, 1.5, 2, 4, 8], ticks)
    panels[0].set_ylabel("best so far / best known")
    panels[0].legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="PNG", required=True)
    path, chosen, results = parser.parse_args().plot, settings.resolve(), {}
    builder = CpuBuilder(usable_targets()[0], chosen.threads, Cache(chosen.cache))
    for name, build in KERNELS.items():
        with Bench(builder, cold=False) as bench:
            results[name] = contest(heaviest(build, builder.scheduler), builder.scheduler, bench)
        needed = {x: list(map(trials_needed, runs)) for x, runs in results[name][1].items()}
        print(f"{name:20}{needed}", flush=True)
    plot(results, path)
    tree, sampled = (
        statistics.median(trials_needed(x) for _, runs in results.values() for x in runs[method])
        for method in ("tree search", "random sampling")
    )
    print(f"median trials: tree search {tree}, random sampling {sampled}")
    sys.exit(tree > sampled / 2)


if __name__ == "__main__":
    main()
