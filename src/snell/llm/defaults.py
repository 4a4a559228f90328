"""What a model's generation_config.json asks of sampling."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snell import ModelError

# Settings that aren't applied, each with the value at which it does nothing.
_ALWAYS = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "min_new_tokens": 0}
_ALWAYS |= dict.fromkeys(("suppress_tokens", "bad_words_ids", "stop_strings", "sequence_bias"), 0)
_WHEN_SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1}


@dataclass(frozen=True)
class Defaults:
    stop_tokens: frozenset[int]
    temperature: float
    stored: Mapping[str, Any]

    @staticmethod
    def parse(stored: Mapping[str, Any], config: Mapping[str, Any]) -> "Defaults":
        given = {key: value for key, value in stored.items() if value is not None}
        stops = given.get("eos_token_id", config.get("eos_token_id"))
        stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
        samples, temperature = given.get("do_sample", False), given.get("temperature", 1.0)
        fits = {
            "eos_token_id": all(isinstance(token, int) for token in stops),
            "do_sample": isinstance(samples, bool),
            "temperature": isinstance(temperature, int | float) and temperature >= 0,
        }
        for key in (key for key, valid in fits.items() if not valid):
            raise ModelError(f"the model's {key} can't be {given.get(key, stops)!r:.80}")
        return Defaults(frozenset(stops), temperature if samples else 0.0, given)

    def warn_of_unapplied(self, temperature: float) -> None:
        idle = _ALWAYS | (_WHEN_SAMPLING if temperature else {})
        if keys := [key for key, x in idle.items() if self.stored.get(key, x) not in (x, 0, [])]:
            message = f"generation_config.json sets {', '.join(keys)}, which snell doesn't apply"
            warnings.warn(message, stacklevel=3)
