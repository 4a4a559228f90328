"""The settings of an answer, and the values that each may take."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from snell import ArgumentError

Tokens = Sequence[int]
# The settings that apply only when sampling, in the order of transformers.
ORDER = (
    "temperature",
    "top_h",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "xtc_probability",
)
PENALTIES = "repetition_penalty", "frequency_penalty", "presence_penalty"
# The setting behind each name in llama.cpp's list of samplers.
STEPS = {x: x for x in ("penalties", "temperature", "top_k", "top_p", "min_p", "typical_p")}
STEPS |= dict.fromkeys(("typ", "typ_p", "typical"), "typical_p")
STEPS |= {"temp": "temperature", "nucleus": "top_p", "xtc": "xtc_probability"}
IDLE_STEPS = "dry", "top_n_sigma", "tfs_z"  # their settings are refused unless they are off


@dataclass(frozen=True)
class Sampling:
    """Each means what it does in transformers, or else in llama.cpp. A default does nothing."""

    repetition_penalty: float = 1
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    stop: Sequence[str] = ()

    # Further cuts, when sampling
    top_h: float | None = None
    typical_p: float = 1
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0
    xtc_probability: float = 0
    xtc_threshold: float = 0.1
    mirostat: int = 0
    mirostat_tau: float = 5
    mirostat_eta: float = 0.1
    order: Sequence[str] = ()  # the names in ORDER that come before its others

    # Further penalties and bans
    penalty_last_n: int = -1  # the tokens that a penalty looks back on, or -1 for all
    frequency_penalty: float = 0
    presence_penalty: float = 0
    encoder_repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    sequence_bias: Sequence[tuple[Tokens, float]] = ()
    bad_words_ids: Sequence[Tokens] = ()
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    forced_bos_token_id: Tokens = ()

    # The answer's length
    min_length: int = 0
    min_new_tokens: int = 0
    max_length: int | None = None
    max_new_tokens: int | None = None
    max_time: float | None = None  # in seconds
    exponential_decay_length_penalty: Sequence[float] = ()  # its start, and its factor
    forced_eos_token_id: Tokens = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is field.default:
                continue
            is_one_of_many = field.default == () and isinstance(value, str | int)
            listed = [value] if is_one_of_many else value
            what, is_valid = _VALUES[field.name]
            if not is_valid(listed):
                raise ArgumentError(f"{field.name} must be {what}, not {value!r:.80}")
            object.__setattr__(self, field.name, _frozen(listed))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


_Check = Callable[[Any], bool]


def _real(low: float, high: float = 1e300) -> _Check:
    return lambda x: (
        isinstance(x, int | float | np.integer | np.floating) and low <= float(x) <= high
    )


def _whole(low: int, high: float = math.inf) -> _Check:
    return lambda x: isinstance(x, int | np.integer) and low <= int(x) <= high


def _each(is_valid: _Check, least: int = 0) -> _Check:
    return lambda x: isinstance(x, list | tuple) and len(x) >= least and all(map(is_valid, x))


def _pair(first: _Check, second: _Check) -> _Check:
    return lambda x: isinstance(x, list | tuple) and len(x) == 2 and first(x[0]) and second(x[1])


def _is_stop(value: Any) -> bool:
    return isinstance(value, str) and value != ""


_WORD = _each(_whole(0), least=1)
_DECAY = _pair(_whole(0), _real(0))
_KINDS: list[tuple[str, _Check, str]] = [
    ("above zero", _real(1e-6, 1e6), "repetition_penalty encoder_repetition_penalty"),
    ("zero or more", _real(0), "temperature mirostat_tau mirostat_eta max_time"),
    ("from 0 to 1", _real(0, 1), "top_p min_p top_h typical_p epsilon_cutoff eta_cutoff"),
    ("from 0 to 1", _real(0, 1), "xtc_probability xtc_threshold"),
    ("a number", _real(-1e6, 1e6), "frequency_penalty presence_penalty"),
    ("0, 1 or 2", _whole(0, 2), "mirostat"),
    ("a whole number from -1", _whole(-1), "penalty_last_n"),
    ("a whole number from zero", _whole(0), "top_k min_length min_new_tokens"),
    ("a whole number from zero", _whole(0), "max_length max_new_tokens"),
    ("a whole number from zero", _whole(0), "no_repeat_ngram_size encoder_no_repeat_ngram_size"),
    ("strings that aren't empty", _each(_is_stop), "stop"),
    (f"some of {', '.join(ORDER)}", _each(lambda x: x in ORDER), "order"),
    ("token ids", _each(_whole(0)), "suppress_tokens begin_suppress_tokens"),
    ("token ids", _each(_whole(0)), "forced_bos_token_id forced_eos_token_id"),
    ("lists of token ids", _each(_WORD), "bad_words_ids"),
    ("pairs of token ids and a bias", _each(_pair(_WORD, _real(-math.inf, 1e30))), "sequence_bias"),
    ("a start and a factor", lambda x: x == [] or _DECAY(x), "exponential_decay_length_penalty"),
]
_VALUES = {name: (what, is_valid) for what, is_valid, names in _KINDS for name in names.split()}
OFF = Sampling()
