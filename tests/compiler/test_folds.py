"""Entropies, divergences and variances take one pass, and keep their values."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import calls, normal
from support.devices import CUDA, on_webgpu

import snell
from snell.compiler.algebra import forms
from snell.compiler.algebra import heuristics as algebra
from snell.compiler.kernel import masks
from snell.compiler.plan import planner
from snell.schedulers import stages
from snell.schedulers.cpu.heuristics import workload

INF, LOWEST = math.inf, float(np.finfo(np.float32).min)
ROWS, STEPS = 13, 2101  # several chunks, and a tail
FOLDS = {}


def fold(function):
    """It takes the library, two sets of logits, and targets that are never negative."""
    FOLDS[function.__name__] = function
    return function


def kl_div(lib, *arguments, **options):
    return (torch.nn.functional.kl_div if lib is torch else snell.Tensor.kl_div)(
        *arguments, **options
    )


@fold
def entropy(lib, x, y, t):
    return -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)


@fold
def entropy_of_nonzero_weights(lib, x, y, t):
    p = (x / 0.5).softmax(-1)
    return -lib.where(p > 0, p * (x / 0.5).log_softmax(-1), 0.0).sum(-1)


@fold
def dense_cross_entropy(lib, x, y, t):
    return -(t * x.log_softmax(-1)).sum(-1)


@fold
def divergence(lib, x, y, t):
    return (x.softmax(-1) * (x.log_softmax(-1) - y.log_softmax(-1))).sum(-1)


@fold
def distillation(lib, x, y, t):
    return kl_div(lib, (x / 2).log_softmax(-1), (y / 2).softmax(-1), reduction="none").sum(-1)


@fold
def variance(lib, x, y, t):
    return ((x - x.mean(-1, keepdim=True)) ** 2).mean(-1)


@fold
def entropy_through_logsumexp(lib, x, y, t):
    logs = x - x.logsumexp(-1, keepdim=True)
    return -(logs.exp() * logs).sum(-1)


@fold
def entropy_in_bits_by_hand(lib, x, y, t):
    weights = ((x - x.amax(-1, keepdim=True)) * 4).exp()
    p = weights / weights.sum(-1, keepdim=True)
    return -lib.where(p == 0, 0.0, p * p.log2()).sum(-1)


@fold
def entropy_by_xlogy(lib, x, y, t):
    return -x.softmax(-1).xlogy(x.softmax(-1)).sum(-1)


@fold
def entropy_with_a_clamp(lib, x, y, t):
    return -(x.softmax(-1) * x.log_softmax(-1).clamp(min=LOWEST)).sum(-1)


@fold
def entropy_under_a_mask(lib, x, y, t):
    return -(x.softmax(-1) * x.log_softmax(-1)).masked_fill(x == -INF, 0).sum(-1)


@fold
def entropy_of_masked_logarithms(lib, x, y, t):
    return -(x.softmax(-1) * x.log_softmax(-1).masked_fill(x == -INF, 0)).sum(-1)


@fold
def cross_entropy_of_nonzero_targets(lib, x, y, t):
    return -lib.where(t > 0, t * x.log_softmax(-1), 0.0).sum(-1)


@fold
def cross_entropy_of_two_softmaxes(lib, x, y, t):
    return -(y.softmax(-1) * x.log_softmax(-1)).sum(-1)


@fold
def mean_logarithm(lib, x, y, t):
    return x.log_softmax(-1).mean(-1)


@fold
def divergence_from_dense_targets(lib, x, y, t):
    return kl_div(lib, x.log_softmax(-1), t, reduction="none").sum(-1)


@fold
def divergence_of_logarithms(lib, x, y, t):
    logs = x.log_softmax(-1), y.log_softmax(-1)
    return kl_div(lib, *logs, reduction="none", log_target=True).sum(-1)


@fold
def mean_divergence(lib, x, y, t):
    return kl_div(lib, x.log_softmax(-1), y.softmax(-1), reduction="batchmean")


@fold
def smoothed_cross_entropy(lib, x, y, t):
    loss = torch.nn.functional.cross_entropy if lib is torch else snell.Tensor.cross_entropy
    return loss(x, t, label_smoothing=0.1)


@fold
def deviation(lib, x, y, t):
    return x.std(-1)


def first(count):
    """Every fold's name, with all but the first few left to the slow tests."""
    slow = pytest.mark.slow
    return [x if n < count else pytest.param(x, marks=slow) for n, x in enumerate(FOLDS)]


@pytest.fixture(autouse=True)
def _one_pass_whatever_the_size(monkeypatch):
    monkeypatch.setattr(algebra, "LONG_SUM", 0)
    monkeypatch.setitem(planner.TRUSTED_FORMS, "one pass", 0)


def graph_of(function, rows=ROWS, steps=STEPS):
    graph = snell.Graph()
    steps = graph.dim("steps", min=steps[0], max=steps[1]) if isinstance(steps, tuple) else steps
    graph.output("y", function(snell, *(graph.input(x, (rows, steps)) for x in "xyt")))
    return graph


def passes(kernels, length):
    cut = (stage for kernel in kernels for stage in stages.cut(kernel))
    return sum(any(axis.extent.hi >= length for axis in stage.walked) for stage in cut)


