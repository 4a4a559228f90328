"""ONNX Runtime runs what `to_onnx` writes."""

import random
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import support.cases.functions
import support.cases.layers  # noqa: F401
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.cases import loops
from support.cases.ops import BF16, CASES
from support.compiling import normal
from support.random_graphs import random_graph
from torch.utils import _pytree as pytree

import snell
from snell.ir import dtypes
from snell.onnx.export import saving
from snell.runtime.arrays import like


def exported(graph, folder, **options):
    snell.to_onnx(graph, path := folder / "model.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    own = onnxruntime.SessionOptions()
    own.intra_op_num_threads, own.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, own)


def operators(folder):
    return Counter(x.op_type for x in onnx.load(folder / "model.onnx").graph.node)


def through_onnx(function, arguments, folder):
    """NumPy gives ONNX Runtime no bf16, so that goes in and out as f32."""
    graph = snell.Graph()
    feed = {f"x{n}": x.astype("f4") if x.dtype == BF16 else x for n, x in enumerate(arguments)}
    inputs = [graph.input(name, x.shape, dtypes.from_numpy(x.dtype)) for name, x in feed.items()]
    inputs = [
        x.bfloat16() if y.dtype == BF16 else x for x, y in zip(inputs, arguments, strict=True)
    ]
    results = [x for x in pytree.tree_leaves(function(*inputs)) if x is not None]
    for n, x in enumerate(results):
        graph.output(f"y{n}", x.float() if x.dtype == snell.bf16 else x)
    found = map(torch.from_numpy, exported(graph, folder).run(None, feed))
    return [
        x.bfloat16() if y.dtype == snell.bf16 else x for x, y in zip(found, results, strict=True)
    ]


def tensors(arguments):
    return [like(np.array(x), torch.empty(0)) for x in arguments]


# These come out as one operator, and ONNX Runtime's is accurate to a unit of 1, not of its result.
OWN_ERRORS = {name: {"atol": 4 * np.finfo("f8").eps} for name in ("sin float64", "cos float64")}


@pytest.mark.parametrize("name", CASES)
def test_the_table_of_cases(name, tmp_path):
    case = CASES[name]
    arguments = [np.array(x) for x in case.arguments]
    got = through_onnx(lambda *xs: case.function(snell, *xs), arguments, tmp_path)
    expected = pytree.tree_leaves(case.function(torch, *tensors(arguments)))
    tolerance = case.tolerance | OWN_ERRORS.get(name, {})
    torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)


@pytest.mark.parametrize("name", loops.CASES)
def test_loops_and_branches(name, tmp_path):
    function, arguments = loops.CASES[name]
    got = through_onnx(lambda *xs: function(snell, *xs), arguments, tmp_path)
    expected = pytree.tree_leaves(function(loops.PYTHON, *tensors(arguments)))
    torch.testing.assert_close(got, [x for x in expected if x is not None], rtol=1e-4, atol=1e-4)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_random_graphs_with_dims_and_state(tmp_path_factory, seed):
    sample = random_graph(random.Random(seed))
    session = exported(sample.graph, tmp_path_factory.mktemp("random"))
    assume(all("bfloat16" not in x.type for x in (*session.get_inputs(), *session.get_outputs())))
    reference = sample.graph.compile(device="reference")
    for _ in range(3):
        arguments, before = sample.arguments(), dict(reference.state)
        expected = reference(**arguments) | {f"{x}_next": y for x, y in reference.state.items()}
        sizes = reference._signatures["main"]
        known = dict(zip(sizes.dims, sizes.bind(arguments)[1], strict=True)) | arguments | before
        got = session.run(None, {x.name: np.asarray(known[x.name]) for x in session.get_inputs()})
        for output, value in zip(session.get_outputs(), got, strict=True):
            np.testing.assert_allclose(value, expected[output.name], 1e-5, 1e-6, strict=True)


W = normal(12, 4, 3, 3)
PRODUCTS = {
    "linear": (lambda x: x @ normal(7, 10).T, "MatMul"),
    "attention's scores": (lambda x: x @ x.mT, "MatMul"),
    "einsum": (lambda x: snell.einsum("bchw,hwk->kbc", x, normal(9, 10, 5)), "MatMul"),
    "convolution": (lambda x: x[:, :4].conv2d(W, padding=1), "Conv"),
    "grouped, strided and dilated": (lambda x: x.conv2d(W, None, (2, 1), 2, (1, 2), 2), "Conv"),
    "depthwise": (lambda x: x.conv2d(normal(8, 1, 3, 3), groups=8), "Conv"),
    "pointwise": (lambda x: x.conv2d(normal(5, 8, 1, 1), stride=2), "Conv"),
    "of one dim": (lambda x: x.flatten(2).conv1d(normal(5, 8, 4), padding="same"), "Conv"),
    "transposed": (lambda x: x.conv_transpose2d(normal(8, 3, 4, 4), None, 2, 1), "Conv"),
    "softmax": (lambda x: x.softmax(1), "Softmax"),
    "largest": (lambda x: x.max_pool2d(3, 2, 1), "MaxPool"),
    "average": (lambda x: x.avg_pool2d(2), "AveragePool"),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_or_a_pool_is_one_operator(name, tmp_path):
    function, operator = PRODUCTS[name]
    graph = snell.Graph()
    graph.output("y", function(graph.input("x", (graph.dim("batch", max=8), 8, 9, 10))))
    session, x = exported(graph, tmp_path, opset=13), normal(3, 8, 9, 10)
    used = operators(tmp_path)
    assert used[operator] == 1 + (operator == "MaxPool")  # the second looks for NaNs
    assert not {"ReduceSum", "ReduceMax", "Expand"} & set(used)
    assert name == "transposed" or "Pad" not in used
    expected = graph.compile(device="reference")(x=x)["y"]
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, 1e-4, 1e-5)
    assert session.get_inputs()[0].shape == ["batch", 8, 9, 10]


def test_a_dim_that_no_shape_gives_is_an_input_and_names_stay_apart(tmp_path):
    graph = snell.Graph()
    n, m = graph.dim("n", max=9), graph.dim("m", max=9)
    graph.output("x", graph.input("x", (2 * m + 1,))[:m].sum() + snell.arange(n))
    session = exported(graph, tmp_path)
    (y,) = session.run(["x_out"], {"x": np.ones(7, "f4"), "n": np.array(2)})
    assert y.tolist() == [3, 4]


def test_large_weights_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MOST_WITHIN", 1000)
    graph, w, x = snell.Graph(), normal(40, 30), normal(2, 40)
    graph.output("y", graph.input("x", x.shape) @ graph.weight("w", w))
    np.testing.assert_allclose(exported(graph, tmp_path).run(None, {"x": x})[0], x @ w, 1e-4, 1e-5)
    assert (tmp_path / "model.onnx.data").stat().st_size == w.nbytes


def test_an_opset_that_is_too_old_is_refused_and_the_old_file_stays(tmp_path):
    graph = snell.Graph()
    graph.output("y", graph.input("x", (3,), snell.i32) & 5)
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(snell.UnsupportedError, match="a bitwise operation, which needs opset 18"):
        snell.to_onnx(graph, path, opset=16)
    assert path.read_bytes() == b"old"
    with pytest.raises(snell.ProgramFileError, match="can't be saved"):
        snell.to_onnx(graph, tmp_path / "missing" / "model.onnx")
