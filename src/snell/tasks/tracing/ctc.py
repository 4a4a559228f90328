"""Traces a model that gives a letter for each frame of a waveform, as wav2vec 2.0 does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from snell import ModelError
from snell.models.stored import Checkpoint
from snell.models.tracing import loading
from snell.models.tracing.recording import record
from snell.tasks.traced import CHUNK_SECONDS, MAIN, RESULT, SOUND, Call, TracedCtc
from snell.tasks.tracing import tokenizers

FEWEST_FRAMES = 6  # PyTorch traces as if every size were 2 or more, even after pooling


def trace_ctc(
    raw: Mapping[str, Any], stored: Checkpoint, folder: Path, preprocessor: Mapping[str, Any]
) -> TracedCtc:
    config = loading.config_of(raw)
    classes: Any = transformers.MODEL_FOR_CTC_MAPPING
    if type(config) not in classes or classes[type(config)].main_input_name != "input_values":
        raise ModelError(f"{config.model_type} isn't a CTC model that takes a waveform")
    spellings = _spellings(tokenizers.read(folder, config), config.vocab_size)
    model = loading.load(classes[type(config)], config, stored)
    with loading.blamed(f"snell can't trace {type(model).__name__}"):
        extractor: Any = transformers.Wav2Vec2FeatureExtractor.from_dict(dict(preprocessor))
        hop = config.inputs_to_logits_ratio
        if getattr(config, "add_adapter", False):
            hop *= config.adapter_stride**config.num_adapter_layers
        shortest, longest = FEWEST_FRAMES * hop, CHUNK_SECONDS * extractor.sampling_rate
        # A frame more or less may take a model down another path, so both are compared.
        random = np.random.default_rng(0)
        sounds = [random.standard_normal((1, n * hop + 7), np.float32) for n in (24, 25)]
        sample = [
            Call(MAIN, {SOUND: x}, model(torch.from_numpy(x)).logits[0].numpy()) for x in sounds
        ]
        dims = {SOUND: {1: torch.export.Dim.DYNAMIC(min=shortest, max=longest)}}
        trace = record(_Pass(model), {SOUND: torch.from_numpy(sounds[0])}, dims)
    shortest = max(shortest, *(dim.lo for dim in trace.function.dims))
    return TracedCtc({MAIN: trace}, sample, spellings, extractor.do_normalize, hop, shortest)


class _Pass(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {RESULT: self.model(inputs[SOUND]).logits[0]}


def _spellings(tokenizer: Any, vocabulary: int) -> list[str]:
    if not isinstance(tokenizer, transformers.Wav2Vec2CTCTokenizer):
        raise ModelError(f"snell can't decode CTC with a {type(tokenizer).__name__}")
    unwritten = {str(tokenizer.pad_token): "", str(tokenizer.word_delimiter_token): " "}
    tokens = tokenizer.convert_ids_to_tokens(list(range(vocabulary)))
    return [unwritten.get(x, x.lower() if tokenizer.do_lower_case else x) for x in tokens]
