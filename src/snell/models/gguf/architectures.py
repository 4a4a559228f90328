"""What each of llama.cpp's architectures adds to the settings that they all have.

A function takes those settings, as config.json would have them, the file's own keys, and the names
of its tensors. It gives further settings.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from snell.models.config import Config
from snell.models.families.gemma import Gemma2

Settings = dict[str, Any]
Names = Container[str]
_GATINGS = {1: "softmax", 2: "sigmoid"}
_GEMMA2 = "sliding_window", "attn_logit_softcapping", "final_logit_softcapping"
_POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
_GATE_WITH_UP = {"mlp.gate_up_proj": "ffn_up"}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    settings: Callable[[Settings, Config, Names], Settings] = lambda *_: {}
    names: Mapping[str, str] = field(default_factory=dict)  # of tensors, where they are its own
    is_paired: bool = False  # whether the converter made neighbours of the rows that turn together


def _counts(keys: Config, **names: str) -> Settings:
    return {ours: keys.count(key, zero=True) for ours, key in names.items()}


def _for_each_layer(raw: Settings, keys: Config, key: str) -> list[int]:
    layers = raw["num_hidden_layers"]
    listed = keys.numbers(key) if isinstance(keys.get(key), list) else [keys.count(key)] * layers
    if len(listed) < layers:
        keys.refuse(key, f": there are {layers} layers")
    return [int(x) for x in listed[:layers]]


def _turned(raw: Settings, keys: Config) -> Settings:
    """Half a feature more survives the rounding of a product."""
    width = raw["head_dim"] or raw["hidden_size"] // raw["num_attention_heads"]
    turned = keys.count("rope.dimension_count", int(width))
    return {"partial_rotary_factor": min((turned + 0.5) / width, 1)}


def _window_pattern(raw: Settings, keys: Config) -> Settings:
    """A period, or a flag for each layer."""
    key, kinds = "attention.sliding_window_pattern", ("full_attention", "sliding_attention")
    if isinstance(pattern := keys.get(key), list):
        return {"layer_types": [kinds[bool(x)] for x in pattern]}
    if pattern is None:
        return {}
    period, layers = keys.count(key), range(raw["num_hidden_layers"])
    return {"layer_types": [kinds[(n + 1) % period != 0] for n in layers]}


def _recurrent_layers(raw: Settings, keys: Config, kind: str) -> Settings:
    """They have no heads for keys."""
    heads = _for_each_layer(raw, keys, "attention.head_count_kv")
    if len(set(heads) - {0}) > 1:
        keys.refuse("attention.head_count_kv")
    types = ["full_attention" if count else kind for count in heads]
    return {"layer_types": types, "num_key_value_heads": max(heads) or None}


def _routing(keys: Config, gating: int) -> Settings:
    if (given := keys.count("expert_gating_func", 0, zero=True) or gating) not in _GATINGS:
        keys.refuse("expert_gating_func")
    scale = keys.number("expert_weights_scale", 0, zero=True) or 1
    return {"scoring_func": _GATINGS[given], "routed_scaling_factor": scale}


def _llama(raw: Settings, keys: Config, _: Names) -> Settings:
    return {"model_type": "mistral"} if raw["sliding_window"] else {}


def _qwen3_moe(raw: Settings, keys: Config, _: Names) -> Settings:
    """All of its layers have experts."""
    inner = raw["intermediate_size"] or 1
    share = raw["moe_intermediate_size"] or inner // (raw["num_experts_per_tok"] or 1)
    found = {"norm_topk_prob": True, "intermediate_size": inner, "moe_intermediate_size": share}
    return found | _counts(keys, num_experts="expert_count")


def _gemma(raw: Settings, keys: Config, largest: int) -> Settings:
    """No key holds the scale of the scores, so llama.cpp goes by the number of layers too."""
    width = raw["hidden_size"] // raw["num_attention_heads"]
    scalar = width if raw["num_hidden_layers"] == largest else raw["head_dim"] or width
    return {"query_pre_attn_scalar": scalar} | _window_pattern(raw, keys)


def _gemma2(raw: Settings, keys: Config, _: Names) -> Settings:
    """Early files lack some keys."""
    return {key: raw[key] or Gemma2.usual[key] for key in _GEMMA2} | _gemma(raw, keys, 46)


def _gemma4(raw: Settings, keys: Config, tensors: Names) -> Settings:
    found = _window_pattern(raw, keys)
    types = found.get("layer_types", [])
    near = keys.count("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if keys.count(key, near) != near:
            keys.refuse(key, f": a head has {near} features")
    widths = [near if x == "sliding_attention" else raw["head_dim"] for x in types]
    heads = _for_each_layer(raw, keys, "attention.head_count_kv")
    inners = _for_each_layer(raw, keys, "feed_forward_length")
    names = "head_dim", "num_key_value_heads", "intermediate_size"
    shapes = enumerate(zip(widths, heads, inners, strict=False))
    shared = keys.count("attention.shared_kv_layers", 0, zero=True)
    far = (n for n, x in enumerate(types[: len(types) - shared]) if x == "full_attention")
    own = (f"blk.{n}.attn_{x}.weight" for n in far for x in ("v", "qkv"))
    thetas = {"full_attention": raw["rope_theta"], "sliding_attention": raw["rope_local_base_freq"]}
    ropes = {kind: {"rope_theta": x} for kind, x in thetas.items()}
    ropes["full_attention"] |= (raw["rope_scaling"] or {}) | {"rope_freqs": raw["rope_freqs"]}
    return found | {
        "per_layer_config": {n: dict(zip(names, x, strict=True)) for n, x in shapes},
        "intermediate_size": inners[0],
        "num_key_value_heads": heads[0],
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": not any(name in tensors for name in own),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", zero=True),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "num_experts": keys.count("expert_count", 0, zero=True),
        "top_k_experts": raw["num_experts_per_tok"],
        "rope_parameters": ropes,
        "rope_freqs": None,
    }


def _gpt_oss(raw: Settings, keys: Config, _: Names) -> Settings:
    found = {"intermediate_size": raw["moe_intermediate_size"], "rope_parameters": None}
    return found | _counts(keys, num_experts="expert_count") | _window_pattern(raw, keys)


def _phi3(raw: Settings, keys: Config, _: Names) -> Settings:
    """llama.cpp gives it no window."""
    return _turned(raw, keys) | {"sliding_window": None, "original_max_position_embeddings": None}


def _smollm3(raw: Settings, keys: Config, _: Names) -> Settings:
    listed = keys.get("attention.rope_pattern")
    return {"no_rope_layers": [int(bool(x)) for x in listed] if isinstance(listed, list) else None}


def _glm4(raw: Settings, keys: Config, _: Names) -> Settings:
    width = raw["head_dim"] or raw["hidden_size"] // raw["num_attention_heads"]
    return _turned(raw, keys) | {"head_dim": width}


def _shared_experts(keys: Config, gating: int) -> Settings:
    return _routing(keys, gating) | {
        "n_routed_experts": keys.count("expert_count"),
        "n_shared_experts": keys.count("expert_shared_count", zero=True),
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, zero=True),
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "n_group": keys.count("expert_group_count", 0, zero=True) or 1,
        "topk_group": keys.count("expert_group_used_count", 0, zero=True) or 1,
    }


def _glm4_moe(raw: Settings, keys: Config, tensors: Names) -> Settings:
    has_norms = "blk.0.attn_q_norm.weight" in tensors
    return _shared_experts(keys, gating=2) | _turned(raw, keys) | {"use_qk_norm": has_norms}


def _deepseek2(raw: Settings, keys: Config, tensors: Names) -> Settings:
    """Files that split the matrix of the latent have the sizes of a head in keys of their own."""
    is_glm = raw["num_hidden_layers"] in (47, 48) and raw["vocab_size"] == 154_880  # early files
    turned, value = keys.count("rope.dimension_count"), keys.count("attention.value_length")
    size = keys.count("attention.key_length_mla", 0, zero=True) or keys.count(
        "attention.key_length"
    )
    has_rank = "blk.0.attn_q_a.weight" in tensors
    rank = keys.count("attention.q_lora_rank", 0, zero=True)
    scaling = raw["rope_scaling"]
    if scaling and (weight := 10 * keys.number("rope.scaling.yarn_log_multiplier", 0, zero=True)):
        scaling = scaling | {"mscale": weight, "mscale_all_dim": weight}
    return _shared_experts(keys, gating=2 if is_glm else 1) | {
        "q_lora_rank": rank if has_rank else None,
        "kv_lora_rank": keys.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": size - turned,
        "v_head_dim": keys.count("attention.value_length_mla", 0, zero=True) or value,
        "rope_scaling": scaling,
    }


def _lfm2(raw: Settings, keys: Config, _: Names) -> Settings:
    found = {"norm_eps": raw["rms_norm_eps"], "block_auto_adjust_ff_dim": False}
    found |= _counts(keys, conv_L_cache="shortconv.l_cache")
    return found | _recurrent_layers(raw, keys, "conv")


def _lfm2_moe(raw: Settings, keys: Config, tensors: Names) -> Settings:
    found = _lfm2(raw, keys, tensors) | _routing(keys, gating=2)
    dense = keys.count("leading_dense_block_count", 0, zero=True)
    return found | {"num_experts": keys.count("expert_count"), "num_dense_layers": dense}


def _granite(raw: Settings, keys: Config, tensors: Names) -> Settings:
    width = raw["head_dim"] or raw["hidden_size"] // raw["num_attention_heads"]
    experts = keys.count("expert_count", 0, zero=True)
    shared = keys.count("expert_shared_feed_forward_length", 0, zero=True)
    scales = {"embedding_multiplier": "embedding_scale", "logits_scaling": "logit_scale"}
    scales |= {"residual_multiplier": "residual_scale"}
    return {ours: keys.number(key, 0, zero=True) or 1 for ours, key in scales.items()} | {
        "attention_multiplier": keys.number("attention.scale", 0, zero=True) or width**-0.5,
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else None,
        "num_local_experts": experts,
        "shared_intermediate_size": shared if experts else raw["intermediate_size"],
        "layer_types": ["attention"] * raw["num_hidden_layers"],
    }


def _granite_hybrid(raw: Settings, keys: Config, tensors: Names) -> Settings:
    found = _granite(raw, keys, tensors) | _recurrent_layers(raw, keys, "mamba")
    found |= _counts(keys, mamba_d_conv="ssm.conv_kernel", mamba_d_state="ssm.state_size")
    found |= _counts(keys, mamba_n_heads="ssm.time_step_rank", mamba_n_groups="ssm.group_count")
    biases = (f"blk.{n}.ssm_conv1d.bias" for n in range(raw["num_hidden_layers"]))
    found["mamba_conv_bias"] = any(name in tensors for name in biases)
    return found | {"mamba_expand": keys.count("ssm.inner_size") / raw["hidden_size"]}


def _qwen35(raw: Settings, keys: Config, _: Names) -> Settings:
    found = _counts(keys, linear_conv_kernel_dim="ssm.conv_kernel")
    found |= _counts(keys, linear_num_key_heads="ssm.group_count")
    heads, sections = keys.count("ssm.time_step_rank"), keys.numbers("rope.dimension_sections")
    if keys.get("attention.recurrent_layers") is not None:
        kinds, flags = (
            ("full_attention", "linear_attention"),
            keys.get("attention.recurrent_layers"),
        )
        flags = flags if isinstance(flags, list) else [flags] * raw["num_hidden_layers"]
        found["layer_types"] = [kinds[bool(x)] for x in flags[: raw["num_hidden_layers"]]]
    return found | _turned(raw, keys) | {
        "full_attention_interval": keys.count("full_attention_interval", 4),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.count("ssm.inner_size") / heads,
        "rope_scaling": (raw["rope_scaling"] or {}) | {"mrope_section": sections or None},
    }  # fmt: skip


def _qwen35_moe(raw: Settings, keys: Config, tensors: Names) -> Settings:
    found = _qwen35(raw, keys, tensors) | _qwen3_moe(raw, keys, tensors)
    shared = keys.count("expert_shared_feed_forward_length", found["intermediate_size"])
    return found | {"shared_expert_intermediate_size": shared}


_GRANITE = Architecture("granitemoehybrid", _granite, is_paired=True)
_LFM2_NAMES = {"model.norm": "token_embd_norm"}
ARCHITECTURES = {
    "llama": Architecture("llama", _llama, is_paired=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen3next": Architecture("qwen3_next", _qwen35_moe, _POST_NORM),
    "qwen35": Architecture("qwen3_5_text", _qwen35, _POST_NORM),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe, _POST_NORM),
    "gemma2": Architecture("gemma2", _gemma2, _POST_NORM),
    "gemma3": Architecture("gemma3_text", lambda raw, keys, _: _gemma(raw, keys, 62), _POST_NORM),
    "gemma4": Architecture("gemma4_text", _gemma4, _POST_NORM),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, _POST_NORM),
    "lfm2": Architecture("lfm2", _lfm2, _LFM2_NAMES),
    "lfm2moe": Architecture("lfm2_moe", _lfm2_moe, _LFM2_NAMES),
    **dict.fromkeys(("granite", "granitemoe"), _GRANITE),
    "granitehybrid": Architecture("granitemoehybrid", _granite_hybrid, is_paired=True),
    "phi3": Architecture("phi3", _phi3, _GATE_WITH_UP),
    "smollm3": Architecture("smollm3", _smollm3, is_paired=True),
    "glm4": Architecture("glm4", _glm4, _GATE_WITH_UP),
    "glm4moe": Architecture("glm4_moe", _glm4_moe, _POST_NORM),
    "deepseek2": Architecture("deepseek_v3", _deepseek2),
}
