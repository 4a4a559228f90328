"""The chunked forms of a scan give the values and the gradients of PyTorch's plain loop."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.recurrences import (
    AFFINE,
    CASES,
    arguments,
    labels,
    looped,
    rival,
    scanned,
    traced,
)

import snell
from snell.autograd import grad, jvp
from snell.tensor.loops.recurrences import heuristics

QUICK = ["normalised", "gated_delta", "rotation"]
EACH = [pytest.param(x, marks=() if x == "gated_delta" else pytest.mark.slow) for x in AFFINE]
CHUNKED = 1  # the place of the likeliest chunked form


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr(heuristics, "PRODUCT_BLOCKS", (4,))
    monkeypatch.setattr(heuristics, "PASS_BLOCKS", (4,))
    monkeypatch.setattr(heuristics, "FEWEST_BLOCKS", 2)


def _graph(function, args, dtype=snell.f64):
    return traced(function, [x.shape for x in args], dtype)


def _assert_close(got, expected, tolerance=1e-11):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=tolerance, atol=tolerance)


def _loss(results):
    return sum(x.sin().sum() for x in results)


@pytest.mark.parametrize("name", CASES)
def test_only_an_affine_step_is_chunked(name):
    case, args = CASES[name], arguments(CASES[name], 8)
    graph = _graph(lambda xs: scanned(case, xs), args)
    forms = ["step by step", f"{case.form} over blocks of 4 steps"]
    assert labels(graph) == (forms if case.form else [])
    _assert_close(rival(graph, CHUNKED)(args), looped(case, [*map(torch.tensor, args)]))


@pytest.mark.parametrize("name", EACH)
def test_gradients_in_reverse_with_steps_left_over(name):
    def function(derive, run, xs):
        results = run(CASES[name], xs, reverse=True)
        return [*results, *derive(_loss(results), xs)]

    args = arguments(CASES[name], 11)
    graph = _graph(functools.partial(function, grad, scanned), args)
    leaves = [torch.tensor(x, requires_grad=True) for x in args]
    expected = function(torch.autograd.grad, looped, leaves)
    for place in (0, CHUNKED):
        _assert_close(rival(graph, place)(args), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_batches_tangents_and_second_derivatives(name):
    case, members = CASES[name], [arguments(CASES[name], 9, seed=n) for n in range(2)]

    def ours(xs):
        slopes = grad(_loss(scanned(case, xs)), xs)
        return [*grad(_loss(slopes), xs), *jvp(slopes, xs, xs)]

    def theirs(member):
        xs = [torch.tensor(x, requires_grad=True) for x in member]
        slopes = torch.autograd.grad(_loss(looped(case, xs)), xs, create_graph=True)
        second = torch.autograd.grad(_loss(slopes), xs, retain_graph=True)
        return [*second, *torch.autograd.grad(slopes, xs, [x.detach() for x in xs])]

    batch = [np.stack(x) for x in zip(*members, strict=True)]
    expected = map(torch.stack, zip(*map(theirs, members), strict=True))
    _assert_close(rival(_graph(snell.vmap(ours), batch), CHUNKED)(batch), expected, 1e-9)


@pytest.mark.parametrize("name", EACH)
def test_a_length_may_be_a_dim(name):
    case, graph = CASES[name], snell.Graph()
    length = graph.dim("t", min=0, max=99)
    shapes = [*case.carries, *((length, *x) for x in case.slices), *case.weights]
    run = rival(traced(lambda xs: scanned(case, xs), shapes, graph=graph), CHUNKED)
    for args in (arguments(case, steps) for steps in (1, 4, 14)):
        _assert_close(run(args), looped(case, [*map(torch.tensor, args)]))
    args = arguments(case, 0)
    np.testing.assert_array_equal(run(args)[0], args[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_the_chunked_form_on_each_device(name, device):
    case, args = CASES[name], arguments(CASES[name], 9, np.float32)
    got = rival(_graph(lambda xs: scanned(case, xs), args, snell.f32), CHUNKED, device)(args)
    _assert_close(got, looped(case, [torch.tensor(x).double() for x in args]), 1e-5)


@pytest.mark.parametrize("is_dim", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_long_scan_goes_in_segments_then_blocks_then_steps(is_dim, monkeypatch):
    def function(derive, run, xs):
        results = run(case, xs)
        return [*results, *derive(_loss(results), xs)]

    monkeypatch.setattr(heuristics, "segment", lambda *_: 2)
    case, graph = CASES["key_gated"], snell.Graph()
    length, args = graph.dim("t", max=99) if is_dim else 23, arguments(case, 23)
    shapes = [*case.carries, *((length, *x) for x in case.slices)]
    got = rival(traced(functools.partial(function, grad, scanned), shapes, graph=graph), CHUNKED)
    leaves = [torch.tensor(x, requires_grad=True) for x in args]
    _assert_close(got(args), function(torch.autograd.grad, looped, leaves))


def test_a_step_that_checks_values_is_left_as_it_is():
    def step(h, x):
        x.graph.require(x > 0, "not positive")
        return h / 2 + x, h

    assert not labels(traced(lambda xs: snell.scan(step, *xs), [(), (99,)]))


def test_a_scan_in_a_scan_is_chunked_with_no_xs_of_its_own():
    def layers(xs):
        def layer(h, gate):
            last, ys = snell.scan(lambda h, _: (h * gate + 1, h), h, length=9)
            return last.sin(), ys.sum(0)

        results = snell.scan(layer, *xs)
        return [*results, *grad(_loss(results), xs)]

    args = [np.linspace(0, 1, 3), np.linspace(-0.9, 0.9, 6).reshape(2, 3)]
    h, gates = leaves = [torch.tensor(x, requires_grad=True) for x in args]
    sums = []
    for gate in gates:
        states = [h * gate**n + (1 - gate**n) / (1 - gate) for n in range(10)]
        h = states.pop().sin()
        sums.append(sum(states))
    results = [h, torch.stack(sums)]
    expected = [*results, *torch.autograd.grad(_loss(results), leaves)]
    _assert_close(rival(_graph(layers, args), CHUNKED)(args), expected)


# The range of values

GATES = [0, -0.0, 1e-30, 1e-9, 0.5, 1 - 2**-24, 1, -1, 1.5]
GATE_PLACES = {"key_gated": 4, "gated_delta": 4, "value_gated": 4, "delayed": 4}


@functools.cache
def _in_f32(name):
    args = arguments(CASES[name], 9)
    return rival(_graph(lambda xs: scanned(CASES[name], xs), args, snell.f32), CHUNKED)


@settings(max_examples=30)
@given(st.sampled_from(list(GATE_PLACES)), st.integers(0, 999), st.data())
def test_any_magnitude_and_any_gate_and_no_nan_goes_back(name, seed, data):
    case, rng = CASES[name], np.random.default_rng(seed)
    args = arguments(case, 9, np.float32, seed)
    for place in (0, 1, 3) if name == "gated_delta" else range(len(args)):  # keys must stay short
        args[place] *= data.draw(st.sampled_from([0, 1e-9, 1, 1e9]))
    gates = data.draw(st.lists(st.sampled_from(GATES), min_size=1))
    args[GATE_PLACES[name]][...] = rng.choice(gates, args[GATE_PLACES[name]].shape)
    for value in data.draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2)):
        spoilt = args[rng.integers(len(args))]
        spoilt.flat[rng.integers(spoilt.size)] = value

    exact = looped(case, [torch.tensor(x).double() for x in args])
    for got, expected in zip(_in_f32(name)(args), map(np.asarray, exact), strict=True):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.isfinite(got), finite)
        scale = np.abs(expected[finite]).max(initial=1e-30)
        np.testing.assert_allclose(got[finite], expected[finite], rtol=0, atol=1e-5 * scale)


def test_a_later_nan_reaches_no_earlier_gradient():
    def slopes(xs):
        return grad(scanned(case, xs)[1][:6].sum(), xs[1:])

    case = CASES["value_gated"]
    clean, spoilt = arguments(case, 8), arguments(case, 8)
    spoilt[2][6], spoilt[3][7] = np.nan, np.inf
    run = rival(_graph(slopes, clean), CHUNKED)
    for got, expected in zip(run(spoilt), run(clean), strict=True):
        np.testing.assert_array_equal(got[:6], expected[:6])
