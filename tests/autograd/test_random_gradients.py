"""First and second derivatives of random graphs are PyTorch's. In f64, so little is rounding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import snell
from snell.autograd import grad

SIDE = 4
ORDER = np.array([2, 0, 2, 3])
# Each takes a library and two square matrices, and gives another of about their size.
STEPS = [
    lambda m, a, b: a + b,
    lambda m, a, b: (a * b).tanh(),
    lambda m, a, b: a / (b * b + 1),
    lambda m, a, b: a @ b.T / SIDE,
    lambda m, a, b: a.sin() - b.cos(),
    lambda m, a, b: (a.sigmoid() + b.tanh().exp()).log(),
    lambda m, a, b: (a * a + 0.5).sqrt() * b.erf(),
    lambda m, a, b: (a * a + 1).rsqrt() ** b.sigmoid(),
    lambda m, a, b: a.maximum(b),
    lambda m, a, b: a.relu() * b.abs().tanh(),
    lambda m, a, b: m.where(a > 0.1, (a - 0.05).abs().sqrt(), b),
    lambda m, a, b: a.softmax(-1) @ b,
    lambda m, a, b: a.log_softmax(0) + b.logsumexp(1),
    lambda m, a, b: a - b.amax(0),
    lambda m, a, b: (a - a.mean(1, keepdim=True)) / (b.var(1, keepdim=True) + 1),
    lambda m, a, b: a.cumsum(1) / 2 + b.cummax(0).values,
    lambda m, a, b: a.tanh().prod(1) + b,
    lambda m, a, b: a[ORDER] * b.flip(1).sin(),
    lambda m, a, b: a.scatter_add(0, (m.arange(SIDE * SIDE) * 5 % 3).reshape(SIDE, SIDE), b) / 2,
    lambda m, a, b: m.cat([a[1::2], b[:2]]).roll(1, 1),
    lambda m, a, b: a.T.reshape(-1).unfold(0, SIDE, 3)[:SIDE] + b.tril(),
    lambda m, a, b: a.detach() * b.sin() + a,
]
PROGRAMS = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.integers(1, 2), st.integers(0, 9)),
    min_size=1,
    max_size=6,
)


def loss(m, program, x, y, weights):
    values = [x, y]
    for step, back, other in program:
        values.append(STEPS[step](m, values[-back], values[other % len(values)]))
    return ((values[-1] + values[-2]).sin() * weights).sum() + (x * x * y * y).mean()


def check(program, seed, device):
    x, y, weights, u, v = np.random.default_rng(seed).standard_normal((5, SIDE, SIDE))

    def derivatives(m, gradient, x, y, weights, u, v):
        first = gradient(loss(m, program, x, y, weights), [x, y])
        return [*first, *gradient((first[0] * u + first[1] * v).sum(), [x, y])]

    ours = snell.jit(lambda *xs: derivatives(snell, grad, *xs), device=device)
    tensors = [torch.tensor(a, requires_grad=True) for a in (x, y, weights, u, v)]
    theirs = derivatives(torch, lambda *a: torch.autograd.grad(*a, create_graph=True), *tensors)
    for got, expected in zip(ours(x, y, weights, u, v), theirs, strict=True):
        np.testing.assert_allclose(got, expected.detach(), rtol=1e-8, atol=1e-9)


@settings(max_examples=60)
@given(PROGRAMS, st.integers(0, 1000))
def test_the_first_two_derivatives_agree_with_pytorch(program, seed):
    check(program, seed, "reference")


@pytest.mark.slow
@settings(max_examples=25)
@given(PROGRAMS, st.integers(0, 1000))
def test_compiled_they_do_too(program, seed):
    check(program, seed, "cpu")
