"""Properties of windows, scans and sorts over many geometries, with fixed and symbolic sizes."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.compiling import calls, normal
from torch.nn import functional

import snell
from snell.compiler.estimates import typical_size

small = st.integers(1, 4)


def agree(ours, theirs, x, symbolic):
    """The last size of `x` may be a dim."""
    try:
        expected = theirs(torch.from_numpy(x))
    except RuntimeError:
        assume(False)
    assume(isinstance(expected, tuple) or expected.numel())
    graph = snell.Graph()
    size = graph.dim("n", max=2000) if symbolic else x.shape[-1]
    dtype = snell.jit(lambda x: x.dtype)(x)
    results = ours(graph.input("x", (*x.shape[:-1], size), dtype))
    for n, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(str(n), result)
    got = [torch.from_numpy(y) for y in graph.compile(device="reference")(x=x).values()]
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@settings(max_examples=60)
@given(st.integers(1, 12), small, small, st.integers(0, 5), small, st.integers(0, 3), st.booleans())
def test_convolutions(size, kernel, stride, padding, dilation, extra, symbolic):
    x, w = normal(2, 4, size), normal(4, 2, kernel)
    named = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 2}
    for name, more in (("conv1d", {}), ("conv_transpose1d", {"output_padding": extra % stride})):
        agree(
            lambda x, f=name, more=more: getattr(x, f)(w, **named, **more),
            lambda x, f=name, more=more: getattr(functional, f)(
                x, torch.tensor(w), **named, **more
            ),
            *(x, symbolic),
        )


@given(
    st.integers(1, 12), small, small, st.integers(0, 2), st.booleans(), st.booleans(), st.booleans()
)
def test_pooling(size, kernel, stride, padding, ceil_mode, flag, symbolic):
    rest = {"avg_pool1d": (ceil_mode, flag), "max_pool1d": (1 + flag, ceil_mode, True)}
    for name, more in rest.items():
        arguments = kernel, stride, padding, *more
        assume(name == "avg_pool1d" or not (flag and padding))  # a window of padding alone
        agree(
            lambda x, f=name, a=arguments: getattr(x, f)(*a),
            lambda x, f=name, a=arguments: getattr(functional, f)(x, *a),
            *(normal(2, size).round(), symbolic),
        )


@given(
    st.integers(1, 30),
    st.sampled_from([0.3, 0.5, 1, 1.05, 1.5, 2, 2.03, 2.7, 3]),
    st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic", "area"]),
    st.booleans(),
    st.booleans(),
)
def test_interpolation(size, factor, mode, aligned, antialias):
    assume(mode != "nearest" or factor not in (1.05, 2.03))  # PyTorch's own kernels differ there
    named = {"scale_factor": factor, "mode": mode}
    named |= {"align_corners": aligned, "antialias": antialias} if mode[:2] == "bi" else {}
    agree(
        lambda x: x.interpolate(**named),
        # On contiguous images, PyTorch's antialiasing is wrong where the result is one pixel wide.
        lambda x: functional.interpolate(x.to(memory_format=torch.channels_last), **named),
        normal(1, 2, 7, size),
        False,
    )


@settings(max_examples=40)
@given(
    st.integers(1, 700),
    st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u1", "?"]),
    st.booleans(),
    st.booleans(),
)
def test_sorts_are_stable(size, dtype, descending, symbolic):
    x = (normal(2, size) * 9).astype(np.int64).astype(dtype)
    sort = lambda x: tuple(x.sort(dim=-1, descending=descending, stable=True))  # noqa: E731
    agree(sort, sort, x, symbolic)


@settings(max_examples=30)
@given(st.integers(1, 300), st.booleans())
def test_running_products(size, symbolic):
    def run(x):
        return x.prod(-1), x.cumprod(-1), x.logcumsumexp(-1)

    agree(run, run, normal(2, size) / 9 + 1, symbolic)


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "argsort", "prod"])
def test_work_grows_no_faster_than_the_size(name):
    def work(size):
        graph = snell.Graph()
        graph.output("y", getattr(graph.input("x", (size,), snell.i16), name)(0))
        terms = (term for kernel in calls(graph) for term in kernel.terms)
        return sum(np.prod([typical_size(axis.extent) for axis in term.free]) for term in terms)

    assert work(16384) < 20 * work(1024)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: x.conv2d(snell.ones(4, 5, 3, 3)), "can't take"),
        (lambda x: x.conv2d(snell.ones(4, 3, 9, 9)), "doesn't fit"),
        (lambda x: x.conv2d(snell.ones(4, 3, 3, 3), stride=0), "stride"),
        (lambda x: x.max_pool2d(2, padding=2), "half of the window"),
        (lambda x: x.interpolate(size=4, mode="smooth"), "no mode 'smooth'"),
        (lambda x: x.pad((8, 0), "reflect"), "too short"),
        (lambda x: x.layer_norm((7,)), "normalised shape"),
        (lambda x: x.group_norm(2), "2 groups"),
        (lambda x: x.topk(9), "out of range"),
        (lambda x: x.as_strided((9, 9), (99, 1)), "beyond"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(snell.SnellError, match=cause):
        call(snell.ones(1, 3, 8, 8))


def test_a_join_of_many_parts_reads_few_of_them_for_each_element():
    graph, parts = snell.Graph(), {f"x{n}": normal(3, 1 + n % 2) + n for n in range(100)}
    graph.output("y", snell.cat([graph.input(name, x.shape) for name, x in parts.items()], 1))
    assert max(len(kernel.reads) for kernel in calls(graph)) <= 10
    np.testing.assert_array_equal(graph.compile()(**parts)["y"], np.hstack([*parts.values()]))


@settings(max_examples=15)
@given(st.lists(st.tuples(small, small, small, st.integers(0, 2)), min_size=2, max_size=3))
def test_transposed_convolutions_in_any_rank(dims):
    sizes, kernel, stride, padding = zip(*dims, strict=True)
    name, w = f"conv_transpose{len(dims)}d", normal(4, 3, *kernel)
    named = {"stride": stride, "padding": padding, "output_padding": [x // 2 for x in stride]}
    agree(
        lambda x: getattr(x, name)(w, groups=2, **named),
        lambda x: getattr(functional, name)(x, torch.tensor(w), groups=2, **named),
        *(normal(1, 4, *(size + 1 for size in sizes)), False),
    )
