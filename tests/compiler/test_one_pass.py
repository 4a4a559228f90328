"""Naive reductions that depend on each other come down to one pass, and keep their values."""

import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import builder, calls, normal
from support.devices import CUDA, on_webgpu, targets
from support.random_graphs import scramble
from support.reductions import ONE_PASS, band, causal, plain, sliding_window

import snell
from snell.compiler.algebra import forms
from snell.compiler.algebra import heuristics as algebra
from snell.compiler.kernel import masks
from snell.compiler.plan import planner
from snell.driver import building
from snell.driver.settings import resolve
from snell.schedulers import stages
from snell.schedulers.cpu.heuristics import workload

LONG = 16384


def graph_of(function, heads, queries, keys, features=16, outputs=24):
    graph = snell.Graph()
    keys = graph.dim("keys", min=keys[0], max=keys[1]) if isinstance(keys, tuple) else keys
    shapes = (heads, queries, features), (heads, keys, features), (heads, keys, outputs)
    graph.output("y", function(snell, *map(graph.input, "qkv", shapes)))
    return graph


def arrays(heads, queries, keys, features=16, outputs=24):
    shapes = (heads, queries, features), (heads, keys, features), (heads, keys, outputs)
    return {
        x: normal(*shape, seed=n) for n, (x, shape) in enumerate(zip("qkv", shapes, strict=True))
    }


def check(program, function, given):
    expected = function(torch, *(torch.from_numpy(x) for x in given.values())).numpy()
    tolerance = 2**-7 if function.__name__ == "cast_to_bf16" else 2e-5  # that type's own precision
    np.testing.assert_allclose(program(**given)["y"], expected, rtol=tolerance, atol=tolerance)


def one_in(count):
    """Every variant's name, with all but one in `count` left to the slow tests."""
    slow = pytest.mark.slow
    return [pytest.param(x, marks=slow) if n % count else x for n, x in enumerate(ONE_PASS)]


def passes(kernels, length):
    cut = (stage for kernel in kernels for stage in stages.cut(kernel))
    return sum(any(axis.extent.hi >= length for axis in stage.walked) for stage in cut)


@pytest.mark.parametrize("name", ONE_PASS)
def test_one_pass_and_nothing_large_is_stored(name):
    kernels = calls(graph_of(ONE_PASS[name], 2, LONG, LONG, 64, 64))
    assert passes(kernels, LONG) == 1
    assert max(x.nbytes.hi for kernel in kernels for x in kernel.writes) <= 2 * LONG * 64 * 4


@pytest.mark.parametrize("name", one_in(4))
def test_it_agrees_with_pytorch(name):
    graph = graph_of(ONE_PASS[name], 2, 150, 197)
    assert any("rescale" in x.rules for x in calls(graph))
    check(graph.compile(), ONE_PASS[name], arrays(2, 150, 197))


@pytest.mark.cuda
@pytest.mark.parametrize("name", one_in(16))
def test_a_gpu_makes_one_pass_too(name):
    kernels = calls(graph_of(ONE_PASS[name], 2, LONG, LONG, 64, 64), CUDA)
    assert max(x.nbytes.hi for kernel in kernels for x in kernel.writes) <= 16 * LONG * 64 * 4
    graph = graph_of(ONE_PASS[name], 2, 150, 397)
    with pytest.MonkeyPatch.context() as patch:  # so few keys would fit in shared memory whole
        patch.setitem(planner.TRUSTED_FORMS, "one pass", 0)
        assert any("rescale" in x.rules for x in calls(graph, CUDA))
        check(graph.compile(device=CUDA), ONE_PASS[name], arrays(2, 150, 397))


def test_sizes_that_coincide_do_not_hide_the_pass():
    assert passes(calls(graph_of(causal, 64, 64, 64, 64, 64)), 64) == 2  # one is the features'


@pytest.mark.parametrize("rule", ["rescale", "siblings", "hoist"])
def test_it_takes_more_passes_without_a_rule(rule, monkeypatch):
    monkeypatch.delitem(forms.RULES, rule)
    assert passes(calls(graph_of(plain, 1, LONG, LONG, 64, 64)), LONG) > 1


def test_a_long_chain_is_not_cut_in_the_middle_of_the_scores():
    def late(lib, q, k, v):
        for _ in range(72):
            q = q * 0.99 + 0.01
        return ONE_PASS["soft_cap"](lib, q, k, v)

    assert passes(calls(graph_of(late, 1, LONG, LONG, 64, 64)), LONG) == 1


