"""A model's settings, under the names of config.json. Each is checked as a family reads it, and
one that would change the mathematics, but that the family doesn't read, is refused by name."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from snell import ModelError

LARGEST_COUNT = 1 << 31

# Unless a family reads them, these must be absent, null, or at one of these values.
_IDLE: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    **dict.fromkeys(("attention_multiplier", "attn_logit_softcapping", "clip_qkv"), ()),
    **dict.fromkeys(("final_logit_softcapping", "query_pre_attn_scalar", "sliding_window"), ()),
    **dict.fromkeys(("dual_chunk_attention_config", "quantization", "quantization_config"), ()),
    **dict.fromkeys(("embedding_multiplier", "logit_scale", "logits_scaling"), (1,)),
    **dict.fromkeys(("partial_rotary_factor", "residual_multiplier"), (1,)),
    **dict.fromkeys(("alibi", "no_rope_layers", "num_experts", "num_local_experts"), (False,)),
    **dict.fromkeys(("qk_layernorm", "qk_norm", "rope_interleaved", "rope_traditional"), (False,)),
    **dict.fromkeys(("use_bidirectional_attention", "use_mrope", "use_qk_norm"), (False,)),
    **dict.fromkeys(("per_layer_config", "shared_expert_intermediate_size"), (False, {})),
}


class SettingError(ModelError):
    """A setting that makes sense, and that the family doesn't have."""


class Config:
    def __init__(self, raw: Mapping[str, Any], where: str = "config.json") -> None:
        self.raw, self.where, self.read = raw, where, set[str]()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return default if self.raw.get(key) is None else self.raw[key]

    def refuse(self, key: str, advice: str = "") -> NoReturn:
        raise SettingError(
            f"{self.where} sets {key} to {self.raw[key]!r:.80}, which isn't supported{advice}"
        )

    def _needs(self, what: str, key: str) -> NoReturn:
        raise ModelError(f"{self.where} needs {what} for {key}, and has {self.raw.get(key)!r:.80}")

    def number(self, key: str, default: float | None = None, zero: bool = False) -> float:
        value = self.get(key, default)
        if not _is_number(value) or not (0 < value < math.inf or (zero and value == 0)):
            self._needs("a positive number", key)
        return float(value)

    def count(
        self, key: str, default: int | None = None, most: int = LARGEST_COUNT, zero: bool = False
    ) -> int:
        if not (value := self.number(key, default, zero)).is_integer() or value > most:
            self._needs(f"a whole number up to {most:,}", key)
        return int(value)

    def optional(self, key: str, default: float | None = None) -> float | None:
        """A number that null switches off. The default is for a key that is absent."""
        self.read.add(key)
        return None if self.raw.get(key, default) is None else self.number(key, default)

    def numbers(self, key: str, length: int | None = None) -> list[float]:
        values = self.get(key, [])
        fits = isinstance(values, list) and length in (None, len(values))
        if not fits or not all(_is_number(x) and 0 <= x < math.inf for x in values):
            self._needs(f"a list of {length or 'whole'} numbers", key)
        return list(values)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            self._needs("true or false", key)
        return bool(value)

    def choice(self, key: str, default: str, options: Mapping[str, Any]) -> Any:
        if not isinstance(value := self.get(key, default), str) or value not in options:
            self.refuse(key, f"; snell has {', '.join(options)}")
        return options[value]

    def section(self, key: str) -> "Config":
        if not isinstance(value := self.get(key) or {}, dict):
            self.refuse(key)
        return Config(value, f"{self.where}'s {key}")

    def unknown(self) -> list[str]:
        """The keys that are set, that weren't read, and that aren't known to matter."""
        known = self.read | _IDLE.keys()
        return [key for key, x in self.raw.items() if x is not None and key not in known]

    def refuse_unread(self, every: bool = False) -> None:
        """Those that are known to matter, or else `every` one that isn't idle."""
        for key, value in self.raw.items():
            matters = value is not None and (every or key in _IDLE) and key not in self.read
            if matters and value not in _IDLE.get(key, ()):
                self.refuse(key)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
