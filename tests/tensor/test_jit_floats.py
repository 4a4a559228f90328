"""A new Python float compiles nothing. The oracle is the function itself, run by PyTorch."""

import dataclasses
import functools
import json
import math
import types

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.compiling import normal

import snell
from snell.driver import building
from snell.ir.graph import Op
from snell.tensor import traces

jit = functools.partial(snell.jit, device="reference")
X = (torch.arange(12.0).reshape(3, 4) * 1.7 + 0.3).sin() * 3
VALUES = 0.5, 0.25, 1.0, 3.0, 0.1
RATE = None


@pytest.fixture
def counts(monkeypatch):
    """How many traces were made, and the function of each program that was compiled."""
    found = types.SimpleNamespace(traces=0, built=[])
    build, record = building.build, traces.Traces._record

    def recording(*args):
        found.traces += 1
        return record(*args)

    monkeypatch.setattr(traces.Traces, "_record", recording)
    monkeypatch.setattr(
        building, "build", lambda f, *x: found.built.append(f["main"]) or build(f, *x)
    )
    return found


FOLLOWED = {
    "step": lambda x, a: x - a * (x @ x.T @ x),
    "average": lambda x, a: a * x + (1 - a) * x.flip(0) / (a / 2) ** 0.5,
    "sum": lambda x, a: (x * a).sum() + (x + a).exp().sum() + x.sum() / a,
    "temperature": lambda x, a: (x @ x.T / a).softmax(-1) @ x,
    "bounds": lambda x, a: x.clamp(-a, a).sum() + (x > a) + x.lerp(x * 2, a),
    "keywords": lambda x, a: torch.add(x, x, alpha=a).masked_fill(x > 0, value=a),
    "one branch": lambda x, a: x * a if isinstance(a, float) and a > 0 and a != None else x,  # noqa: E711
    "loop": lambda x, a: functools.reduce(lambda y, _: y - a * (y @ x.T @ x) / 99, range(2), x),
}
RETRACED = {
    "math": lambda x, a: x * math.sqrt(a) + a - math.exp(-a) * 2,
    "numpy": lambda x, a: x * np.sqrt(a) + torch.from_numpy(np.exp(np.ones(4, np.float32) * a)),
    "pytorch": lambda x, a: x * torch.tensor([a]) + torch.nn.functional.leaky_relu(x, a),
    "native": lambda x, a: x * json.loads(json.dumps(a)),
    "type": lambda x, a: x * a if type(a) is float else x,
    "result": lambda x, a: (x * a, a / 2),
}


@pytest.mark.parametrize("name", [*FOLLOWED, *RETRACED])
def test_a_new_argument_compiles_nothing(name, counts):
    jitted = jit(f := (FOLLOWED | RETRACED)[name])
    for a in VALUES:
        torch.testing.assert_close(jitted(X, a), f(X, a))
    assert len(counts.built) == 1
    assert counts.traces == (1 if name in FOLLOWED else len(VALUES))


def test_a_new_captured_float_is_not_even_traced(counts):
    global RATE
    settings, cell = types.SimpleNamespace(betas=None, groups=[{}]), None

    def other():
        return cell

    def f(x):
        return (x * RATE + cell) * settings.betas[1] - settings.groups[0]["lr"] * other()

    jitted, x = jit(f), X.numpy()
    for a in VALUES:
        RATE, cell, settings.betas, settings.groups[0]["lr"] = a, a + 1, (0.9, a * 2), -a
        np.testing.assert_array_equal(jitted(x), f(x), strict=True)
        assert {type(RATE), type(cell), *map(type, settings.betas)} == {float}
    assert (counts.traces, len(counts.built)) == (1, 1)


def test_what_numpy_computes_from_a_float_compiles_nothing(counts):
    jitted, x = jit(f := lambda x, a: x * np.exp(np.ones(4, np.float32) * a)), X.numpy()
    for a in VALUES:
        np.testing.assert_array_equal(jitted(x, a), f(x, a), strict=True)
    assert len(counts.built) == 1


def test_a_new_step_number_beside_it_compiles_nothing(counts):
    jitted = jit(f := lambda x, beta, step: x / (1 - beta**step))
    for step in range(1, 4):
        torch.testing.assert_close(jitted(X, beta=0.9, step=step), f(X, 0.9, step))
    assert len(counts.built) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a: x + 1 if a > 0.4 else x * a,
        lambda x, a: x.abs() ** a + a**x,
        lambda x, a: x[: int(a * 2)] * round(a, 1) * {0.5: 7}.get(a, 2),
        lambda x, a: torch.nn.functional.pad(x, (1, 0), value=a) * max(a, 0.3),
        lambda x, a: x * len(f"{a}") + x.long().masked_fill(x > 0, a),
    ],
)
def test_a_function_that_needs_the_value_is_still_right(f):
    jitted = jit(f)
    for a in (*VALUES, 2.0, *VALUES):
        torch.testing.assert_close(jitted(X, a), f(X, a))


