"""Traces the step that a causal language model takes for one token."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from snell import ModelError
from snell.models.step import SPAN_STEP
from snell.models.stored import Checkpoint
from snell.models.traced.decoder import LOGITS, POSITION, STATE, TOKEN, Sample, TracedDecoder
from snell.models.tracing import caches, limits, loading, time_steps
from snell.models.tracing.histories import StepRecorder
from snell.models.tracing.positions import Positions
from snell.models.tracing.recording import record

SAMPLE_TOKENS = 7
UNLIMITED = 1 << 20  # positions, for a model that states no limit
_LENGTHS = "max_position_embeddings", "max_target_positions", "max_seq_len", "context_length"
_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"


def class_of(raw: Mapping[str, Any]) -> tuple[Any, Any]:
    """And its config."""
    config, classes = loading.config_of(raw), raw.get("architectures")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(
            f"this architecture isn't a causal language model (model_type {config.model_type!r}, "
            f"architectures {classes!r:.80})"
        )
    with loading.blamed(f"transformers can't load its class for {config.model_type}"):
        kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_text_part = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if is_text_part else config


def trace_decoder(raw: Mapping[str, Any], stored: Checkpoint, key: str) -> TracedDecoder:
    kind, config = class_of(raw)
    model = loading.load(kind, config, stored)
    text = model.config.get_text_config(decoder=True)
    with loading.blamed(f"snell can't trace {kind.__name__}"):
        longest = _positions(model, text)
        tokens = _sample_tokens(text, min(longest, SAMPLE_TOKENS))
        result = model(input_ids=torch.tensor([tokens]), use_cache=True)
        time_steps.hold_to_limits(model)
        step = _Step(model, result)
        inputs = {TOKEN: torch.tensor([tokens[:1]]), POSITION: torch.tensor(1)}
        inputs["places"] = torch.empty(
            example := (longest - 1) // SPAN_STEP * SPAN_STEP or longest - 1
        )
        inputs |= {STATE + path: x.clone() for path, x in caches.states(step.used).items()}
        dims = {"places": {0: torch.export.Dim.DYNAMIC(max=longest)}}
        trace = record(step, inputs, dims, StepRecorder)
    spans = limits.spans(trace, example, longest)
    longest = limits.positions(trace, tokens[0], spans.stop - 1)
    logits = result.logits[0].numpy()
    settings = raw.get("text_config") or raw
    return TracedDecoder(
        trace, key, settings, spans, longest, logits.shape[-1], Sample(tokens, logits)
    )


class _Step(torch.nn.Module):
    def __init__(self, model: Any, result: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        taken = inspect.signature(model.forward).parameters
        names = [x for x in _CACHE_NAMES if x in taken]
        found = [result[x] for x in _CACHE_NAMES if result.get(x) is not None]
        if not (names and found):
            raise ModelError("it keeps no cache of the tokens that it has read")
        self.argument, self.used = names[0], found[0]

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        given = {x.removeprefix(STATE): y for x, y in inputs.items() if x.startswith(STATE)}
        with Positions(inputs[POSITION], inputs["places"].shape[0]) as positions:
            cache = caches.like(self.used, positions, inputs["places"], given)
            result = self.model(input_ids=inputs[TOKEN], use_cache=True, **{self.argument: cache})
        after = caches.states(next(result[x] for x in _CACHE_NAMES if result.get(x) is not None))
        for path, old in given.items():
            if after[path].shape != old.shape:
                raise ModelError(f"{path} of its cache grows with the text")
        return {LOGITS: result.logits, **{STATE + path: after[path] for path in given}}


def _positions(model: Any, config: Any) -> int:
    """A RoPE whose frequencies change with the length is held at those of a short text."""
    stated = (getattr(config, name, None) for name in _LENGTHS)
    longest = next((x for x in stated if isinstance(x, int) and x > 0), UNLIMITED)
    given = getattr(config, "rope_parameters", None) or {}
    for rope in [x for x in given.values() if isinstance(x, dict)] or [given]:
        original = rope.get("original_max_position_embeddings") or longest
        if rope.get("rope_type") == "longrope":
            longest = min(longest, original)
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        if isinstance(kinds, dict):
            module.rope_type = dict.fromkeys(kinds, "default")
        elif kinds:
            module.rope_type = "default"
    return min(longest, UNLIMITED)


def _sample_tokens(config: Any, count: int) -> list[int]:
    """None has a meaning of its own, as padding or a picture's place does."""
    special = [x for key, x in config.to_dict().items() if key.endswith(("_id", "_index"))]
    drawn = np.random.default_rng(0).permutation(config.vocab_size).tolist()
    return [x for x in drawn[: 64 + count] if x not in special][:count]
