"""Traces a model's pass over a batch of whole texts, which are padded at their ends."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from snell import ModelError
from snell.ir.symbolic import Var
from snell.models.stored import Checkpoint
from snell.models.traced.trace import Trace
from snell.models.tracing import loading
from snell.models.tracing.recording import record
from snell.tasks import traced
from snell.tasks.traced import IDS, MAIN, MASK, RESULT, TYPES, Call, Floats, Reading, TracedEncoder
from snell.tasks.tracing import tokenizers

SAMPLE_LENGTHS = 13, 7, 4
UNSTATED = 8192  # tokens, for a model that states no limit
LONGEST = 1 << 17
_CLASSES = {
    traced.FEATURES: transformers.MODEL_MAPPING,
    traced.CLASSES: transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    traced.NEXT_TOKEN: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
}


def trace_encoder(
    raw: Mapping[str, Any],
    stored: Checkpoint,
    folder: Path,
    reading: Reading,
    tokenizer_options: Mapping[str, Any],
) -> TracedEncoder:
    config = loading.config_of(raw)
    kind = _class_of(config, reading.task)
    tokenizer = tokenizers.read(folder, config, tokenizer_options)
    model = loading.load(kind, config, stored)
    text = model.config.get_text_config()
    longest = _longest(model, tokenizer, reading.longest)
    if getattr(text, "pad_token_id", None) is None:  # a classifier finds a text's end by it
        text.pad_token_id = -1 if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    padding = max(text.pad_token_id, 0)
    with loading.blamed(f"snell can't trace {kind.__name__}"):
        whole = _Pass(model, reading, TYPES in tokenizer.model_input_names)
        texts = _sample_texts(text, tokenizer, longest)
        alone = [whole.run(_padded([x], padding))[0] for x in texts]
        batch = _padded(texts, padding)
        counted = batch[MASK] == 1 if reading.task == traced.FEATURES else ...
        expected = np.concatenate(alone) if reading.task == traced.FEATURES else np.stack(alone)
        leak = np.abs(whole.run(batch)[counted] - expected).max()
        can_pad = not reading.answers and leak <= 1e-4 * np.abs(expected).max()
        dims = {
            0: torch.export.Dim.DYNAMIC(max=traced.MOST_TEXTS),
            1: torch.export.Dim.DYNAMIC(max=longest),
        }
        inputs = {name: torch.from_numpy(x) for name, x in batch.items()}
        trace = record(whole, inputs, dict.fromkeys(inputs, dims))
    sample = [Call(MAIN, _padded(texts[-1:], padding), alone[-1][None])]
    if can_pad:
        sample.append(Call(MAIN, batch, expected, counted))
    return TracedEncoder(
        traces={MAIN: trace},
        sample=sample,
        tokenizer=tokenizers.recorded(tokenizer),
        longest=_longest_traced(trace, batch[IDS].shape),
        vocabulary=text.vocab_size,
        features=expected.shape[-1],
        padding=padding if can_pad else None,
    )


class _Pass(torch.nn.Module):
    def __init__(self, model: Any, reading: Reading, has_types: bool) -> None:
        super().__init__()
        self.model, self.reading = model, reading
        taken = inspect.signature(model.forward).parameters
        self.has_types = has_types and TYPES in taken
        wanted = {"use_cache": False, "logits_to_keep": 1}
        self.options = {name: x for name, x in wanted.items() if name in taken}
        model.config.use_cache = False

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        given = {name: x for name, x in inputs.items() if name != TYPES or self.has_types}
        for other in inputs.values():  # or each would have dims of its own
            for size, common in zip(other.shape, inputs[IDS].shape, strict=True):
                torch._check(size == common)  # type: ignore[no-untyped-call]
        result = self.model(**given, **self.options, return_dict=True)
        if self.reading.task == traced.FEATURES:
            return {RESULT: result.last_hidden_state}
        if self.reading.task == traced.CLASSES:
            return {RESULT: result.logits}
        return {RESULT: torch.stack([result.logits[:, -1, x] for x in self.reading.answers], -1)}

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> Floats:
        result: Floats = self({x: torch.from_numpy(y) for x, y in inputs.items()})[RESULT].numpy()
        return result


def _class_of(config: Any, task: str) -> Any:
    """Of a model that also has a decoder, the encoder alone gives features."""
    classes: Any = _CLASSES[task]
    if task == traced.FEATURES and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        classes = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if type(config) not in classes:
        raise ModelError(f"transformers has no class of {config.model_type} for {task}")
    with loading.blamed(f"transformers can't load its class for {config.model_type}"):
        found = classes[type(config)]
    kind = found[0] if isinstance(found, tuple) else found
    if IDS not in inspect.signature(kind.forward).parameters:
        raise ModelError(f"{kind.__name__} doesn't read text")
    return kind


def _longest(model: Any, tokenizer: Any, asked: int | None) -> int:
    """Never past the positions that the model has, whatever is asked."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    positions = positions if isinstance(positions, int) and positions > 0 else LONGEST
    for name, module in model.named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            positions = min(positions, module.num_embeddings - module.padding_idx - 1)
    longest = min(asked or int(tokenizer.model_max_length), positions, LONGEST)
    return UNSTATED if longest == LONGEST and not asked else longest


def _longest_traced(trace: Trace, example: tuple[int, ...]) -> int:
    """A model may take another path for a text that is longer than its example."""
    texts, tokens = (size.atom for size in trace.inputs[IDS].shape)
    assert isinstance(texts, Var) and isinstance(tokens, Var)
    for length in range(example[1], tokens.hi):
        sizes = {texts: example[0], tokens: length + 1}
        if any(x.slack.evaluate(sizes) < 0 for x in trace.function.guards):
            return length
    return tokens.hi


def _sample_texts(config: Any, tokenizer: Any, longest: int) -> list[list[int]]:
    """Random words, between the special tokens that a model may look for."""
    around = tokenizer("")[IDS]
    reserved = {*tokenizer.all_special_ids, config.pad_token_id}
    drawn = np.random.default_rng(0).integers(config.vocab_size, size=256).tolist()
    words = (x for x in drawn if x not in reserved)
    counts = (max(min(n, longest) - len(around), 1) for n in SAMPLE_LENGTHS)
    return [[*around[:1], *(next(words) for _ in range(n)), *around[1:]] for n in counts]


def _padded(texts: Sequence[list[int]], padding: int) -> dict[str, NDArray[np.int64]]:
    lengths = np.array([len(x) for x in texts])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, padding, np.int64)
    ids[mask] = np.concatenate(texts)
    return {IDS: ids, MASK: mask.astype(np.int64), TYPES: np.zeros_like(ids)}
