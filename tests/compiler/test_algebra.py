"""Each rule keeps values over the whole range, fires where it should, and nowhere else."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import compiling
from support.compiling import calls, normal

import snell
from snell.compiler.algebra import forms
from snell.compiler.algebra import heuristics as algebra
from snell.compiler.graph.regions import partition
from snell.compiler.kernel import online, terms
from snell.compiler.kernel.lower import lower
from snell.compiler.kernel.work import operations
from snell.compiler.plan import planner
from snell.compiler.search import oracle
from snell.ir.graph import Op
from snell.tuning import heuristics as tuning

ROWS, STEPS = 19, 301  # several blocks, and a tail
INF = math.inf


def top(x):
    return x.amax(-1, keepdim=True)


def weights(x):
    return (x - top(x)).exp()


def total(x):
    return x.sum(-1, keepdim=True)


def chain(x, u, between=lambda x: x):
    """Softmax's weights are bounded, which only the e-graph can show."""
    return x[:2].softmax(-1) @ between(u.T @ u)


@dataclass(frozen=True)
class Case:
    """Two functions of `lib` (snell or torch), logits `x` and finite data `u`, both ROWS by STEPS.

    `fires` needs the rule, and `barred` is a near miss that the rule must leave alone.
    """

    fires: object
    barred: object
    logits: bool = True  # whether x may hold infinities and NaN
    precision: float = 1e-4  # of the sum of the terms' magnitudes


CASES = {
    "hoist": Case(
        lambda lib, x, u: total(x * (total(x * x) + 1).rsqrt() * u),
        lambda lib, x, u: total(x.exp() * (total(x * x) + 1).rsqrt() * u.exp()),  # it may overflow
        logits=False,
    ),
    "gate": Case(
        lambda lib, x, u: total(lib.where((x == -INF).all(-1, keepdim=True), 0.0, weights(x)) * u),
        lambda lib, x, u: total(lib.where((x == -INF).all(-1, keepdim=True), 1.0, weights(x)) * u),
    ),
    "rescale": Case(
        lambda lib, x, u: total(weights(x) * u),
        lambda lib, x, u: total(weights(x) * (x - top(x)).sin()),
    ),
    "siblings": Case(
        lambda lib, x, u: lib.cat([total(weights(x)), total((x > 0).float())], -1),
        lambda lib, x, u: total(x * x) + total(x.sin()) * top(x),  # there is no pass to join
    ),
    "distribute": Case(
        lambda lib, x, u: total((x.softmax(-1) + 0.5 * x.flip(0).softmax(-1)) * u),
        lambda lib, x, u: total(x.softmax(-1) * (x - u)),  # apart, these would cancel
    ),
    "drift": Case(
        lambda lib, x, u: total(weights(x) * (x - top(x)) * u),
        lambda lib, x, u: total((x - top(x)).sin() * (x - top(x))),
    ),
    "limit": Case(
        lambda lib, x, u: total(lib.where(weights(x) > 0, weights(x) * (x - top(x)), 0.0) * u),
        lambda lib, x, u: total(lib.where(weights(x) > 0.5, weights(x) * (x - top(x)), 0.0)),
    ),
    "mean": Case(
        lambda lib, x, u: total((u - u.mean(-1, keepdim=True)).square()),
        lambda lib, x, u: total((u - x.mean(-1, keepdim=True)).square()),
    ),
    "reassociate": Case(
        lambda lib, x, u: chain(x, u),
        lambda lib, x, u: chain(x, u, lambda y: y.relu()),
        logits=False,
    ),
    "bound": Case(
        lambda lib, x, u: total((x - top(x).maximum(u[:, :1].abs())).exp() * u),
        lambda lib, x, u: total((x - top(x).minimum(u[:, :1])).exp() * u),
    ),
    "shift": Case(
        lambda lib, x, u: total(((x - top(x)) / 3).exp() * u),
        lambda lib, x, u: total(((x - top(x)) / -3).exp() * u),
    ),
    "logarithm": Case(
        lambda lib, x, u: total(x.log_softmax(-1).exp() * u),
        lambda lib, x, u: total((x - top(x) - total(weights(x)).log() * -9).exp() * u),
    ),
    "ratio": Case(
        lambda lib, x, u: total(x / top(x.abs()) * u),
        lambda lib, x, u: total(x / top(x) * u),  # a negative x may dwarf the maximum
    ),
    "product": Case(
        lambda lib, x, u: total(weights(x) * u / (u * u + 1)),
        lambda lib, x, u: total(u / weights(x)),
    ),
    "power": Case(
        lambda lib, x, u: total(weights(x) * weights(x) * u),
        lambda lib, x, u: total(weights(x) * weights(x).sqrt().sin()),
    ),
    "common": Case(
        lambda lib, x, u: total(weights(x) * u + weights(x) * u.abs()),
        lambda lib, x, u: total(weights(x) * u + weights(x) * weights(x)),
    ),
    "mask": Case(
        lambda lib, x, u: total(lib.where(x > -INF, x.softmax(-1), 0.0) * u),
        lambda lib, x, u: total(lib.where(x > -INF, weights(x), 1.0) * u),
    ),
    "cast": Case(
        lambda lib, x, u: total(x.softmax(-1).bfloat16().float() * u),
        lambda lib, x, u: total((weights(x) * u).half().float()),  # unscaled, it may overflow
        precision=2**-7,
    ),
}


