"""Files that are unusual, damaged or beyond snell."""

import os

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from support.compiling import normal
from support.onnx_models import assert_agrees, encoder, model, source, tokens

import snell
import snell.onnx

PLAIN = "(float[2, 40] x) => (float[2, 30] y) { z = MatMul(x, w) y = Relu(z) }"


def refusal(given, kind=snell.ModelError):
    with pytest.raises(kind) as caught:
        snell.from_onnx(source(given))
    return str(caught.value)


def test_all_that_is_unknown_is_listed_at_once():
    text = """(float[2] x) => (float[2] y) { [first] a = local.Odd(x) [second] b = local.Odd(a)
        [third] c = Relu<leak = 1>(b)
        y = If(c) <then_branch = t () => (float[2] p) { [inner] p = Unheard(x) },
                   else_branch = e () => (float[2] q) { q = Neg(x) }> }"""
    lines = refusal(model(text), snell.UnsupportedError).splitlines()[1:]
    assert len(lines) == 3
    assert lines[0] == "  local.Odd: snell lacks this operator (node 'first', node 'second')"
    assert "'leak'" in lines[1] and "node 'third'" in lines[1]
    assert "Unheard" in lines[2] and "node 'inner'" in lines[2]


@pytest.mark.parametrize(("opset", "limit"), [(99, "up to 29"), (5, "from 7 on")])
def test_an_unknown_opset_is_refused_with_its_nodes(opset, limit):
    proto = model("(float[2] x) => (float[2] y) { [sum] y = Add(x, x) }", opset)
    assert f"its opset is {opset}, and snell knows {limit} (node 'sum')" in refusal(
        proto, snell.UnsupportedError
    )


def test_nodes_may_be_out_of_order_but_make_no_cycle():
    head = "(float[2] x) => (float[2] y)"
    assert_agrees(model(head + "{ y = Neg(a) a = Exp(x) }"), {"x": normal(2)})
    message = refusal(model(head + "{ [up] y = Add(x, a) [down] a = Exp(y) }"))
    assert "make a cycle" in message and "node 'up'" in message and "node 'down'" in message
    again = '<domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }'
    assert "'F' calls itself" in refusal(model(head + "{ y = local.F(x) }", 21, again))
    assert "is 'a', which nothing gives" in refusal(model(head + "{ y = Neg(a) }"))


def test_what_is_no_model_is_named(tmp_path):
    path, data = tmp_path / "model.onnx", source(encoder())
    assert "No such file" in refusal(path)
    for contents, problem in [
        (b"", "it is empty"),
        (data[: len(data) // 2], "it is truncated"),
        (b"<html>Not found</html>", "isn't an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        path.write_bytes(contents)
        assert f"{path} can't be loaded: " in (message := refusal(path)) and problem in message
    assert "isn't a regular file" in refusal(tmp_path)


DATA = source(encoder(width=2, positions=4, words=50))


@settings(max_examples=150)
@given(st.integers(0, len(DATA) - 1), st.integers(0, 255), st.booleans())
def test_a_damaged_file_runs_or_is_refused(place, byte, is_cut):
    data = DATA[:place] + (b"" if is_cut else bytes([byte]) + DATA[place + 1 :])
    try:
        results = snell.onnx.InferenceSession(data, device="reference").run(None, tokens(2, 3))
    except snell.SnellError as error:
        assert str(error)
    else:
        assert not is_cut or len(results) == 2


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    proto = model(PLAIN, w=normal(40, 30))
    onnx.save(proto, path := folder / "model.onnx", save_as_external_data=True, location="w.bin")
    return path


def relocated(path, location):
    proto = onnx.load(path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(source(proto))
    return path


def test_external_data_is_read_from_beside_the_model_or_from_a_hubs_cache(external, tmp_path):
    feed = {"x": normal(2, 40)}
    (expected,) = assert_agrees(external, feed).run(None, feed)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.bin"):
        (snapshot / name).symlink_to(external.with_name(name))
    session = snell.onnx.InferenceSession(snapshot / "model.onnx", device="reference")
    external.with_name("w.bin").write_bytes(b"")
    np.testing.assert_array_equal(session.run(None, feed)[0], expected)


def test_external_data_that_is_missing_short_or_elsewhere_is_refused(external, tmp_path):
    assert "give the model's path" in refusal(external.read_bytes())
    outside = external.with_name("w.bin").rename(tmp_path / "w.bin")
    assert "'w' has its data in 'w.bin', and there is no such file" in refusal(external)
    external.with_name("link").symlink_to(outside)
    for location in ("../w.bin", str(outside), "link", "a/../../w.bin", "C:\\w.bin"):
        assert "outside the model's folder" in refusal(relocated(external, location))
    external.with_name("w.bin").write_bytes(os.urandom(100))
    assert "doesn't hold them: it has 100" in refusal(relocated(external, "w.bin"))


def test_sparse_and_narrow_initialisers():
    proto = model(PLAIN)
    values, places = (
        numpy_helper.from_array(normal(3), "w"),
        numpy_helper.from_array(np.array([1, 45, 1199])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [40, 30]))
    assert_agrees(proto, {"x": normal(2, 40)})
    text = PLAIN.replace("z = ", "w = DequantizeLinear(codes, scale) z = ")
    for element in (onnx.TensorProto.INT4, onnx.TensorProto.FLOAT8E4M3FN):
        codes = (normal(40, 30) * 2).astype(helper.tensor_dtype_to_np_dtype(element))
        assert_agrees(model(text, codes=codes, scale=np.float32(0.5)), {"x": normal(2, 40)})


def test_strings_are_refused_by_type():
    proto = model("(string[2] x) => (string[2] y) { y = Identity(x) }")
    assert "no tensors of string" in refusal(proto, snell.UnsupportedError)
