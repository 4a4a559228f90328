"""Traces Whisper as two entry points that share state.

`listen` encodes a window of sound, and leaves its keys and values for `step`, which reads one token
and keeps its own KV cache beside them.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import cache_utils
from transformers.models.whisper import tokenization_whisper

from snell import ModelError
from snell.models.stored import Checkpoint
from snell.models.tracing import loading
from snell.models.tracing.recording import record
from snell.tasks.traced import (
    LISTEN,
    POSITION,
    RESULT,
    SOUND,
    STATE,
    STEP,
    TOKEN,
    Call,
    TracedWhisper,
)
from snell.tasks.tracing import tokenizers

SAMPLE_TOKENS = 4
HEARD, SAID = "heard", "said"  # the caches of cross-attention and of self-attention
PARTS = "keys", "values"


def trace_whisper(
    raw: Mapping[str, Any], stored: Checkpoint, folder: Path, preprocessor: Mapping[str, Any]
) -> TracedWhisper:
    config = loading.config_of(raw)
    tokenizer = tokenizers.recorded(tokenizers.read(folder, config))
    model = loading.load(transformers.WhisperForConditionalGeneration, config, stored)
    with loading.blamed("snell can't trace Whisper"):
        extractor: Any = transformers.WhisperFeatureExtractor.from_dict(dict(preprocessor))
        if extractor.feature_size != config.num_mel_bins:
            raise ModelError(
                f"preprocessor_config.json makes {extractor.feature_size} mel bins, "
                f"and the model takes {config.num_mel_bins}"
            )
        stride = model.model.encoder.conv1.stride[0] * model.model.encoder.conv2.stride[0]
        frames, random = stride * config.max_source_positions, np.random.default_rng(0)
        sound = random.uniform(-1, 1, (1, config.num_mel_bins, frames)).astype(np.float32)
        tokens = random.integers(config.vocab_size, size=(1, SAMPLE_TOKENS))
        logits = model(torch.from_numpy(sound), decoder_input_ids=torch.from_numpy(tokens)).logits
        traces = {
            LISTEN: record(_Listen(model), {SOUND: torch.from_numpy(sound)}),
            STEP: record(_Step(model), _step_inputs(config)),
        }
    steps = [
        Call(STEP, {TOKEN: tokens[0, [n]], POSITION: np.array([n])}, logits[0, n].numpy())
        for n in range(SAMPLE_TOKENS)
    ]
    return TracedWhisper(
        traces=traces,
        sample=[Call(LISTEN, {SOUND: sound}), *steps],
        tokenizer=tokenizer,
        mel_filters=extractor.mel_filters.astype(np.float32),
        hop=extractor.hop_length,
        frames=frames,
        stride=stride,
        positions=config.max_target_positions,
        language_codes=dict(tokenization_whisper.TO_LANGUAGE_CODE),
        language_names=dict(tokenization_whisper.LANGUAGES),
    )


def _state(cache: str, layer: int, part: str) -> str:
    return f"{STATE}{cache}.{layer}.{part}"


def _step_inputs(config: Any) -> dict[str, torch.Tensor]:
    inputs = {TOKEN: torch.tensor([0]), POSITION: torch.tensor([0])}
    heads = config.decoder_attention_heads
    lengths = {HEARD: config.max_source_positions, SAID: config.max_target_positions}
    for cache, length in lengths.items():
        names = (_state(cache, n, part) for n in range(config.decoder_layers) for part in PARTS)
        inputs |= {name: torch.empty(1, heads, length, config.d_model // heads) for name in names}
    return inputs


class _Listen(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        whisper, heard = self.model.model, {}
        encoded = whisper.encoder(inputs[SOUND]).last_hidden_state
        for n, layer in enumerate(whisper.decoder.layers):
            attention = layer.encoder_attn
            for part, linear in zip(PARTS, (attention.k_proj, attention.v_proj), strict=True):
                by_head = linear(encoded).unflatten(-1, (attention.num_heads, -1))
                heard[_state(HEARD, n, part)] = by_head.transpose(1, 2)
        return heard


class _FixedLayer(cache_utils.DynamicLayer):  # type: ignore[no-untyped-call]
    """It has room for every position, and leaves the rest to a mask."""

    _layer_type = None  # so that transformers doesn't register it as the class of such layers

    def __init__(self, position: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.position, self.is_initialized = keys, values, position, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self.keys = torch.index_copy(self.keys, 2, self.position, keys)  # type: ignore[arg-type]
        self.values = torch.index_copy(self.values, 2, self.position, values)  # type: ignore[arg-type]
        return self.keys, self.values


class _Step(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        config, position = self.model.config, inputs[POSITION]

        def layers(cache: str) -> list[Any]:
            return [
                _FixedLayer(position, *(inputs[_state(cache, n, part)] for part in PARTS))
                for n in range(config.decoder_layers)
            ]

        said = layers(SAID)
        caches = cache_utils.Cache(layers=said), cache_utils.Cache(layers=layers(HEARD))
        # The mask also hides what the last window left behind, so the cache needs no clearing.
        so_far = torch.arange(config.max_target_positions) <= position
        hidden = self.model.model.decoder(
            input_ids=inputs[TOKEN][None],
            position_ids=position[None],
            attention_mask=torch.where(so_far, 0.0, -math.inf)[None, None, None],
            encoder_hidden_states=torch.zeros(1, 1, config.d_model),  # its keys are cached
            cache=cache_utils.EncoderDecoderCache(*caches),
            use_cache=True,
        ).last_hidden_state
        outputs = {RESULT: self.model.proj_out(hidden)[0, 0]}
        for n, layer in enumerate(said):
            outputs |= {_state(SAID, n, part): getattr(layer, part) for part in PARTS}
        return outputs
