"""Sums are exchanged, factored and joined where that saves work, and keep their values."""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import calls, normal
from support.devices import CUDA

import snell
from snell.compiler.algebra import forms, linearity
from snell.compiler.algebra import heuristics as algebra
from snell.compiler.graph.regions import partition
from snell.compiler.kernel.lower import lower
from snell.compiler.plan import heuristics as plan
from snell.compiler.search.oracle import Oracle

M, K, N = 96, 80, 112
X, A = (M, K), (K, N)
IMAGE = 2, 24, 12, 12


def conv(x, *arguments, **options):
    return (torch.conv2d if torch.is_tensor(x) else snell.Tensor.conv2d)(x, *arguments, **options)


def gelu(x):
    return torch.nn.functional.gelu(x) if torch.is_tensor(x) else x.gelu()


@dataclass(frozen=True)
class Case:
    function: object
    shapes: tuple
    steps: int  # that its largest sum takes, once it is rewritten


def case(function, *shapes, steps=K * N):
    return Case(function, shapes, steps)


CASES = {
    "row sums": case(lambda x, a, b: (x @ a + x @ b).sum(-1), X, A, A),
    "added products": case(lambda x, a, b: x @ a + x[0, 0] - 2 * (x @ b), X, A, A, steps=M * K * N),
    "a mean with a bias": case(lambda x, w, b: (x @ w + b).mean(0), X, A, (N,)),
    "a chain of five": case(lambda x, a, b, c, v: x @ a @ b @ c @ v, X, A, (N, K), A, (N,)),
    "column sums": case(lambda x, a, b: (x @ a - x @ b).sum(0), X, A, A),
    "the whole sum": case(lambda x, a, b: (x @ a + x @ b / 3).sum(), X, A, A),
    "three terms": case(lambda x, y, a, b: (x @ a + y @ b - x @ b).mean(-1), X, X, A, A),
    "on the left": case(lambda x, y, a: x @ a + y @ a, X, X, A, steps=M * K * N),
    "batches": case(lambda x, a: (x @ a).sum(-1), (3, *X), (3, *A), steps=3 * K * N),
    "over a batch": case(lambda x, a: (x @ a).sum(0), (3, *X), A, steps=M * K * N),
    "a trace": case(lambda x, a: (x @ a).diagonal().sum(), X, (K, M), steps=M * K),
    "a trace of three": case(
        lambda a, b, c: (a @ b @ c).diagonal().sum(), (M, 2), (2, N), (N, M), steps=2 * M * N
    ),
    "a thin end": case(lambda x, a, b, v: (x @ a + b) @ v, X, A, (N,), (N, 2), steps=2 * K * N),
    "a thin start": case(lambda v, x, a: v @ (x @ a), (M,), X, A),
    "equal sizes": case(lambda a, b, c: (a @ b @ c).sum(0), *[(K, K)] * 3, steps=K * K),
    "weighted pooling": case(lambda x, w, u: (x @ w * u).sum(0), X, A, (M, 1)),
    "pooling in fours": case(
        lambda x, w: (x @ w).reshape(-1, 4, N).mean(1), X, A, steps=M * K * N // 4
    ),
    "pooling a convolution": case(
        lambda x, w: conv(x, w, padding=1).mean((2, 3)),
        IMAGE,
        (32, 24, 3, 3),
        steps=9 * math.prod(IMAGE),
    ),
    "pooling after a GELU": case(lambda x, w: (gelu(x) @ w).mean(0), X, A),
    "two readers": case(
        lambda q, k, v: (s := q @ k.T) @ v + s.sum(-1, keepdim=True), *[(M, 8)] * 3, steps=M * 64
    ),
}
NEAR_MISSES = {
    "a function between": case(lambda x, a: (x @ a).relu().sum(-1), X, A),
    "a square": case(lambda x, a: (x @ a).square().sum(), (4 * M, 4), (4, N)),
    "two differences": case(
        lambda x, a, b, u, v: ((x @ a - u) * (x @ b - v)).sum(), (M, 4), *[(4, N)] * 2, (N,), (N,)
    ),
    "a difference of data": case(
        lambda x, u, v: ((x[:, None] - u) * v).sum(0), (4 * M,), (N,), (N,)
    ),
    "nothing in common": case(lambda x, y, a, b: x @ a + y @ b, X, X, A, A),
    "a product that is needed": case(lambda x, a: (y := x @ a).sum(0) + y.amax(0), X, A),
    "f16, which may overflow": case(lambda x, a: (x.half() @ a.half()).sum(-1), X, A),
    "exponentials, whose sum may overflow": case(lambda x, a: (x.exp() @ a).sum(0), X, A),
    "two attentions": case(lambda x, y, a: x.softmax(-1) @ a - y.softmax(-1) @ a, X, X, A),
    "a rounding error": case(lambda x, a: ((y := x @ a) - y.bfloat16().float()).sum(0), X, A),
}


