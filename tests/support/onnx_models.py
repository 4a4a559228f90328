"""Small ONNX models, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import snell.onnx


def model(text, opset=21, functions="", **weights):
    """From ONNX's own syntax, starting at the graph's inputs."""
    imports = f'"": {opset}, "com.microsoft": 1, "local": 1'
    proto = parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text} {functions}")
    for name, array in weights.items():
        proto.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return proto


def one_node(operator, inputs, outputs=1, opset=21, constant=(), **attributes):
    """A model and its feed. An input may be None. Those at `constant` places are weights."""
    domain, _, kind = operator.rpartition(".")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    weights = [numpy_helper.from_array(arrays.pop(f"x{n}"), f"x{n}") for n in constant if names[n]]
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    node = helper.make_node(kind, names, results, domain=domain, **attributes)
    wanted = [helper.make_empty_tensor_value_info(x) for x in results if x]
    graph = helper.make_graph([node], "g", declared, wanted, weights)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), arrays


def source(proto):
    return proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto


def oracle(proto):
    """Its own rewrites are off, since some of them round in other places."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source(proto), options)


def assert_close(got, expected, tolerance=1e-5):
    """Relative to the largest result."""
    assert len(got) == len(expected)
    for a, b in zip(got, expected, strict=True):
        if isinstance(b, list):
            assert_close(a, b, tolerance)
        else:
            largest = np.abs(b[np.isfinite(b)].astype(float)).max(initial=1) * (b.dtype.kind == "f")
            np.testing.assert_allclose(a, b, 0, tolerance * largest, strict=True)


def assert_agrees(proto, *feeds, device="reference", tolerance=1e-5):
    ours, theirs = snell.onnx.InferenceSession(source(proto), device=device), oracle(proto)
    for feed in feeds:
        assert_close(ours.run(None, feed), theirs.run(None, feed), tolerance)
    return ours


def encoder(width=16, positions=40, words=50):
    """A layer of BERT as PyTorch exports it, with its shapes spelt out."""
    rng = np.random.default_rng(0)
    shapes = {"words": (words, width), "places": (positions, width), "w": (width, 3 * width)}
    weights = {name: rng.standard_normal(x, np.float32) / 2 for name, x in shapes.items()}
    return model(
        f"""(int64[batch, length] ids, int64[batch, "length again"] mask)
            => (float[batch, length, {width}] hidden, float[batch, {width}] pooled)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] heads = {{6, -1}},
         int64[2] inner = {{1, 2}}, int64[3] flat = {{0, 0, -1}}, float low = {{-1e4}}> {{
            shape = Shape(ids)
            length = Gather(shape, one)
            own = Slice(places, zero, length, zero)
            embedded = Gather(words, ids)
            x = Add(embedded, own)
            qkv = MatMul(x, w)
            apart = Concat<axis = 0>(shape, heads)
            split = Reshape(qkv, apart)
            turned = Transpose<perm = [0, 2, 1, 3]>(split)
            q, k, v = Split<axis = 1, num_outputs = 3>(turned)
            keys = Transpose<perm = [0, 1, 3, 2]>(k)
            scores = MatMul(q, keys)
            flags = Cast<to = 9>(mask)
            visible = Unsqueeze(flags, inner)
            masked = Where(visible, scores, low)
            shares = Softmax(masked)
            mixed = MatMul(shares, v)
            back = Transpose<perm = [0, 2, 1, 3]>(mixed)
            hidden = Reshape(back, flat)
            pooled = ReduceMean<keepdims = 0>(hidden, one)
        }}""",
        **weights,
    )


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return {"ids": ids, "mask": (np.arange(length) <= np.arange(batch)[:, None] + 2).astype("i8")}
