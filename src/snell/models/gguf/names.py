"""The names of a GGUF file's tensors, from those that a family asks for."""

import re
from collections.abc import Callable, Mapping

_MATRICES = "gate", "up", "down"
_OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_ATTENTION = {
    **{
        f"{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv", "q_a", "q_b", "k_b", "v_b", "kv_b")
    },
    **{f"{x}_norm": f"attn_{x}_norm" for x in ("q", "k")},
    **{f"{x}_layernorm": f"attn_{x}_norm" for x in ("q_a", "kv_a")},
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "o_proj": "attn_output",
    "sinks": "attn_sinks.weight",
}
_FEED_FORWARD = {
    **{f"{x}_proj": f"ffn_{x}" for x in _MATRICES},
    **{f"experts.{x}_proj": f"ffn_{x}_exps.weight" for x in (*_MATRICES, "gate_up")},
    **{f"experts.{x}_proj_bias": f"ffn_{x}_exps.bias" for x in _MATRICES},
    **{f"shared_expert{s}.{x}_proj": f"ffn_{x}_shexp" for x in _MATRICES for s in ("", "s")},
    "gate": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "shared_expert_gate": "ffn_gate_inp_shexp",
}
_STATE_SPACE = {
    **dict.fromkeys(("in_proj", "in_proj_qkvz"), "ssm_in"),
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_qkv_z": "attn_qkv_gate",
    "in_proj_b": "ssm_beta",
    "in_proj_a": "ssm_alpha",
    "in_proj_b_a": "ssm_beta_alpha",
    "in_proj_ba": "ssm_ba",
    "conv1d": "ssm_conv1d",
    "dt_bias": "ssm_dt.bias",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{ours}": x for ours, x in _ATTENTION.items()},
    **{f"mlp.{ours}": x for ours, x in _FEED_FORWARD.items()},
    **{
        f"{kind}.{ours}": x for ours, x in _STATE_SPACE.items() for kind in ("mamba", "linear_attn")
    },
    **{f"conv.{x}": f"shortconv.{x}" for x in ("in_proj", "conv", "out_proj")},
    **{x: f"nextn.{x}" for x in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"shared_head.{x}": f"nextn.shared_head_{x}" for x in ("norm", "head")},
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{n}": f"post_ffw_norm_{n}" for n in (1, 2)},
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def renamer(own: Mapping[str, str]) -> Callable[[str], str]:
    """`own` has an architecture's exceptions. A name that no file would have stays as it is."""
    table = _OUTSIDE_LAYERS | _IN_A_LAYER | dict(own)

    def rename(name: str) -> str:
        parts = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name)
        if not parts or parts[2] not in table:
            return name
        layer, part, suffix = parts.groups("")
        return f"blk.{layer}." * bool(layer) + table[part] + suffix

    return rename
