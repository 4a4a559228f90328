"""A small config of each of transformers' architectures, which keeps what is particular to it."""

import copy

import transformers

LAYERS, VOCABULARY, POSITIONS = 4, 320, 256
# Each size, under every name that some config has for it
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    POSITIONS: """max_position_embeddings n_positions max_seq_len max_target_positions
        context_length""",
    96: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff n_inner d_inner
        ffn_hidden_size intermediate_size_mlp dense_intermediate_size dim_ff""",
    64: """hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width
        embedding_dim attention_hidden_size input_embedding_size output_embedding_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        kv_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size o_lora_rank
        global_head_dim q_lora_rank index_n_heads indexer_n_heads""",
    16: """head_dim d_head dim_head v_head_dim qk_nope_head_dim linear_key_head_dim kv_channels
        linear_value_head_dim linear_head_dim index_head_dim
        indexer_head_dim mamba_d_head mamba_head_dim
        swa_head_dim swa_v_head_dim hidden_size_per_layer_input""",
    12: "sliding_window sliding_window_size attention_chunk_size window_size attention_window_size",
    8: """qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts
        state_size mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads chunk_size
        index_topk indexer_budget
        mamba_chunk_size time_step_rank mamba_dt_rank laurel_rank""",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads linear_num_value_heads linear_num_heads
        swa_num_attention_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads
        n_group o_groups zero_expert_num swa_num_key_value_heads num_kv_shared_layers""",
    1: "topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), LAYERS)
SMALL |= dict.fromkeys(("decoder_layers", "encoder_layers"), LAYERS)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_CHOICES = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
_ALTERNATING = ["linear_attention", "full_attention"] * 2
_ZAMBA = {"attention_head_dim": 32, "attention_hidden_size": 128, "n_mamba_heads": 2}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
# For those whose defaults aren't a whole model, or tie one size to another
OWN = {
    "bailing_hybrid": {"n_group": 2, "topk_group": 1, "num_experts": 16},
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _CHOICES,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _CHOICES,
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": _ALTERNATING},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"mamba_headdim": 64},
    "zaya": {"num_experts_per_tok": 1},
}
OWN["dory"]["initializer_range"] = (
    1.0  # its scales are divided by this, which would make it chaotic
)
OWN["dbrx"]["ffn_config"] = {"hidden_size": 64, "moe_top_k": 2}
OWN |= {name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")}


def small(kind):
    """The config, with its lists for each layer cut to a few of every sort."""
    config = transformers.CONFIG_MAPPING[kind]
    return config(**_settings(config(), OWN.get(kind, {})))


def _settings(usual, own):
    given, found = usual.to_dict(), {}
    layers = getattr(usual, "num_hidden_layers", None)
    for name, value in given.items():
        if name in usual.sub_configs and (part := getattr(usual, name)) is not None:
            found[name] = _settings(part, own.get(name, {})) | {"model_type": part.model_type}
        elif name in SMALL and type(value) is int and value > 0:
            found[name] = SMALL[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            found[name] = VOCABULARY - 1 - len(found) if value not in (0, 1, 2) else value
        elif isinstance(value, list) and len(value) == layers:
            found[name] = [SMALL[name]] * LAYERS if name in SMALL else _of_each_sort(value)
    if given.get("num_key_value_heads", 0) == given.get("num_attention_heads"):
        found["num_key_value_heads"] = found.get("num_attention_heads")
    if "qk_rope_head_dim" in found and given.get("head_dim") == given["qk_rope_head_dim"]:
        found["head_dim"] = found["qk_rope_head_dim"]
    if "is_decoder" in given:
        found["is_decoder"] = True
    return found | {x: copy.deepcopy(y) for x, y in own.items() if x not in usual.sub_configs}


def _of_each_sort(values):
    sorts = {repr(x): x for x in values}
    return ([*sorts.values()] * LAYERS)[:LAYERS]
