"""GGUF files with made-up weights, from the keys and tensors that llama.cpp asks of each family."""

from peers import made_up

LAYERS, HIDDEN, INNER, HEADS, KV_HEADS, HEAD, VOCABULARY = 4, 64, 96, 4, 2, 16, 264
EXPERTS, EXPERT = 8, 32
COMMON = {"block_count": LAYERS, "context_length": 256, "embedding_length": HIDDEN}
COMMON |= {"feed_forward_length": INNER, "rope.freq_base": 500.0, "attention.head_count": HEADS}
COMMON |= {"attention.head_count_kv": KV_HEADS, "attention.layer_norm_rms_epsilon": 1e-3}
ROUTED = {"expert_count": EXPERTS, "expert_used_count": 3, "expert_feed_forward_length": EXPERT}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN |= {"rope.scaling.original_context_length": 64}


def norms(*names, size=HIDDEN):
    return {f"{name}.weight": (size,) for name in names}


def matrices(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def biased(tensors):
    return tensors | {name.replace(".weight", ".bias"): x[:-1] for name, x in tensors.items()}


def projections(head=HEAD, kv_heads=KV_HEADS, queries=1):
    rows = {"q": queries * HEADS, "k": kv_heads, "v": kv_heads}
    return {f"attn_{name}.weight": (count * head, HIDDEN) for name, count in rows.items()}


def attention(head=HEAD, **options):
    return projections(head, **options) | matrices(attn_output=(HIDDEN, HEADS * head))


def network(suffix="", inner=INNER, stack=()):
    shapes = {"gate": (inner, HIDDEN), "up": (inner, HIDDEN), "down": (HIDDEN, inner)}
    return {f"ffn_{name}{suffix}.weight": (*stack, *shape) for name, shape in shapes.items()}


NORMS, POST_NORMS = norms("attn_norm", "ffn_norm"), norms("attn_norm", "post_attention_norm")
HEAD_NORMS = norms("attn_q_norm", "attn_k_norm", size=HEAD)
MIXTURE = network("_exps", EXPERT, [EXPERTS]) | matrices(ffn_gate_inp=(EXPERTS, HIDDEN))
SHARED, SWAYED = network("_shexp", 2 * EXPERT), {"exp_probs_b.bias": (EXPERTS,)}
GATE_WITH_UP = matrices(ffn_up=(2 * INNER, HIDDEN), ffn_down=(HIDDEN, INNER))
FURTHER = norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
FURTHER |= {"nextn.eh_proj.weight": (HIDDEN, 2 * HIDDEN)}
WITH_FURTHER = {"block_count": LAYERS + 1, "nextn_predict_layers": 1}


def _phi3():
    keys = {"rope.dimension_count": 12, "attention.sliding_window": 9}
    keys |= {"rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.2}
    fused = matrices(attn_qkv=((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN), attn_output=(HIDDEN, HIDDEN))
    factors = norms("rope_factors_long", "rope_factors_short", size=6)
    return keys, factors, lambda n: NORMS | fused | GATE_WITH_UP


def _glm4():
    layer = NORMS | norms("post_attention_norm", "post_ffw_norm") | GATE_WITH_UP
    return {"rope.dimension_count": 8}, {}, lambda n: layer | attention() | biased(projections())


def _shared_experts(n):
    return (MIXTURE | SHARED | SWAYED if n else network()) | (FURTHER if n == LAYERS else {})


SHARED_KEYS = ROUTED | WITH_FURTHER | {"expert_shared_count": 2, "leading_dense_block_count": 1}
SHARED_KEYS |= {"expert_weights_scale": 2.5, "expert_weights_norm": True, "expert_gating_func": 2}


def _glm4moe():
    layer = POST_NORMS | attention() | biased(projections()) | HEAD_NORMS
    return SHARED_KEYS | {"rope.dimension_count": 8}, {}, lambda n: layer | _shared_experts(n)


def _deepseek2(is_split=True):
    keys = SHARED_KEYS | YARN | {"expert_group_count": 4, "expert_group_used_count": 2}
    keys |= {"attention.q_lora_rank": 48, "attention.kv_lora_rank": 32, "rope.dimension_count": 8}
    keys |= {"rope.scaling.yarn_log_multiplier": 0.07, "vocab_size": VOCABULARY}
    layer = NORMS | norms("attn_q_a_norm", size=48) | norms("attn_kv_a_norm", size=32)
    layer |= matrices(attn_q_a=(48, HIDDEN), attn_q_b=(HEADS * 24, 48), attn_kv_a_mqa=(40, HIDDEN))
    layer |= matrices(attn_output=(HIDDEN, HEADS * 12))
    if is_split:
        keys |= {"attention.key_length_mla": 24, "attention.value_length_mla": 12}
        keys |= {"attention.key_length": 40, "attention.value_length": 32}
        layer |= matrices(attn_k_b=(HEADS, 32, 16), attn_v_b=(HEADS, 12, 32))
    else:
        keys |= {"attention.key_length": 24, "attention.value_length": 12, "expert_gating_func": 1}
        layer |= matrices(attn_kv_b=(HEADS * 28, 32))
    keys["attention.head_count_kv"] = 1 if is_split else HEADS
    return keys, {}, lambda n: layer | _shared_experts(n)


def _gpt_oss():
    layer = POST_NORMS | biased(attention() | MIXTURE) | {"attn_sinks.weight": (HEADS,)}
    return ROUTED | YARN | {"attention.sliding_window": 9}, {}, lambda n: layer


def _lfm2(dense=LAYERS):
    keys = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 0, KV_HEADS, 0]}
    if dense < LAYERS:
        keys |= ROUTED | {"leading_dense_block_count": dense, "expert_gating_func": 2}
    shapes = {"conv": (HIDDEN, 3), "in_proj": (3 * HIDDEN, HIDDEN), "out_proj": (HIDDEN, HIDDEN)}
    convolution = {f"shortconv.{name}.weight": shape for name, shape in shapes.items()}

    def layer(n):
        mixer = attention() | HEAD_NORMS if n == 2 else convolution
        return NORMS | mixer | (network() if n < dense else MIXTURE | SWAYED)

    return keys, {"output_norm.weight": None} | norms("token_embd_norm"), layer


def _granite(experts=False, hybrid=False):
    keys = {"logit_scale": 3.0, "residual_scale": 0.5, "embedding_scale": 2.0}
    keys |= {"attention.scale": 0.1}
    dense = NORMS | network()
    if experts:
        keys |= {"expert_count": EXPERTS, "expert_used_count": 3, "feed_forward_length": EXPERT}
        keys["expert_shared_feed_forward_length"] = 2 * EXPERT
        dense = NORMS | MIXTURE | SHARED
    if hybrid:
        keys |= {"attention.head_count_kv": [0, KV_HEADS, 0, 0], "rope.scaling.finetuned": False}
        keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16}
        keys |= {"ssm.time_step_rank": 8, "ssm.group_count": 2}
    mamba = biased(matrices(ssm_conv1d=(192, 4))) | {"ssm_dt.bias": (8,)}
    mamba |= matrices(ssm_in=(328, HIDDEN), ssm_norm=(2, 64), ssm_out=(HIDDEN, 128))
    mamba |= {"ssm_a": (8, 1), "ssm_d": (8, 1)}
    return keys, {}, lambda n: dense | (mamba if hybrid and n != 1 else attention())


