"""Published ONNX models and exports of others, each with a call's inputs."""

import sys
import warnings
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

EXPORTS = Path(sys.prefix, "onnx-exports")
MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def tokens(length=128):
    ids = np.random.default_rng(0).integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def pixels():
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def phonemes(length=101):
    """Every other one is a blank. The scales turn the noise off."""
    ids = np.random.default_rng(0).integers(14, 60, (1, length)) * (np.arange(length) % 2)
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def letters(length=40):
    """With a made-up voice."""
    random = np.random.default_rng(0)
    ids = np.pad(random.integers(43, 69, (1, length - 2)), [(0, 0), (1, 1)])
    style = random.standard_normal((1, 256), np.float32) / 10
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


def exported(name, feed, dims):
    """By PyTorch, with its first output, and with these of each input's dims left open."""
    if not (path := EXPORTS / f"{name.rpartition('/')[2]}.onnx").exists():
        import torch
        import transformers

        class First(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = transformers.AutoModel.from_pretrained(name)

            def forward(self, *inputs):
                return self.model(**dict(zip(feed, inputs, strict=True)))[0]

        EXPORTS.mkdir(exist_ok=True)
        inputs, axes = tuple(map(torch.from_numpy, feed.values())), dict.fromkeys(feed, dims)
        with warnings.catch_warnings(action="ignore"):
            options = {"input_names": list(feed), "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(First().eval(), inputs, partial := path.with_suffix(""), **options)
        partial.rename(path)
    return path


MODELS = {
    "MiniLM": (lambda: hf_hub_download(MINILM, "onnx/model.onnx"), tokens),
    "BERT": (
        lambda: exported("google-bert/bert-base-uncased", tokens(), {0: "batch", 1: "length"}),
        tokens,
    ),
    "ResNet-50": (lambda: exported("microsoft/resnet-50", pixels(), {0: "batch"}), pixels),
    "Piper": (lambda: hf_hub_download(*PIPER), phonemes),
    "Kokoro": (lambda: hf_hub_download(KOKORO, "onnx/model.onnx"), letters),
}
QUANTISED = {
    "MiniLM, quantised": (lambda: hf_hub_download(MINILM, "onnx/model_quantized.onnx"), tokens),
}
