"""A sum whose copies would be compared with each other is computed once."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.algorithms import graph_of
from support.compiling import calls, normal

import snell
from snell.compiler.kernel import masks
from snell.compiler.kernel.terms import Load
from snell.compiler.plan.heuristics import FusionRanker
from snell.compiler.plan.space import Action

ORDERS = {
    "argsort": lambda s: s.argsort(),
    "argmax": lambda s: s.argmax(-1),
    "kthvalue": lambda s: s.kthvalue(2)[1],
    "topk": lambda s: s.topk(2)[1],
    "ranks": lambda s: (s[:, None] < s[..., None]).sum(-1),
    "the best of all": lambda s: (s >= s.amax()).long(),
}


def sums_in(graph):
    return sum(
        x.dtype.is_float and x.combiner.name == "SUM" for k in calls(graph) for x in k.reductions
    )


@pytest.fixture
def inlining(monkeypatch, cache):
    """Wherever that is legal."""
    own = FusionRanker.relative_cost

    def cost(self, options, action, position):
        ratio = own(self, options, action, position)
        return 0.1 if action is Action.INLINE and ratio < float("inf") else ratio

    monkeypatch.setattr(FusionRanker, "relative_cost", cost)


@pytest.mark.parametrize("name", ORDERS)
@pytest.mark.parametrize("length", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_no_plan_computes_it_twice(name, length, inlining):
    assert sums_in(graph_of(lambda x: ORDERS[name](x.sum(-1)), (3, length, 37))) == 1


def test_copies_that_only_meet_in_arithmetic_are_allowed(inlining):
    graph = graph_of(lambda x: (s := x.sum(-1))[:, None].relu() * s[..., None].relu(), (3, 5, 37))
    assert sums_in(graph) == 2


@settings(max_examples=6)
@given(st.sampled_from([*ORDERS]), st.sampled_from([2, 5, 17]), st.sampled_from([5, 37]))
def test_the_order_is_pytorchs(name, length, depth):
    def f(x, w):
        return ORDERS[name]((x @ w * x).sum(-1))

    x, w = normal(3, length, depth), normal(depth, depth, seed=1)
    got = graph_of(f, x.shape, w.shape).compile()(x0=x, x1=w)["y"]
    np.testing.assert_array_equal(got, f(torch.from_numpy(x), torch.from_numpy(w)))


def test_a_backward_pass_compares_a_copy_with_the_copys_own_maximum():
    def nearest(a, b):
        return ((a[:, None] - b) ** 2).sum(-1).amin(-1).square().sum()

    graph, points = snell.Graph(), {x: normal(4500, 3, seed=n) for n, x in enumerate("ab")}
    a, b = (graph.input(name, x.shape) for name, x in points.items())
    graph.output("loss", loss := nearest(a, b))
    graph.output("slope", snell.autograd.grad(loss, [a])[0])
    tests = (
        x for k in calls(graph) for x in k.terms if getattr(x, "op", None) is snell.Op.LESS_THAN
    )
    assert not any(masks.reduces(x.args[0]) and isinstance(x.args[1], Load) for x in tests)

    a, b = (torch.tensor(x, requires_grad=True) for x in points.values())
    nearest(a, b).backward()
    np.testing.assert_allclose(graph.compile()(**points)["slope"], a.grad, rtol=1e-3, atol=1e-5)
