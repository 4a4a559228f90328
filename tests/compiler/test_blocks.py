"""A sum under a triangle is cut into blocks, and then takes time that is linear in its length."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.algorithms import graph_of, rules_of, taking
from support.compiling import calls, normal

import snell
from snell.compiler.algebra import algorithms

HEADS, WIDTH, LONG = 2, 8, 4096
BLOCKS = "blocks of 8"


def distance(lib, q):
    steps = lib.arange(q.shape[-2])
    return steps[:, None] - steps


def gaps(sums):
    return sums[..., :, None] - sums[..., None, :]


def normalised(lib, q, k, v, g):
    weights = ((q * q + 1) @ (k * k + 1).mT).tril()
    return weights @ v / weights.sum(-1, True)


def channel_decay(lib, q, k, v, g):
    sums = (g[..., None] * lib.arange(1, WIDTH + 1)).cumsum(-2)
    hidden = distance(lib, q)[..., None] < 0
    decay = (sums[..., :, None, :] - sums[..., None, :, :]).masked_fill(hidden, -math.inf).exp()
    return (q[..., :, None, :] * k[..., None, :, :] * decay).sum(-1) @ v


# Of `lib`, which is snell or torch, queries, keys, values and the logarithms of gates.
FIRES = {
    "plain": lambda lib, q, k, v, g: (q @ k.mT).tril() @ v,
    "gated": lambda lib, q, k, v, g: (q @ k.mT * gaps(g.cumsum(-1)).tril().exp()).tril() @ v,
    "upper": lambda lib, q, k, v, g: (q @ k.mT).triu(1) @ v,
    "strict": lambda lib, q, k, v, g: (q @ k.mT).tril(-1) @ v,
    "shifted": lambda lib, q, k, v, g: (q @ k.mT).tril(11) @ v,
    "multiplied mask": lambda lib, q, k, v, g: (q @ k.mT / 8 * (distance(lib, q) >= 0)) @ v,
    "normalised": normalised,
    "one plus": lambda lib, q, k, v, g: (1 + q @ k.mT).tril() @ v,
    "retention": lambda lib, q, k, v, g: (q @ k.mT * 0.875 ** distance(lib, q).abs()).tril() @ v,
    "signed decay": lambda lib, q, k, v, g: (
        (q @ k.mT * (2 * g[:, :1, None].exp() - 1) ** distance(lib, q).clamp(min=0)).tril() @ v
    ),
    "channel decay": channel_decay,
    "no factor of a step": lambda lib, q, k, v, g: (
        q[..., :1].expand(*g.shape, g.shape[-1]).tril().sum(-1, True) * v
    ),
}
NEAR_MISSES = {
    "no mask": lambda lib, q, k, v, g: (q @ k.mT).abs() @ v,
    "not linear": lambda lib, q, k, v, g: (q @ k.mT).relu().tril() @ v,
    "not zero above": lambda lib, q, k, v, g: (q @ k.mT).masked_fill(distance(lib, q) < 0, 1) @ v,
    "a band": lambda lib, q, k, v, g: (q @ k.mT).tril().triu(-1000) @ v,
    "would cancel": lambda lib, q, k, v, g: gaps(g).tril() @ v,
    "not a decay": lambda lib, q, k, v, g: (q @ k.mT * gaps(g).square().exp()).tril() @ v,
    "would overflow": lambda lib, q, k, v, g: (q.exp() @ k.exp().mT).tril() @ v,
}
QUICK = "plain", "gated"


def shapes(length, width=WIDTH):
    return *[(HEADS, length, width)] * 3, (HEADS, length)


def long_graph(function):
    return graph_of(functools.partial(function, snell), *shapes(LONG))


def is_quadratic(graph):
    spans = (term.free for kernel in calls(graph) for term in kernel.terms)
    return any(sum(axis.extent == LONG for axis in span) > 1 for span in spans)


@pytest.mark.parametrize("name", FIRES)
def test_it_is_linear_with_no_search(name):
    assert not is_quadratic(long_graph(FIRES[name]))


@pytest.mark.parametrize("name", QUICK)
def test_without_the_rule_it_is_quadratic(name, monkeypatch):
    monkeypatch.delitem(algorithms.RULES, "blocks")
    assert is_quadratic(long_graph(FIRES[name]))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert not any("blocks" in rule for rule in rules_of(long_graph(NEAR_MISSES[name])))


def test_a_short_sum_is_left_alone():
    assert not rules_of(graph_of(functools.partial(FIRES["plain"], snell), *shapes(32, 64)))


def gradients(function, length):
    graph = snell.Graph()
    inputs = [graph.input(f"x{n}", shape) for n, shape in enumerate(shapes(length))]
    loss = function(snell, *inputs).square().sum()
    for n, gradient in enumerate(snell.autograd.grad(loss, inputs)):
        graph.output(f"d{n}", gradient)
    return graph


def test_the_backward_pass_is_linear_too():
    assert not is_quadratic(gradients(FIRES["gated"], LONG))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated", "normalised", "channel decay"])
def test_gradients_agree_with_pytorch(name):
    with taking(BLOCKS):
        program = gradients(FIRES[name], 37).compile()
    arrays = ordinary(37)
    found = program(**{f"x{n}": x for n, x in enumerate(arrays)})
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    loss = FIRES[name](torch, *inputs).square().sum()
    for n, expected in enumerate(torch.autograd.grad(loss, inputs, materialize_grads=True)):
        np.testing.assert_allclose(found[f"d{n}"], expected, atol=1e-5 * expected.abs().max())


def ordinary(length, seed=0):
    q, k, v, g = (normal(*shape, seed=seed + n) for n, shape in enumerate(shapes(length)))
    return [q, k, v, -np.round(abs(g) * 16) / 16]  # so that their running sums are exact


@functools.cache
def compiled(name, device="cpu"):
    graph = snell.Graph()
    length = graph.dim("length", min=17, max=100)
    inputs = [graph.input(f"x{n}", shape) for n, shape in enumerate(shapes(length))]
    graph.output("y", FIRES[name](snell, *inputs))
    with taking(BLOCKS):
        program = graph.compile(device=device)
    return lambda *arrays: program(**{f"x{n}": x for n, x in enumerate(arrays)})["y"]


def exact(name, arrays):
    return FIRES[name](torch, *(torch.tensor(x, dtype=torch.float64) for x in arrays)).numpy()


def cases():
    return [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FIRES]


@pytest.mark.parametrize("name", cases())
@settings(max_examples=40)
@given(
    length=st.integers(17, 100),
    seed=st.integers(0, 1000),
    scales=st.tuples(*[st.sampled_from([1e-9, 1, 1e9])] * 3),
    gate=st.sampled_from([0, 2**-12, 1, 2**10, -(2**-6)]),
)
def test_values_are_kept_over_the_whole_range(name, length, seed, scales, gate):
    if name == "normalised":  # it squares them
        scales = [math.sqrt(x) for x in scales]
    arrays = [
        x * np.float32(n) for x, n in zip(ordinary(length, seed), (*scales, gate), strict=True)
    ]
    magnitudes = [*map(abs, arrays[:3]), arrays[3] * (name != "signed decay" or gate < 0)]
    error = abs(compiled(name)(*arrays) - exact(name, arrays))
    assert (error <= 1e-5 * exact(name, magnitudes) + 1e-37).all()


@pytest.mark.parametrize("name", QUICK)
@settings(max_examples=40)
@given(
    operand=st.integers(0, 3),
    step=st.integers(0, 49),
    value=st.sampled_from([math.nan, math.inf, -math.inf]),
)
def test_what_is_not_finite_reaches_the_later_rows_and_no_earlier_one(name, operand, step, value):
    arrays = ordinary(50)
    arrays[operand][0, step] = value
    found, expected = compiled(name)(*arrays), exact(name, arrays)
    np.testing.assert_array_equal(np.isfinite(found[:, step:]), np.isfinite(expected[:, step:]))
    np.testing.assert_allclose(found[:, :step], exact(name, ordinary(50))[:, :step], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated", "upper"])
def test_every_device_agrees_with_pytorch(name, device):
    arrays = ordinary(45)
    run = compiled(name, "cpu" if device == "reference" else device)
    np.testing.assert_allclose(run(*arrays), exact(name, arrays), atol=1e-4)
