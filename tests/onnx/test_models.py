"""Whole models: dims, arithmetic on shapes, functions, control flow and quantisation."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support.compiling import normal
from support.onnx_models import assert_agrees, assert_close, encoder, model, oracle, source, tokens

import snell
from snell.ir.graph import Op


def run(graph, feed, device="reference"):
    return list(graph.compile(device=device)(**feed).values())


def kinds(graph):
    return {node.op for node in graph._function().nodes}


def ranges(graph):
    return {dim.name: (dim.lo, dim.hi) for dim in graph._function().dims}


def test_dims_are_named_bounded_by_the_model_and_found_equal():
    graph = snell.from_onnx(source(proto := encoder()))
    assert ranges(graph) == {"batch": (1, 1024), "length": (1, 40)}
    program, theirs = graph.compile(device="reference"), oracle(proto)
    for feed in (tokens(1, 1), tokens(3, 7), tokens(2, 40)):
        assert_close(list(program(**feed).values()), theirs.run(None, feed))
    with pytest.raises(snell.ShapeError, match="length is 41, past its maximum of 40"):
        program(**tokens(1, 41))


def test_dims_can_be_fixed_or_bounded():
    data = source(encoder())
    assert ranges(snell.from_onnx(data, dims={"batch": 1, "length": (2, 9)})) == {"length": (2, 9)}
    with pytest.raises(snell.ArgumentError, match=r"no dim 'size', only \['batch', 'length'"):
        snell.from_onnx(data, dims={"size": 1})
    with pytest.raises(snell.ArgumentError, match="a size or a pair"):
        snell.from_onnx(data, dims={"batch": (3, 2)})


def test_a_file_loads_and_saves_as_a_program(tmp_path):
    onnx.save(proto := encoder(), path := tmp_path / "An encoder.ONNX")
    snell.load(path, device="reference").save(tmp_path / "saved.snell")
    program, feed = snell.load(tmp_path / "saved.snell", device="reference"), tokens(2, 5)
    assert_close(list(program(**feed).values()), oracle(proto).run(None, feed))
    with pytest.raises(
        snell.OutOfRangeError, match=r"index 50 .*\n.*An encoder.ONNX>:4, in Gather"
    ):
        program(**feed | {"ids": feed["ids"] * 0 + 50})


SHAPES = {
    "floats and rounding": """
        n = Shape<start = 1>(x) real = Cast<to = 1>(n)
        part = Mul(real, scale) up = Ceil(part) count = Cast<to = 7>(up)
        y = Slice(x, zero, count, one)""",
    "a choice": """shape = Shape(x) wanted = Concat<axis = 0>(last, shape)
        open = Equal(wanted, last) sizes = Where(open, one, wanted) y = Expand(x, sizes)""",
    "padding to a multiple": """
        n = Shape<start = 1>(x) less = Neg(n) rest = Mod(less, three)
        pads = Concat<axis = 0>(zero, zero, zero, rest) wide = Pad(x, pads)
        cut = Concat<axis = 0>(zero, last, three) y = Reshape(wide, cut)""",
    "a larger of two": """
        n = Shape<start = 1>(x) count = Max(n, three) y = ConstantOfShape(count)""",
    "a slice past the end": """y = Slice(x, one, three, one)""",
    "a range": """n = Size(x) first = Squeeze(three) step = Neg(first) y = Range(n, first, step)""",
    "a resize": """scales = Concat<axis = 0>(scale, scale) y = Resize(x, , scales)""",
}


@pytest.mark.parametrize("name", SHAPES)
def test_arithmetic_on_shapes_holds_for_every_size(name):
    constants = {"zero": [0], "one": [1], "three": [3], "last": [-1], "scale": np.float32([0.75])}
    kind = "int64" if name == "a range" else "float"
    proto = model(f"(float[4, n] x) => ({kind}[] y) {{ {SHAPES[name]} }}", **constants)
    graph, feeds = snell.from_onnx(source(proto)), [{"x": normal(4, n)} for n in (2, 3, 7, 300)]
    for feed in feeds:
        assert_close(run(graph, feed), oracle(proto).run(None, feed))
    assert_agrees(proto, *feeds)


def test_a_quotient_holds_for_long_inputs_though_it_is_negative_for_short_ones():
    text = """(float[n] x) => (float[] y) {
        n = Shape(x) rest = Sub(n, window) frames = Div(rest, hop) y = ConstantOfShape(frames) }"""
    graph = snell.from_onnx(source(model(text, window=[4000], hop=[80])))
    assert [run(graph, {"x": normal(n)})[0].size for n in (4000, 4159, 16000)] == [0, 1, 150]


def test_functions_take_attributes_defaults_and_absent_inputs():
    functions = """
        <domain: "local", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (x, low) => (y) {
            z = LeakyRelu<alpha: float = @slope>(x) y = Clip(z, low) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <given> (x) => (y) { z = local.Leak<slope: float = @given>(x) y = local.Leak(z) }"""
    text = """(float[n] x) => (float[n] y, float[n] z) {
        y = local.Twice<given = 0.25>(x)  z = local.Leak(x, low) }"""
    x = normal(9)
    y, z = run(snell.from_onnx(source(model(text, 21, functions, low=np.float32(-0.2)))), {"x": x})
    np.testing.assert_array_equal(y, np.where(x < 0, x / 8, x))
    np.testing.assert_array_equal(z, np.where(x < 0, x / 2, x).clip(np.float32(-0.2)))


BRANCH = """(bool test, float[n] x) => (float[] y) {{
    y = If(test) <then_branch = a () => (float[] p) {{ p = Exp(x) }},
                  else_branch = b () => (float[] q) {{ q = {} }}> }}"""
LOOP = """(int64 most, float[n] x) => (float[] last, float[] all) {{
    yes = Constant<value = bool {{1}}>()
    last, all = Loop(most, yes, x) <body = b (int64 i, bool go, float[] h)
        => (bool more, float[] next, float[] row) {{
        count = Cast<to = 1>(i) {} row = ReduceSum<keepdims = 0>(next) }}> }}"""
STEADY = "more = Identity(go) next = Add(h, count)"
TESTED = "next = Add(h, h) top = ReduceMax<keepdims = 0>(next) more = Less(count, top)"
GROWING = "more = Identity(go) next = Concat<axis = 0>(h, x)"


def test_a_branch_and_loops_are_the_graphs_own():
    proto = model(BRANCH.format("Neg(x)"))
    graph = snell.from_onnx(source(proto))
    assert Op.COND in kinds(graph)
    for feed in ({"test": np.array(x), "x": normal(3)} for x in (True, False)):
        assert_close(run(graph, feed), oracle(proto).run(None, feed))
    proto = model(LOOP.format(TESTED).replace(", float[] all)", ")"))
    feed = {"most": np.array(6), "x": normal(3) / 9}
    session = assert_agrees(
        proto, feed, feed | {"most": np.array(0)}, {**feed, "x": abs(feed["x"])}
    )
    assert session.run(None, feed)[0].shape == (3,)


@pytest.mark.parametrize("step", [STEADY, TESTED, GROWING], ids=["steady", "tested", "growing"])
def test_a_loop_stacks_a_row_for_each_trip(step):
    feeds = [{"most": np.array(n), "x": np.float32([x, -1])} for n, x in ((3, 9), (5, 0.1), (4, 1))]
    assert_agrees(model(LOOP.format(step)), *feeds)


def test_branches_of_two_shapes_need_a_session():
    proto = model(BRANCH.format("Concat<axis = 0>(x, x)"))
    assert_agrees(proto, *({"test": np.array(x), "x": normal(3)} for x in (True, False, True)))
    with pytest.raises(
        snell.UnsupportedError, match=r"If, depends on the values.*InferenceSession"
    ):
        snell.from_onnx(source(proto))


def test_a_scan_of_a_dynamic_length_on_the_cpu():
    text = """(float[3] first, float[3, n] x) => (float[3] last, float[n, 3] all) {
        last, all = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1],
            body = b (float[3] h, float[3] now) => (float[3] next, float[3] y) {
            sum = Add(h, now) next = Tanh(sum) y = Mul(next, first) }> }"""
    feed, proto = {"first": normal(3), "x": normal(3, 21)}, model(text)
    graph = snell.from_onnx(source(proto), dims={"n": (17, 99)})
    assert_close(run(graph, feed, "cpu"), oracle(proto).run(None, feed))


NETWORK = """(float[1, 4, 8, 8] x) => (float[1, 6] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(a) c = Conv<group = 2, strides = [2, 2]>(r, v)
    s = Add(c, c) p = GlobalAveragePool(s) f = Flatten(p) m = MatMul(f, u)
    y = Gemm<transB = 1>(m, t, e) }"""
SIZES = {"w": (8, 4, 3, 3), "b": (8,), "v": (8, 4, 1, 1), "u": (8, 7), "t": (6, 7), "e": (6,)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = ({"x": normal(1, 4, 8, 8, seed=n)} for n in range(4))

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_onnx_runtime_quantises_is_summed_in_integers(form, tmp_path):
    """Weights have seven bits, since on some CPUs its own sums saturate."""
    plain, path = tmp_path / "plain.onnx", tmp_path / "quantised.onnx"
    onnx.save(model(NETWORK, **{name: normal(*x) for name, x in SIZES.items()}), plain)
    if form == "dynamic":
        quantization.quantize_dynamic(plain, path, weight_type=quantization.QuantType.QUInt8)
    else:
        options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
        own = quantization.QuantFormat[form]
        quantization.quantize_static(plain, path, Samples(), own, per_channel=True, **options)
    graph, feed = snell.from_onnx(path), Samples().get_next()
    sums = [x for x in graph._function().nodes if x.op is Op.SUM_REDUCE and x.args[0].op is Op.MUL]
    assert sum(x.dtype != snell.i32 for x in sums) <= 1 < len(sums)  # the pool is in floats
    assert_close(run(graph, feed, "cpu"), oracle(path).run(None, feed), tolerance=1 / 200)


def test_products_with_weights_can_be_taken_in_int8():
    proto = model("(float[n, 128] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=normal(128, 32))
    graph, feed = snell.from_onnx(source(proto), quant="int8"), {"x": normal(5, 128, seed=1)}
    assert any(x.dtype == snell.i8 for x in graph._function().nodes)
    assert_close(run(graph, feed), oracle(proto).run(None, feed), tolerance=0.02)
