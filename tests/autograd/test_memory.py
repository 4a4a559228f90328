"""What a backward pass keeps, and what it computes again."""

import math
import re

import numpy as np
import pytest
import torch
from support.compiling import normal

import snell
from snell.autograd import grad
from snell.driver import building, settings

LONG, FEATURES = 8192, 32
SCORES = LONG * LONG * 4  # bytes


def attention(m, q, k, v, bias=None):
    steps = m.arange(q.shape[-2])
    scores = q @ k.mT / math.sqrt(FEATURES)
    if bias is not None:
        scores = scores + bias[(steps[:, None] - steps).abs()]
    return m.where(steps <= steps[:, None], scores, -math.inf).softmax(-1) @ v


def arguments(has_bias):
    given = {name: normal(1, LONG, FEATURES, seed=n) for n, name in enumerate("qkv")}
    return given | ({"bias": normal(LONG, seed=3)} if has_bias else {})


def gradients(function, given):
    tensors = [torch.tensor(x, requires_grad=True) for x in given.values()]
    return torch.autograd.grad(function(torch, *tensors).square().sum(), tensors)


def assert_near(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert np.linalg.norm(np.asarray(a) - b.numpy()) < 1e-4 * b.norm()


def workspace(graph):
    return building.workspace({"main": graph._function()}, settings.resolve())


@pytest.mark.parametrize("has_bias", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attentions_backward_pass_never_stores_the_scores(has_bias):
    graph, given = snell.Graph(), arguments(has_bias)
    inputs = {name: graph.input(name, x.shape) for name, x in given.items()}
    for name, x in grad(attention(snell, **inputs).square().sum(), inputs).items():
        graph.output(name, x)
    assert workspace(graph) < SCORES / 16
    assert_near(graph.compile()(**given).values(), gradients(attention, given))


def fused(m, q, k, v):
    return m.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "has_bias"), [(attention, False), (attention, True), (fused, False)]
)
def test_nor_does_it_under_torch_compile(function, has_bias, monkeypatch):
    saved, needs, build, given = [], [], building.build, arguments(has_bias)

    def measuring(functions, chosen, *rest):
        needs.append(building.workspace(functions, chosen))
        return build(functions, chosen, *rest)

    monkeypatch.setattr(building, "build", measuring)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="snell", options={"fallback": False})
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        got = gradients(compiled, given)
    assert len(needs) == 2
    assert max(needs) + sum(x.nbytes for x in saved) < SCORES / 16
    assert_near(got, gradients(function, given))


def test_a_layers_gradient_stores_no_product_and_no_step_of_its_activation():
    graph, rows, width = snell.Graph(), 512, 256
    x = graph.input("x", (rows, 64))
    weights = [graph.input("up", (64, width)), graph.input("down", (width, 64))]
    y = x
    for _ in range(2):
        y = y + (y @ weights[0]).gelu() @ weights[1]
    for n, value in enumerate(grad(y.square().sum(), weights)):
        graph.output(str(n), value)
    assert workspace(graph) < 8 * rows * width * 4


def deep(m, x, weights):
    for w in weights:
        x = (x @ w).tanh()
    return x


@pytest.fixture
def stack():
    graph, given = snell.Graph(), {"x": normal(2048, 64), "w": normal(16, 64, 64, seed=1) / 8}
    x, w = (graph.input(name, a.shape) for name, a in given.items())
    for n, value in enumerate(grad(deep(snell, x, w.unbind()).square().sum(), [x, w])):
        graph.output(str(n), value)
    return graph, given


@pytest.mark.slow
def test_a_memory_limit_is_met_by_computing_again(stack):
    graph, given = stack
    program = graph.compile(memory_limit=(limit := int(workspace(graph) * 0.7)))
    assert building.workspace(program._functions(), settings.resolve()) <= limit
    assert_near(program(**given).values(), gradients(deep, given))


def test_a_limit_that_no_plan_meets_is_refused_with_one_that_can_be():
    graph = snell.Graph()
    x = graph.input("x", (256, 256))
    graph.output("y", grad(((x @ x).tanh() @ x).sum(), x))
    with pytest.raises(snell.ResourceError, match="memory_limit of 10 bytes") as caught:
        graph.compile(memory_limit=10)
    least = int(re.search(r"takes ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert graph.compile(memory_limit=least)(x=np.zeros((256, 256), "f"))["y"].max() == 0
    with pytest.raises(snell.ArgumentError, match="a number of bytes"):
        graph.compile(memory_limit="1 GB")
