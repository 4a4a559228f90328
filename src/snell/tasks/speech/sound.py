"""From a file of sound, or an array, to one channel at a model's rate."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from snell import ArgumentError
from snell.errors import memory_size
from snell.tasks.speech.ffmpeg import MOST_CHANNELS, RATES, Decoding, require_within, resampled
from snell.tasks.traced import Floats

Sound = str | os.PathLike[str] | bytes | BinaryIO | NDArray[Any]

MAX_SECONDS = 4 * 3600.0  # by default. An hour takes 230 MB at 16 kHz
MOST_PIPED = 2 << 30  # bytes
SILENCE = 1e-4  # of full scale: -80 dB, or three steps of a 16-bit sample


def is_silent(samples: Floats) -> bool:
    return not len(samples) or bool(np.ptp(samples) <= 2 * SILENCE)


def read(sound: Sound, rate: int, own_rate: int | None, max_seconds: float) -> Floats:
    """An array has `own_rate` samples a second, or else `rate`."""
    if not max_seconds > 0:
        raise ArgumentError(f"the limit of a sound's seconds must be above 0, not {max_seconds}")
    if isinstance(sound, np.ndarray):
        name = "the sound"
        samples = _from_array(sound, rate, rate if own_rate is None else own_rate, max_seconds)
    elif own_rate is not None:
        raise ArgumentError("a file states its own rate: give one only with an array")
    else:
        name = str(sound) if isinstance(sound, str | os.PathLike) else "the file"
        with _opened(sound) as file:
            samples = Decoding(file, name, max_seconds).samples(rate)
    if not len(samples):
        raise ArgumentError(f"{name} holds no sound")
    if not np.abs([samples.min(), samples.max()]).max() < 1e9:
        raise ArgumentError(f"{name} is damaged: it has samples that aren't finite, or are huge")
    return samples


@contextlib.contextmanager
def _opened(sound: str | os.PathLike[str] | bytes | BinaryIO) -> Iterator[BinaryIO]:
    """What can't seek, as a pipe can't, is read whole."""
    if isinstance(sound, bytes):
        yield io.BytesIO(sound)
    elif isinstance(sound, str | os.PathLike):
        try:
            file = Path(sound).expanduser().open("rb")
        except OSError as error:
            raise ArgumentError(f"{sound} can't be read: {error.strerror}") from None
        with file, _opened(file) as seekable:
            yield seekable
    elif not hasattr(sound, "read") or isinstance(sound, io.TextIOBase):
        kind = type(sound).__name__
        raise ArgumentError(f"a sound is a path, bytes, a binary file or an array, not {kind}")
    else:
        yield sound if sound.seekable() else _piped(sound)


def _piped(pipe: BinaryIO) -> BinaryIO:
    whole = io.BytesIO()
    while piece := pipe.read(1 << 20):
        if whole.tell() + whole.write(piece) > MOST_PIPED:
            raise ArgumentError(
                f"over {memory_size(MOST_PIPED)} were piped in: give a file instead"
            )
    return whole


def _from_array(array: NDArray[Any], rate: int, own_rate: int, max_seconds: float) -> Floats:
    has_channels = array.ndim == 2 and 1 <= array.shape[1] <= MOST_CHANNELS
    if array.dtype.kind != "f" or not (array.ndim == 1 or has_channels):
        raise ArgumentError(
            "an array of sound has floats from -1 to 1, of the shape (samples,) or "
            f"(samples, channels), and this is {array.dtype}{list(array.shape)}"
        )
    if own_rate not in RATES:
        raise ArgumentError(f"a rate is from {RATES[0]} to {RATES[-1]}, not {own_rate!r}")
    require_within(len(array) / own_rate, max_seconds, "the sound")
    mono = np.ascontiguousarray(array.mean(1) if has_channels else array, np.float32)
    if own_rate == rate or not len(mono):
        return mono
    return resampled(mono, int(own_rate), rate)
