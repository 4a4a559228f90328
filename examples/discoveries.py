"""Takes a naive function to its fastest form, one rule at a time, with the time after each."""

import argparse
import contextlib
import math
import time
from unittest import mock

import numpy as np

import snell
from snell.backends import registry
from snell.compiler.algebra import algorithms, forms, linearity
from snell.compiler.pipeline import Compilation
from snell.compiler.plan.heuristics import FusionRanker
from snell.compiler.plan.space import Action
from snell.compiler.search.records import Record
from snell.driver import settings
from snell.ir.rivals import decisions
from snell.runtime.program import LoadedProgram
from snell.schedulers.cpu.scheduler import CpuScheduler

RULE_TABLES = linearity.RULES, forms.RULES, algorithms.RULES


def arguments(description, size):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", type=int, default=size)
    parser.add_argument("--budget", type=float, default=20, help="seconds of search")
    return parser.parse_args()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def discover(function, arrays, budget):
    graph, inputs = snell.Graph(), {f"x{n}": x for n, x in enumerate(arrays)}
    dtypes = {np.float32: snell.f32, np.int64: snell.i64}
    tensors = [graph.input(name, x.shape, dtypes[x.dtype.type]) for name, x in inputs.items()]
    graph.output("y", function(*tensors))
    winner = graph.compile(device="cpu", budget=budget)
    *steps, last = winner.explain().phases[0].derivation

    naive = _program(graph, without=steps)
    expected = naive(**inputs)["y"]

    def show(program, rule, summary):
        error = np.linalg.norm(program(**inputs)["y"] - expected) / np.linalg.norm(expected)
        print(f"{_seconds(program, inputs) * 1e3:9.2f} ms  {error:5.0e}  {rule}: {summary}")

    print(f"{'time':>12}  error")
    show(naive, "as written", "every value is stored, by each kernel's first schedule")
    for taken, step in enumerate(steps, 1):
        show(_program(graph, without=steps[taken:]), step.rule, step.summary)
    show(winner, f"{budget:g} s of search", last.summary)


def _program(graph, without):
    """Compiled with no tuning records, and without some steps of a derivation."""
    functions, builder = {"main": graph._function()}, registry.builder(settings.resolve("cpu"))
    rules = {step.rule for step in without}
    rivals = {x.name: x.labels[0] for x in decisions(functions.values()) if rules & {*x.labels}}
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(builder.records, "get", lambda key: Record()))
        for patch in _removals({rule.split()[0] for rule in rules}):
            patches.enter_context(patch)
        executable = Compilation(functions, builder.scheduler, builder.records, rivals).executable()
        weights = {x.name: x.attrs[1] for x in functions["main"].sources(snell.Op.WEIGHT)}
        return LoadedProgram(functions, builder.load(executable, weights, None), "cpu")


def _removals(names):
    for table in RULE_TABLES:
        yield mock.patch.dict(table, {x: table[x] for x in table if x not in names}, clear=True)
    if "fuse" in names:
        yield mock.patch.object(FusionRanker, "sensible_fusions", _only_stored)
    if "skip_blocks" in names:
        yield mock.patch.object(CpuScheduler, "mask_summaries", lambda _, x, __: {"kept": [x]})


def _only_stored(ranker, kernels, position):
    return {Action.STORE: kernels}


def _seconds(program, inputs):
    least = math.inf
    for _ in range(5):
        start = time.perf_counter()
        program(**inputs)
        least = min(least, time.perf_counter() - start)
    return least
