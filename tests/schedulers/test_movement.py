"""Kernels that mostly move elements: transposes, margins, joins, scans and scatters."""

import numpy as np
import pytest
import torch
from support.compiling import builder, calls, normal, problems

import snell
from snell.compiler.decisions import Decisions
from snell.errors import OutOfRangeError
from snell.schedulers.cpu import rewrites
from snell.schedulers.schedule import Step


def graph_of(function, *arrays):
    graph = snell.Graph()
    dtypes = snell.jit(lambda *xs: [x.dtype for x in xs])(*arrays)
    pairs = enumerate(zip(arrays, dtypes, strict=True))
    graph.output("y", function(*(graph.input(f"x{n}", x.shape, dtype) for n, (x, dtype) in pairs)))
    return graph


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_a_transpose_is_shuffled_in_registers(dtype):
    x = (normal(2, 37, 53) * 50).astype(int).astype(dtype)
    (kernel,), own = calls(graph_of(lambda x: x.mT, x)), builder()
    assert "shufflevector" in own.source(own.scheduler.schedule(kernel, Decisions()))
    np.testing.assert_array_equal(snell.jit(lambda x: x.mT)(x), x.transpose(0, 2, 1))


@pytest.mark.parametrize(("dtype", "margins"), [("f4", (1, 1)), ("u1", (19, 3)), ("?", (0, 21))])
def test_so_is_one_with_margins(dtype, margins):
    x = (normal(2, 37, 53) * 3).astype(int).astype(dtype)

    def turn(x):
        return x.pad(margins).mT

    (kernel,), own = calls(graph_of(turn, x)), builder()
    assert "shufflevector" in own.source(own.scheduler.schedule(kernel, Decisions()))
    expected = np.pad(x, ((0, 0), (0, 0), margins)).transpose(0, 2, 1)
    np.testing.assert_array_equal(snell.jit(turn)(x), expected)


def test_mirrored_margins_need_no_turned_copy():
    x = normal(1, 19, 30, 40)
    assert len(calls(graph_of(lambda x: x.pad((2, 2, 2, 2), "reflect"), x))) == 1


@pytest.mark.parametrize("mask_shape", [(3, 5, 70), (5, 1), (70,), ()])
def test_a_mask_takes_its_source_in_flat_order(mask_shape):
    x, source = torch.from_numpy(normal(3, 5, 70)), torch.from_numpy(normal(30, 35, seed=1))
    mask = torch.from_numpy(np.array(normal(*mask_shape, seed=2) > -0.2))
    found = snell.jit(lambda *xs: snell.masked_scatter(*xs), device="reference")(x, mask, source)
    assert found.equal(x.masked_scatter(mask, source))


def test_clamped_divided_and_falling_indices():
    x = normal(3, 45)
    move = snell.jit(lambda x: (x.pad((19, 21)), x.repeat_interleave(11, 1), x.flip(1)))
    padded, repeated, flipped = move(x)
    np.testing.assert_array_equal(flipped, x[:, ::-1])
    np.testing.assert_array_equal(padded, np.pad(x, ((0, 0), (19, 21))))
    np.testing.assert_array_equal(repeated, x.repeat(11, 1))


def test_a_computed_index_is_checked_in_real_lanes_alone():
    x, at = normal(20), np.arange(1, 20, dtype=np.int32)
    gather = snell.jit(lambda x, at: x.gather(0, at - 1))
    np.testing.assert_array_equal(gather(x, at), x[:19])
    with pytest.raises(OutOfRangeError, match="index 20 is out of range"):
        gather(x, at + 2)


@pytest.mark.slow
def test_a_long_join_reads_each_part_once(device):
    parts = [normal(3, (1, 9, 9)[n % 3], seed=n) for n in range(11)]

    def join(*xs):
        return snell.cat([x * 2 for x in xs], 1).sum(0)

    kernels = calls(graph_of(join, *parts))
    assert sorted(len(kernel.stores) for kernel in kernels) == [1, 4, 7]
    np.testing.assert_allclose(
        snell.jit(join, device=device)(*parts), 2 * np.hstack(parts).sum(0), atol=1e-5
    )


@pytest.mark.slow
def test_a_long_join_of_symbolic_parts(device):
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("n", min=0, max=40), 2))
    graph.output("y", snell.cat([x + n if n % 3 else snell.ones(1, 2) for n in range(9)]))
    program = graph.compile(device=device)
    for x in (normal(size, 2) for size in (0, 1, 33)):
        expected = np.vstack([x + n if n % 3 else np.ones((1, 2)) for n in range(9)])
        np.testing.assert_array_equal(program(x=x)["y"], expected)


def test_a_large_join_of_few_parts_is_copied_by_parts():
    a, b = normal(700, 300), normal(700, 77, seed=1)

    def join(a, b):
        return snell.cat([a, b], 1) * 2

    assert [len(kernel.reads) for kernel in calls(graph_of(join, a, b))] == [1, 1]
    np.testing.assert_array_equal(snell.jit(join)(a, b), np.hstack([a, b]) * 2)


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_a_scan_is_wide_only_in_its_carry(name, device):
    x = np.float32([[1e30, 1e30, 1e-30, -1e30, -1e30, 1e-30, 3]] * 9) * np.float32(normal(9, 1))
    (kernel,) = calls(graph_of(lambda x: getattr(x, name)(1), x))
    assert [(y.dtype, len(y.shape)) for y in kernel.writes] == [(snell.f32, 2), (snell.f64, 1)]
    found = snell.jit(lambda x: getattr(x, name)(1), device=device)(x)
    np.testing.assert_allclose(found, getattr(torch.from_numpy(x), name)(1), rtol=1e-6)