def logits(rng, rows, steps):
    x = rng.uniform(-1, 1, (rows, steps)) * 10 ** rng.uniform(-9, 8.6, (rows, 1))
    if rng.random() < 0.6:  # close together, and perhaps far from zero
        x = rng.normal(0, 3, x.shape) + x[:, :1]
    x = np.sort(x) if rng.random() < 0.5 else x  # so that the maximum moves at every step
    spans = (0, steps), (0, steps * 2 // 3), (steps // 2, steps // 2 + 1), (steps - 1, steps)
    for row in x if rng.random() < 0.7 else ():
        start, stop = spans[rng.integers(4)]
        row[start:stop] = rng.choice([-INF, -INF, -1e9, INF, math.nan, 0, row[start]])
    return x.astype(np.float32)


def check(program, function, seed, rows=ROWS, steps=STEPS):
    """Against PyTorch in f32, whose error from f64 shows what a formula loses by itself."""
    rng = np.random.default_rng(seed)
    x, y = logits(rng, rows, steps), logits(rng, rows, steps)
    t = (rng.random(x.shape) * (x > -INF if rng.random() < 0.5 else 1) / steps).astype(np.float32)
    got = program(x=x, y=y, t=t)["y"]
    arrays = list(map(torch.from_numpy, (x, y, t)))
    naive = function(torch, *arrays).numpy()
    exact = function(torch, *(x.double() for x in arrays)).numpy()
    finite = np.isfinite(naive)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    np.testing.assert_array_equal(got[np.isinf(naive)], naive[np.isinf(naive)])
    with np.errstate(invalid="ignore"):
        # A variance holds the square of its mean's rounding, and the others that of a logarithm.
        floor = {variance: (5e-7 * x.mean(-1)) ** 2, deviation: 0}.get(function, 1e-5) + 1e-30
        allowed = 2e-5 * abs(exact) + 4 * abs(naive - exact) + floor
        np.testing.assert_array_less(abs(got - exact)[finite], allowed[finite])


@functools.cache
def compiled(name, device="cpu"):
    graph = graph_of(FOLDS[name])
    assert passes(calls(graph, None if device == "cpu" else device), STEPS) <= 1
    return graph.compile(device=device)


@pytest.mark.parametrize("name", first(1))
@settings(max_examples=25)
@given(st.integers(0, 2**32))
def test_one_pass_keeps_values_over_the_whole_range(name, seed):
    check(compiled(name), FOLDS[name], seed)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [pytest.param(CUDA, marks=pytest.mark.cuda), on_webgpu("webgpu")]
)
@pytest.mark.parametrize("name", list(FOLDS)[:6])
def test_a_gpu_folds_them_too(name, device):
    for seed in range(4):
        check(compiled(name, device), FOLDS[name], seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(FOLDS)[:6])
def test_the_parts_of_a_fold_are_merged_by_its_transport(name, monkeypatch):
    monkeypatch.setattr(workload, "WORTH_SPLITTING", 0)
    graph = graph_of(FOLDS[name], 1, (17, 40_000))
    monkeypatch.setattr(algebra, "WORTH_REWRITING", 0)
    assert any(
        {"split_k", "siblings"} <= x.rules or {"split_k", "mean"} <= x.rules for x in calls(graph)
    )
    program = graph.compile()
    for seed in range(40):
        check(program, FOLDS[name], seed, 1, (5003, 70, 512)[seed % 3])


@pytest.mark.parametrize("name", first(1)[:5])
def test_logits_that_a_product_gives_are_never_stored(name):
    graph = snell.Graph()
    q, a, b = graph.input("q", (512, 64)), *(graph.input(x, (32_000, 64)) for x in "ab")
    graph.output("y", FOLDS[name](snell, q @ a.T, q @ b.T, graph.input("t", (512, 32_000))))
    (kernel,) = calls(graph)
    assert passes([kernel], 32_000) == 1


@pytest.mark.parametrize(
    ("rule", "name"),
    [("drift", "entropy"), ("limit", "entropy_by_xlogy"), ("mean", "variance")],
)
def test_it_takes_more_passes_without_a_rule(rule, name, monkeypatch):
    monkeypatch.delitem(forms.RULES, rule)
    assert passes(calls(graph_of(FOLDS[name])), STEPS) > 1


@pytest.mark.slow
def test_a_bare_logarithm_of_a_weight_keeps_its_nan():
    def plain(lib, x, y, t):
        return (x.softmax(-1) * x.softmax(-1).log()).sum(-1)

    x = normal(ROWS, STEPS)
    x[0, -1] = 500  # so that the other weights of that row are zero
    got = graph_of(plain).compile()(x=x, y=x, t=x)["y"]
    assert np.isnan(got).tolist() == [True] + [False] * (ROWS - 1)


def test_the_lowest_float_masks_as_minus_infinity_does():
    x = normal(ROWS, STEPS)
    x[:, :1500] = LOWEST
    expected = entropy(torch, torch.from_numpy(x[:, 1500:]), None, None)
    np.testing.assert_allclose(compiled("entropy")(x=x, y=x, t=x)["y"], expected, rtol=1e-5)


@pytest.mark.slow
def test_a_causal_entropy_skips_what_its_mask_hides():
    def causal(lib, x, y, t):
        seen = lib.arange(STEPS) <= lib.arange(ROWS)[:, None] * 100
        x = lib.where(seen, x, -INF)
        return -lib.where(seen, x.softmax(-1) * x.log_softmax(-1), 0.0).sum(-1)

    (kernel,) = calls(graph_of(causal))
    assert masks.limits(kernel)
    check(graph_of(causal).compile(), causal, seed=0)
