"""Sorts and selections against PyTorch's stable sort, at sizes that reach each algorithm."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import calls, normal
from support.devices import CUDA, WEBGPU, on_webgpu

import snell
from snell import autograd
from snell.compiler.estimates import typical_size
from snell.schedulers.cpu import repack

DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u4", "u8", "?"]
GPUS = [pytest.param(CUDA, marks=pytest.mark.cuda), *map(on_webgpu, WEBGPU)]


def awkward(shape, dtype, distinct, seed=0):
    """So many values over the dtype's whole range, besides its extremes."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    pool = np.frombuffer(rng.bytes(distinct * dtype.itemsize), dtype)
    if dtype.kind == "f":
        ends = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 1 + np.finfo(dtype).eps]
    else:
        ends = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    return rng.choice(np.concatenate([pool, np.array(ends[: rng.integers(9)], dtype)]), shape)


def stable_order(x, dim, descending=False):
    if x.dtype.kind == "u":  # PyTorch doesn't sort the wider ones
        x = (x.astype(np.uint64) + np.uint64(1 << 63)).view(np.int64)
    return torch.from_numpy(x).sort(dim=dim, descending=descending, stable=True).indices.numpy()


def run(function, x, dim, most=None, device="reference"):
    """With `most`, the size along `dim` is symbolic."""
    graph, shape = snell.Graph(), list(x.shape)
    shape[dim] = graph.dim("n", min=0, max=most) if most else shape[dim]
    values, indices = function(graph.input("x", shape, snell.jit(lambda x: x.dtype)(x)))
    graph.output("values", values)
    graph.output("indices", indices)
    return graph.compile(device=device)(x=x)


def assert_picks(found, x, dim, expected):
    np.testing.assert_array_equal(found["indices"], expected)
    assert found["values"].tobytes() == np.take_along_axis(x, expected, dim).tobytes()


@st.composite
def tensors(draw):
    size, dim = draw(st.integers(1, 40) | st.integers(100, 3000)), draw(st.integers(0, 1))
    dtype, distinct = draw(st.sampled_from(DTYPES)), draw(st.sampled_from([1, 5, 5000]))
    x = awkward((2, size) if dim else (size, 2), dtype, distinct, draw(st.integers(0, 99)))
    return x, dim, draw(st.sampled_from([None, None, size + 3, 100_000]))


@settings(max_examples=50)
@given(tensors(), st.sampled_from([1, 2, 7, 60, 900]), st.booleans())
def test_topk_is_the_start_of_a_stable_sort(given, k, largest):
    x, dim, most = given
    k = min(k, x.shape[dim])
    found = run(lambda x: x.topk(k, dim, largest), x, dim, most)
    assert_picks(found, x, dim, stable_order(x, dim, largest).take(range(k), dim))


@settings(max_examples=30)
@given(tensors(), st.floats(0, 1))
def test_kthvalue_is_a_step_of_a_stable_sort(given, share):
    x, dim, most = given
    rank = round(share * (x.shape[dim] - 1))
    found = run(lambda x: x.kthvalue(rank + 1, dim, True), x, dim, most)
    assert_picks(found, x, dim, stable_order(x, dim).take([rank], dim))


@settings(max_examples=15)
@given(tensors(), st.booleans())
def test_sorts_of_any_dtype(given, descending):
    x, dim, most = given
    found = run(lambda x: x.sort(dim, descending), x, dim, most and most << 20)
    assert_picks(found, x, dim, stable_order(x, dim, descending))


@pytest.mark.parametrize("name", ["median", "nanmedian"])
def test_a_long_median_follows_pytorch_on_nan(name):
    x = normal(3, 600)
    x[1, 50:90], x[2] = np.nan, np.nan
    expected = getattr(torch.from_numpy(x), name)(1).values
    np.testing.assert_array_equal(run(lambda x: getattr(x, name)(1), x, 1)["values"], expected)


@pytest.mark.parametrize("function", [lambda x: x.topk(9), lambda x: x.kthvalue(9)])
def test_a_dim_that_is_too_short_is_named(function):
    with pytest.raises(snell.SnellError, match=r"out of range|k is from 1"):
        run(function, normal(2, 8), 1, most=5000)


def test_an_empty_dim_is_sorted():
    assert run(lambda x: x.sort(), normal(2, 0), 1, most=5000)["indices"].shape == (2, 0)


