"""A constant mask is recognised by its elements, whichever library made it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.algorithms import rules_of
from support.compiling import normal

import snell
from snell.ir.graph import Op

VALUES = {
    "?": [(True, False), (False, True)],
    "i4": [(1, 0), (-7, 2**31 - 1)],
    "f2": [(0.0, -np.inf), (0.0, -0.0)],
    "f4": [(1.0, 0.0), (np.nan, 0.1)],
}


@st.composite
def triangles(draw):
    rows, columns = draw(st.integers(32, 50)), draw(st.integers(32, 50))
    diagonal, dtype = draw(st.integers(1 - rows, columns - 2)), draw(st.sampled_from([*VALUES]))
    lower, upper = np.array(draw(st.sampled_from(VALUES[dtype])), dtype)
    matrix = np.where(np.tri(rows, columns, diagonal, bool), lower, upper)
    return matrix.reshape(*[1] * draw(st.integers(0, 2)), rows, columns)


def stored_and_value(array):
    graph = snell.Graph()
    graph.output("y", snell.tensor(array))
    is_stored = bool(graph._function().sources(Op.WEIGHT))
    return is_stored, graph.compile(device="reference")()["y"]


@given(triangles())
def test_a_triangle_becomes_a_formula_with_the_same_bits(array):
    is_stored, value = stored_and_value(array)
    assert not is_stored
    assert (value.shape, value.tobytes()) == (array.shape, array.tobytes())


@given(triangles(), st.integers(1, 30), st.integers(1, 30))
def test_one_other_element_keeps_it_as_data(array, row, column):
    lower, upper = array[..., -1, 0].copy(), array[..., 0, -1].copy()
    is_lower = array[..., row, column].tobytes() == lower.tobytes()
    array[..., row, column] = upper if is_lower else lower
    is_stored, value = stored_and_value(array)
    assert is_stored
    assert value.tobytes() == array.tobytes()


@pytest.mark.parametrize("mask", [np.tri(512, dtype="f"), torch.ones(512, 512).tril()])
def test_a_sum_under_one_is_taken_in_blocks(mask):
    graph = snell.Graph()
    q, k, v = (graph.input(name, (512, 16)) for name in "qkv")
    graph.output("y", (q @ k.mT * mask) @ v)
    assert any(rule.startswith("blocks") for rule in rules_of(graph))


def test_a_captured_one_may_still_change():
    mask, x = np.tri(40, dtype="f"), normal(40, 40)
    hide = snell.jit(lambda x: x * mask + x * (mask * 2), device="reference")
    np.testing.assert_allclose(hide(x), 3 * x * mask, rtol=1e-6)
    mask[0, 5] = 1
    np.testing.assert_allclose(hide(x), 3 * x * mask, rtol=1e-6)
