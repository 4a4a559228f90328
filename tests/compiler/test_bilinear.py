"""A sum over a sliding window takes fewer products, by an identity that is made for its size."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.algorithms import graph_of, rules_of, taking
from support.compiling import calls, executable, normal
from torch.nn import functional

import snell
from snell.compiler.algebra import algorithms, toom_cook
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.work import operations

F43 = "F(4,3) F(4,3)"


def test_each_identity_gives_the_sliding_sums():
    for tile, window in itertools.product(range(2, 8), repeat=2):
        if tile + window - 1 <= toom_cook.MOST_PRODUCTS:
            x, w = normal(tile + window - 1, dtype=float), normal(window, seed=1, dtype=float)
            results, weights, data = toom_cook.identity(tile, window)
            found = results @ ((weights @ w) * (data @ x))
            np.testing.assert_allclose(found, np.correlate(x, w), atol=1e-12)


def layer(shape, window, **options):
    graph = snell.Graph()
    x = graph.input("x", shape)
    w = graph.weight("w", np.zeros((shape[1], shape[1] // options.get("groups", 1), *window), "f"))
    graph.output("y", getattr(x, f"conv{len(window)}d")(w, **options))
    return graph


def work(graph):
    """Without the direct sums, which only a tile that isn't finite takes."""

    def fast_side(term):
        return terms.Const(term.dtype, 0) if masks.is_hint(term) else term

    stores = (x for kernel in calls(graph) for x in kernel.transformed(fast_side).stores)
    return sum(map(operations, stores))


FIRES = {
    "3 by 3": lambda: layer((4, 128, 28, 28), (3, 3), padding=1),
    "5 by 5": lambda: layer((4, 128, 28, 28), (5, 5), padding=2),
    "one dim": lambda: layer((4, 256, 1000), (5,)),
    "three dims": lambda: layer((1, 128, 16, 16, 16), (3, 3, 3), padding=1),
    "dilated": lambda: layer((4, 128, 32, 32), (3, 3), padding=2, dilation=2),
}


@pytest.mark.parametrize("name", FIRES)
def test_it_saves_work_with_no_search_and_not_without_the_rule(name, monkeypatch):
    found = work(FIRES[name]())
    monkeypatch.delitem(algorithms.RULES, "bilinear")
    assert found < 0.6 * work(FIRES[name]())


NEAR_MISSES = {
    "strided": lambda: layer((4, 128, 28, 28), (3, 3), stride=2),
    "too long": lambda: layer((4, 128, 1000), (9,)),
    "depthwise": lambda: layer((4, 128, 28, 28), (3, 3), groups=128),
    "weights that move": lambda: graph_of(
        lambda x, w: (x.unfold(-1, 3, 1)[:, None] * w).sum((2, 4)), (8, 64, 66), (64, 64, 64, 3)
    ),
    "integers": lambda: graph_of(
        lambda x, w: x.conv2d(w), (4, 128, 28, 28), (128, 128, 3, 3), dtype=snell.i32
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert not any("bilinear" in rule for rule in rules_of(NEAR_MISSES[name]()))


def test_weights_are_transformed_once_at_load_time():
    program = executable(FIRES["3 by 3"]())
    (assembly,) = program.entries["main"].assemblies
    assert not any(call.kernel.is_setup for call in assembly.calls)
    sizes = [call.kernel.writes[0].nbytes.hi for call in program.setup.assemblies[0].calls]
    assert max(sizes) == 6 * 6 * 128 * 128 * 4


W = normal(12, 16, 3, 3, seed=7)


@functools.cache
def compiled(device="cpu"):
    graph = snell.Graph()
    x = graph.input("x", (2, 16, graph.dim("height", min=17, max=40), 10))
    graph.output("y", x.conv2d(graph.weight("w", W), padding=1))
    with taking(F43):
        return graph.compile(device=device)


def exact(x, w, **options):
    return functional.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), **options).numpy()


