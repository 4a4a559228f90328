"""The choice among rival graphs: by the estimate, by a race, and by a record."""

import numpy as np
import pytest
from support.compiling import executable, normal
from support.recurrences import key_gated, labels

import snell
from snell.compiler.search import heuristics as search_heuristics
from snell.driver import turns
from snell.tensor.loops.recurrences import forms
from snell.tensor.rivals import either

X, W = normal(8, 64), normal(64, 64, seed=1)


def _three_ways(error=0):
    """A row's sum of products, as written, with the sums exchanged, and that in halves."""
    graph = snell.Graph()
    rivals = {
        "as written": lambda xs: [(xs[0][:, None] * xs[1]).exp().log().sum((1, 2))],
        "exchanged": lambda xs: [xs[0] @ xs[1].sum(0)],
        "halved": lambda xs: [xs[0] @ (xs[1] / 2).sum(0) * 2 + error],
    }
    operands = [graph.input("x", X.shape), graph.weight("w", W) / 8]
    graph.output("y", *either("sum", rivals, operands))
    return graph


def _chosen(program):
    np.testing.assert_allclose(program(x=X)["y"], X @ W.sum(0) / 8, atol=1e-3)
    return program._engine.executable.rivals["sum"]


@pytest.fixture
def _later_is_faster(monkeypatch, cache):
    monkeypatch.setattr(turns, "in_turns", lambda *_: [2.0, 1.0])
    monkeypatch.setattr(search_heuristics, "WORTH_SEARCHING", np.inf)


def test_the_reference_takes_the_first_and_the_estimate_the_cheaper():
    got = _three_ways(error=np.nan).compile(device="reference")(x=X)["y"]
    np.testing.assert_allclose(got, X @ W.sum(0) / 8, atol=1e-3)
    assert _chosen(_three_ways().compile()) == "exchanged"


@pytest.mark.slow
@pytest.mark.usefixtures("_later_is_faster")
def test_a_race_is_recorded_and_saved_with_every_rival(tmp_path, monkeypatch):
    assert _chosen(_three_ways().compile()) == "exchanged"
    assert _chosen(_three_ways().compile(budget=600)) == "halved"
    program = _three_ways().compile()
    assert _chosen(program) == "halved"

    program.save(file := tmp_path / "three.snell")
    monkeypatch.setenv("SNELL_CACHE_DIR", str(tmp_path / "another"))
    assert _chosen(snell.load(file)) == "halved"
    written = snell.load(file, device="reference")
    np.testing.assert_allclose(written(x=X)["y"], X @ W.sum(0) / 8, atol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("_later_is_faster")
def test_a_rival_with_other_results_never_wins():
    with pytest.warns(snell.MiscompileWarning, match="'halved' was thrown away"):
        assert _chosen(_three_ways(error=1).compile(budget=600)) == "exchanged"


@pytest.mark.slow
@pytest.mark.usefixtures("_later_is_faster")
def test_a_program_that_refuses_made_up_inputs_is_left_to_the_estimate():
    graph = _three_ways()
    graph.require(snell.Tensor(graph._sources["x"], graph).amax() > 1, "too small")
    assert _chosen(graph.compile(budget=600)) == "exchanged"


def _attention(length, width=128):
    graph = snell.Graph()
    xs = [graph.input(name, (length, 4, 1 if name == "g" else width)) for name in "qkvg"]
    _, (y,) = snell.scan(lambda s, x: key_gated(*s, *x), [snell.zeros(4, width, width)], xs)
    graph.output("y", y)
    return graph


def test_a_recurrence_takes_far_fewer_trips_and_without_the_rule_it_does_not(monkeypatch):
    def most_trips():
        return max(executable(_attention(512)).entries["main"].assemblies[0].runs().values())

    assert most_trips() <= 512 // 4
    monkeypatch.setattr(forms, "_chunked_forms", lambda *_: {})
    assert most_trips() >= 512


@pytest.mark.slow
def test_the_rest_of_a_program_has_no_say_in_the_estimate():
    graph = _attention(512)
    x = graph.input("x", (8192, 8192))
    graph.output("z", x @ x)
    assert "step by step" not in executable(graph).rivals.values()


def test_a_short_scan_has_no_rivals():
    assert not labels(_attention(20))


@pytest.mark.slow
def test_explain_names_the_form():
    rules = {
        x for kernel in _attention(256).compile().explain().phases[0].kernels for x in kernel.rules
    }
    assert any(x.startswith("matrix products over blocks of") for x in rules)
