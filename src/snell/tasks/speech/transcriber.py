"""Writes down the speech in a recording."""

import math
import os
from collections.abc import Iterator
from typing import Any, Unpack

from snell import ArgumentError, ModelError
from snell.models.files import Files
from snell.tasks import jobs
from snell.tasks.building import Options
from snell.tasks.jobs import Job
from snell.tasks.speech.ctc import Ctc
from snell.tasks.speech.ffmpeg import RATES
from snell.tasks.speech.sound import MAX_SECONDS, Sound, read
from snell.tasks.speech.transcript import Asked, Heard, Transcript
from snell.tasks.speech.whisper import Whisper
from snell.tasks.traced import Floats


def _preprocessor(files: Files) -> dict[str, Any]:
    """A processor that is saved whole keeps it inside its own file."""
    nested = files.json("processor_config.json").get("feature_extractor")
    return nested if isinstance(nested, dict) else files.json("preprocessor_config.json", True)


def sampling_rate(files: Files) -> int:
    rate = _preprocessor(files).get("sampling_rate", 16_000)
    if rate not in RATES:
        raise ModelError(f"{files.model} states a sampling_rate of {rate!r:.80}")
    return int(rate)


class Transcriber:
    """`model` and the options are those of `snell transcribe`."""

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        files = jobs.files_for(Job.TRANSCRIBE, model)
        self.rate = sampling_rate(files)
        kind = Whisper if files.json("config.json").get("model_type") == "whisper" else Ctc
        self._model = kind(files, _preprocessor(files), self.rate, options)

    def transcribe(
        self,
        sound: Sound,
        *,
        rate: int | None = None,
        language: str | None = None,
        translate: bool = False,
        prompt: str | None = None,
        timestamps: bool = False,
        temperature: float = 0,
        max_seconds: float = MAX_SECONDS,
    ) -> Transcript:
        """`sound` is a path, a file or its bytes, or an array of `rate` samples a second."""
        asked = Asked(language, translate, prompt, timestamps, temperature)
        self._require_possible(asked)
        samples = read(sound, self.rate, rate, max_seconds)
        return Transcript.of(self._windows(samples, asked), len(samples) / self.rate)

    def _require_possible(self, asked: Asked) -> None:
        if not 0 <= asked.temperature < math.inf:
            raise ArgumentError(f"a temperature is 0 or more, not {asked.temperature}")
        self._model.require_possible(asked)

    def _windows(self, samples: Floats, asked: Asked) -> Iterator[Heard]:
        return self._model.windows(samples, asked)
