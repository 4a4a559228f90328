"""From a file of sound, or an array, to one channel at a model's rate.

FFmpeg decodes it. It only ever gets an open file, and no format that names other files.
"""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from snell import ArgumentError
from snell.models.traced.recalling import require_extra
from snell.runtime import cancellation
from snell.tasks.traced import Floats

Sound = str | os.PathLike[str] | bytes | BinaryIO | NDArray[Any]

MAX_SECONDS = 4 * 3600.0  # by default. An hour takes 230 MB at 16 kHz
RATES = range(1000, 768_001)
MOST_CHANNELS = 64
SILENCE = 1e-4  # of full scale: -80 dB, or three steps of a 16-bit sample
# FFmpeg's names for the containers that are read
_FORMATS = (
    "wav,w64,aiff,au,caf,flac,wv,mp3,aac,ac3,eac3,amr,nistsphere,"
    "ogg,mov,matroska,asf,avi,flv,mpeg,mpegts"
)
# Those whose headers state a length, and the seconds by which a codec's padding may change it
_SLACK = {"flac": 0.01, "aiff": 0.01, "wv": 0.01, "mp3": 0.5, "mov": 0.5, "matroska": 1.0}
_TAGS = b"ID3", b"TAG", b"APETAGEX"  # which lie between the frames of MP3 files that were joined
_UNKNOWN_SIZE = 0x7FFF0000  # and more, in the header of a WAV file that was written to a pipe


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
            samples = _Decoding(file, name, max_seconds).samples(rate)
    if not len(samples):
        raise ArgumentError(f"{name} holds no sound")
    if not np.abs([samples.min(), samples.max()]).max() < 1e9:
        raise ArgumentError(f"{name} is damaged: it has samples that aren't finite, or are huge")
    return samples


@contextlib.contextmanager
def _opened(sound: Sound) -> Iterator[BinaryIO]:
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
        yield sound if sound.seekable() else io.BytesIO(sound.read())


def _require_within(seconds: float, max_seconds: float, name: str) -> None:
    if seconds > max_seconds:
        raise ArgumentError(f"{name} is longer than the limit of {max_seconds:g} s (--max-seconds)")


def _av() -> Any:
    require_extra("snell decodes sound with PyAV", "av")
    import av

    return av


def _from_array(array: NDArray[Any], rate: int, own_rate: int, max_seconds: float) -> Floats:
    has_channels = array.ndim == 2 and 1 <= array.shape[1] <= MOST_CHANNELS
    if array.dtype.kind != "f" or not (array.ndim == 1 or has_channels):
        raise ArgumentError(
            "an array of sound has floats from -1 to 1, of the shape (samples,) or "
            f"(samples, channels), and this is {array.dtype}{list(array.shape)}"
        )
    if own_rate not in RATES:
        raise ArgumentError(f"a rate is from {RATES[0]} to {RATES[-1]}, not {own_rate!r}")
    _require_within(len(array) / own_rate, max_seconds, "the sound")
    mono = np.ascontiguousarray(array.mean(1) if has_channels else array, np.float32)
    if own_rate == rate or not len(mono):
        return mono
    frame = _av().AudioFrame.from_ndarray(mono[None], "flt", "mono")
    frame.sample_rate = int(own_rate)
    return _resampled([frame], rate)


def _resampled(frames: Iterable[Any], rate: int) -> Floats:
    """The mean of the channels. A stream may change its rate or its channels on the way."""
    whole = bytearray()
    for _, alike in groupby(frames, lambda x: (x.sample_rate, x.layout.name, x.format.name)):
        for frame in _through(_av().AudioResampler("flt", rate=rate, frame_size=rate), alike):
            channels = frame.to_ndarray().reshape(frame.samples, -1)
            whole += channels.mean(1).tobytes()
    return np.frombuffer(whole, np.float32)


def _through(resampler: Any, frames: Iterable[Any]) -> Iterator[Any]:
    for frame in frames:
        frame.pts = None  # a gap in the times isn't filled with silence
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _no_other_file(url: str, *_: Any) -> None:
    raise ArgumentError(f"the sound refers to {url!r:.80}, and no other file is ever opened")