def _qwen35(experts=False, **own):
    keys = {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 16, "ssm.group_count": 2}
    keys |= {"ssm.time_step_rank": 4, "full_attention_interval": 2, "rope.dimension_count": 8}
    keys |= WITH_FURTHER | ({} if "ssm_ba" in own else {"rope.dimension_sections": [2, 1, 1, 0]})
    shared = POST_NORMS | network()
    if experts:
        keys |= ROUTED | {"expert_shared_feed_forward_length": 2 * EXPERT}
        shared = POST_NORMS | MIXTURE | SHARED | norms("ffn_gate_inp_shexp")
    delta = matrices(ssm_conv1d=(128, 4), ssm_norm=(16,), ssm_out=(HIDDEN, 64))
    delta |= matrices(**{name: (rows, HIDDEN) for name, rows in own.items()})
    delta |= {"ssm_dt.bias": (4,), "ssm_a": (4,)}

    def layer(n):
        mixer = delta if n in (0, 2) else attention(queries=2) | HEAD_NORMS
        return shared | mixer | (FURTHER if n == LAYERS else {})

    return keys, {}, layer


def _gemma4(experts=False):
    """One with embeddings for each layer and shared caches, or one with experts."""
    own, shared = (0, 0) if experts else (8, 2)
    keys = {"attention.sliding_window_pattern": [True, False] * 2, "attention.sliding_window": 9}
    keys |= {"embedding_length_per_layer_input": own, "attention.shared_kv_layers": shared}
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {name: 2 * HEAD, f"{name}_swa": HEAD}
    keys |= {"rope.freq_base_swa": 90.0, "final_logit_softcapping": 3.0}
    keys |= {"attention.head_count_kv": [2, 1] * 2, "feed_forward_length": [96, 96, 192, 192]}
    outer = norms("rope_freqs", size=HEAD)
    more = NORMS | norms("post_attention_norm", "post_ffw_norm")
    more["layer_output_scale.weight"] = (1,)
    if experts:
        keys |= ROUTED
        more |= MIXTURE | norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        more |= {"ffn_gate_inp.scale": (HIDDEN,), "ffn_down_exps.scale": (EXPERTS,)}
        more |= {"ffn_gate_exps.weight": None, "ffn_up_exps.weight": None}
        more |= matrices(ffn_gate_up_exps=(EXPERTS, 2 * EXPERT, HIDDEN))
    else:
        outer |= matrices(per_layer_token_embd=(VOCABULARY, 32), per_layer_model_proj=(32, HIDDEN))
        outer |= norms("per_layer_proj_norm", size=own)
        more |= matrices(inp_gate=(own, HIDDEN), proj=(HIDDEN, own)) | norms("post_norm")

    def layer(n):
        head = HEAD << n % 2
        found = attention(head, kv_heads=2 - n % 2) | norms("attn_q_norm", "attn_k_norm", size=head)
        if experts and n % 2:
            del found["attn_v.weight"]
        return found | more | network(inner=keys["feed_forward_length"][n])

    return keys, outer, layer


