"""Writes GGUF files whose weights are noise."""

import gguf
import numpy as np


def write(path, architecture, keys, shapes, kind):
    """`keys` are the architecture's own. A shape of None leaves a tensor out."""
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in keys.items():
        adders[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    letters = [*gguf.vocab.bytes_to_unicode().values(), "ab"]
    padding = range(len(letters), shapes["token_embd.weight"][0])
    writer.add_token_list(letters + [f"<{n}>" for n in padding])
    writer.add_token_merges(["a b"])
    for name, shape in (x for x in shapes.items() if x[1]):
        values = rng.standard_normal(shape, np.float32)
        is_matrix = name.endswith(".weight") and len(shape) > 1 and "norm" not in name
        values = values * shape[-1] ** -0.5 if is_matrix else 1 + values / 4
        if name.endswith((".bias", "ssm_a")):
            values = -abs(values) / 4 if name.endswith("ssm_a") else values - 1
        is_narrow = is_matrix and shape[-1] % 32 == 0 and "gate_inp" not in name
        own = gguf.GGMLQuantizationType[kind if is_narrow else "F32"]
        writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
