"""Writes SmolLM2 as a GGUF file."""

import ctypes
import json
from pathlib import Path

import gguf
import huggingface_hub
import ml_dtypes  # noqa: F401 - it lets NumPy hold bf16
import numpy as np
import safetensors


def quantised(model, quant, folder):
    """A file that llama.cpp has quantised, with the mix of types that it chooses."""
    import llama_cpp

    if not (path := folder / f"{Path(model).name}-{quant}.gguf").exists():
        if quant == "F16":
            write(model, quant, partial := path.with_suffix(".partial"))
        else:
            source, partial = quantised(model, "F16", folder), path.with_suffix(".partial")
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
            if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp can't quantise {model} to {quant}")
        partial.rename(path)
    return path


def _json(model, name):
    return json.loads(Path(huggingface_hub.hf_hub_download(model, name)).read_bytes())


def _add_tokenizer(out, tokenizer):
    vocabulary, merges = (tokenizer["model"][x] for x in ("vocab", "merges"))
    special, kinds = {x["id"] for x in tokenizer["added_tokens"]}, gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocabulary, key=vocabulary.get))
    out.add_token_types(
        [kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(vocabulary))]
    )
    out.add_token_merges(merges)


def write(model, quant, path):
    config = _json(model, "config.json")
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    head = width // config["num_attention_heads"]
    out, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[quant.upper()]
    _add_tokenizer(out, _json(model, "tokenizer.json"))
    out.add_vocab_size(config["vocab_size"])
    out.add_block_count(layers)
    out.add_embedding_length(width)
    out.add_context_length(config["max_position_embeddings"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    stored = huggingface_hub.hf_hub_download(model, "model.safetensors")
    with safetensors.safe_open(stored, "numpy", backend="pread") as file:
        for key in file.keys():  # noqa: SIM118
            name, x = names.get_name(key, [".weight"]), file.get_tensor(key).astype(np.float32)
            if "q_proj" in key or "k_proj" in key:  # llama.cpp turns neighbours, not halves
                x = x.reshape(-1, 2, head // 2, width).swapaxes(1, 2).reshape(x.shape)
            if x.ndim == 1:
                out.add_tensor(name, x)
            else:
                out.add_tensor(name, gguf.quantize(x, kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