_APART = {"attn_qkv": 128, "attn_gate": 64}
# Each starts with its architecture.
CASES = {
    "phi3": _phi3,
    "smollm3": lambda: ({}, {}, lambda n: NORMS | attention() | network()),
    "glm4": _glm4,
    "glm4moe": _glm4moe,
    "deepseek2": _deepseek2,
    "deepseek2 of before the split": lambda: _deepseek2(is_split=False),
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "lfm2moe": lambda: _lfm2(dense=1),
    "granite": _granite,
    "granitemoe": lambda: _granite(experts=True),
    "granitehybrid": lambda: _granite(hybrid=True),
    "granitehybrid with experts": lambda: _granite(experts=True, hybrid=True),
    "qwen35": lambda: _qwen35(**_APART, ssm_beta=4, ssm_alpha=4),
    "qwen35 fused": lambda: _qwen35(attn_qkv_gate=192, ssm_beta_alpha=8),
    "qwen35moe": lambda: _qwen35(True, **_APART, ssm_beta=4, ssm_alpha=4),
    "qwen3next": lambda: _qwen35(True, **_APART, ssm_ba=8),
    "qwen3next fused": lambda: _qwen35(True, ssm_in=192, ssm_ba=8),
    "gemma4": _gemma4,
    "gemma4 with experts": lambda: _gemma4(experts=True),
}


def write(case, path, kind="F32"):
    keys, outer, layer = CASES[case]()
    keys = COMMON | keys
    tensors = matrices(token_embd=(VOCABULARY, HIDDEN), output=(VOCABULARY, HIDDEN))
    tensors |= norms("output_norm") | outer
    tensors |= {f"blk.{n}.{k}": x for n in range(keys["block_count"]) for k, x in layer(n).items()}
    return made_up.write(path, case.split()[0], keys, tensors, kind)
