"""From a request to its sampling. What it doesn't ask for is the model's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from snell.llm.decoding.defaults import Defaults
from snell.llm.decoding.settings import IDLE_STEPS, OFF, ORDER, PENALTIES, STEPS, Sampling
from snell.serve.openai import requests
from snell.serve.replies import invalid

_SAME_NAME = {*PENALTIES, "temperature", "top_p", "min_p", "typical_p", "stop"}
_SAME_NAME |= {"xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta"}


def sampling(defaults: Defaults, body: requests.Generating) -> Sampling:
    """A model that doesn't sample has the API's temperature."""
    asked = body.model_dump(include=_SAME_NAME)
    if body.temperature is None and not defaults.own.temperature:
        asked["temperature"] = 1
    if body.repeat_penalty is not None:
        if body.repetition_penalty not in (None, body.repeat_penalty):
            raise invalid("repeat_penalty", "repeat_penalty and repetition_penalty disagree")
        asked["repetition_penalty"] = body.repeat_penalty
    asked["top_k"] = body.top_k and max(body.top_k, 0)
    asked["penalty_last_n"], asked["min_new_tokens"] = body.repeat_last_n, body.min_tokens
    if body.samplers is not None:
        asked |= _in_order(body.samplers, is_greedy=body.temperature == 0)
    return defaults.sampling(**asked)


def _in_order(samplers: Sequence[str], is_greedy: bool) -> dict[str, Any]:
    """Only the steps that are listed apply."""
    steps = [STEPS.get(x) for x in samplers if x not in IDLE_STEPS]
    if None in steps or len(set(steps)) < len(steps) or "penalties" in steps[1:]:
        rule = f"once each, with any penalties first: {', '.join([*STEPS, *IDLE_STEPS])}"
        raise invalid("samplers", f"samplers may list these {rule}")
    omitted = [x for x in ORDER if x not in steps] + [*PENALTIES] * ("penalties" not in steps)
    found = {name: getattr(OFF, name) for name in omitted}
    if "temperature" in found and not is_greedy:
        found["temperature"] = 1
    return found | {"order": [x for x in steps if x in ORDER]}


def seed(body: requests.Generating, choice: int) -> int | None:
    """Each of a prompt's `n` choices has its own."""
    if body.seed is None or body.seed == -1:  # as llama.cpp and vLLM spell none
        return None
    return body.seed % 2**64 + (choice << 64)


def bias(body: requests.Generating) -> dict[int, float]:
    """In llama.cpp's list of pairs, false bans a token."""
    given = body.logit_bias
    pairs = given.items() if isinstance(given, dict) else given
    return {int(token): -np.inf if x is False else x for token, x in pairs}