def first(count):
    """Every case's name, with all but the first few left to the slow tests."""
    slow = pytest.mark.slow
    return [x if n < count else pytest.param(x, marks=slow) for n, x in enumerate(CASES)]


def graph_of(case):
    graph = snell.Graph()
    inputs = (graph.input(f"x{n}", shape) for n, shape in enumerate(case.shapes))
    graph.output("y", case.function(*inputs))
    return graph


def definitions(graph):
    (region,) = partition(graph._function()).regions
    return lower(region, {})


def sums(kernels):
    """The steps of each, from the most to the fewest."""
    spans = (x.span for kernel in kernels for x in kernel.reductions)
    return sorted((math.prod(axis.extent.hi for axis in span) for span in spans), reverse=True)


@pytest.mark.parametrize("name", CASES)
def test_the_largest_sum_is_the_one_that_an_expert_would_leave(name):
    written = definitions(graph_of(CASES[name]))
    steps = sums(linearity.linearised(written))
    assert steps[0] == CASES[name].steps
    assert sum(steps) < 0.6 * sum(sums(written))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    written = definitions(graph_of(NEAR_MISSES[name]))
    assert linearity.linearised(written) == written


@pytest.mark.parametrize(("rule", "name"), [("exchange", "row sums"), ("factor", "on the left")])
def test_it_is_taken_untimed_and_needs_its_rule(rule, name, monkeypatch):
    graph = graph_of(CASES[name])
    work = sum(sums(calls(graph)))
    assert any(rule in x.rules for x in calls(graph))
    monkeypatch.delitem(linearity.RULES, rule)
    assert sum(sums(forms.forms(definitions(graph)).get("less work", definitions(graph)))) > work


@functools.cache
def compiled(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(plan.TRUSTED_FORMS, "less work", 0)
        return graph_of(CASES[name]).compile()


@pytest.mark.parametrize("name", first(2))
@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_it_keeps_values_over_the_whole_range(name, seed):
    rng, case = np.random.default_rng(seed), CASES[name]
    scales = 10.0 ** rng.choice([-4, 0, 0, 4, 9], len(case.shapes))
    arrays = [rng.uniform(-x, x, shape) for x, shape in zip(scales, case.shapes, strict=True)]
    for _ in range(rng.choice([0, 0, 1, 3])):
        array = arrays[rng.integers(len(arrays))]
        array.flat[rng.integers(array.size)] = rng.choice([math.inf, -math.inf, math.nan])
    arrays = [x.astype(np.float32) for x in arrays]
    got = compiled(name)(**{f"x{n}": x for n, x in enumerate(arrays)})["y"]
    naive = case.function(*map(torch.from_numpy, arrays)).numpy()
    exact = case.function(*(torch.from_numpy(x).double() for x in arrays)).numpy()
    assert not np.isfinite(got[~np.isfinite(exact)]).any()
    finite = np.isfinite(naive)
    terms = max(abs(exact[finite]).max(initial=0), typical_size(name, scales))
    np.testing.assert_allclose(got[finite], exact[finite], rtol=0, atol=2e-5 * terms)


def typical_size(name, scales):
    """That of a result, which one draw may fall far below by chance."""
    rng, case = np.random.default_rng(0), CASES[name]
    pairs = list(zip(scales, case.shapes, strict=True))
    draws = ([torch.from_numpy(rng.uniform(-x, x, shape)) for x, shape in pairs] for _ in range(3))
    return max(case.function(*arrays).abs().max().item() for arrays in draws)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param(CUDA, marks=pytest.mark.cuda)])
def test_a_partial_product_too_large_for_f32_does_not_overflow(device):
    case = CASES["a chain of five"]
    arrays = [np.full(x, 1e9 if n else 1e-12, np.float32) for n, x in enumerate(case.shapes)]
    got = graph_of(case).compile(device=device)(**{f"x{n}": x for n, x in enumerate(arrays)})["y"]
    np.testing.assert_allclose(got, 1e24 * (K * N) ** 2, rtol=1e-5)


@pytest.mark.slow
def test_a_sum_of_no_rows_is_zero_whatever_it_would_multiply():
    graph, w, b = snell.Graph(), np.full(A, np.inf, np.float32), np.full(N, np.nan, np.float32)
    x = graph.input("x", (graph.dim("rows", min=0, max=500), K))
    graph.output("y", (x @ graph.input("w", A) + graph.input("b", (N,))).sum(0))
    assert any("exchange" in kernel.rules for kernel in calls(graph))
    program = graph.compile()
    np.testing.assert_array_equal(program(x=normal(0, K), w=w, b=b)["y"], 0)
    x, w, b = normal(300, K), normal(*A), normal(N)
    np.testing.assert_allclose(program(x=x, w=w, b=b)["y"], (x @ w + b).sum(0), atol=2e-3)


