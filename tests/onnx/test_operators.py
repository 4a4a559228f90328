"""Each row of the table, against ONNX's own cases or else against ONNX Runtime."""

import functools
import re
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.compiling import normal
from support.onnx_models import assert_agrees, one_node

import snell.onnx

# What snell refuses of ONNX's cases
LACKING = re.compile(
    "adagrad|adam|momentum|ai_onnx_ml|image_decoder|tfidf|scan_sum$|attention.*bf16"
    "|include_pad_is_1_ceil_mode_is_True|string|strnorm|regex|bernoulli|random|training_dropout"
)
PARTS = 8


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [x for x in collect_testcases() if not LACKING.search(x.name)]


def array(value):
    if isinstance(value, list):
        return list(map(array, value))
    is_proto = isinstance(value, onnx.TensorProto)
    return (
        onnx.numpy_helper.to_array(value)
        if is_proto
        else value
        if value is None
        else np.asarray(value)
    )


def assert_as_expected(got, expected, case):
    if not isinstance(expected, np.ndarray):
        assert (got is None) == (expected is None) and len(got or ()) == len(expected or ())
        for pair in zip(got or (), expected or (), strict=True):
            assert_as_expected(*pair, case)
        return
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), case.name
    if expected.dtype.kind in "iub":
        return np.testing.assert_array_equal(got, expected, case.name)
    relative = max(case.rtol, 2**-7 * (expected.itemsize <= 2))
    got, expected = got.astype(float), expected.astype(float)
    floor = 1e-6 * min(np.abs(expected[np.isfinite(expected)]).max(initial=1), 1e4)
    np.testing.assert_allclose(got, expected, relative, max(case.atol, floor), err_msg=case.name)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize(("device", "every"), [("reference", 1), ("cpu", 7)])
def test_the_cases_that_come_with_onnx(device, every, part):
    for case in cases()[part :: PARTS * every]:
        if any(
            x.type.tensor_type.elem_type == onnx.TensorProto.STRING for x in case.model.graph.input
        ):
            continue
        session = snell.onnx.InferenceSession(case.model.SerializeToString(), device=device)
        for inputs, outputs in case.data_sets:
            names = (x.name for x in case.model.graph.input)
            got = session.run(None, dict(zip(names, array(list(inputs)), strict=True)))
            assert_as_expected(got, array(list(outputs)), case)


def codes(*shape, dtype=np.uint8, seed=0):
    info = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(info.min, info.max + 1, shape).astype(dtype)


def x(*shape, seed=0):
    return normal(*shape, seed=seed + len(shape) + shape[-1])


