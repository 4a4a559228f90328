"""Whisper's decoding, as in transformers: one window after another, each from where the last
whole segment ended."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from snell import ArgumentError
from snell.llm.tokenizer import encoded, require_text
from snell.models.files import Files
from snell.models.stored import Checkpoint
from snell.runtime import cancellation
from snell.tasks.building import Compiled, Options
from snell.tasks.speech.mel import spectrogram
from snell.tasks.speech.rules import Rules, log_sum_exp
from snell.tasks.speech.sound import is_silent
from snell.tasks.speech.transcript import Asked, Heard, Segment
from snell.tasks.traced import LISTEN, POSITION, SOUND, STEP, TOKEN, Floats, TracedWhisper

PROMPT_CHARACTERS = 8192  # of a prompt's end, which are far more than fit
_MARKERS = {"no_timestamps_token_id": "<|notimestamps|>", "prev_sot_token_id": "<|startofprev|>"}


class _Written(NamedTuple):
    """Of one window."""

    tokens: list[int]
    language: str | None
    avg_logprob: float
    no_speech_prob: float


class Span(NamedTuple):
    """Of a segment, in frames from the start of its window."""

    start: int
    end: int
    tokens: Sequence[int]


def spans(tokens: Sequence[int], first: int, stride: int, frames: int) -> tuple[list[Span], int]:
    """The whole segments in a window of so many `frames`, and the frames that they account for.

    The tokens from `first` on are timestamps, `stride` frames apart.
    """

    def frame(token: int) -> int:
        return max(token - first, 0) * stride

    cuts = [n for n in range(1, len(tokens)) if min(tokens[n - 1], tokens[n]) >= first]
    if not cuts:
        times = [x for x in tokens if x >= first]
        return [Span(0, (times and frame(times[-1])) or frames, tokens)], frames
    is_finished = tokens[-2] < first <= tokens[-1]  # else its last segment runs on past the window
    edges = [0, *cuts, len(tokens)] if is_finished else [0, *cuts]
    found = [Span(frame(tokens[a]), frame(tokens[b - 1]), tokens[a:b]) for a, b in pairwise(edges)]
    return found, frames if is_finished else found[-1].end or frames


class Whisper:
    def __init__(
        self, files: Files, preprocessor: Mapping[str, Any], rate: int, options: Options
    ) -> None:
        raw = files.json("config.json", required=True)

        def trace(stored: Checkpoint) -> TracedWhisper:
            from snell.tasks.tracing.whisper import trace_whisper

            return trace_whisper(raw, stored, files.folder, preprocessor)

        self.compiled = Compiled(files, raw, trace, preprocessor, options)
        self.traced, self.rate = self.compiled.traced, rate
        self.native = tokenizers.Tokenizer.from_str(self.traced.tokenizer.json)
        self.native.encode_special_tokens = True  # so that a prompt can't spell one
        settings = {name: self.native.token_to_id(x) for name, x in _MARKERS.items()}
        stated = files.json("generation_config.json") or raw
        settings |= {name: x for name, x in stated.items() if x is not None}
        self.rules = Rules({name: x for name, x in settings.items() if x is not None}, self.traced)
        self.language_names = self.traced.language_names
        self._turn = threading.Lock()  # held for a window, whose keys are in the program's state

    def require_possible(self, asked: Asked) -> None:
        self.rules.require_possible(asked)
        self._prompt(asked.prompt)

    def windows(self, samples: Floats, asked: Asked) -> Iterator[Heard]:
        """The spectrogram is made now, and the model runs once for each item."""
        traced = self.traced
        missing = traced.frames * traced.hop - len(samples)
        padded = np.pad(samples, (0, missing)) if missing > 0 else samples
        mels = spectrogram(padded, traced.mel_filters, traced.hop)
        return self._windows(samples, mels, asked, asked.timestamps or missing < 0)

    def _windows(
        self, samples: Floats, mels: Floats, asked: Asked, is_timed: bool
    ) -> Iterator[Heard]:
        traced, first = self.traced, self.rules.first_timestamp
        language, seek = self.rules.language(asked), 0
        while seek < max(len(samples) // traced.hop, 1):
            window = mels[:, seek : seek + traced.frames]
            taken, segments = window.shape[1], []
            own = samples[seek * traced.hop : (seek + taken) * traced.hop]
            if written := self._heard(own, window, asked, language, is_timed):
                found, taken = spans(written.tokens, first, traced.stride, taken)
                segments = [self._segment(x, seek, len(samples), written) for x in found]
                language = written.language
            seek += taken
            yield Heard([x for x in segments if x.text.strip()], language)

    def _heard(
        self, samples: Floats, mels: Floats, asked: Asked, language: str | None, is_timed: bool
    ) -> _Written | None:
        """Of one window, unless it has no speech."""
        if is_silent(samples):
            return None
        padded = np.pad(mels, ((0, 0), (0, self.traced.frames - mels.shape[1])))
        with self._turn:
            self.compiled(LISTEN, **{SOUND: np.ascontiguousarray(padded[None])})
            written = self._write(asked, language or self._detected_language(), is_timed)
        evidence = written.no_speech_prob, written.avg_logprob, np.abs(samples).max()
        return None if self.rules.has_no_speech(*evidence) else written

    def _prompt(self, text: str | None) -> list[int]:
        """Its end, if it would take over half of the positions."""
        if text is None or not require_text(text, "the prompt").strip():
            return []
        if (marker := self.rules.settings.get("prev_sot_token_id")) is None:
            raise ArgumentError("this model takes no prompt")
        tokens = encoded(self.native, " " + text.strip()[-PROMPT_CHARACTERS:], special=False)
        words = [x for x in tokens if x < self.rules.first_timestamp]
        return [marker, *words[1 - self.traced.positions // 2 :]]

    def _step(self, token: int, position: int) -> Floats:
        cancellation.check()
        return self.compiled(STEP, **{TOKEN: [token], POSITION: [position]})

    def _detected_language(self) -> str | None:
        languages: dict[str, int] = self.rules.languages
        if not languages:
            return None
        logits = self._step(self.rules.start, 0)
        return max(languages, key=lambda code: logits[languages[code]])

    def _write(self, asked: Asked, language: str | None, is_timed: bool) -> _Written:
        rules, prompt = self.rules, self._prompt(asked.prompt)
        given = [*prompt, *rules.opening(asked, language, is_timed)]
        for position, token in enumerate(given):
            logits = self._step(token, position)
            if position == len(prompt):
                no_speech_prob = math.exp(logits[rules.no_speech] - log_sum_exp(logits))
        said, logprobs, room = list[int](), [], rules.room(len(given))
        while True:
            rules.restrict(logits, said, is_timed)
            token = _picked(logits, asked.temperature)
            logprobs.append(float(logits[token]) - log_sum_exp(logits))
            if token != rules.end:
                said.append(token)
            if token == rules.end or len(said) >= room:
                return _Written(said, language, sum(logprobs) / len(logprobs), no_speech_prob)
            logits = self._step(token, len(given) + len(said) - 1)

    def _segment(self, span: Span, seek: int, samples: int, written: _Written) -> Segment:
        """The model may put a time past the end of the sound, in what pads its window."""

        def seconds(frame: int) -> float:
            return min((seek + frame) * self.traced.hop, samples) / self.rate

        text = self.native.decode([x for x in span.tokens if x < self.rules.first_timestamp])
        quality = written.avg_logprob, written.no_speech_prob
        return Segment(seconds(span.start), seconds(span.end), text, tuple(span.tokens), *quality)


def _picked(logits: Floats, temperature: float) -> int:
    """With Gumbel's noise, the largest is a sample of the softmax."""
    if not temperature:
        return int(logits.argmax())
    return int((logits + temperature * np.random.default_rng().gumbel(size=len(logits))).argmax())