@settings(max_examples=60)
@given(
    height=st.integers(17, 40),
    seed=st.integers(0, 1000),
    scale=st.sampled_from([1e-9, 1, 1e9]),
    offset=st.sampled_from([0, 3]),
    specials=st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=3),
)
def test_values_are_kept_over_the_whole_range(height, seed, scale, offset, specials):
    x = (normal(2, 16, height, 10, seed=seed) + offset) * np.float32(scale)
    x.flat[np.random.default_rng(seed).integers(x.size, size=len(specials))] = specials
    expected = exact(x, W, padding=1)
    magnitude = abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(compiled()(x=x)["y"], expected, rtol=0, atol=1e-5 * magnitude)


@pytest.mark.slow
def test_a_weight_that_is_not_finite_reaches_only_its_own_results():
    x, w = normal(1, 16, 8, 8), W.copy()
    w[3, 5, 1, 1] = math.inf
    with taking(F43):
        program = graph_of(lambda x, w: x.conv2d(w), x.shape, w.shape).compile()
    np.testing.assert_allclose(program(x0=x, x1=w)["y"], exact(x, w), atol=3e-4)


def test_what_overflows_only_in_the_transforms_stays_finite():
    x = np.zeros((2, 16, 17, 10), np.float32)
    x[0, 0, 6, 6] = 1e38
    expected = exact(x, W, padding=1)
    assert abs(expected).max() < 3e38
    np.testing.assert_allclose(compiled()(x=x)["y"], expected, rtol=0, atol=1e33)


def test_a_saved_program_transforms_its_weights_again(tmp_path):
    x = normal(2, 16, 20, 10)
    compiled().save(tmp_path / "layer.snell")
    with taking(F43):
        loaded = snell.load(tmp_path / "layer.snell")
    np.testing.assert_array_equal(loaded(x=x)["y"], compiled()(x=x)["y"])


@pytest.mark.slow
def test_every_device_agrees_with_pytorch(device):
    x = normal(2, 16, 18, 10)
    x[1, 3, 4, 5] = math.inf
    found = compiled("cpu" if device == "reference" else device)(x=x)["y"]
    np.testing.assert_allclose(found, exact(x, W, padding=1), atol=3e-4)


# The identity to take, the operator, its arguments' shapes, and its options.
SPELLINGS = {
    "one dim": ("F(4,5)", "conv1d", (3, 6, 23), (5, 6, 5), {"padding": 1}),
    "three dims": ("F(2,3) F(2,3) F(2,2)", "conv3d", (1, 4, 7, 6, 9), (5, 4, 3, 3, 2), {}),
    "dilated": ("F(3,3) F(3,2)", "conv2d", (2, 4, 19, 14), (5, 4, 3, 2), {"dilation": (3, 2)}),
    "one stride": ("F(4,3)", "conv2d", (2, 4, 13, 14), (5, 4, 3, 3), {"stride": (2, 1)}),
    "grouped": (F43, "conv2d", (2, 6, 9, 9), (4, 3, 3, 3), {"groups": 2, "padding": 2}),
    "depthwise": ("F(2,3) F(2,3)", "conv2d", (2, 6, 9, 9), (6, 1, 3, 3), {"groups": 6}),
    "transposed": (F43, "conv_transpose2d", (2, 6, 9, 9), (6, 5, 3, 3), {}),
    "one tile": (F43, "conv2d", (1, 6, 5, 4), (5, 6, 3, 3), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_other_windows_agree_with_pytorch(name):
    identity, operator, *shapes, options = SPELLINGS[name]
    x, w = (normal(*shape, seed=n) for n, shape in enumerate(shapes))
    with taking(identity):
        program = graph_of(lambda x, w: getattr(x, operator)(w, **options), *shapes).compile()
    for value in 1, math.nan, math.inf:
        x.flat[x.size // 2] = value
        wide = (torch.tensor(array).double() for array in (x, w))
        expected = getattr(functional, operator)(*wide, **options)
        np.testing.assert_allclose(program(x0=x, x1=w)["y"], expected, atol=2e-4)


@pytest.mark.slow
def test_a_window_of_weights_alone_is_folded():
    graph, x = snell.Graph(), normal(1, 16, 12, 12)
    folded = graph.weight("x", x).conv2d(graph.weight("w", W))
    graph.output("y", folded + graph.input("b", ()))
    with taking(F43):
        found = graph.compile()(b=np.float32(0))["y"]
    np.testing.assert_allclose(found, exact(x, W), atol=3e-4)