def test_it_sees_through_a_rounding_to_bf16():
    narrow = case(lambda x, a, v: x.bfloat16() @ a.bfloat16() @ v.bfloat16(), X, A, (N,))
    assert sums(linearity.linearised(definitions(graph_of(narrow))))[0] == K * N


@pytest.mark.slow
def test_what_is_left_of_the_weights_is_computed_once(device):
    graph, a, b = snell.Graph(), normal(*A, seed=1), normal(*A, seed=2)
    x = graph.input("x", (graph.dim("rows", max=300), K))
    graph.output("y", (x @ graph.weight("a", a) - x @ graph.weight("b", b)).mean(-1))
    assert sums(calls(graph)) == [300 * K]
    program = graph.compile(device=device)
    for x in normal(1, K), normal(70, K):
        np.testing.assert_allclose(program(x=x)["y"], (x @ a - x @ b).mean(-1), atol=1e-5)


def random_linear_graph(rng):
    """Of square matrices, so that every axis could be mistaken for another."""
    graph = snell.Graph()
    values = [graph.input(f"x{n}", (6, 6)) for n in range(3)]
    steps = (
        *[lambda a, b: a @ b] * 4,
        lambda a, b: a + b,
        lambda a, b: a - b / 3,
        lambda a, b: a.T @ b + a.T @ rng.choice(values),
        lambda a, b: a.flip(0).T,
        lambda a, b: a * b[:1],
        lambda a, b: a.tanh(),
        lambda a, b: a.mean(rng.randrange(2), keepdim=True) + b,
        lambda a, b: a.diagonal() * b,
        lambda a, b: a.reshape(3, 2, 6).sum(1).repeat(2, 1),
    )
    for _ in range(rng.randint(2, 6)):
        values.append(rng.choice(steps)(values[-1], rng.choice(values[:4])))
    graph.output("y", values[-1].sum(rng.choice([0, 1, (0, 1)])))
    return graph


def interpreted(form, arrays):
    arrays = dict(arrays)
    for kernel in form:
        kernel.verify()
        (buffer,) = kernel.writes
        ((where, (low, high)),) = Oracle(kernel, arrays, {}, 0).expected
        arrays[buffer] = np.empty([size.hi for size in buffer.shape], low.dtype)
        arrays[buffer][where] = (low + high if where else (low + high).item()) / 2
    return arrays[buffer]


@pytest.mark.parametrize("examples", [15, pytest.param(400, marks=pytest.mark.slow)])
def test_random_linear_graphs_keep_their_values(examples, monkeypatch):
    monkeypatch.setattr(algebra, "WORTH_REWRITING", 0)
    changed = 0
    for seed in range(examples):
        for region in partition(random_linear_graph(random.Random(seed))._function()).regions:
            written = lower(region, {})
            given = {x for kernel in written for x in kernel.reads}
            shapes = {x: [size.hi for size in x.shape] for x in given}
            arrays = {x: normal(*shapes[x], seed=int(x.name[1:])) for x in given}
            form, expected = linearity.linearised(written), interpreted(written, arrays)
            atol = 1e-4 * max(abs(expected).max(), 1)
            np.testing.assert_allclose(interpreted(form, arrays), expected, atol=atol)
            changed += form != written
    assert changed > examples / 3


def projections(rows, inputs, outputs):
    graph = snell.Graph()
    x = graph.input("x", (rows, inputs))
    for n, name in enumerate("qkv"):
        graph.output(name, x @ graph.weight(f"w{name}", normal(inputs, outputs, seed=n)))
    return graph


def test_thin_products_of_a_large_operand_read_it_once_and_wide_ones_stay_apart():
    assert len(calls(projections(32768, 512, 8))) == 1
    assert len(calls(projections(32768, 512, 512))) == 3


def test_joined_products_keep_their_values(device, monkeypatch):
    monkeypatch.setattr(plan, "UNCACHED_OPERAND", 0)
    graph, x = projections(301, 64, 5), normal(301, 64, seed=9)
    assert all("join" in kernel.rules for kernel in calls(graph))
    got = graph.compile(device=device)(x=x)
    for n, name in enumerate("qkv"):
        np.testing.assert_allclose(got[name], x @ normal(64, 5, seed=n), atol=1e-4)


def test_a_product_that_waits_for_another_is_not_joined_to_it(monkeypatch):
    monkeypatch.setattr(plan, "UNCACHED_OPERAND", 0)
    graph = snell.Graph()
    x = graph.input("x", (256, 256))
    graph.output("sums", sums := x.sum(-1))
    graph.output("y", (x * sums).amax(-1))
    assert not any("join" in kernel.rules for kernel in calls(graph))
