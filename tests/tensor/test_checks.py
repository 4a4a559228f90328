"""A check of values raises in the call, with its message and the user's line."""

import numpy as np
import pytest

import snell
from snell import autograd


def bounded():
    """No output depends on `limit`."""
    g = snell.Graph()
    x, limit = g.input("x", (g.dim("n", min=0, max=9),)), g.input("limit", ())
    g.require(x >= 0, "x is negative")
    g.require(x <= limit, "x is past\nits limit")
    g.output("y", x * 2)
    return g


def refuses_what_is_out_of_bounds(program):
    for x in ([1, 3], []):
        np.testing.assert_array_equal(program(x=x, limit=3)["y"], np.float32(x) * 2)
    for x, message in (([1, -1], "x is negative"), ([4, 1], "x is past its limit")):
        with pytest.raises(snell.CheckError, match=rf"^{message}\n  at .*test_checks.*bounded$"):
            program(x=x, limit=3)


def test_each_check_has_its_own_message_and_line(device):
    refuses_what_is_out_of_bounds(bounded().compile(device=device))


def test_checks_are_saved_and_can_be_explained(tmp_path):
    bounded().compile().save(tmp_path / "bounded.snell")
    for device in ("reference", "cpu"):
        refuses_what_is_out_of_bounds(
            program := snell.load(tmp_path / "bounded.snell", device=device)
        )
    assert "test_checks.py" in str(program.explain(n=4))


@pytest.mark.parametrize(
    "false",
    [
        lambda g: snell.full((), False, dtype=snell.bool),
        lambda g: snell.arange(5) < 4,
        lambda g: g.weight("w", np.float32([1, -1])) > 0,
        lambda g: g.weight("w", np.array(False)),
    ],
)
def test_a_check_that_needs_no_input_is_not_folded_away(false):
    g = snell.Graph()
    g.output("y", g.input("x", ()) + 1)
    g.require(false(g), "it never holds")
    program = g.compile()
    with pytest.raises(snell.CheckError, match="it never holds"):
        program(x=1)


def test_a_call_that_fails_a_check_leaves_the_state(device):
    g = snell.Graph()
    total, x = g.state("total", np.float32([0, 0])), g.input("x", (2,))
    g.update(total, total + x)
    g.require(x.isfinite(), "x isn't finite")
    program = g.compile(device=device)
    program(x=[1, 2])
    with pytest.raises(snell.CheckError):
        program(x=[1, np.nan])
    assert program.state["total"].tolist() == [1, 2]


def test_a_bad_index_beside_a_check_is_still_a_bad_index():
    g = snell.Graph()
    at = g.input("at", (), snell.i64)
    g.require(at != 1, "one is left out")
    g.output("y", g.input("x", (2,)).gather(0, at[None]))
    with pytest.raises(snell.OutOfRangeError, match=r"index 2 .* size 2\n[^\n]*$"):
        g.compile()(x=[5, 6], at=2)


@pytest.mark.parametrize(
    ("p", "y", "name"), [(0.5, 255, "target"), (1.5, 1, "input"), (np.nan, 0, "input")]
)
def test_binary_cross_entropy_takes_only_probabilities(p, y, name):
    def loss(p, y):
        return p.binary_cross_entropy(y)

    def constant(_p, _y):
        return loss(snell.full((1,), p), snell.full((1,), y))

    for f in (loss, lambda p, y: autograd.grad(loss(p, y), p), constant):
        with pytest.raises(snell.CheckError, match=f"{name} should be between 0 and 1"):
            snell.jit(f)(np.float32([p]), np.float32([y]))


def test_a_condition_is_bools_and_a_message_is_text():
    x = (g := snell.Graph()).input("x", (2,))
    with pytest.raises(snell.DTypeError, match="bools"):
        g.require(x, "x")
    with pytest.raises(snell.GraphError, match="a message is a string"):
        g.require(x > 0, None)
