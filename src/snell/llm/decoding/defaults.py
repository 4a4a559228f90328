"""A model's own generation settings. Each is applied, or can't change an answer, or is refused."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from snell import ArgumentError, ModelError
from snell.llm.decoding.settings import IDLE_STEPS, OFF, ORDER, PENALTIES, STEPS, Sampling

Stored = Mapping[str, Any]  # what a generation_config.json says, or would

_GGUF = "general.sampling."
_GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
# The field of Sampling that each key sets.
_APPLIED = {x.name: x.name for x in fields(Sampling) if x.name not in ("stop", "order")}
_APPLIED |= {"stop_strings": "stop", "penalty_repeat": "repetition_penalty"}
# Settings that can't be applied, each with a test of whether its value asks for anything.
_REFUSED: dict[str, Callable[[Any, Stored], bool]] = {
    "num_beams": lambda x, _: x not in (0, 1),
    "guidance_scale": lambda x, _: x != 1,
    "penalty_alpha": lambda x, stored: x and not stored.get("do_sample") and _keeps_several(stored),
    "sequence": lambda _, stored: not _can_follow(stored),
    "constraints": lambda x, _: x,
    "dola_layers": lambda x, _: x,
    "force_words_ids": lambda x, _: x,
    "token_healing": lambda x, _: x,
    "watermarking_config": lambda *_: True,
}


def checkpoint_settings(generation_config: Stored, config: Stored) -> dict[str, Any]:
    """An older checkpoint has no generation_config.json, and keeps them in its config.json."""
    if generation_config:
        return dict(generation_config)
    inner = config.get("text_config")
    older = {**inner, **config} if isinstance(inner, dict) else config
    known = {*_APPLIED, *_REFUSED, "do_sample"} - {"sequence"}
    return {key: value for key, value in older.items() if key in known}


def gguf_settings(metadata: Stored) -> dict[str, Any]:
    """By the names of a generation_config.json. A key that isn't known keeps its prefix."""
    found = {}
    for key in (x for x in metadata if x.startswith(_GGUF)):
        name = key.removeprefix(_GGUF)
        name = _GGUF_NAMES.get(name, name)
        found[name if name in _APPLIED or name in _REFUSED else key] = metadata[key]
    if "repetition_penalty" in found:
        found.setdefault("penalty_last_n", 64)  # as in llama.cpp
    if "tokenizer.ggml.suppress_tokens" in metadata:
        found["suppress_tokens"] = metadata["tokenizer.ggml.suppress_tokens"]
    return found | {"do_sample": not found.keys().isdisjoint([*ORDER, "mirostat"])}


@dataclass(frozen=True)
class Defaults:
    stop_tokens: frozenset[int]
    own: Sampling
    stored: Stored  # from which `parse` makes the rest
    faults: Mapping[str, str]  # why a key can't be applied, which matters only when generating

    @staticmethod
    def parse(stored: Stored) -> "Defaults":
        given = {key: value for key, value in stored.items() if value is not None}
        stops, samples = given.get("eos_token_id", []), given.get("do_sample", False)
        stops = stops if isinstance(stops, list) else [stops]
        fits = {
            "eos_token_id": all(isinstance(token, int) for token in stops),
            "do_sample": isinstance(samples, bool),
            "sequence": isinstance(given.get("sequence", ""), str),
        }
        for key in (key for key, valid in fits.items() if not valid):
            raise ModelError(f"the model's {key} can't be {given[key]!r:.80}")
        faults = {key: fault for key in given if (fault := _fault(key, given))}
        own = Sampling(**_settings({key: x for key, x in given.items() if key not in faults}))
        own = own if samples else replace(own, temperature=0)
        return Defaults(frozenset(stops), own, given, faults)

    def without(self, names: Iterable[str]) -> "Defaults":
        """As if the model didn't have these settings."""
        dropped = {names} if isinstance(names, str) else set(names)
        dropped |= {_GGUF_NAMES[x] for x in dropped & _GGUF_NAMES.keys()}
        for name in dropped - {*_APPLIED, *_REFUSED, *_GGUF_NAMES, *self.stored, "do_sample"}:
            raise ArgumentError(f"there is no generation setting {name!r} to ignore")
        kept = {key: value for key, value in self.stored.items() if key not in dropped}
        return Defaults.parse(kept)

    def require_supported(self) -> None:
        if self.faults:
            flags = " ".join(f"--ignore-setting {key}" for key in self.faults)
            raise ModelError(
                f"{'; '.join(self.faults.values())}; to go on without, "
                f"give {flags}, or in Python ignore_settings={list(self.faults)}"
            )

    def sampling(self, **asked: Any) -> Sampling:
        """The model's own settings, where none is asked for. Temperature zero asks for the
        likeliest token, so the model's penalties don't come with it."""
        self.require_supported()
        asked = {key: value for key, value in asked.items() if value is not None}
        unpenalised = _off(PENALTIES) if asked.get("temperature") == 0 else {}
        return replace(self.own, **unpenalised | asked)


def _fault(key: str, given: Stored) -> str | None:
    value = given[key]
    if key.startswith(_GGUF) or (key in _REFUSED and _REFUSED[key](value, given)):
        return f"the model sets {key}={value!r:.80}, which snell can't apply"
    try:
        Sampling(**_settings({key: value}))
    except ArgumentError as error:
        return f"the model's {error}"
    return None


def _keeps_several(given: Stored) -> bool:
    return given.get("top_k") not in (-1, 0, 1)


def _off(names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(OFF, name) for name in names}


def _settings(given: Stored) -> dict[str, Any]:
    """The arguments of Sampling."""
    settings: dict[str, Any] = {"temperature": 1, "top_k": 0}
    settings |= {name: given[key] for key, name in _APPLIED.items() if key in given}
    if settings["top_k"] == -1:  # as some servers spell "off"
        settings["top_k"] = 0
    if settings.get("max_length") == 20:  # transformers' own default, which old versions wrote out
        del settings["max_length"]
    if "min_new_tokens" in settings:
        settings.pop("min_length", None)
    if settings.get("mirostat"):  # in llama.cpp, only the temperature goes with it
        return settings | _off({*PENALTIES, *ORDER} - {"temperature"})
    if steps := _sequence(given):
        settings |= _off(set(ORDER).difference(steps))
        settings |= {} if "temperature" in steps else {"temperature": 1}
        settings |= {} if "penalties" in steps else _off(PENALTIES)
        settings["order"] = [x for x in steps if x in ORDER]
    return settings


def _sequence(given: Stored) -> list[str]:
    """The only steps that apply, in their order, if the model lists them."""
    names = (x.strip().lower().replace("-", "_") for x in given.get("sequence", "").split(";"))
    return [STEPS.get(x, x) for x in names if x and x not in IDLE_STEPS]


def _can_follow(given: Stored) -> bool:
    """Each step must be known and come once, and penalties come before the cuts."""
    steps, settings = _sequence(given), _settings(given)
    is_penalised = any(settings.get(x, off) != off for x, off in _off(PENALTIES).items())
    if is_penalised and "penalties" in steps[1:]:
        return False
    return set(steps) <= set(STEPS.values()) and len(set(steps)) == len(steps)