@pytest.mark.parametrize("size", [0, 5, 70_001])
def test_long_scans_are_cut_into_chunks(size):
    graph, data = snell.Graph(), 1 + normal(2, size) / 99
    data[1, 40_000:40_001] = np.nan
    x, theirs = graph.input("x", (2, graph.dim("n", min=0, max=10**8))), torch.from_numpy(data)
    functions = {
        "sum": lambda x: x.cumsum(1),
        "product": lambda x: x.cumprod(1),
        "least": lambda x: x.cummin(1).values,
        "place": lambda x: x.cummax(1).indices,
    }
    for name, function in functions.items():
        graph.output(name, function(x))
    for name, found in graph.compile(device="reference")(x=data).items():
        np.testing.assert_allclose(found, functions[name](theirs), rtol=1e-6)


@pytest.mark.parametrize("reduce", ["sum", "mean", "amin"])
def test_many_writes_to_few_elements_are_shared_out(reduce):
    base, values = normal(12), normal(20_003, seed=1)
    at = np.random.default_rng(0).integers(0, 11, len(values))

    def merge(base, at, values):
        return base.scatter_reduce(0, at, values, reduce, include_self=False)

    kernels = calls(graph_of(merge, base, at, values))
    assert max(axis.extent.hi for kernel in kernels for axis in kernel.ordered) < 2048
    expected = merge(*map(torch.from_numpy, (base.astype("f8"), at, values.astype("f8"))))
    found = snell.jit(merge, device="reference")(base, at, values)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_a_gather_from_many_planes_reads_a_turned_copy():
    x, at = normal(19, 30, 40), np.random.default_rng(0).integers(0, 30, (2, 1500))

    def sample(x, at):
        return x[:, at[0], at[1]]

    assert [len(kernel.reads) for kernel in calls(graph_of(sample, x, at))] == [1, 2, 1]
    np.testing.assert_array_equal(snell.jit(sample)(x, at), sample(x, at))


def test_the_rows_that_a_list_names_are_prefetched():
    rows, at = normal(9000, 32), np.random.default_rng(0).integers(0, 9000, (50, 7))

    def bags(rows, at):
        return rows.index_select(0, at.flatten()).unflatten(0, at.shape).sum(1)

    (kernel,), own = calls(graph_of(bags, rows, at)), builder()
    assert "later" in own.source(own.schedule(kernel))
    np.testing.assert_allclose(snell.jit(bags)(rows, at), rows[at].sum(1), atol=1e-5)


@pytest.mark.parametrize(("rows", "columns"), [(96, 64), (101, 83)])
def test_the_results_of_a_product_are_transposed_in_registers(rows, columns):
    graph, x, w = snell.Graph(), normal(rows, 40), normal(40, columns, seed=1)
    graph.output("y", (graph.input("x", x.shape) @ graph.weight("w", w)).T + 1)
    (kernel,), own = calls(graph), builder()
    assert "shufflevector" in own.source(own.scheduler.schedule(kernel, Decisions()))
    np.testing.assert_allclose(graph.compile()(x=x)["y"], (x @ w).T + 1, atol=1e-4)


def test_the_tests_of_a_nested_join_are_made_a_vector_at_a_time():
    def join(*xs):
        return snell.cat(xs, 1).softmax(1)

    parts = [normal(5, 48, seed=n) for n in range(4)]
    (kernel,), own = calls(graph_of(join, *parts)), builder()
    assert "__builtin_elementwise_min" in own.source(own.scheduler.schedule(kernel, Decisions()))
    expected = torch.from_numpy(np.hstack(parts)).softmax(1)
    np.testing.assert_allclose(snell.jit(join)(*parts), expected, rtol=1e-5)


def test_many_minor_stages_take_vectors_together():
    def sample(x, grid):
        return torch.nn.functional.grid_sample(x, grid, align_corners=False)

    x, grid = normal(1, 32, 40, 40), np.tanh(normal(1, 40, 40, 2, seed=1))
    kernel = max(calls(graph_of(sample, x, grid)), key=lambda x: len(x.terms))
    stages = builder().scheduler.schedule(kernel, Decisions()).stages
    assert sum(x.vector is not None for x in stages) > len(stages) / 2
    theirs = sample(*map(torch.from_numpy, (x, grid)))
    np.testing.assert_allclose(snell.jit(sample)(x, grid), theirs, atol=1e-4)


@pytest.mark.parametrize("dtype", ["f4", "i8", "u1"])
def test_streamed_results_are_right_whether_or_not_they_are_aligned(dtype):
    x = np.zeros((9, 101), dtype)
    (kernel,), own = calls(graph_of(lambda x: x + x[0], x)), builder()
    schedule = own.scheduler.schedule(kernel, Decisions()).after(Step(rewrites.stream, "out", ()))
    assert "STREAM(" in own.source(schedule)
    assert problems([schedule]) == [None]


@pytest.mark.parametrize(("rows", "is_open"), [(128, False), (4096, True)])
def test_results_that_the_next_kernel_could_find_in_a_cache_are_never_streamed(rows, is_open):
    (kernel,) = calls(graph_of(lambda x: x * 2, np.zeros((rows, 1024), np.float32)))
    builder().scheduler.schedule(kernel, decisions := Decisions())
    assert ("streaming stores" in decisions.space) == is_open
