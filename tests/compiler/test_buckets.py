import numpy as np
import pytest
import torch
from support.compiling import normal

import snell
from snell.compiler.buckets import buckets


def ranges(graph):
    return [[(dim.lo, dim.hi) for dim in bucket] for bucket in buckets(graph._function())]


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([1], [(17, 9000), (2, 16), (1, 1)]),
        ([3], [(17, 9000), (2, 16)]),
        ([10, 40], [(1409, 9000), (88, 1408)]),
        ([1000], [(1000, 9000)]),
    ],
)
def test_no_bucket_is_for_sizes_that_every_call_is_refused(windows, expected):
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("n", max=9000),))
    for window in windows:
        x = x.unfold(0, window, 2).sum(-1)
    graph.output("y", x)
    assert ranges(graph) == [[x] for x in expected]


def normalised_frames(x, filters, library):
    frames = library.conv1d(x, filters, stride=160)
    return (frames - frames.mean(-1, keepdim=True)).softmax(-1)


def test_a_window_longer_than_a_typical_size_compiles_and_is_explained():
    graph, filters = snell.Graph(), normal(4, 1, 1000) / 30
    signal = graph.input("x", (1, 1, graph.dim("n", max=8000)))
    graph.output("y", normalised_frames(signal, filters, snell))
    program = graph.compile()
    for x in (normal(1, 1, 1000), normal(1, 1, 8000)):
        expected = normalised_frames(torch.tensor(x), torch.tensor(filters), torch)
        np.testing.assert_allclose(program(x=x)["y"], expected, rtol=1e-4)
    with pytest.raises(snell.ShapeError, match="a window of 1000 doesn't fit"):
        program(x=normal(1, 1, 999))
    assert program.explain().kernels


def test_a_window_over_the_sum_of_two_dims_compiles():
    graph, filters = snell.Graph(), normal(4, 1, 1000) / 30
    parts = [graph.input(x, (1, 1, graph.dim(f"{x}_size", min=17, max=8000))) for x in "ab"]
    graph.output("y", normalised_frames(snell.cat(parts, -1), filters, snell))
    x = normal(1, 1, 3000)
    expected = normalised_frames(torch.tensor(x), torch.tensor(filters), torch)
    got = graph.compile()(a=x[..., :20], b=x[..., 20:])["y"]
    np.testing.assert_allclose(got, expected, rtol=1e-4)