f4, u1, i1, i4 = np.float32, np.uint8, np.int8, np.int32
MS = "com.microsoft."
IDS = np.array([[3, 1, 4, 1, 5], [2, 7, 1, 0, 0]], i4)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], i4)
ANGLES = np.outer(np.arange(20), [1, 0.3, 0.1, 0.03] * 2).astype(f4)
ROPE = np.cos(ANGLES), np.sin(ANGLES)
QKV = x(2, 5, 16), x(2, 5, 16, seed=1), x(2, 5, 16, seed=2)
PAST = x(2, 2, 3, 8), x(2, 2, 3, 8, seed=1)
LSTM = x(6, 3, 4), x(2, 20, 4), x(2, 20, 5), x(2, 40), np.array([6, 2, 4], i4)
NODES = {
    "gelu": (MS + "BiasGelu", [x(2, 3, 8), x(8)], {}),
    "fast gelu": (MS + "FastGelu", [x(2, 3, 8), x(8)], {}),
    "quick gelu": (MS + "QuickGelu", [x(2, 8)], {"alpha": 1.5}),
    "skip norm": (
        MS + "SkipLayerNormalization",
        [*QKV[:2], x(16), x(16, seed=1), x(16, seed=2)],
        {"outputs": ["y", "", "", "sum"]},
    ),
    "skip rms norm": (
        MS + "SkipSimplifiedLayerNormalization",
        [*QKV[:2], x(16)],
        {"outputs": ["y", "", "", "sum"], "epsilon": 1e-3},
    ),
    "rms norm": ("SimplifiedLayerNormalization", [QKV[0], x(16)], {}),
    "embedding": (
        MS + "EmbedLayerNormalization",
        [IDS, MASK, x(9, 8), x(7, 8, seed=1), x(2, 8, seed=2), x(8), x(8, seed=1), MASK],
        {"outputs": 3},
    ),
    "fused matmul": (
        MS + "FusedMatMul",
        [x(2, 4, 3), x(2, 5, 4)],
        {"transA": 1, "transB": 1, "alpha": 0.5},
    ),
    "fused gemm": (
        MS + "FusedGemm",
        [x(3, 4), x(4, 5), x(5)],
        {"activation": "LeakyRelu", "activation_alpha": 0.2},
    ),
    "fused conv": (
        MS + "FusedConv",
        [x(1, 2, 5, 5), x(3, 2, 3, 3), x(3)],
        {"activation": "Clip", "activation_params": [0.0, 1.0]},
    ),
    "attention with flags": (MS + "Attention", [QKV[0], x(16, 48), x(48), MASK], {"num_heads": 2}),
    "attention with lengths": (
        MS + "Attention",
        [QKV[0], x(16, 48), x(48), MASK.sum(1, i4)],
        {"num_heads": 4, "scale": 0.1},
    ),
    "attention with a past": (
        MS + "Attention",
        [QKV[0], x(16, 48), x(48), None, np.stack(PAST)],
        {"num_heads": 2, "unidirectional": 1, "outputs": 2},
    ),
    "several heads": (
        MS + "MultiHeadAttention",
        [*QKV, x(48), MASK, x(1, 2, 5, 5)],
        {"num_heads": 2},
    ),
    "several heads with a past": (
        MS + "MultiHeadAttention",
        [*QKV, None, None, None, *PAST],
        {"num_heads": 2, "unidirectional": 1, "outputs": 3},
    ),
    "rotary": (MS + "RotaryEmbedding", [x(2, 5, 32), IDS.astype("i8"), *ROPE], {}),
    "rotary in part": (
        MS + "RotaryEmbedding",
        [x(2, 2, 5, 24), np.array([3]), *ROPE],
        {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 16},
    ),
    "a grouped prompt": (
        MS + "GroupQueryAttention",
        [
            x(2, 5, 64),
            x(2, 5, 32),
            x(2, 5, 32, seed=1),
            x(2, 2, 0, 16),
            x(2, 2, 0, 16),
            np.array([4, 4], i4),
            i4(5),
            *ROPE,
        ],
        {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3, "outputs": 3},
    ),
    "a grouped step": (
        MS + "GroupQueryAttention",
        [x(2, 1, 64), None, None, *PAST, np.array([3, 1], i4), i4(4), None, None, None, None, x(4)],
        {"num_heads": 4, "kv_num_heads": 2, "softcap": 2.0, "outputs": 3},
    ),
    "four bits": (
        MS + "MatMulNBits",
        [x(3, 80), codes(6, 3, 16), x(6, 3)],
        {"K": 80, "N": 6, "bits": 4, "block_size": 32},
    ),
    "four bits with zeros": (
        MS + "MatMulNBits",
        [x(3, 96), codes(6, 3, 16), x(6, 3), codes(6, 2), None, x(6)],
        {"K": 96, "N": 6, "bits": 4, "block_size": 32},
    ),
    "eight bits": (
        MS + "MatMulNBits",
        [x(3, 64), codes(6, 2, 32), x(6, 2)],
        {"K": 64, "N": 6, "bits": 8, "block_size": 32},
    ),
    "normal floats": (
        MS + "MatMulBnb4",
        [x(3, 32), codes(64), x(8)],
        {"K": 32, "N": 4, "block_size": 16, "quant_type": 1},
    ),
    "small floats": (
        MS + "MatMulBnb4",
        [x(3, 32), codes(64), x(8)],
        {"K": 32, "N": 4, "block_size": 16, "quant_type": 0},
    ),
    "rows of blocks": (
        MS + "GatherBlockQuantized",
        [codes(9, 16), IDS, x(9, 2)],
        {"block_size": 16},
    ),
    "rows of signed blocks": (
        MS + "GatherBlockQuantized",
        [(codes(9, 32, dtype=i1) // 16).astype(ml_dtypes.int4), IDS, x(9, 2)],
        {"block_size": 16, "constant": [0]},
    ),
    "dynamic matmul": (
        MS + "DynamicQuantizeMatMul",
        [x(3, 8), codes(8, 5), abs(x(5)), codes(5), x(5)],
        {},
    ),
    "integers to floats": (
        MS + "MatMulIntegerToFloat",
        [codes(2, 3, 8), codes(8, 5), f4(0.1), f4(0.2), u1(7), u1(130)],
        {},
    ),
    "quantised attention": (
        MS + "QAttention",
        [codes(2, 5, 16), codes(16, 48), x(48), f4(0.01), f4(0.004), MASK, u1(120), u1(128)],
        {"num_heads": 2},
    ),
    "quantised gemm": (
        MS + "QGemm",
        [codes(3, 8), f4(0.1), u1(3), codes(5, 8), abs(x(5)), codes(5), np.arange(5, dtype=i4)],
        {"transB": 1},
    ),
    "quantised sum": (
        MS + "QLinearAdd",
        [codes(3, 8), f4(0.11), u1(3), codes(8), f4(0.07), u1(99), f4(0.31), u1(9)],
        {},
    ),
    "quantised sigmoid": (
        MS + "QLinearSigmoid",
        [codes(3, 8, dtype=i1), f4(0.03), i1(3), f4(0.0041), i1(-128)],
        {},
    ),
    "quantised pool": (
        MS + "QLinearGlobalAveragePool",
        [codes(2, 3, 3, 4), f4(0.1), u1(3), f4(0.13), u1(9)],
        {"channels_last": 1},
    ),
    "quantised join": (
        MS + "QLinearConcat",
        [f4(0.21), u1(5), codes(2, 3), f4(0.1), u1(3), codes(2, 4), f4(0.13), u1(9)],
        {"axis": 1},
    ),
    "quantised lstm": (
        MS + "DynamicQuantizeLSTM",
        [
            x(6, 1, 4),
            codes(1, 4, 20),
            codes(1, 5, 20),
            x(1, 40),
            *[None] * 4,
            *[np.array([0.01], f4), np.array([128], u1)] * 2,
        ],
        {"hidden_size": 5, "outputs": 3},
    ),
    "integer convolution": (
        "ConvInteger",
        [codes(2, 4, 6, 5), codes(6, 2, 3, 3), u1(77), u1(140)],
        {"group": 2, "pads": [1, 2, 0, 1], "strides": [2, 1]},
    ),
    "lstm with lengths": (
        "LSTM",
        [*LSTM, x(2, 3, 5), x(2, 3, 5, seed=1), x(2, 15)],
        {"direction": "bidirectional", "hidden_size": 5, "outputs": 3},
    ),
    "gru with its own functions": (
        "GRU",
        [LSTM[0], x(1, 15, 4), x(1, 15, 5), x(1, 30), LSTM[4]],
        {
            "direction": "reverse",
            "hidden_size": 5,
            "linear_before_reset": 1,
            "activations": ["HardSigmoid", "Softsign"],
            "activation_alpha": [0.3],
            "activation_beta": [0.4],
            "outputs": 2,
        },
    ),
    "an old softmax": ("Softmax", [x(2, 3, 4)], {"opset": 11}),
    "an old clip": ("Clip", [x(9)], {"opset": 10, "min": -0.5}),
    "an old resize": ("Resize", [x(1, 1, 3, 5), f4([1, 1, 1.5, 0.7])], {"opset": 10}),
    "an old slice": ("Slice", [x(5, 4)], {"opset": 9, "starts": [1], "ends": [-1]}),
    "a product of scattered values": (
        "ScatterElements",
        [x(4), np.array([1, -1, 1]), x(3)],
        {"reduction": "mul"},
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_agrees_with_onnx_runtime(name):
    operator, inputs, attributes = NODES[name]
    assert_agrees(*one_node(operator, inputs, **attributes))


@settings(max_examples=60)
@given(st.data())
def test_windows_lie_where_onnx_runtime_puts_them(data):
    def each(strategy, times=1):
        return [data.draw(strategy) for _ in range(count * times)]

    operator = data.draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]))
    count = data.draw(st.integers(1, 2))
    kernel, inputs = each(st.integers(2, 3)), [x(2, 4, *each(st.integers(6, 9)))]
    attributes = {"kernel_shape": kernel, "strides": each(st.integers(1, 2))}
    if data.draw(st.booleans()):
        attributes |= {"pads": each(st.integers(0, 1), 2), "dilations": each(st.integers(1, 2))}
    else:
        attributes["auto_pad"] = data.draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    if operator.startswith("Conv"):
        attributes["group"] = groups = data.draw(st.sampled_from([1, 2, 4]))
        inputs += [x(4, 4 // groups, *kernel), x(4)]
    elif "pads" in attributes:
        attributes["ceil_mode"] = data.draw(st.integers(0, 1))
    assert_agrees(*one_node(operator, inputs, **attributes))


@settings(max_examples=80)
@given(st.integers(-7, 7), st.integers(-7, 7), st.integers(-3, 3), st.integers(1, 5))
def test_a_slice_clamps_as_in_onnx_runtime(start, end, step, size):
    assume(step)
    bounds = [np.array([n]) for n in (start, end, 0, step)]
    assert_agrees(*one_node("Slice", [x(size), *bounds]))


def test_draws_differ_from_call_to_call_and_follow_a_seed():
    def draws(**attributes):
        proto, feed = one_node("RandomNormalLike", [x(4000)], mean=3.0, scale=2.0, **attributes)
        session = snell.onnx.InferenceSession(proto.SerializeToString(), device="reference")
        return [session.run(None, feed)[0] for _ in range(2)]

    first, second = draws(seed=1.0)
    assert abs(first.mean() - 3) < 0.15 and abs(first.std() - 2) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    np.testing.assert_array_equal(draws(seed=1.0)[1], second)
    assert not np.array_equal(draws()[0], draws()[0])
