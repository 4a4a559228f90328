"""What a model's generation_config.json asks of sampling."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from snell import ArgumentError, ModelError
from snell.llm.sampling import Sampling

_APPLIED = {x: x for x in ("repetition_penalty", "temperature", "top_k", "top_p", "min_p")}
_APPLIED |= {"stop_strings": "stop"}
# Settings that aren't applied, each with the value at which it does nothing.
_ALWAYS = {"no_repeat_ngram_size": 0, "num_beams": 1, "min_new_tokens": 0, "penalty_last_n": -1}
_ALWAYS |= dict.fromkeys(("suppress_tokens", "bad_words_ids", "sequence_bias"), 0)
_WHEN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_WHEN_SAMPLING |= {"mirostat": 0, "xtc_probability": 0}


@dataclass(frozen=True)
class Defaults:
    stop_tokens: frozenset[int]
    own: Sampling
    stored: Mapping[str, Any]  # from which `parse` makes the rest

    @staticmethod
    def parse(stored: Mapping[str, Any]) -> "Defaults":
        given = {key: value for key, value in stored.items() if value is not None}
        stops, samples = given.get("eos_token_id", []), given.get("do_sample", False)
        stops = stops if isinstance(stops, list) else [stops]
        fits = {
            "eos_token_id": all(isinstance(token, int) for token in stops),
            "do_sample": isinstance(samples, bool),
        }
        for key in (key for key, valid in fits.items() if not valid):
            raise ModelError(f"the model's {key} can't be {given[key]!r:.80}")
        settings = {"temperature": 1} | {
            x: given[key] for key, x in _APPLIED.items() if key in given
        }
        if settings.get("top_k") == -1:  # as some servers spell "off"
            settings["top_k"] = 0
        try:
            own = Sampling(**settings)  # type: ignore[arg-type]
        except ArgumentError as error:
            raise ModelError(f"the model's {error}") from None
        return Defaults(frozenset(stops), own if samples else replace(own, temperature=0), given)

    def sampling(self, **asked: Any) -> Sampling:
        """The model's own settings, where none is asked for. Temperature zero asks for the
        likeliest token, so the model's penalty doesn't come with it."""
        asked = {key: value for key, value in asked.items() if value is not None}
        chosen = replace(self.own, **asked)
        if asked.get("temperature") == 0 and "repetition_penalty" not in asked:
            chosen = replace(chosen, repetition_penalty=1)
        idle = _ALWAYS | (_WHEN_SAMPLING if chosen.temperature else {})
        if keys := [key for key, x in idle.items() if self.stored.get(key, x) not in (x, 0, [])]:
            message = f"the model sets {', '.join(keys)}, which snell doesn't apply"
            warnings.warn(message, stacklevel=4)
        return chosen
