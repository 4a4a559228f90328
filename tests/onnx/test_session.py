"""ONNX Runtime's interface, and what is compiled when."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support.compiling import normal
from support.onnx_models import assert_agrees, assert_close, encoder, model, oracle, source, tokens

import snell
import snell.onnx as ort
from snell.driver import building


@pytest.fixture
def builds(monkeypatch):
    found, real = [], building.build
    monkeypatch.setattr(building, "build", lambda *args: found.append(args[0]) or real(*args))
    return found


def test_it_describes_a_model_as_onnx_runtime_does():
    onnx.helper.set_model_props(proto := encoder(), {"author": "someone"})
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ours = ort.InferenceSession(source(proto), options, providers=ort.get_available_providers())
    for method in ("get_inputs", "get_outputs"):
        a, b = (
            [(x.name, x.type, x.shape) for x in getattr(y, method)()] for y in (ours, oracle(proto))
        )
        assert a == b
    assert ours.get_modelmeta().custom_metadata_map == {"author": "someone"}
    assert ours._settings.threads == 1
    with pytest.warns(RuntimeWarning, match="no provider TensorrtExecutionProvider"):
        ort.InferenceSession(source(proto), providers=["TensorrtExecutionProvider"])


def test_a_new_size_compiles_nothing_unless_it_is_one(builds):
    feeds = tokens(1, 5), tokens(1, 33), tokens(1, 2)
    session = assert_agrees(proto := encoder(), *feeds, device="cpu")
    assert len(builds) == 1
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda feed: session.run(["pooled"], feed), feeds)
    for feed, got in zip(feeds, results, strict=True):
        assert_close(got, oracle(proto).run(["pooled"], feed))
    assert_agrees(proto, tokens(2, 5), tokens(7, 9), tokens(3, 1), tokens(4, 1))
    assert len(builds) == 3


def test_sizes_may_broadcast_or_differ_whatever_their_names():
    text = "(float[n] a, float[n] b) => (float[] y) { y = Concat<axis = 0>(a, b) }"
    assert_agrees(model(text), *({"a": normal(3), "b": normal(n)} for n in (3, 4, 0)))
    proto = model("(float[n] a, float[m] b) => (float[] y) { y = Add(a, b) }")
    session = assert_agrees(proto, *({"a": normal(3), "b": normal(n)} for n in (3, 1)))
    with pytest.raises(snell.ShapeError, match=r"don't broadcast(.|\n)*in Add"):
        session.run(None, {"a": normal(3), "b": normal(4)})


def test_it_specialises_on_a_shape_until_that_keeps_changing(builds):
    proto = model("(float[1] x, int64[2] shape) => (float[] y) { y = Expand(x, shape) }")
    assert_agrees(
        proto, *({"x": normal(1), "shape": np.array([20, n])} for n in (*range(20, 30), 20))
    )
    assert len(builds) == 3


SPEECH = """(float[n] x) => (float[] y, int64[] where) {
    size = Abs(x) long = Ceil(size) total = ReduceSum<keepdims = 0>(long)
    frames = Cast<to = 7>(total) steps = Range(zero, frames, one) times = Cast<to = 1>(steps)
    column = Unsqueeze(x, second) grid = Mul(column, times) y = Sin(grid)
    signs = Greater(y, half) where = NonZero(signs) }"""
CONSTANTS = {"zero": 0, "one": 1, "second": [1], "half": np.float32(0.5)}


def test_a_size_that_depends_on_data_cuts_the_model(builds):
    feeds = [{"x": normal(n, seed=n) * 3} for n in (20, 31, 25, 40)]
    assert_agrees(model(SPEECH, **CONSTANTS), *feeds, device="cpu", tolerance=1e-4)
    assert len(builds) == 3
    assert_agrees(model(SPEECH, **CONSTANTS), {"x": np.zeros(4, "f4")}, {"x": np.ones(1, "f4")})


def test_an_initialiser_that_is_an_input_can_be_overridden():
    proto = model("(float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=normal(2))
    session = assert_agrees(proto, {"x": normal(2)}, {"x": normal(2), "w": np.ones(2, "f4")})
    assert [x.name for x in session.get_inputs()] == ["x"]
    assert [x.name for x in session.get_overridable_initializers()] == ["w"]


def test_sequences_go_in_and_out_and_no_result_is_shared():
    text = """(seq(float[]) items, float[2] x) => (seq(float[]) more, float[2] same, float[2] too) {
        more = SequenceInsert(items, x) same = Identity(x) too = Identity(x) }"""
    feed = {"items": [normal(3), normal(1, 2)], "x": normal(2)}
    more, *rest = assert_agrees(model(text), feed).run(None, feed)
    arrays = [*more, *rest, *feed["items"], feed["x"]]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_bad_arguments_are_named():
    session, feed = ort.InferenceSession(source(encoder()), device="reference"), tokens(2, 3)
    listed = {name: x.tolist() for name, x in feed.items()}
    assert_close(session.run(None, listed), session.run([], feed))
    for outputs, given, kind, message in [
        (["logits"], feed, snell.ArgumentError, "no output 'logits'"),
        (None, {"ids": feed["ids"]}, snell.ArgumentError, "input 'mask' is missing"),
        (None, feed | {"other": 1}, snell.ArgumentError, "no input 'other'"),
        (None, feed | {"ids": feed["ids"].astype("i4")}, snell.DTypeError, "must be int64"),
        (None, feed | {"ids": feed["ids"][0]}, snell.ShapeError, r"has shape \(3,\)"),
        (None, feed | {"ids": feed["ids"] + 50}, snell.OutOfRangeError, "in Gather"),
        (None, tokens(1, 41), snell.ShapeError, "in Add"),
    ]:
        with pytest.raises(kind, match=message):
            session.run(outputs, given)


def test_a_call_can_be_terminated():
    text = """(float[1] x) => (float[1] y) { y = Loop("", yes, x)
        <body = b (int64 i, bool go, float[1] h)
        => (bool more, float[1] next) { more = Identity(go) next = Neg(h) }> }"""
    session = ort.InferenceSession(source(model(text, yes=True)), device="reference")
    options = ort.RunOptions()
    threading.Timer(0.3, setattr, [options, "terminate", True]).start()
    with pytest.raises(snell.SnellError, match="`terminate` is set"):
        session.run(None, {"x": normal(1)}, options)


def test_it_needs_no_pytorch_and_snell_itself_no_onnx(tmp_path):
    onnx.save(encoder(), path := tmp_path / "model.onnx")
    code = f"""
import sys, snell
assert "onnx" not in sys.modules
snell.from_onnx({str(path)!r})
assert "torch" not in sys.modules and "onnxruntime" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
    code = f"import sys, snell; sys.modules['onnx'] = None; snell.from_onnx({str(path)!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "install snell's `onnx` extra" in done.stderr.splitlines()[-1]
