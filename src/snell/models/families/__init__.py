"""The model families, by the `model_type` of config.json. docs/families.md shows how to add one."""

import re
from collections.abc import Mapping
from typing import Any

from snell import ModelError
from snell.models.config import Config
from snell.models.families.gemma import Gemma2, Gemma3
from snell.models.families.llama import Llama, Mistral
from snell.models.families.qwen import Qwen2, Qwen3, Qwen3Moe

FAMILIES: dict[str, type[Llama]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "gemma2": Gemma2,
    "gemma3_text": Gemma3,
    "gemma3": Gemma3,
}


def parse(raw: Mapping[str, Any], where: str = "config.json") -> Llama:
    """Of a model that also sees pictures, it is the part for text."""
    kind, classes = raw.get("model_type"), raw.get("architectures")
    family, config = FAMILIES.get(str(kind)), Config(raw, where)
    usual = rf"\b{family and family.__name__}For(CausalLM|ConditionalGeneration)\b"
    if family is None or (classes and not re.search(usual, str(classes), re.IGNORECASE)):
        raise ModelError(
            f"this architecture isn't supported (model_type {kind!r:.80}, architectures "
            f"{classes!r:.80}): snell runs causal models of {', '.join(FAMILIES)}"
        )
    if raw.get("text_config"):
        config.refuse_unread()
        config = config.section("text_config")
    model = family(config)
    config.refuse_unread()
    return model