def test_gradients_reach_the_chosen_elements():
    def loss(x):
        return (x.topk(3)[0] ** 2).sum() + x.topk(90, -1, False)[0].sum() + x.median(1)[0].sum()

    x = torch.tensor(normal(2, 701), requires_grad=True)
    loss(x).backward()
    found = snell.jit(lambda x: autograd.grad(loss(x), x), device="reference")(x.detach().numpy())
    np.testing.assert_allclose(found, x.grad, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize(("dtype", "size", "k"), [("f4", 5003, 20), ("i8", 1100, 400)])
def test_compiled_selections_and_sorts(device, dtype, size, k):
    x = awkward((3, size), dtype, 300, seed=1)
    found = run(lambda x: x.topk(k), x, 1, device=device)
    assert_picks(found, x, 1, stable_order(x, 1, True)[:, :k])


@pytest.mark.slow
def test_compiled_kernels_take_any_size():
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("n", min=17, max=200_000),))
    graph.output("order", x.argsort())
    graph.output("best", x.topk(5).indices)
    program = graph.compile()
    for size in (17, 513, 150_001):
        found = program(x=(x := awkward(size, "f4", 5000)))
        np.testing.assert_array_equal(found["order"], stable_order(x, 0))
        np.testing.assert_array_equal(found["best"], stable_order(x, 0, True)[:5])


def work(kernels):
    terms = (term for kernel in kernels for term in kernel.terms)
    return sum(np.prod([typical_size(axis.extent) for axis in term.free]) for term in terms)


@pytest.mark.slow
def test_the_scores_of_nearest_neighbours_are_never_stored():
    graph, q, keys = snell.Graph(), normal(64, 32), normal(30_001, 32, seed=1)
    graph.output("y", (graph.input("q", q.shape) @ graph.input("keys", keys.shape).T).topk(4)[1])
    largest = max(buffer.nbytes.hi for kernel in calls(graph) for buffer in kernel.writes)
    assert largest < len(q) * len(keys)
    expected = np.argsort(-q.astype("f8") @ keys.T)[:, :4]
    np.testing.assert_array_equal(graph.compile()(q=q, keys=keys)["y"], expected)


def earlier(compare, keys=lambda x: x & 63):
    """The graph that counts, for each step, the steps that pass a test and have its key."""
    graph, steps = snell.Graph(), snell.arange(200)
    x = keys(graph.input("x", (3, 200), snell.i32))
    alike = x[:, :, None] == x[:, None]
    graph.output("y", (alike & compare(steps, steps[:, None])).sum(-1))
    return graph


def test_earlier_equal_keys_are_tallied(monkeypatch):
    graph = earlier(lambda j, i: j < i)
    program, fast = graph.compile(), work(calls(graph))

    @settings(max_examples=20)
    @given(st.sampled_from([1, 9, 999]), st.integers(0, 99))
    def agrees(distinct, seed):
        x = awkward((3, 200), "i4", distinct, seed)
        expected = np.tril((x & 63)[:, :, None] == (x & 63)[:, None], -1).sum(-1)
        np.testing.assert_array_equal(program(x=x)["y"], expected)

    agrees()
    monkeypatch.setattr(repack, "tallied", lambda _: None)
    assert work(calls(graph)) > 20 * fast


@pytest.mark.parametrize(
    "graph",
    [
        lambda: earlier(lambda j, i: j <= i),
        lambda: earlier(lambda j, i: i < j),
        lambda: earlier(lambda j, i: (j < i) & (j > 3)),
        lambda: earlier(lambda j, i: j < i, keys=lambda x: (x & 63) - 1),
    ],
)
def test_other_counts_are_not_tallied(graph):
    assert not any("tally" in kernel.rules for kernel in calls(graph()))


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_a_few_of_a_short_row_are_found_in_rounds(dtype):
    x = awkward((9, 70), dtype, 5, seed=3)
    graph = snell.Graph()
    graph.output("y", graph.input("x", x.shape).topk(4).indices)
    assert not any(store.races for kernel in calls(graph) for store in kernel.stores)
    found = run(lambda x: x.topk(4), x, 1, device="cpu")
    assert_picks(found, x, 1, stable_order(x, 1, True)[:, :4])
