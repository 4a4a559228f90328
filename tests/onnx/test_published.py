"""Published models and exports of real ones, beside ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from peers.onnx_files import MODELS, QUANTISED, letters, phonemes, pixels, tokens

import snell
import snell.onnx

pytestmark = pytest.mark.slow


def error(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def errors(model, feeds):
    ours, theirs = snell.onnx.InferenceSession(model), onnxruntime.InferenceSession(model)
    return [error(ours.run(None, x)[0], theirs.run(None, x)[0]) for x in feeds]


def padded_batch():
    feed = {name: np.repeat(x, 3, 0) for name, x in tokens(21).items()}
    feed["attention_mask"][1, 9:] = 0
    return feed


def test_an_encoder_takes_any_size():
    assert max(errors(MODELS["MiniLM"][0](), [padded_batch(), tokens(1), tokens(512)])) < 1e-5


def test_a_quantised_encoder_is_as_near_to_f32_as_in_onnx_runtime():
    """One byte that rounds the other way changes those of all later layers."""
    path, feed = QUANTISED["MiniLM, quantised"][0](), tokens()
    (exact,) = onnxruntime.InferenceSession(MODELS["MiniLM"][0]()).run(None, feed)
    (ours,) = snell.onnx.InferenceSession(path).run(None, feed)
    (theirs,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert error(ours, exact) < 1.1 * error(theirs, exact)


def test_a_voice_whose_length_depends_on_its_text():
    assert max(errors(MODELS["Piper"][0](), [phonemes(41), phonemes(63)])) < 1e-3


def test_a_voice_with_a_harmonic_source_agrees_part_by_part():
    """Its sound is chaotic: the source sums its pitch over time, and the network then reads the
    phases of bins that hold only rounding errors. So each part gets ONNX Runtime's own input."""
    model, feed = onnx.load(MODELS["Kokoro"][0]()), letters(12)
    made = {x.name.removeprefix("/decoder/decoder/generator/"): x for x in model.graph.node}
    pitch, source = made["f0_upsamp/Resize"].input[0], made["STFT"].input[0]
    pinned = pitch, source, made["Concat_3"].output[0]
    compared = "waveform", pitch, source, made["STFT"].output[0]
    extra = dict.fromkeys([*compared[1:], *pinned])
    model.graph.output.extend(helper.make_tensor_value_info(x, 1, None) for x in extra)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    expected = dict(zip(["waveform", *extra], theirs.run(None, feed), strict=True))
    for node in model.graph.node:
        node.input[:] = [f"given {x}" if x in pinned else x for x in node.input]
    for name in pinned:
        feed[f"given {name}"] = value = expected[name]
        model.graph.input.append(helper.make_tensor_value_info(f"given {name}", 1, value.shape))
    got = snell.onnx.InferenceSession(model.SerializeToString()).run(compared, feed)
    found = {name: error(x, expected[name]) for name, x in zip(compared, got, strict=True)}
    assert max(found.values()) < 1e-3, found


def test_resnet_goes_out_as_convolutions(tmp_path):
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    x = pixels()["pixel_values"]
    snell.to_onnx(snell.from_torch(model, torch.from_numpy(x)), path := tmp_path / "resnet.onnx")
    session = onnxruntime.InferenceSession(path)
    (got,) = session.run(None, {session.get_inputs()[0].name: x})
    assert error(got, model(torch.from_numpy(x)).logits.detach().numpy()) < 1e-5
    assert sum(x.op_type == "Conv" for x in onnx.load(path).graph.node) == 53