def test_scores_that_several_results_need_are_not_stored():
    graph = snell.Graph()
    q, k, v = (graph.input(x, (LONG, 64)) for x in "qkv")
    x = q @ k.T
    for name, value in {
        "y": x.softmax(-1) @ v,
        "rows": x.logsumexp(-1),
        "columns": x.amax(0),
    }.items():
        graph.output(name, value)
    assert max(x.nbytes.hi for kernel in calls(graph) for x in kernel.writes) <= LONG * 64 * 4


def test_scores_that_are_reduced_through_a_reshape_are_not_stored():
    def whole(lib, q, k, v):
        return (q @ k.mT).flatten().logsumexp(0)

    assert max(x.nbytes.hi for y in calls(graph_of(whole, 1, LONG, LONG)) for x in y.writes) < LONG
    check(graph_of(whole, 1, 4200, 4100, 2).compile(), whole, arrays(1, 4200, 4100, 2))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_sixteen_thousand_keys_fit_in_700_mib():
    code = f"""
import numpy as np, snell
from support.reductions import causal
q, k, v = np.random.default_rng(0).standard_normal((3, 1, {LONG}, 64), np.float32)
y = snell.jit(lambda *x: causal(snell, *x))(q, k, v)
weights = np.exp(k[0].astype(float) @ q[0, -1] / 4)
np.testing.assert_allclose(y[0, -1], weights @ v[0] / weights.sum(), atol=1e-5)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert int(peak) < 700 * 1024


@pytest.mark.parametrize("window", [pytest.param(sliding_window, marks=pytest.mark.slow), band])
def test_a_window_skips_both_ends(window):
    (kernel,) = calls(graph_of(window, 2, 600, 600))
    assert masks.starts(kernel).keys() == masks.limits(kernel).keys() != set()
    given = arrays(2, 600, 600)
    given["v"][:, :100] = given["v"][:, 500:] = math.nan  # which no query in the middle may read
    y = graph_of(window, 2, 600, 600).compile()(**given)["y"]
    assert np.isfinite(y[:, 330:380]).all()


@pytest.mark.parametrize("keys", [5003, (17, 6000)], ids=str)
@pytest.mark.parametrize("name", ["plain", "sliding_window", "logsumexp", "scaled_norm", "sink"])
def test_one_query_shares_its_keys_among_threads(name, keys):
    graph = graph_of(ONE_PASS[name], 1, 1, keys, 64, 64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workload, "WORTH_SPLITTING", 0)
        assert any("split_k" in x.rules for x in calls(graph))
        program = graph.compile()
    for length in [5003, 70] if isinstance(keys, tuple) else [5003]:
        check(program, ONE_PASS[name], arrays(1, 1, length, 64, 64))


def test_a_whole_sum_is_shared_among_threads():
    graph, x = snell.Graph(), np.arange(3_000_017) % 7
    graph.output("y", graph.input("x", x.shape, snell.i64).sum())
    assert all("split_k" in kernel.rules for kernel in calls(graph))
    assert graph.compile()(x=x)["y"] == x.sum()


def scrambled(seed, folder, device):
    rng = random.Random(seed)
    function, target = rng.choice(list(ONE_PASS.values())), rng.choice(targets(device))
    heads, queries = rng.choice([1, 2, 3]), rng.choice([1, 5, 64, 71])
    keys, features, outputs = rng.choice([131, 192, 257]), rng.choice([8, 19]), rng.choice([5, 32])
    graph = graph_of(function, heads, queries, rng.choice([keys, (17, 300)]), features, outputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNELL_CACHE_DIR", str(folder))
        patch.setattr(algebra, "WORTH_REWRITING", 0)
        patch.setattr(workload, "WORTH_SPLITTING", rng.choice([0, math.inf]))
        scramble(patch, graph, target, rng, "one pass", share=0.15)
        program = building.build({"main": graph._function()}, resolve(), builder(target))
    check(program, function, arrays(heads, queries, keys, features, outputs))


@pytest.mark.parametrize(
    ("device", "examples", "share"),
    [
        ("cpu", 3, 0),
        pytest.param("cpu", 200, 0, marks=pytest.mark.slow),
        *(pytest.param(CUDA, 15, n, marks=[pytest.mark.cuda, pytest.mark.slow]) for n in range(8)),
        on_webgpu("webgpu", 40, 0),
    ],
)
def test_random_plans_and_schedules_of_a_pass_agree(device, examples, share, tmp_path_factory):
    @settings(max_examples=examples)
    @given(st.integers(share << 32, (share + 1) << 32))
    def run(seed):
        scrambled(seed, tmp_path_factory.mktemp("cache"), device)

    run()


@pytest.mark.cuda
@pytest.mark.slow
def test_a_step_longer_than_a_chunk_stays_in_its_tile_when_a_pass_starts_late(tmp_path):
    scrambled(17780, tmp_path, CUDA)
