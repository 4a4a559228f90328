"""A GGUF file's model, under the names that config.json and transformers use."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from snell import ModelError
from snell.models import adapters, families
from snell.models.config import Config
from snell.models.families.llama import Llama
from snell.models.files import Files
from snell.models.gguf import names
from snell.models.gguf.architectures import ARCHITECTURES, Architecture
from snell.models.gguf.reader import Header, Tensor, read
from snell.models.stored import Checkpoint

_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_OPTIONAL = {
    "feed_forward_length": "intermediate_size",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_YARN = {f"rope.scaling.yarn_{x}": x for x in ("beta_fast", "beta_slow", "truncate")}
# llama.cpp's converter copies these from a config, and llama.cpp runs these families without them.
_PASSED_OVER = {f"rope.scaling.yarn_{x}" for x in ("attn_factor", "ext_factor", "log_multiplier")}
_PASSED_OVER |= {"rope.scaling.finetuned", "pooling_type", "tensor_data_layout", "vocab_size"}
_PASSED_OVER |= {"attention.layer_norm_epsilon", "expert_shared_feed_forward_length", *_YARN}
# These change nothing when they are 1, which as a gating function means softmax.
_IDLE_AT_ONE = "expert_gating_func", "expert_group_count", "expert_group_used_count"
_HEAD_WIDTHS = ["attention.value_length", "rope.dimension_count", "rope.dimension_count_swa"]
_HEAD_WIDTHS += ["attention.key_length_swa", "attention.value_length_swa"]
_PER_LAYER = "feed_forward_length", "attention.head_count", "attention.head_count_kv"
_ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_FOR_PICTURES = "vision.", "v.", "mm."  # how the names of such keys and tensors start


def _architecture(header: Header) -> tuple[str, Architecture]:
    if (name := str(header.metadata.get("general.architecture"))) not in ARCHITECTURES:
        raise ModelError(
            f"{header.path} has the architecture {name!r:.80}, which isn't supported in GGUF; "
            f"snell runs {', '.join(ARCHITECTURES)}, and others from their checkpoints"
        )
    return name, ARCHITECTURES[name]


def family(header: Header) -> Llama:
    (name, architecture), tensors = _architecture(header), header.tensors
    keys = _own_keys(header, name)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{header.path} lacks the tensor token_embd.weight")
    raw = _common_settings(header, keys) | {"model_type": architecture.model_type}
    raw |= architecture.settings(raw, keys, tensors)
    model = families.parse(raw, str(header.path))
    # No key says which layers have biases: llama.cpp uses those that it finds.
    biased = {x[1] for name in tensors if (x := re.fullmatch(r"blk\.\d+\.(\w+)\.bias", name))}
    model.qkv_bias = not biased.isdisjoint(("attn_q", "attn_qkv"))
    model.out_bias, model.mlp_bias = "attn_output" in biased, "ffn_up" in biased
    for key in (x for x in _HEAD_WIDTHS if x not in keys.read):
        if keys.count(key, model.head_dim) != model.head_dim:
            keys.refuse(key, f": a head has {model.head_dim} features")
    if not keys.flag("attention.causal", True):
        keys.refuse("attention.causal")
    idle = (key for key, x in keys.raw.items() if not x or key.startswith(_FOR_PICTURES))
    keys.read |= {*idle, *_PASSED_OVER, *(x for x in _IDLE_AT_ONE if keys.raw.get(x) == 1)}
    keys.refuse_unread(every=True)
    if model.parameters > 2 * (held := sum(math.prod(x.shape) for x in tensors.values())):
        raise ModelError(
            f"{header.path} is damaged: its header describes {model.parameters:,} weights, "
            f"and its tensors hold {held:,}"
        )
    return model


def _common_settings(header: Header, keys: Config) -> dict[str, Any]:
    """A size that differs from layer to layer is left to the architecture."""
    raw: dict[str, Any] = {ours: keys.count(key) for key, ours in _COUNTS.items()}
    for key, ours in _OPTIONAL.items():
        is_listed = key in _PER_LAYER and isinstance(keys.raw.get(key), list)
        raw[ours] = None if is_listed else keys.number(key, 0, zero=True) or None
    blocks = keys.count("block_count", most=1 << 12)
    return raw | {
        "num_hidden_layers": blocks - keys.count("nextn_predict_layers", 0, blocks, zero=True),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "rope_scaling": _scaling(keys, header),
        "rope_freqs": _factors(header, _ROPE_TENSORS[0]),
        "rope_magnitude": keys.number("rope.scaling.attn_factor", 0, zero=True) or None,
        "rope_theta": raw["rope_theta"] or 10_000,
    }


def _own_keys(header: Header, name: str) -> Config:
    """Those of the architecture. A size that is listed alike for each layer becomes one number."""
    own = (x for x in header.metadata.items() if x[0].startswith(f"{name}."))
    found = {key.removeprefix(f"{name}."): x for key, x in own}
    for key in _PER_LAYER:
        if isinstance(sizes := found.get(key), list) and len(set(sizes)) == 1:
            found[key] = sizes[0]
    return Config(found, str(header.path))


def _factors(header: Header, name: str) -> list[float] | None:
    found = header.tensors.get(name)
    return None if found is None or found.nbytes > 1 << 20 else list(np.ravel(found).tolist())


def _scaling(keys: Config, header: Header) -> dict[str, Any] | None:
    factor = keys.number("rope.scaling.factor", keys.get("rope.scale_linear", 0), zero=True)
    kinds = {x: x for x in ("none", "linear", "yarn", "longrope")}
    kind = keys.choice("rope.scaling.type", "linear" if factor else "none", kinds)
    length = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    short, long = (_factors(header, x) for x in _ROPE_TENSORS[1:])
    found = {"rope_type": kind, "factor": factor or 1, "original_max_position_embeddings": length}
    if long or kind == "longrope":
        found |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        return found | {"attention_factor": 1}  # the file has it worked out, as attn_factor
    if kind == "yarn":
        found |= {ours: keys.get(key) for key, ours in _YARN.items()}
    return None if kind == "none" else found


def _unfused(fused: Tensor, model: Llama) -> dict[str, Tensor]:
    """The rows of the queries, the keys and the values, which a file may hold as one tensor."""
    heads = {"q": model.heads, "k": model.kv_heads, "v": model.kv_heads}
    total = sum(heads.values())
    if fused.shape[0] != total * model.head_dim:
        raise ModelError(f"{fused.name} has shape {fused.shape}, which doesn't fit {total} heads")
    parts, offset = {}, fused.offset
    for part, count in heads.items():
        name, nbytes = fused.name.replace("qkv", part), fused.nbytes * count // total
        shape = count * model.head_dim, *fused.shape[1:]
        parts[name] = replace(fused, name=name, shape=shape, offset=offset, nbytes=nbytes)
        offset += nbytes
    return parts


def _in_halves(tensors: Mapping[str, Tensor], model: Llama) -> dict[str, Tensor]:
    """With the rows of queries and keys in transformers' order, and those of their adapters."""
    turned = re.compile(r"blk\.\d+\.attn_[qk]\.\w+(\.lora_b)?")
    return {
        name: replace(x, paired=model.head_dim) if turned.fullmatch(name) else x
        for name, x in tensors.items()
    }


