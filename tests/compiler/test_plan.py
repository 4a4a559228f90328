"""What is fused, what is stored, and how it is laid out."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import cached_attention, calls, executable, heaviest, linear, normal

import snell
from snell import nn
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Named
from snell.compiler.search.oracle import Oracle
from snell.ir.graph import Op


def graph_of(function, *shapes):
    graph = snell.Graph()
    graph.output("y", function(*(graph.input(f"x{n}", shape) for n, shape in enumerate(shapes))))
    return graph


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x.tanh() + 1).exp().T * 2,
        lambda x, w: x.softmax(-1),
        lambda x, w: x * (x * x).mean(-1, keepdim=True).rsqrt(),
        lambda x, w: (x @ w + 1).silu() + x,
    ],
    ids=["element-wise", "softmax", "norm", "epilogue"],
)
def test_one_kernel(function):
    assert len(calls(graph_of(function, (512, 512), (512, 512)))) == 1


def test_a_huge_product_is_scattered_as_it_is_made():
    graph, steps = snell.Graph(), snell.arange(4200)
    given = {"a": normal(4200, 8), "b": normal(8, 4200, seed=1)}
    a, b = (graph.input(name, x.shape) for name, x in given.items())
    graph.output(
        "y", snell.zeros(5).scatter_nd([(steps[:, None] + steps) % 5], a @ b, accumulate=True)
    )
    assert max(x.nbytes.hi for kernel in calls(graph) for x in kernel.writes) < 1 << 20
    rows, columns = (np.float64(x).reshape(-1, 5, 8).sum(0) for x in (given["a"], given["b"].T))
    expected = [sum(rows[n] @ columns[(m - n) % 5] for n in range(5)) for m in range(5)]
    np.testing.assert_allclose(graph.compile()(**given)["y"], expected, atol=1)


def test_a_large_matmul_is_not_recomputed_inside_the_next():
    assert len(calls(graph_of(lambda x, w: (x @ w).relu() @ w, (256, 2048), (2048, 2048)))) == 2


@pytest.mark.parametrize("bucket", range(3))
def test_attention_stores_no_scores_copies_no_cache_and_stops_at_its_mask(bucket):
    graph = cached_attention(context=8192)
    kernels, attention = calls(graph, bucket=bucket), heaviest(graph, bucket=bucket)
    large = [x for x in kernels if any(8192 in buffer.shape for buffer in x.writes)]
    assert [x.can_fail for x in large] == [True, True]  # the scatters, and no copy before them
    assert [axis.extent for axis in masks.limits(attention)] == [8192]


def test_what_a_mask_hides_is_never_read():
    graph = snell.Graph()
    table, pages = graph.input("table", (4,)), graph.input("pages", (64,), snell.i32)
    used = snell.arange(64) < graph.input("length", (), snell.i64)
    graph.output("y", snell.where(used, table[pages], 0).sum())
    program, arrays = (
        graph.compile(),
        {"table": np.arange(4, dtype=np.float32), "pages": [3, 1, 2] + [99] * 61},
    )
    assert program(length=3, **arrays)["y"] == 6
    with pytest.raises(snell.OutOfRangeError, match="index 99"):
        program(length=4, **arrays)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x, seen: snell.where(seen, x, 1).sum(-1),
        lambda x, seen: snell.where(seen, x, 0).amax(-1),
        lambda x, seen: (x * seen).sum(-1),  # an infinity that this hides becomes NaN
        lambda x, seen: snell.where(seen, x, -math.inf).sum(-1),
        lambda x, seen: snell.where(~seen, x, 0).sum(-1),
    ],
)
def test_a_mask_whose_far_side_counts_is_no_limit(reduce):
    seen = snell.arange(64) <= snell.arange(32)[:, None]
    assert not any(map(masks.limits, calls(graph_of(lambda x: reduce(x, seen), (32, 64)))))


@settings(max_examples=40)
@given(
    st.sampled_from(["lt", "le", "gt", "ge"]),
    st.sampled_from([1, -1]),
    st.integers(-30, 30),
    st.booleans(),
    st.booleans(),
)
def test_a_limit_is_exactly_where_its_mask_ends(compare, sign, shift, magnitude, loaded):
    def hidden(lib, rows):
        steps = lib.arange(64) * sign + 5
        return getattr(abs(steps) if magnitude else steps, compare)(rows[:, None] + shift)

    graph, rows = snell.Graph(), np.arange(32)
    seen = hidden(snell, graph.input("rows", (32,), snell.i64) if loaded else snell.arange(32))
    graph.output("y", snell.where(seen, graph.input("x", (32, 64)), 0).sum(-1))
    (kernel,), steps = calls(graph), np.arange(64)
    seen = hidden(torch, torch.from_numpy(rows)).numpy()
    for bounds, skipped in (masks.limits, np.greater_equal), (masks.starts, np.less):
        for limit in bounds(kernel).values():
            each = Kernel(kernel.axes, (terms.fill("limit", kernel.axes, limit),))
            ((_, (ends, _)),) = Oracle(each, dict.fromkeys(each.reads, rows), {}, 0).expected
            assert not (seen & skipped(steps, ends[:, None])).any()
            assert magnitude or (seen | skipped(steps, ends[:, None])).all()
    assert magnitude or seen.all() or not seen.any() or masks.limits(kernel) or masks.starts(kernel)


def stack_of_layers(count):
    graph = snell.Graph()
    x = graph.input("x", (64, 256)).exp()
    for n in range(count):
        up, down = (graph.weight(f"{name}{n}", normal(256, 256)) for name in ("up", "down"))
        x = x + (x @ up).relu() @ down
    graph.output("y", x.sum())
    return executable(graph)


def test_repeated_layers_are_compiled_once_and_share_an_arena():
    few, many = stack_of_layers(4), stack_of_layers(40)
    assert set(many.kernels) == set(few.kernels)
    assert many.plans.keys() == few.plans.keys()
    assert len({x.entries["main"].assemblies[0].arena([])[1] for x in (few, many)}) == 1


def test_a_deep_graph_does_not_recurse():
    def chain(x):
        for _ in range(3000):
            x = (x + 1).T
        return x

    assert (snell.jit(chain)(np.zeros((3, 5), np.float32)) == 3000).all()


@pytest.mark.parametrize(("quant", "bits"), [("f32", 32), ("q8_0", 8.5), ("q4_0", 4.5)])
def test_weights_are_held_once_at_their_own_size_in_panels(quant, bits):
    buffers = executable(linear(quant, inputs=256, outputs=128)).buffers.values()
    assert sum(buffer.nbytes.lo for buffer in buffers) == 256 * 128 * bits / 8
    assert all(len(buffer.layout.digits) > len(buffer.shape) for buffer in buffers)


def test_a_gather_reads_through_the_layout_of_a_tied_weight():
    graph, table = snell.Graph(), normal(100, 64)
    weight = graph.weight("table", table)
    rows = nn.Embedding(weight)(graph.input("ids", (9,), snell.i32))
    graph.output("rows", rows)
    graph.output("logits", nn.Linear(weight)(rows))
    assert len(executable(graph).buffers[Named(Op.WEIGHT, "table")].layout.digits) == 3
    ids = np.arange(9, dtype=np.int32) * 12
    np.testing.assert_array_equal(graph.compile()(ids=ids)["rows"], table[ids])


@pytest.mark.slow
def test_nested_indices_do_not_blow_up():
    def shuffle(x):
        for _ in range(20):
            x = x.reshape(6, 35).T.reshape(10, 21).T + 1
        for _ in range(20):
            x = x.flatten()[x % 210]
        return x

    x = np.random.default_rng(0).permutation(210)
    np.testing.assert_array_equal(snell.jit(shuffle)(x), shuffle(x))


def test_only_the_row_that_is_read_is_computed(device):
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("s", max=500), 64))
    first, second = (graph.weight(name, normal(64, 64, seed=n)) for n, name in enumerate("ab"))
    hidden = (x @ first).relu()
    graph.output("y", ((hidden @ second) * hidden)[-1].softmax(0))
    if device != "reference":
        kernels = calls(graph, None if device == "cpu" else device)
        assert all(axis.extent.is_constant for kernel in kernels for axis in kernel.all_axes)
    given, program = normal(37, 64) / 8, graph.compile(device=device)
    row = np.maximum(given[-1].astype(float) @ normal(64, 64), 0)
    expected = np.exp(row @ normal(64, 64, seed=1) * row)
    np.testing.assert_allclose(program(x=given)["y"], expected / expected.sum(), atol=1e-5)


@pytest.mark.parametrize(("margins", "stride"), [((1, 1, 1, 1), 1), ((0, 1, 0, 1), 2)])
def test_a_sum_is_computed_straight_into_its_padding(margins, stride, device):
    def block(x, expand, filters, functions=snell.Tensor):
        padded = functions.pad(functions.conv2d(x, expand).clamp(0, 6), margins)
        return functions.conv2d(padded, filters, stride=stride, groups=48)

    arrays = normal(1, 8, 30, 34), normal(48, 8, 1, 1, seed=1), normal(48, 1, 3, 3, seed=2)
    kernels = calls(graph_of(block, *(x.shape for x in arrays)))
    assert all(x.reductions or not x.reads for x in kernels)
    assert not any(at.compounds for x in kernels[:-1] for y in x.stores for at in y.index)
    expected = block(*map(torch.from_numpy, arrays), torch.nn.functional)
    np.testing.assert_allclose(snell.jit(block, device=device)(*arrays), expected, atol=1e-4)


def test_so_is_one_whose_length_is_a_dim():
    graph, weight = snell.Graph(), normal(64, 16, 1)
    x = graph.input("x", (1, 16, graph.dim("n", min=1, max=4000)))
    graph.output("y", x.conv1d(graph.weight("w", weight)).relu().pad((2, 3), value=-1.5))
    assert all(x.reductions or not x.reads for x in calls(graph))
    program = graph.compile()
    for x in (normal(1, 16, n) for n in (1, 37, 3000)):
        inside = np.maximum(weight[..., 0] @ x, 0)
        expected = np.pad(inside, ((0, 0), (0, 0), (2, 3)), constant_values=-1.5)
        np.testing.assert_allclose(program(x=x)["y"], expected, atol=1e-5)


def test_attention_leaves_the_bias_of_its_values_to_their_product():
    def attend(x, w, bias):
        q, k, v = ((x @ w[n] + bias[n]).unflatten(1, (12, 32)).transpose(0, 1) for n in range(3))
        return (q @ k.mT).softmax(-1) @ v

    *products, attention = calls(graph_of(attend, (128, 384), (3, 384, 384), (3, 384)))
    assert len(products) == len(attention.reads) == 3


@pytest.mark.parametrize(("dtype", "is_folded"), [(np.int32, True), (np.uint8, False)])
def test_a_small_gather_of_weights_is_folded_unless_it_dequantises(dtype, is_folded):
    graph, table = snell.Graph(), normal(16, 12)
    places = np.random.default_rng(0).integers(0, 16, 2401).astype(dtype)
    gathered = graph.weight("table", table)[graph.weight("places", places).to(snell.i32)]
    graph.output("y", graph.input("x", (2401, 12)) + gathered)
    (kernel,) = calls(graph)
    assert kernel.can_fail != is_folded
    x = normal(2401, 12, seed=1)
    np.testing.assert_array_equal(graph.compile()(x=x)["y"], x + table[places])
