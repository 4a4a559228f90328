"""What sentence-transformers puts after a transformer: pooling, and layers on the pooled vector."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from snell import ModelError
from snell.models import checkpoint
from snell.models.files import Files
from snell.tasks.traced import Floats

Layer = Callable[[Floats], Floats]  # of a row for each text

# Each takes a row for each token, and those tokens' places in the text, which count from 1.
POOLINGS: dict[str, Callable[[Floats, Floats], Any]] = {
    "cls": lambda x, _: x[0],
    "max": lambda x, _: x.max(0),
    "mean": lambda x, _: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, _: x.sum(0) / math.sqrt(len(x)),
    "weightedmean": lambda x, places: (x * places[:, None]).sum(0) / places.sum(),
    "lasttoken": lambda x, _: x[-1],
}
# Older files have a flag for each, and their vectors are joined in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


_erf = np.vectorize(math.erf, [np.float32])
_ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    includes_prompt: bool = True

    def __call__(self, tokens: Floats, prompt_tokens: int) -> Floats:
        """If a text has nothing after its prompt, its last token stands for it."""
        start = 0 if self.includes_prompt else min(prompt_tokens, len(tokens) - 1)
        places = np.arange(start + 1, len(tokens) + 1, dtype=np.float32)
        return np.concatenate([POOLINGS[mode](tokens[start:], places) for mode in self.modes])


def pooling(files: Files) -> Pooling:
    config = files.json("config.json", required=True)
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(flag)]
    stated = config.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, stated if isinstance(stated, list) else [stated]))
    for mode in (x for x in modes if x not in POOLINGS):
        raise ModelError(f"the pooling of {files.model} is {mode!r}, not one of {list(POOLINGS)}")
    return Pooling(modes, bool(config.get("include_prompt", True)))


def normalised(x: Floats) -> Floats:
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12))


class _Tensors:
    def __init__(self, files: Files) -> None:
        self.name, self.stored = files.model, checkpoint.read(files).tensors

    def __getitem__(self, name: str) -> Floats:
        if name not in self.stored:
            raise ModelError(f"{self.name} lacks the tensor {name}")
        return np.asarray(self.stored[name].read(), np.float32)


def _dense(files: Files, config: Mapping[str, Any]) -> Layer:
    named = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = _ACTIVATIONS.get(named.rpartition(".")[2])
    if activation is None or not named.startswith("torch."):
        raise ModelError(f"{files.model} has the activation {named:.80}, which isn't supported")
    tensors = _Tensors(files)
    weight = tensors["linear.weight"]
    bias = tensors["linear.bias"] if config.get("bias", True) else 0
    has_residual = config.get("use_residual", False)
    is_square = weight.shape[0] == weight.shape[-1]
    projection = tensors["residual.weight"] if has_residual and not is_square else None

    def dense(x: Floats) -> Floats:
        result = activation(x @ weight.T + bias)
        if has_residual:
            result = result + (x if projection is None else x @ projection.T)
        return np.asarray(result, np.float32)

    return dense


def _layer_norm(files: Files, _: Mapping[str, Any]) -> Layer:
    tensors = _Tensors(files)
    weight, bias = tensors["norm.weight"], tensors["norm.bias"]

    def layer_norm(x: Floats) -> Floats:
        centred = x - x.mean(-1, keepdims=True)
        return np.asarray(centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias)

    return layer_norm


# By the names of their classes. Each is made from its folder and its config.
LAYERS: dict[str, Callable[[Files, Mapping[str, Any]], Layer]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda *_: normalised,
}