def checkpoint(header: Header, model: Llama) -> Checkpoint:
    _, architecture = _architecture(header)
    unused = *_ROPE_TENSORS, *_FOR_PICTURES
    tensors = {key: x for key, x in header.tensors.items() if not key.startswith(unused)}
    if architecture.is_paired:
        for key in [x for x in tensors if re.fullmatch(r"blk\.\d+\.attn_qkv\.\w+", x)]:
            tensors |= _unfused(tensors.pop(key), model)
        tensors = _in_halves(tensors, model)
    shards = tuple(dict.fromkeys(x.path for x in header.tensors.values()))
    return Checkpoint(tensors, shards, names.renamer(architecture.names), is_gguf=True)


def adapted(stored: Checkpoint, header: Header, model: Llama, files: Files) -> Checkpoint:
    """With the adapter that is the single file of `files`."""
    (name, architecture), own = _architecture(header), read(str(files.single), files.shard)
    keys = Config(own.metadata, str(own.path))
    if keys.get("general.type") != "adapter" or keys.get("adapter.type") != "lora":
        raise ModelError(f"{own.path} isn't a LoRA adapter")
    if (meant := keys.get("general.architecture")) != name:
        raise ModelError(f"{own.path} is an adapter for {meant!r:.80}, and the model is {name!r}")
    if keys.get("adapter.alora.invocation_tokens"):
        keys.refuse("adapter.alora.invocation_tokens")
    tensors = _in_halves(own.tensors, model) if architecture.is_paired else own.tensors
    return adapters.from_gguf(
        stored, tensors, keys.number("adapter.lora.alpha", 0, zero=True), files
    )
