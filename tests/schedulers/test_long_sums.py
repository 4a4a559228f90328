"""A sum of millions of equal terms, whose rounding errors all fall one way, doesn't drift."""

import numpy as np
import pytest
from support.compiling import builder, calls
from support.devices import CUDA, on_webgpu
from support.random_graphs import force

import snell
from snell.autograd import grad
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.rewrites import parallelise
from snell.schedulers.schedule import Step

TERM = np.float32(0.7)
slow = pytest.mark.slow


def masked_mean(x):
    count = x.shape[0] - 5
    return x.where(snell.arange(x.shape[0])[:, None] < count, 0).sum(0) / count


def gradient_of_a_scale(x):
    scale = x[0, 0].detach()
    return grad((x * scale).mean((0, 1)).sum(), scale)


MEANS = {
    "three axes": ((24, 256, 256, 3), lambda x: x.mean((0, 1, 2))),
    "columns": ((400_000, 64), lambda x: x.mean(0)),
    "a short inner axis": ((16_000, 16, 100), lambda x: x.mean((0, 2))),
    "a long inner axis": ((100, 20_000, 3), lambda x: x.mean((0, 1))),
    "many short axes": ((12, 12, 12, 12, 12, 12, 3), lambda x: x.mean((0, 1, 2, 3, 4, 5))),
    "products": ((1500, 1500, 4), lambda x: (x * x).mean((0, 1)) / TERM),
    "a gradient": ((1500, 1500, 4), gradient_of_a_scale),
    "a mask": ((2_000_000, 8), masked_mean),
    "a gather": ((1500, 1500, 2), lambda x: x.gather(2, (x > 0).long()).mean((0, 1))),
}
QUICK = "three axes", "columns"


def assert_accurate(name, **settings):
    shape, mean = MEANS[name]
    got = snell.jit(mean, **settings)(np.full(shape, TERM))
    np.testing.assert_allclose(np.asarray(got), TERM, rtol=1e-4)


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=slow) for x in MEANS])
def test_a_long_mean_is_accurate(name):
    assert_accurate(name, threads=1)


@slow
@pytest.mark.parametrize(
    "device", [pytest.param(CUDA, marks=pytest.mark.cuda), on_webgpu("webgpu")]
)
def test_so_is_one_that_a_single_block_of_threads_takes(device):
    """A kernel that checks indices isn't divided among blocks."""
    assert_accurate("a gather", device=device)


@slow
def test_so_is_one_over_dims():
    graph = snell.Graph()
    x = graph.input("x", (*(graph.dim(name, min=17, max=4096) for name in "nhw"), 3))
    graph.output("y", x.mean((0, 1, 2)))
    got = graph.compile(threads=1)(x=np.full((40, 200, 250, 3), TERM))["y"]
    np.testing.assert_allclose(got, TERM, rtol=1e-4)


def test_so_is_one_whose_schedule_has_no_runs(cache, monkeypatch):
    graph, own = snell.Graph(), builder()
    graph.output("y", graph.input("x", (900, 8, 900)).mean((0, 2)))
    (kernel,) = calls(graph)
    naive = CpuSchedule.naive(kernel, own.hardware)
    force(monkeypatch, {kernel: naive.replayed([Step(parallelise, "out", ("i/1",))])})
    assert len(own.schedule(kernel).steps) == 1
    got = graph.compile()(x=np.full((900, 8, 900), TERM))["y"]
    np.testing.assert_allclose(got, TERM, rtol=1e-4)
