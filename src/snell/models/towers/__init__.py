"""The towers that see pictures, by the `model_type` of config.json."""

from snell.models.towers.qwen import Qwen3VLTower, Qwen35Tower
from snell.models.towers.siglip import Gemma3Tower, Idefics3Tower, SmolVLMTower
from snell.models.towers.tower import Tower

TOWERS: dict[str, type[Tower]] = {
    "idefics3": Idefics3Tower,
    "smolvlm": SmolVLMTower,
    "gemma3": Gemma3Tower,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), Qwen3VLTower),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), Qwen35Tower),
}
