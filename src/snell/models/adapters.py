"""LoRA adapters, as PEFT saves them or as GGUF files."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from snell import ModelError
from snell.models import checkpoint
from snell.models.config import Config
from snell.models.files import Files
from snell.models.stored import Checkpoint, LowRank, StoredTensor, adapter_key

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Each of these makes another method of LoRA, or changes the model's own weights or its layers.
_REFUSED = "use_dora", "use_qalora", "lora_bias", "layer_replication", "target_parameters"
_REFUSED += "alora_invocation_tokens", "trainable_token_indices", "arrow_config"


def base_model(files: Files) -> str:
    name = files.json(CONFIG, required=True).get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        raise ModelError(f"{CONFIG} of {files.model} names no base model: give it, with --lora")
    return name


def from_peft(stored: Checkpoint, files: Files) -> Checkpoint:
    """An adapter's other tensors, such as a head that was trained whole, replace the model's."""
    if stored.is_gguf:
        raise ModelError(
            f"{files.model} is a PEFT adapter, and a GGUF model needs one that is in GGUF too"
        )
    config = Config(files.json(CONFIG, required=True), f"{CONFIG} of {files.model}")
    config.choice("peft_type", "LORA", {"LORA": None})
    for key in filter(config.get, _REFUSED):
        config.refuse(key)
    if re.match("pissa|olora|corda|loftq|lora_ga", str(config.get("init_lora_weights")), re.I):
        config.refuse("init_lora_weights", ": convert it to a plain LoRA when you save it")
    path = files.path(WEIGHTS).absolute()
    own = checkpoint.tensors_in(path)
    adapters = {}
    for name, down, up in _pairs(own, ".lora_A.weight", ".lora_B.weight"):
        rank, layer = down.shape[0], name.removeprefix("base_model.model.")
        divisor = math.sqrt(rank) if config.flag("use_rslora") else rank
        adapters[adapter_key(f"{layer}.weight")] = LowRank(
            down, up, _alpha(config, layer) / divisor
        )
    tensors = _replaced(stored.tensors, own)
    return replace(stored, tensors=tensors, files=(*stored.files, path), adapters=adapters)


def from_gguf(
    stored: Checkpoint, tensors: Mapping[str, StoredTensor], alpha: float, files: Files
) -> Checkpoint:
    """`tensors` are the adapter's. An `alpha` of zero stands for a scale of one."""
    own, adapters = dict(tensors), {}
    for name, down, up in _pairs(own, ".lora_a", ".lora_b"):
        adapters[adapter_key(name)] = LowRank(down, up, alpha / down.shape[0] if alpha else 1)
    for name in own:
        raise ModelError(f"the adapter {files.model} has the tensor {name}, which isn't supported")
    path = files.shard(str(files.single)).absolute()
    return replace(stored, files=(*stored.files, path), adapters=adapters)


def _pairs(
    tensors: dict[str, StoredTensor], down: str, up: str
) -> list[tuple[str, StoredTensor, StoredTensor]]:
    """Each matrix's name and its two factors, which are taken out of the tensors."""
    found = []
    for name in [x.removesuffix(down) for x in tensors if x.endswith(down)]:
        a, b = tensors.pop(name + down), tensors.pop(name + up, None)
        if b is None or (len(a.shape), len(b.shape)) != (2, 2) or a.shape[0] != b.shape[1]:
            raise ModelError(f"the adapter of {name} isn't two matrices of one rank")
        found.append((name, a, b))
    return found


def _alpha(config: Config, layer: str) -> float:
    patterns = config.section("alpha_pattern")
    try:
        key = next((x for x in patterns.raw if re.fullmatch(rf"(.*\.)?({x})", layer)), None)
    except re.error:
        config.refuse("alpha_pattern")
    return config.number("lora_alpha", 8) if key is None else patterns.number(key)


def _replaced(
    tensors: Mapping[str, StoredTensor], own: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    found, names = dict(tensors), {adapter_key(name): name for name in tensors}
    for name, tensor in own.items():
        key = adapter_key(name.replace(".base_layer.", "."))
        if key not in names and key != "lm_head.weight":  # which a tied model doesn't store
            raise ModelError(f"the adapter has the tensor {name}, for which the model has no place")
        found[names.get(key, key)] = tensor.named(names.get(key, key))
    return found
