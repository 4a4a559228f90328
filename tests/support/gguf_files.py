"""GGUF files of small checkpoints, written by the `gguf` package as llama.cpp's converter does."""

import json

import gguf
import numpy as np
import torch
import transformers

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def write(folder, path, kind="F32", per_shard=0, edit=lambda writer: None):
    """It also rewrites the folder's weights as the file rounds them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    name = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    writer = gguf.GGUFWriter(path, name, split_max_tensors=per_shard)
    _settings(writer, model)
    _tokenizer(writer, transformers.PreTrainedTokenizerFast.from_pretrained(folder))
    code = next(code for code, text in gguf.MODEL_ARCH_NAMES.items() if text == name)
    names = gguf.get_tensor_name_map(code, model.config.num_hidden_layers)
    for key, array in _tensors(model):
        narrow = array.ndim > 1 and array.shape[-1] % 32 == 0 and "mlp.gate.weight" not in key
        own = Type[kind if narrow else "F32"]
        data = gguf.quantize(array + 1 if "gemma" in name and "norm" in key else array, own)
        if narrow:
            array[:] = gguf.dequantize(data, own)
        if name == "llama" and ("q_proj" in key or "k_proj" in key):
            halves = data.reshape(-1, 2, model.config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=own)
    model.save_pretrained(folder)
    edit(writer)
    return finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def _tensors(model):
    for key, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if key.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(array, 2, 1), strict=True):
                yield key.replace("gate_up", part) + ".weight", half
        else:
            yield key + ".weight" * key.endswith("experts.down_proj"), array


def _settings(writer, model):
    config, attention = model.config, model.model.layers[0].self_attn
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        factors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    optional = {
        "sliding_window": writer.add_sliding_window,
        "_sliding_window_pattern": writer.add_sliding_window_pattern,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)


def _tokenizer(writer, tokenizer):
    vocabulary, kinds = tokenizer.get_vocab(), gguf.TokenType
    tokens = sorted(vocabulary, key=vocabulary.get)
    types = [kinds.CONTROL if x in tokenizer.all_special_tokens else kinds.NORMAL for x in tokens]
    padding = range(len(tokens), 264)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{n}]" for n in padding])
    writer.add_token_types(types + [kinds.UNUSED] * len(padding))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(x) for x in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(True)
    writer.add_chat_template(tokenizer.chat_template)
