"""Reads a checkpoint's config.json, and refuses by name whatever would change the mathematics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snell import ModelError

# Keys that are supported only when absent, null, or at one of these values.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    **dict.fromkeys(
        ("attention_multiplier", "attn_logit_softcapping", "clip_qkv", "final_logit_softcapping"),
        (),
    ),
    **dict.fromkeys(
        ("query_pre_attn_scalar", "quantization", "quantization_config", "sliding_window"), ()
    ),
    **dict.fromkeys(
        ("embedding_multiplier", "logit_scale", "logits_scaling", "residual_multiplier"), (1,)
    ),
    **dict.fromkeys(("alibi", "no_rope_layers", "num_experts", "num_local_experts"), (False,)),
    **dict.fromkeys(
        ("qk_layernorm", "qk_norm", "rope_interleaved", "rope_traditional", "use_qk_norm"), (False,)
    ),
}
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    positions: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    rope_type: str
    rope: Mapping[str, float]

    @staticmethod
    def parse(raw: Mapping[str, Any]) -> "Config":
        architectures = str(raw.get("architectures") or "LlamaForCausalLM").lower()
        if raw.get("model_type") != "llama" or "llamaforcausallm" not in architectures:
            found = (
                f"model_type {raw.get('model_type')!r}, architectures {raw.get('architectures')}"
            )
            raise ModelError(
                f"this architecture isn't supported ({found}): snell runs LlamaForCausalLM"
            )
        for key, allowed in _FIXED.items():
            if raw.get(key) is not None and raw[key] not in allowed:
                raise ModelError(
                    f"config.json sets {key} to {raw[key]!r:.80}, which isn't supported"
                )
        hidden, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
        kv_heads, head_dim = (
            _count(raw, "num_key_value_heads", heads),
            _count(raw, "head_dim", hidden // heads),
        )
        if heads % kv_heads or head_dim % 2:
            raise ModelError(
                f"config.json needs num_attention_heads ({heads}) to be a multiple of "
                f"num_key_value_heads ({kv_heads}), and an even head_dim ({head_dim})"
            )
        return Config(
            _count(raw, "vocab_size"),
            hidden,
            _count(raw, "intermediate_size"),
            _count(raw, "num_hidden_layers"),
            heads,
            kv_heads,
            head_dim,
            _count(raw, "max_position_embeddings", 2048),
            0 if raw.get("rms_norm_eps") == 0 else _number(raw, "rms_norm_eps", 1e-6),
            _flag(raw, "attention_bias"),
            _flag(raw, "mlp_bias"),
            _flag(raw, "tie_word_embeddings"),
            *_rope(raw),
        )

    @property
    def parameters(self) -> int:
        """In its matrices."""
        layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate_size
        return self.hidden_size * (self.layers * layer + self.vocabulary * (1 if self.tied else 2))

    @property
    def cached_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def frequencies(self) -> NDArray[np.float32]:
        """The angle by which each pair of features turns from one position to the next."""
        rope, exponents = (
            self.rope,
            np.arange(0, self.head_dim, 2, dtype=np.float32) / self.head_dim,
        )
        base = 1 / (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
        kept: Any = float(self.rope_type == "default")
        if (
            self.rope_type == "llama3"
        ):  # short waves stay, long ones stretch, and those between blend
            waves = rope["original_max_position_embeddings"] * base / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((waves - low) / (high - low), 0, 1) if high > low else waves > low
        return np.asarray(base * kept + base / rope.get("factor", 1) * (1 - kept), np.float32)


def _number(raw: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if raw.get(key) is None else raw[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"config.json needs a positive number for {key}, and has {value!r:.80}")
    return value


def _flag(raw: Mapping[str, Any], key: str) -> bool:
    if raw.get(key) not in (None, False, True):
        raise ModelError(f"config.json needs true or false for {key}, and has {raw[key]!r:.80}")
    return bool(raw.get(key))


def _count(raw: Mapping[str, Any], key: str, default: int | None = None) -> int:
    if (value := _number(raw, key, default)) != int(value):
        raise ModelError(f"config.json needs a whole number for {key}, and has {value}")
    return int(value)


def _rope(raw: Mapping[str, Any]) -> tuple[str, dict[str, float]]:
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := raw.get(key) or {}, dict):
        raise ModelError(f"config.json sets {key} to {given!r:.80}, which isn't supported")
    kind = str(given.get("rope_type") or given.get("type") or "default")
    if kind not in _ROPE_KEYS:
        raise ModelError(
            f"config.json's {key} has type {kind!r}; snell supports {', '.join(_ROPE_KEYS)}"
        )
    for extra in given.keys() - {"rope_type", "type", "rope_theta", *_ROPE_KEYS[kind]}:
        if given[extra] is not None and given[extra] not in _FIXED.get(extra, ()):
            raise ModelError(
                f"config.json's {key} sets {extra}, which isn't supported for type {kind!r}"
            )
    if raw.get(trained := "original_max_position_embeddings"):
        given = given | {trained: raw[trained]}  # it wins in transformers too
    theta = _number(given, "rope_theta", _number(raw, "rope_theta", 10000))
    return kind, {"rope_theta": theta} | {name: _number(given, name) for name in _ROPE_KEYS[kind]}