def graph_of(function):
    graph = snell.Graph()
    graph.output("y", function(snell, *(graph.input(x, (ROWS, STEPS)) for x in "xu")))
    return graph


def forms_of(function):
    (region,) = partition(graph_of(function)._function()).regions
    return forms.forms(lower(region, {}))


@pytest.fixture(autouse=True)
def _rewrite_whatever_the_size(monkeypatch):
    monkeypatch.setattr(algebra, "WORTH_REWRITING", 0)
    monkeypatch.setattr(algebra, "LONG_SUM", 0)


def test_every_rule_has_its_cases():
    assert CASES.keys() == forms.RULES.keys()


@pytest.mark.parametrize("rule", CASES)
def test_it_fires_where_it_should_and_not_on_a_near_miss(rule, monkeypatch):
    fired, barred = forms_of(CASES[rule].fires), forms_of(CASES[rule].barred)
    monkeypatch.delitem(forms.RULES, rule)
    assert forms_of(CASES[rule].fires) != fired
    assert forms_of(CASES[rule].barred) == barred


@functools.cache
def rewritten(rule):
    """A program in the form that needs the rule, whether or not that is the faster."""
    names = list(forms_of(CASES[rule].fires))
    wanted = "one pass" if "one pass" in names else names[-1]
    assert wanted != "as written"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "TRUSTED_FORMS", {wanted: 1})
        return graph_of(CASES[rule].fires).compile()


def evaluate(function, *arrays):
    return function(torch, *map(torch.from_numpy, arrays)).numpy()


@st.composite
def data(draw, logits):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    x, u = rng.uniform(-1, 1, (2, ROWS, STEPS)) * 10 ** rng.uniform(-9, 8.6, (2, ROWS, 1))
    if draw(st.booleans()):  # logits that are close together, far from zero
        x = rng.normal(0, 3, x.shape) + x[:, :1]
    x = np.sort(x) if draw(st.booleans()) else x  # so that the maximum moves at every step
    for row in x if logits else ():
        start, stop = [(0, STEPS), (0, 200), (140, 141), (STEPS - 1, STEPS)][rng.integers(4)]
        row[start:stop] = rng.choice([-INF, -INF, INF, math.nan, 0, row[start]])
    return x.astype(np.float32), u.astype(np.float32)


@pytest.mark.parametrize("rule", CASES)
@settings(max_examples=40)
@given(st.data())
def test_it_keeps_values_over_the_whole_range(rule, draws):
    case = CASES[rule]
    x, u = draws.draw(data(case.logits))
    got = rewritten(rule)(x=x, u=u)["y"]
    naive = evaluate(case.fires, x, u)
    sizes = evaluate(case.fires, x if case.logits and rule != "ratio" else abs(x), abs(u))
    finite = np.isfinite(naive)
    np.testing.assert_array_equal(got[~finite], naive[~finite])
    errors = abs(got[finite] - naive[finite])
    np.testing.assert_array_less(errors, case.precision * abs(sizes[finite]) + 1e-30)


