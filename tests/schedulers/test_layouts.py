"""Layouts that pass from kernel to kernel, and the loops that follow them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.compiling import builder, calls, heaviest, normal, problems

import snell
from snell.compiler.algebra import algorithms
from snell.compiler.kernel.terms import Load, Store
from snell.compiler.search.candidates import propose
from snell.schedulers.cpu.access import is_dense
from snell.schedulers.stages import ROOT, Kind


def network(library, weight, x, width, size, stride, groups, ending):
    """Two residual blocks, which are regions of their own, and one of several endings."""

    def conv(x, number, kernel, **options):
        w = normal(width, x.shape[1] // options.get("groups", 1), kernel, kernel, seed=number)
        w = weight(f"w{number}", w / np.float32(math.sqrt(w[0].size)))
        return library.conv2d(x, w, padding=kernel // 2, **options)

    x = conv(x, 0, size, stride=stride).relu()
    for n in (1, 3):
        x = (x + conv(conv(x, n, size, groups=groups).relu(), n + 1, 1)).relu()
    return {
        "image": lambda: x,
        "flat": lambda: x.flatten(1).softmax(-1),
        "tokens": lambda: x.flatten(2).transpose(1, 2).softmax(-1),
        "pooled": lambda: x.mean((2, 3)),
    }[ending]()


def graph_of(shape, *options):
    graph = snell.Graph()
    sizes = [graph.dim("batch", min=2, max=16) if n is None else n for n in shape]
    graph.output("y", network(snell.Tensor, graph.weight, graph.input("x", sizes), *options))
    return graph


@settings(max_examples=6)
@given(
    st.tuples(st.sampled_from([1, 2, None]), st.just(3), st.integers(5, 20), st.integers(5, 20)),
    st.sampled_from([20, 32, 72]),
    st.sampled_from([1, 3]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2, 0]),
    st.sampled_from(["image", "flat", "tokens", "pooled"]),
)
def test_convolutions_agree_with_pytorch(shape, width, size, stride, groups, ending):
    x, options = normal(*(n or 3 for n in shape)), (width, size, stride, groups or width, ending)
    expected = network(torch, lambda _, w: torch.from_numpy(w), torch.from_numpy(x), *options)
    got = graph_of(shape, *options).compile()(x=x)["y"]
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("groups", [1, 2])
def test_channels_stay_last_and_every_vector_is_one_load(groups, monkeypatch):
    monkeypatch.delitem(algorithms.RULES, "bilinear")
    own = builder()
    kernels = calls(graph_of((1, 3, 28, 28), 128, 3, 1, groups, "pooled"))
    assert max(buffer.nbytes.hi for x in kernels for buffer in x.writes) == 30 * 30 * 128 * 4
    for kernel in kernels[1:]:  # the first reads the caller's image
        for stage in (x for x in own.schedule(kernel).stages if x.vector):
            lanes = ((stage.vector.axis, stage.vector.lanes),)
            accesses = (x for x in (*stage.loads, *stage.values) if isinstance(x, Load | Store))
            stored = (x for x in accesses if x.buffer in kernel.buffers and lanes[0][0] in x.free)
            assert all(is_dense(x, x.buffer.layout, lanes) for x in stored), kernel


def test_a_tiles_rows_run_on_from_one_line_of_an_image_to_the_next():
    kernel = heaviest(graph_of((1, 3, 7, 7), 128, 3, 1, 1, "pooled"))
    assert [axis.extent for axis in kernel.all_axes] == [49, 128, 3, 3, 128]


RESHAPED_COPIES = {
    "repeat": lambda x: x.repeat(1, 2, 3),
    "crop": lambda x: x[:, 1:, 2:].flatten(1),
    "flip": lambda x: x.flip(1).flatten().exp(),
    "patches": lambda x: x.unfold(1, 2, 2).permute(1, 0, 3, 2).flatten(1),
    "margins": lambda x: torch.nn.functional.pad(x, (1, 2, 1, 0)).flatten(1),
}


def copy_graph(name, shape):
    graph = snell.Graph()
    sizes = [graph.dim("width", min=3, max=99) if n is None else n for n in shape]
    graph.output("y", RESHAPED_COPIES[name](graph.input("x", sizes)))
    return graph


@settings(max_examples=15)
@given(st.sampled_from([*RESHAPED_COPIES]), st.integers(2, 5), st.integers(3, 40), st.booleans())
def test_reshaped_copies_agree_with_pytorch(name, height, width, is_dynamic):
    x = normal(3, height, width)
    got = copy_graph(name, (3, height, None if is_dynamic else width)).compile()(x=x)["y"]
    np.testing.assert_allclose(got, RESHAPED_COPIES[name](torch.from_numpy(x)), rtol=1e-6)


@pytest.mark.parametrize("name", ["repeat", "crop", "flip", "patches"])
def test_a_reshaped_copy_loads_whole_vectors(name):
    root = builder().schedule(heaviest(copy_graph(name, (8, 20, 33))))[ROOT]
    lanes = ((root.vector.axis, root.vector.lanes),)
    assert all(is_dense(x, x.buffer.layout, lanes) for x in root.loads)


@pytest.mark.parametrize("width", [2, 64], ids=["too short", "whole already"])
def test_other_runs_stay_in_one_loop(width):
    graph = snell.Graph()
    graph.output("y", graph.input("x", (8, 32, width)).flip(1).flatten(1).erf())
    assert [axis.extent for axis in heaviest(graph).axes] == [8, 32 * width]


@pytest.mark.parametrize(("channels", "filters", "size"), [(70, 90, 1), (35, 70, 3)])
def test_an_input_that_lies_across_the_lanes_is_copied_in_whole_vectors(channels, filters, size):
    graph = snell.Graph()
    x, w = graph.input("x", (1, channels, 7, 7)), graph.input("w", (filters, channels, size, size))
    graph.output("y", x.conv2d(w, stride=2, padding=size // 2).permute(0, 2, 3, 1))
    schedule = builder().schedule(heaviest(graph))
    (copy,) = (x for x in schedule.stages if x.tiles and not x.reduced and len(x.axes) > 1)
    assert copy.vector.axis == schedule.readers[copy.name][0].vector.axis

    x, w = normal(1, channels, 7, 7), normal(filters, channels, size, size)
    expected = torch.conv2d(torch.from_numpy(x), torch.from_numpy(w), None, 2, size // 2)
    got = graph.compile()(x=x, w=w)["y"]
    np.testing.assert_allclose(got, expected.permute(0, 2, 3, 1), atol=1e-4)


def matmul(m, k, n):
    graph = snell.Graph()
    graph.output("y", (graph.input("a", (m, k)) @ graph.input("b", (k, n))).relu())
    return graph


@pytest.mark.parametrize("rows", [1, 13])
def test_a_few_rows_take_a_large_operand_a_cache_block_at_a_time(rows):
    kernel, scheduler = heaviest(matmul(rows, 1031, 1100)), builder().scheduler
    first = propose(kernel, scheduler)
    (name,) = (x for x in first.space if x.startswith("cache block"))
    assert first.choices[name] != "0"
    schedules = [
        propose(kernel, scheduler, {name: x}).schedule for x in first.space[name].ranked[:4]
    ]
    assert problems(schedules) == [None] * 4


def test_so_does_a_long_sum_down_the_rows_of_both_operands():
    graph, scheduler = snell.Graph(), builder().scheduler
    a, b = graph.input("a", (96, 128, 96)), graph.input("b", (96, 128, 64))
    graph.output("y", (a[..., None] * b[:, :, None]).sum((0, 1)))
    first = propose(heaviest(graph), scheduler)
    assert [x for name, x in first.choices.items() if name.startswith("cache block")] == ["1"]
    assert problems([first.schedule]) == [None]


def test_there_are_tasks_for_64_cores(monkeypatch):
    monkeypatch.setenv("SNELL_THREADS", "64")
    graph, own = snell.Graph(), builder()
    x = graph.input("x", (1024, 384))
    q, k, v = (
        (x @ graph.weight(n, normal(384, 384))).view(-1, 6, 64).transpose(0, 1) for n in "qkv"
    )
    graph.output("y", (q @ k.mT).softmax(-1) @ v)
    for kernel in calls(graph):
        sizes, loops = own.scheduler.workload(kernel).sizes, own.schedule(kernel)[ROOT].loops
        steps = (math.ceil(sizes[x.axis] / x.step) for x in loops if x.kind is Kind.PARALLEL)
        assert math.prod(steps) >= 64, kernel
