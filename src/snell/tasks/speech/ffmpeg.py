"""Decodes and resamples sound with FFmpeg, which only ever gets a file that is open already, and
no format that names other files."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from snell import ArgumentError
from snell.models.traced.recalling import require_extra
from snell.runtime import cancellation
from snell.tasks.traced import Floats

RATES = range(1000, 768_001)
MOST_CHANNELS = 64
# FFmpeg's names for the containers that are read
_FORMATS = (
    "wav,w64,aiff,au,caf,flac,wv,mp3,aac,ac3,eac3,amr,nistsphere,"
    "ogg,mov,matroska,asf,avi,flv,mpeg,mpegts"
)
# Those whose headers state a length, and the seconds by which a codec's padding may change it
_SLACK = {"flac": 0.01, "aiff": 0.01, "wv": 0.01, "mp3": 0.5, "mov": 0.5, "matroska": 1.0}
_WITH_GAPS = "mov", "matroska"  # whose packets may leave time between them
_TAGS = b"ID3", b"TAG", b"APETAGEX"  # which lie between the frames of MP3 files that were joined
_UNKNOWN_SIZE = 0x7FFF0000  # and more, in the header of a WAV file that was written to a pipe


def require_within(seconds: float, max_seconds: float, name: str) -> None:
    if seconds > max_seconds:
        raise ArgumentError(f"{name} is longer than the limit of {max_seconds:g} s (--max-seconds)")


def _av() -> Any:
    require_extra("snell decodes sound with PyAV", "av")
    import av

    return av


def resampled(samples: Floats, own_rate: int, rate: int) -> Floats:
    frame = _av().AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = own_rate
    return _joined([frame], rate)


def _joined(frames: Iterable[Any], rate: int) -> Floats:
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


@functools.cache
def _sound_codecs() -> str:
    av, names = _av(), []
    for name in av.codecs_available:
        with contextlib.suppress(ValueError):  # it only encodes
            if av.Codec(name, "r").type == "audio":
                names.append(name)
    return ",".join(names)


def _no_other_file(url: str, *_: Any) -> None:
    raise ArgumentError(f"the sound refers to {url!r:.80}, and no other file is ever opened")


class Decoding:
    def __init__(self, file: BinaryIO, name: str, max_seconds: float) -> None:
        self.file, self.name, self.max_seconds = file, name, max_seconds
        self.av = _av()

    def samples(self, rate: int) -> Floats:
        self._require_whole_wav()
        with self._stream() as stream:
            end = self._last_time(stream)
        with self._stream() as stream:
            samples = _joined(self._frames(stream), rate)
            self._require_whole(stream, len(samples) / rate, end)
        return samples

    @contextlib.contextmanager
    def _stream(self) -> Iterator[Any]:
        self.file.seek(0)
        options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        options["codec_whitelist"] = _sound_codecs()  # or it would decode a video's first picture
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

    def _last_time(self, stream: Any) -> float:
        """The packets tell their lengths, so one that is too long is refused with none decoded."""
        total, end, unit = 0, 0, float(stream.time_base or 0)
        for packet in stream.container.demux(stream):
            cancellation.check()
            total += packet.duration or 0
            end = max(end, (packet.pts or 0) + (packet.duration or 0))
            require_within(total * unit - 1, self.max_seconds, self.name)
        return end * unit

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
                require_within(seconds - 1e-6, self.max_seconds, self.name)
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

    def _require_whole(self, stream: Any, seconds: float, end: float) -> None:
        container = stream.container
        kind = container.format.name.partition(",")[0]
        if kind not in _SLACK or (kind == "mp3" and not stream.start_time):
            return  # an MP3 file states its length in the header that states its encoder's delay
        if stream.duration:
            stated = float(stream.duration * stream.time_base)
        else:  # the container's length is that of its longest stream
            stated = (container.duration or 0) / self.av.time_base * (len(container.streams) == 1)
        if kind in _WITH_GAPS:
            seconds = max(seconds, end)
        if seconds < stated - _SLACK[kind]:
            raise self._damaged(f"it has {seconds:.1f} of its {stated:.1f} seconds")