def test_a_chain_of_matmuls_takes_the_cheap_way_round():
    graph, shapes = snell.Graph(), [(300, 8), (8, 300), (300, 8), (8, 200)]
    graph.output("y", functools.reduce(lambda a, b: a @ b, map(graph.input, "abcd", shapes)))
    last_alone = 2 * 300 * 8 * 200
    assert sum(operations(x.stores[0].value) for x in calls(graph)) < 1.1 * last_alone
    given = {name: normal(*shape) for name, shape in zip("abcd", shapes, strict=True)}
    expected = np.linalg.multi_dot(list(given.values()))
    np.testing.assert_allclose(
        graph.compile()(**given)["y"], expected, atol=1e-5 * abs(expected).max()
    )


def test_a_norms_scale_can_move_past_a_matmul():
    found = forms_of(lambda lib, x, u: x * (total(x * x) + 1e-6).rsqrt() @ u.T)
    (*_, product, scaled) = found["least work"]
    assert [x.role for x in product.reads] == ["input", "input"]
    assert not any(isinstance(x, terms.Reduce) for x in scaled.terms)


def many_factors(lib, x, u):
    product = x.softmax(-1)
    for n in range(14):
        product = product * u[:, n : n + 1].sin()
    return total(product * u)


def test_a_graph_too_large_to_saturate_compiles_with_what_was_found(monkeypatch):
    monkeypatch.setattr(algebra, "MOST_ROWS", 2000)
    x, u = normal(ROWS, STEPS), normal(ROWS, STEPS, seed=1)
    expected = evaluate(many_factors, x, u)
    got = graph_of(many_factors).compile()(x=x, u=u)["y"]
    np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())


def test_a_rule_that_makes_a_cycle_still_gives_a_finite_program(monkeypatch):
    before = forms_of(CASES["rescale"].fires)
    cycle = '(rule ((= y (Sum j e))) ((union y (By "cycle" y))))'
    monkeypatch.setitem(forms.RULES, "cycle", cycle)
    assert forms_of(CASES["rescale"].fires) == before


def attention():
    graph = snell.Graph()
    q, k, v = (graph.input(x, (2, 400, 32)) for x in "qkv")
    graph.output("y", (q @ k.mT).softmax(-1) @ v)
    given = {x: normal(2, 400, 32, seed=n) for n, x in enumerate("qkv")}
    return graph, given, graph.compile(device="reference")(**given)["y"]


def test_a_rule_that_gives_a_wrong_value_is_thrown_away(cache, monkeypatch):
    wrong = '(rule ((= y (Sum j (Mul a b)))) ((union y (By "wrong" (Sum j a)))))'
    monkeypatch.setitem(forms.RULES, "wrong", wrong)
    graph, given, expected = attention()
    with pytest.warns(snell.MiscompileWarning, match="wrong"):
        got = graph.compile()(**given)["y"]
    np.testing.assert_allclose(got, expected, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_cached", [False, True])
def test_the_search_rejects_a_pass_whose_rescale_is_wrong(cache, monkeypatch, is_cached):
    """Its value is right if the pass takes one block, so only running it shows the fault."""
    forgetful = forms.RULES["shift"].replace("(Finite (Old x))", "new")
    monkeypatch.setitem(forms.RULES, "shift", forgetful)
    graph, given, expected = attention()
    assert any(map(online.is_online, compiling.heaviest(graph).terms))
    if is_cached:  # and too slow to plan for its plans to be searched
        graph.compile(budget=0)
        monkeypatch.setattr(tuning, "REPLANNING_SHARE", 0)
    with pytest.warns(snell.MiscompileWarning, match="wrong"):
        got = graph.compile(budget=10)(**given)["y"]
    assert not any(map(online.is_online, compiling.heaviest(graph).terms))
    np.testing.assert_allclose(got, expected, atol=2e-5)


def test_the_check_of_a_rewrite_takes_made_up_indices_and_divisors():
    """Its data are 0s and 1s, with which this graph would read out of range and divide by zero."""
    graph = snell.Graph()
    at, by = (graph.input(name, (STEPS,), snell.i64) for name in ("at", "by"))
    graph.output("y", graph.input("table", (3,))[at + 5] * (100 // by))
    (region,) = partition(graph._function()).regions
    *earlier, last = lower(region, {})
    for source in reversed(earlier):
        last = last.inlining(source)
    value = last.stores[0].value
    assert oracle.agree(last.axes, value, value)
    assert not oracle.agree(last.axes, value, terms.binary(Op.ADD, value, 50))
