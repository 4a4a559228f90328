"""Small random checkpoints of Llama and its relatives, written by transformers."""

import copy
import json

import numpy as np
import tokenizers
import torch
import transformers

from snell.llm.graphs import feed, last_logits

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SETTINGS = {"vocab_size": 264, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SETTINGS |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
SETTINGS |= {"bos_token_id": 256, "eos_token_id": 257}
TOKENS = np.random.default_rng(0).integers(0, 256, 560).tolist()

# Settings of each family that a loader could get wrong.
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_GEMMA = {"head_dim": 32, "sliding_window": 9, "query_pre_attn_scalar": 32, "num_hidden_layers": 3}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
AWKWARD = {
    "llama": {"head_dim": 24, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 8, "sliding_window": 11, "rms_norm_eps": 1e-3},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": _YARN | {"rope_theta": 1e3}},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"head_dim": 8, "norm_topk_prob": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 3, "rope_theta": 5e3},
}
AWKWARD["gemma3_text"]["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}

_TURNS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
_DELTA |= _TURNS | {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "head_dim": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2}
_CHOSEN = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_CHOSEN |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7}
_LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 24}
_PADDED = {"pad_token_id": 0}
# And of the families that GGUF files are made up for.
NEWER = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA
    | _EXPERTS
    | {"shared_expert_intermediate_size": 32, "mlp_only_layers": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_L_cache": 4, "conv_bias": True},
    "granitemoehybrid": _TURNS | _MAMBA | {"num_local_experts": 4, "shared_intermediate_size": 32},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 8, "sliding_window": 9},
    "deepseek_v3": _CHOSEN | _LATENT | {"q_lora_rank": None, "num_key_value_heads": 4},
    "glm4": _PADDED | {"head_dim": 16},
    "glm4_moe": _CHOSEN | {"use_qk_norm": True},
    "phi3": _PADDED | {"sliding_window": 11, "partial_rotary_factor": 0.5},
    "smollm3": _PADDED | {"no_rope_layer_interval": 2},
    "gemma4_text": {"head_dim": 16, "global_head_dim": 32, "sliding_window": 9},
}
NEWER["gemma4_text"] |= {"vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8}


def write(folder, dtype=torch.float32, shard="1GB", family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SETTINGS | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomised(model).to(dtype).save_pretrained(folder, max_shard_size=shard)
    tokenizer().save_pretrained(folder)
    return folder


def randomised(model):
    for parameter in model.parameters():  # norms and biases too, which start as ones and zeros
        parameter.data.normal_(0, 0.15 if parameter.ndim > 1 else 1)
    return model


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(["<s>", "</s>"])
    bytewise.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **names)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits_in_steps(model, ends):
    """snell's, after each call: say a prompt of several chunks, a few tokens, then single ones."""
    program, found = model._engine.program, []
    for start, end in zip([0, *ends], ends, strict=False):
        feed(program, TOKENS[start:end], start)
        found.append(last_logits(program))
    return np.array(found)


def logits(folder, tokens, change=lambda matrix: matrix):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        for matrix in (x for x in model.parameters() if x.ndim == 2):
            matrix.copy_(change(matrix.detach()))
        return model(torch.tensor([tokens])).logits[0].numpy()
