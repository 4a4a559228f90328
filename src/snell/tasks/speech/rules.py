"""Whisper's generation settings: the tokens that start a window, and those that may come next."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from snell import ArgumentError, ModelError
from snell.tasks.speech.transcript import Asked
from snell.tasks.traced import Floats, TracedWhisper

# OpenAI's: a window has no speech if the model says so, and is unsure of what it wrote as well.
NO_SPEECH_THRESHOLD, LOGPROB_THRESHOLD = 0.6, -1.0
FAINT = 0.03  # of full scale. Below this peak, the model is believed however sure its words are
OLD_DEFAULT_LENGTH = 20  # which old versions of transformers wrote into every config


def log_sum_exp(logits: Floats) -> float:
    peak = logits.max(initial=-np.inf)
    return float(peak if np.isinf(peak) else peak + np.log(np.exp(logits - peak).sum()))


class Rules:
    def __init__(self, settings: Mapping[str, Any], traced: TracedWhisper) -> None:
        self.settings, self.traced = settings, traced
        try:
            self.start = int(settings["decoder_start_token_id"])
            self.end = int(np.ravel(settings["eos_token_id"])[0])
            self.no_timestamps = int(settings["no_timestamps_token_id"])
            named = settings.get("lang_to_id", {}).items()
            self.languages = {name.strip("<|>"): int(token) for name, token in named}
            self.tasks = {name: int(x) for name, x in settings.get("task_to_id", {}).items()}
            self.forced = {int(place): x for place, x in settings.get("forced_decoder_ids", [])}
            self.suppressed = np.array(settings.get("suppress_tokens", []), int)
            self.suppressed_first = np.array(settings.get("begin_suppress_tokens", []), int)
        except KeyError as error:
            raise ModelError(f"the model's generation_config.json lacks {error}") from None
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise ModelError(f"the model's generation_config.json is malformed: {error}") from None
        if not settings.get("is_multilingual", True):
            self.languages, self.tasks = {}, {}
        self.first_timestamp, self.no_speech = self.no_timestamps + 1, self.no_timestamps - 1

    def language(self, asked: Asked) -> str | None:
        """Its code, or None if it is to be detected."""
        given = asked.language or self.settings.get("language")
        if given in (None, "", "auto"):
            codes = {token: code for code, token in self.languages.items()}
            forced = None if self._task(asked) else codes.get(self.forced.get(1, -1))
            return forced if self.languages else self._only_language()
        name = str(given).lower().strip("<|>")
        code = self.traced.language_codes.get(name) or name.replace("_", "-").partition("-")[0]
        known = list(self.languages) or ["en"]
        if code not in known:
            raise ArgumentError(
                f"the model knows no language {given!r:.80}, only {', '.join(known)}"
            )
        return code

    def _only_language(self) -> str | None:
        return None if self.settings.get("is_multilingual", True) else "en"

    def _task(self, asked: Asked) -> str | None:
        return "translate" if asked.translate else self.settings.get("task")

    def require_possible(self, asked: Asked) -> None:
        self.language(asked)
        if asked.translate and "translate" not in self.tasks:
            raise ArgumentError("this model can't translate: it knows one language")

    def opening(self, asked: Asked, language: str | None, is_timed: bool) -> list[int]:
        """What a window's text starts with, after any prompt."""
        task, tokens = self._task(asked), dict(self.forced)
        if self.tasks and (task or asked.language or self.settings.get("language")):
            tokens = {2: self.tasks.get(task or "transcribe")}
        if language in self.languages:
            tokens[1] = self.languages[language]
        ordered = (tokens[place] for place in sorted(tokens))
        opening = [self.start, *(x for x in ordered if x not in (None, self.no_timestamps))]
        return opening if is_timed else [*opening, self.no_timestamps]

    def room(self, opening: int) -> int:
        """For the tokens that follow so many."""
        stated = self.settings.get("max_length", OLD_DEFAULT_LENGTH)
        most = self.traced.positions if stated == OLD_DEFAULT_LENGTH else stated
        return int(min(self.settings.get("max_new_tokens", most), self.traced.positions - opening))

    def has_no_speech(self, no_speech_prob: float, avg_logprob: float, peak: float) -> bool:
        is_likely = no_speech_prob > self.settings.get("no_speech_threshold", NO_SPEECH_THRESHOLD)
        is_unsure = avg_logprob < self.settings.get("logprob_threshold", LOGPROB_THRESHOLD)
        return bool(is_likely and (is_unsure or peak < FAINT))

    def restrict(self, logits: Floats, said: Sequence[int], is_timed: bool) -> None:
        """Rules out, in place, what can't follow the tokens that were `said` in this window."""
        for banned in (self.suppressed,) if said else (self.suppressed, self.suppressed_first):
            logits[banned[(banned >= 0) & (banned < len(logits))]] = -np.inf
        if is_timed:
            self._restrict_timestamps(logits, said)

    def _restrict_timestamps(self, logits: Floats, said: Sequence[int]) -> None:
        """A segment has one at each end, and time never runs backwards."""
        first = self.first_timestamp
        words, times = logits[:first], logits[first:]
        words[self.no_timestamps] = -np.inf
        if not said:
            words[:] = -np.inf
            if (latest := self.settings.get("max_initial_timestamp_index")) is not None:
                times[latest + 1 :] = -np.inf
            return
        after_time = said[-1] >= first
        has_closed = after_time and len(said) > 1 and said[-2] < first
        if has_closed:
            words[: self.end] = -np.inf
        elif after_time:
            times[:] = -np.inf
        last = max(said) - first
        times[: last if has_closed else last + 1] = -np.inf
        if log_sum_exp(times) > words.max():
            words[:] = -np.inf