class _Decoding:
    def __init__(self, file: BinaryIO, name: str, max_seconds: float) -> None:
        self.file, self.name, self.max_seconds = file, name, max_seconds
        self.av = _av()

    def samples(self, rate: int) -> Floats:
        self._require_whole_wav()
        with self._stream() as stream:
            self._require_short(stream)
        with self._stream() as stream:
            samples = _resampled(self._frames(stream), rate)
            self._require_whole(stream, len(samples) / rate)
        return samples

    @contextlib.contextmanager
    def _stream(self) -> Iterator[Any]:
        self.file.seek(0)
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        try:
            container = self.av.open(
                self.file,
                "r",
                container_options=options,
                io_open=_no_other_file,
                metadata_errors="ignore",
            )
        except (self.av.FFmpegError, OSError):
            raise ArgumentError(
                f"{self.name} can't be read as sound: it is damaged, or isn't WAV, FLAC, MP3, Ogg, "
                "MP4, WebM or another common format"
            ) from None
        try:
            with container:
                stream = container.streams.best("audio")
                if stream is None or stream.codec_context is None:
                    raise ArgumentError(f"{self.name} has no sound that can be decoded")
                yield stream
        except (self.av.FFmpegError, OSError) as error:
            raise self._damaged(error.strerror) from None

    def _damaged(self, how: str | None) -> ArgumentError:
        return ArgumentError(f"{self.name} is damaged or cut short: {how}")

    def _require_short(self, stream: Any) -> None:
        """The packets tell their lengths, far faster than they could be decoded."""
        seconds = 0.0
        for packet in stream.container.demux(stream):
            if packet.duration and packet.time_base:
                seconds += packet.duration * float(packet.time_base)
                _require_within(seconds - 1, self.max_seconds, self.name)

    def _frames(self, stream: Any) -> Iterator[Any]:
        if stream.codec_context.name == "flac":  # other codecs' checksums are often wrong
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        seconds = 0.0
        for packet in stream.container.demux(stream):
            cancellation.check()
            for frame in self._decoded(packet):
                if frame.sample_rate not in RATES or frame.layout.nb_channels > MOST_CHANNELS:
                    raise ArgumentError(
                        f"{self.name} has {frame.layout.nb_channels} channels at "
                        f"{frame.sample_rate} Hz; the limits are {MOST_CHANNELS} channels, "
                        f"and {RATES[0]} to {RATES[-1]} Hz"
                    )
                seconds += frame.samples / frame.sample_rate
                _require_within(seconds - 1e-6, self.max_seconds, self.name)
                yield frame

    def _decoded(self, packet: Any) -> list[Any]:
        try:
            return list(packet.decode())
        except self.av.InvalidDataError:
            if not bytes(packet).startswith(_TAGS):
                raise
            return []

    def _require_whole_wav(self) -> None:
        """FFmpeg takes the length of a WAV file from what is left of it."""
        size = self.file.seek(0, os.SEEK_END)
        self.file.seek(0)
        head = self.file.read(8)
        stated = int.from_bytes(head[4:], "little")
        if head.startswith(b"RIFF") and size < stated < _UNKNOWN_SIZE:
            raise self._damaged(f"it has {size:,} of its {stated + 8:,} bytes")

    def _require_whole(self, stream: Any, seconds: float) -> None:
        container = stream.container
        kind = container.format.name.partition(",")[0]
        if kind not in _SLACK or (kind == "mp3" and not stream.start_time):
            return  # an MP3 file states its length in the header that states its encoder's delay
        if stream.duration:
            stated = float(stream.duration * stream.time_base)
        else:  # the container's length is that of its longest stream
            stated = (container.duration or 0) / self.av.time_base * (len(container.streams) == 1)
        if seconds < stated - _SLACK[kind]:
            raise self._damaged(f"it has {seconds:.1f} of its {stated:.1f} seconds")
