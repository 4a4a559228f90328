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


def write(folder, dtype=torch.float32, shard="1GB", family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SETTINGS | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # norms and biases too, which start as ones and zeros
        parameter.data.normal_(0, 0.15 if parameter.ndim > 1 else 1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)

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
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **names).save_pretrained(folder)
    return folder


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
