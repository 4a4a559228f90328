import gguf
import ml_dtypes
import numpy as np
import pytest
from support.compiling import normal
from support.devices import CUDA

import snell
from snell import nn
from snell.nn.ggml import TYPES
from snell.runtime.calls import weight_bytes

MINIFLOATS = {nn.e4m3: "float8_e4m3fn", nn.e5m2: "float8_e5m2", nn.e2m1: "float4_e2m1fn"}
SLOW = pytest.mark.slow
# Bits for each element, of the types that are kept in more than their files take.
WIDENED = {"IQ1_S": 2.4, "IQ1_M": 3.7, "IQ2_XXS": 3.4, "IQ2_XS": 3.7, "IQ2_S": 3.7}
WIDENED |= {"IQ3_XXS": 4.4, "IQ3_S": 4.4, "TQ1_0": 2.1}


def on_each_device(names, quick):
    """The `quick` ones run compiled in CI too."""
    for name in names:
        yield name, "reference"
        yield pytest.param(name, "cpu", marks=[SLOW] * (name not in quick))
        yield pytest.param(name, CUDA, marks=[pytest.mark.cuda] + [SLOW] * (name != quick[0]))


def table_and_product(make, device):
    """Every row, and a product with inputs that are their own 8-bit codes."""
    graph = snell.Graph()
    weight = make(graph)
    rows = nn.Embedding(weight)(graph.input("ids", (64,), snell.i32))
    x = graph.input("x", (graph.dim("m", max=17), rows.shape[1]))
    graph.output("rows", rows)
    graph.output("y", nn.Linear(weight)(x))
    program = graph.compile(device=device)
    for m in (1, 5, 17):
        inputs = np.random.default_rng(m).choice(np.float32([-127, 127, 5, 0]), (m, rows.shape[1]))
        inputs[:, ::16] = 127
        got = program(ids=np.arange(64, dtype=np.int32), x=inputs)
        with np.errstate(all="ignore"):
            table = got["rows"].astype(float)
            error, size = abs(got["y"] - inputs @ table.T), abs(inputs) @ abs(table.T)
        assert (fair := size < 1e30).any() and (error <= size * 1e-6)[fair].all()
    return got["rows"], program


@pytest.mark.parametrize(
    ("name", "device"), [*on_each_device(TYPES, ["Q2_K", "Q6_K", "IQ4_NL", "IQ2_XS"])]
)
def test_any_bytes_dequantise_exactly_as_gguf_does_and_stay_packed(name, device, tmp_path):
    block, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
    raw = np.random.default_rng(0).integers(0, 256, (64, 512 // block * size), np.uint8)
    raw[0, ::size], raw[1, ::size], raw[2, ::size], raw[3:9, ::size] = 0, 1, 255, 120
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, kind)
    rows, program = table_and_product(lambda g: nn.from_gguf(g.weight("w", raw), name), device)
    np.testing.assert_array_equal(rows, expected)
    if device == "cpu":
        most = WIDENED[name] * rows.size / 8 if name in WIDENED else raw.size * 1.04
        assert weight_bytes(program._engine.executable) < most
        program.save(tmp_path / "file")
        again = snell.load(tmp_path / "file", device="reference")
        inputs = {"ids": np.arange(64, dtype=np.int32), "x": normal(1, 512)}
        np.testing.assert_array_equal(again(**inputs)["rows"], expected)


@pytest.mark.parametrize("kind", MINIFLOATS, ids=MINIFLOATS.values())
def test_minifloats_agree_with_ml_dtypes_on_every_bit_pattern_and_every_tie(kind, device):
    dtype = getattr(ml_dtypes, MINIFLOATS[kind])
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8)
    values = codes.view(dtype).astype(np.float32)
    finite = np.sort(values[np.isfinite(values)])
    ties = (finite[1:] + finite[:-1]) / 2
    near = (np.nextafter(ties, np.float32(x)) for x in (np.inf, -np.inf))
    inputs = np.concatenate([finite, ties, *near, [1e30, -np.inf, 1e-40]], dtype=np.float32)

    def both(codes, inputs):
        return kind.decode(codes), kind.encode(inputs).to(snell.u8)

    decoded, encoded = snell.jit(both, device=device)(codes, inputs)
    np.testing.assert_array_equal(decoded, values)
    assert (np.signbit(decoded) == np.signbit(values))[~np.isnan(values)].all()
    saturated = inputs.clip(-kind.largest, kind.largest)
    np.testing.assert_array_equal(encoded, saturated.astype(dtype).view(np.uint8))


def rounded(x, scales, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return (
        (x / np.where(scales == 0, 1, scales)).clip(-largest, largest).astype(dtype).astype(x.dtype)
    )


def fp8(weights, dtype):
    scales = abs(weights).max(1, keepdims=True) / float(ml_dtypes.finfo(dtype).max)
    return rounded(weights, scales, dtype) * scales


def mxfp4(weights):
    largest = abs(blocks := weights.reshape(-1, 32)).max(1, keepdims=True)
    scales = np.ldexp(np.float32(1), np.frexp(largest)[1] - 3)
    return rounded(blocks, scales, ml_dtypes.float4_e2m1fn) * scales


def nvfp4(weights):
    wanted = abs(blocks := weights.reshape(-1, 16)).max(1, keepdims=True) / 6
    scales = rounded(wanted, overall := wanted.max() / 448, ml_dtypes.float8_e4m3fn) * overall
    return rounded(blocks, scales, ml_dtypes.float4_e2m1fn) * scales


ORACLES = {
    "fp8_e4m3": (lambda x: fp8(x, ml_dtypes.float8_e4m3fn), 8.2),
    "fp8_e5m2": (lambda x: fp8(x, ml_dtypes.float8_e5m2), 8.2),
    "mxfp4": (mxfp4, 4.3),
    "nvfp4": (nvfp4, 4.7),
}


@pytest.mark.parametrize(("name", "device"), [*on_each_device(ORACLES, ["nvfp4", "fp8_e4m3"])])
def test_low_precision_weights_are_those_of_their_definitions(name, device):
    weights = (normal(64, 256) * 2.0 ** np.linspace(-8, 4, 64, endpoint=False)[:, None]).astype(
        ml_dtypes.bfloat16
    )
    weights[3], weights[4, :32], (oracle, bits) = 0, 0, ORACLES[name]
    rows, program = table_and_product(lambda g: nn.quantise(g.weight("w", weights), name), device)
    np.testing.assert_array_equal(rows, oracle(weights.astype(np.float32)).reshape(64, -1))
    if device == "cpu":
        assert weight_bytes(program._engine.executable) * 8 / weights.size < bits