def test_an_error_of_pythons_arithmetic_is_raised_in_its_call():
    jitted = jit(lambda x, a: x * (1 / a))
    jitted(X, 2.0)
    with pytest.raises(ZeroDivisionError):
        jitted(X, 0.0)


def promotions(x, a):
    return x + a, x - a, a - x, x * a, a * x, x / a, x < a, x == a, x.clamp(min=a)


PROMOTIONS = jit(promotions)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "uint8"])
@settings(max_examples=25)
@given(st.floats(-6e4, 6e4).filter(bool))
@example(1 + 2.0**-11 + 2.0**-30)  # which is rounded twice on its way to f16
def test_every_bit_is_pytorchs(dtype, a):
    if dtype.endswith("float16") and torch.__version__ >= "2.14":
        pytest.skip("snell follows 2.13, which rounds the number to 16 bits before it adds it")
    x = torch.cat([X.flatten().abs() * 9, torch.zeros(1)]).to(getattr(torch, dtype))
    torch.testing.assert_close(PROMOTIONS(x, a), promotions(x, a), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_a_float_is_an_input_on_each_device(device, counts):
    jitted, x = snell.jit(lambda x, a: x * a + (x.half() + a), device=device), X.numpy()
    for a in (0.1, 7.0):
        expected = x * np.float32(a) + (x.astype(np.float16) + np.float16(a))
        np.testing.assert_allclose(jitted(x, a), expected, atol=1e-5)
    assert len(counts.built) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a: ((x - x.amax(-1, True)) * a).exp().sum(-1),
        lambda x, a: (x * ((x * x).mean(-1, True) + a).rsqrt()) @ x.T,
        lambda x, a: (x @ x.T / a) @ x,
    ],
)
def test_where_the_algebra_needs_its_value_a_float_is_a_constant_until_it_changes(f, counts):
    jitted = jit(f)
    for a in VALUES:
        torch.testing.assert_close(jitted(X, a), f(X, a))
    first, second = counts.built
    graph = snell.Graph()
    graph.output("0", f(graph.input("0", X.shape), VALUES[0]))
    assert str(first) == str(graph)
    assert len(second.sources(Op.INPUT)) == 2


def test_a_square_stays_a_product_and_attention_one_pass(counts):
    jit(lambda x, a: x**a)(X, 2.0)
    assert {node.op for node in counts.built[0].nodes} == {Op.INPUT, Op.MUL}
    attention, q = snell.jit(lambda q, a: (q @ q.mT * a).softmax(-1) @ q), normal(300, 16)
    (kernel,) = attention.explain(q, 0.25).kernels
    assert [n for axis, n in kernel.passes.items() if kernel.axes[axis] == 300] == [1]


@pytest.mark.parametrize("name", ["hardtanh", "maximum", "elu", "scan"])
def test_a_gradient_has_the_float_of_its_own_call(name):
    ours, theirs = {
        "hardtanh": (lambda x, a: x.hardtanh(-a, a), lambda x, a: x.clamp(-a, a)),
        "maximum": (lambda x, a: x.maximum(a * 2), lambda x, a: x.clamp_min(a * 2)),
        "elu": (lambda x, a: x.elu(a), torch.nn.functional.elu),
        "scan": (
            lambda x, a: snell.scan(lambda h, y: (h * a + y.hardtanh(-a, a), None), x[0], x[1:])[0],
            lambda x, a: (x[0] * a + x[1].clamp(-a, a)) * a + x[2].clamp(-a, a),
        ),
    }[name]
    jitted, x = jit(ours), X.clone().requires_grad_()
    outputs = [(jitted(x, a), theirs(x, a)) for a in (0.5, 1.2, 2.0)]
    for pair in outputs:
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in pair])


@pytest.mark.slow
def test_under_jax_and_dynamo_each_call_has_its_own_float():
    import jax

    jitted = snell.jit(lambda x, a: (x * a).sum())
    compiled = torch.compile(lambda x, a: jitted(x, a), backend="eager", fullgraph=True)
    for a in (0.5, 0.25):
        np.testing.assert_array_equal(jax.grad(jitted)(jax.numpy.ones(3), a), [a] * 3)
        assert compiled(torch.ones(3), a) == 3 * a


def test_a_float_that_is_stored_or_returned_is_a_plain_one():
    @dataclasses.dataclass
    class Report:
        rate: float

    state, log, key = {"rate": 1.0}, [0.0] * 30, "rate"

    @jit
    def f(x, a):
        state[key] = state[key] * a
        log.append(a)
        return x * state[key], Report(a)

    for expected in (0.5, 0.25):
        y, report = f(X, 0.5)
        torch.testing.assert_close(y, X * expected)
        assert {type(state[key]), type(log[-1]), type(report.rate)} == {float}
