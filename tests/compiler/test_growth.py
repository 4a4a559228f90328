"""The work of compiling stays in proportion to a graph. It is counted, not timed."""

import numpy as np
import pytest
import torch
from support.compiling import builder, executable, normal

import snell
from snell.autograd import grad
from snell.compiler.algebra import forms
from snell.compiler.algebra import heuristics as algebra
from snell.schedulers.cpu.heuristics.registers import FEW_VECTORS


def graph_of(function, *shapes):
    graph = snell.Graph()
    results = function(*(graph.input(f"x{n}", shape) for n, shape in enumerate(shapes)))
    for n, result in enumerate(results if isinstance(results, list | tuple) else [results]):
        graph.output(f"y{n}", result)
    return graph


def repeated(step, times):
    def chain(x):
        for _ in range(times):
            x = step(x)
        return x

    return chain


STEPS = {
    "softmax": lambda x: x.softmax(-1) * 3,
    "layer norm": lambda x: x.layer_norm(32).sin(),
    "balancing": lambda x: (y := x / x.sum(0, True)) / y.sum(1, True),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_long_chain_of_normalisations_has_the_kernels_of_a_short_one(step):
    short, long = (executable(graph_of(repeated(STEPS[step], n), (8, 32))) for n in (6, 40))
    assert set(long.kernels) == set(short.kernels)


def test_a_chain_that_is_cut_keeps_its_values():
    chain, x = repeated(STEPS["softmax"], 5), normal(8, 32)
    np.testing.assert_allclose(snell.jit(chain)(x), chain(torch.tensor(x)), rtol=1e-4)


def test_each_matmul_of_a_chain_sees_only_its_neighbours(monkeypatch):
    largest = []

    class Counting(forms.EGraph):
        def __init__(self, language, rules, roots):
            largest.append(max(len(forms._reductions(root)) for root in roots))
            super().__init__(language, rules, roots)

    monkeypatch.setattr(forms, "EGraph", Counting)
    executable(graph_of(lambda x, w: repeated(lambda y: y @ w, 12)(x), (32, 32), (32, 32)))
    assert largest == [algebra.REACH + 1]


@pytest.mark.parametrize(
    "rows", [lambda x: x, lambda x: snell.arange(x.numel()).gather(0, x.long())]
)
def test_the_code_of_a_bisection_is_in_proportion_to_its_steps(rows):
    graph, own = graph_of(lambda x, y: rows(x).searchsorted(y), (1000,), (200_000,)), builder()
    for kernel in executable(graph).kernels:
        lines = own.source(own.schedule(kernel)).count("\n")
        assert lines < 100 + 4 * FEW_VECTORS * len(kernel.terms)  # each vector has its own copy


PARTS = {
    "rows": lambda x: x.unbind(0),
    "columns": lambda x: x.unbind(1),
    "chunks": lambda x: x.chunk(12, 1),
    "overlapping": lambda x: [x[n : n + 5] * 2 for n in range(3, 20, 2)],
    "of a result": lambda x: [row.sum() for row in x.exp()],
}


@pytest.mark.parametrize("parts", PARTS)
def test_many_like_slices_share_their_kernels(parts):
    assert len(executable(graph_of(PARTS[parts], (24, 36))).kernels) <= 3


@pytest.mark.parametrize("parts", PARTS)
def test_and_keep_their_values(parts):
    x = normal(24, 36)
    for got, expected in zip(
        snell.jit(PARTS[parts], device="reference")(x), PARTS[parts](torch.tensor(x)), strict=True
    ):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_shared_slices_run_with_a_dim_and_can_be_saved(device, tmp_path):
    graph, x = snell.Graph(), normal(20, 27)
    for n, part in enumerate(graph.input("x", (graph.dim("n", min=17, max=50), 27)).split(3, 1)):
        graph.output(f"y{n}", part)
    graph.compile(device=device).save(tmp_path / "parts.snell")
    got = snell.load(tmp_path / "parts.snell", device=device)(x=x)
    np.testing.assert_array_equal(np.hstack([got[f"y{n}"] for n in range(9)]), x)


def test_a_factor_that_is_the_same_everywhere_brings_no_axis_into_a_rewritten_sum():
    """The gradient of a mean is such a factor."""

    def gradients(x, w):
        return grad(-(x.layer_norm(64) @ w).log_softmax(-1)[:, 0].mean(), [x, w])

    for kernel in executable(graph_of(gradients, (256, 64), (64, 1000))).kernels:
        kernel.verify()
