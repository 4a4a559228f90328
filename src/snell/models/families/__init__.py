"""The model families, by the `model_type` of config.json. docs/families.md shows how to add one."""

import re
from collections.abc import Mapping
from typing import Any

from snell import ModelError
from snell.models import prequantised
from snell.models.config import Config
from snell.models.families.deepseek import DeepseekV3
from snell.models.families.gemma import Gemma2, Gemma3
from snell.models.families.gemma4 import Gemma4
from snell.models.families.glm import Glm4, Glm4Moe
from snell.models.families.gpt_oss import GptOss
from snell.models.families.granite import Granite, GraniteMoeHybrid
from snell.models.families.lfm import Lfm2, Lfm2Moe
from snell.models.families.llama import Llama, Mistral
from snell.models.families.phi import Phi3
from snell.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from snell.models.families.qwen_next import Qwen3Next, Qwen35, Qwen35Moe
from snell.models.families.smollm import SmolLM3

FAMILIES: dict[str, type[Llama]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), Qwen35),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), Qwen35Moe),
    "gemma2": Gemma2,
    **dict.fromkeys(("gemma3", "gemma3_text"), Gemma3),
    **dict.fromkeys(("gemma4", "gemma4_text"), Gemma4),
    "gpt_oss": GptOss,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "granite": Granite,
    "granitemoehybrid": GraniteMoeHybrid,
    "phi3": Phi3,
    "smollm3": SmolLM3,
    "glm4": Glm4,
    "glm4_moe": Glm4Moe,
    "deepseek_v3": DeepseekV3,
}


def parse(raw: Mapping[str, Any], where: str = "config.json") -> Llama:
    """Of a model that also sees pictures, it is the part for text."""
    kind, classes = raw.get("model_type"), raw.get("architectures")
    family, config = FAMILIES.get(str(kind)), Config(raw, where)
    usual = rf"\b{family and family.__name__}For(CausalLM|ConditionalGeneration)\b"
    named = str(classes).replace("_", "")
    if family is None or (classes and not re.search(usual, named, re.IGNORECASE)):
        raise ModelError(
            f"this architecture isn't a causal language model (model_type {kind!r:.80}, "
            f"architectures {classes!r:.80})"
        )
    prequantised.method_of(raw)
    config.get("quantization_config")
    if raw.get("text_config"):
        config.refuse_unread()
        config = config.section("text_config")
    model = family(config)
    config.refuse_unread()
    return model
