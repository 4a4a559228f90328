"""What was said and when, and the formats that it is written in."""

import html
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Word:
    start: float
    end: float
    word: str


@dataclass(frozen=True)
class Segment:
    """Times are in seconds. Its text starts with any space that parts it from the one before."""

    start: float
    end: float
    text: str
    tokens: tuple[int, ...] = ()
    avg_logprob: float = 0.0  # these two are of Whisper's whole window
    no_speech_prob: float = 0.0
    words: tuple[Word, ...] = ()  # from a CTC model


class Heard(NamedTuple):
    """What one window of sound adds."""

    segments: list[Segment]
    language: str | None = None


@dataclass(frozen=True)
class Asked:
    language: str | None = None
    translate: bool = False
    prompt: str | None = None
    timestamps: bool = False
    temperature: float = 0


@dataclass(frozen=True)
class Transcript:
    segments: tuple[Segment, ...]
    language: str | None  # its code, if the model tells
    duration: float

    @classmethod
    def of(cls, windows: Iterable[Heard], duration: float) -> "Transcript":
        heard = list(windows)
        segments = tuple(segment for x in heard for segment in x.segments)
        return cls(segments, heard[-1].language if heard else None, duration)

    @property
    def text(self) -> str:
        return "".join(x.text for x in self.segments).strip()

    def srt(self) -> str:
        return "".join(srt(self.segments))

    def vtt(self) -> str:
        return "".join(vtt(self.segments))


def clock(seconds: float, point: str = ".") -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _line(segment: Segment) -> str:
    """A blank line would end a cue."""
    return " ".join(segment.text.split())


def plain(segments: Iterable[Segment]) -> Iterator[str]:
    for n, segment in enumerate(segments):
        yield segment.text if n else segment.text.lstrip()
    yield "\n"


def timed(segments: Iterable[Segment]) -> Iterator[str]:
    for x in segments:
        yield f"[{clock(x.start)} --> {clock(x.end)}] {_line(x)}\n"


def srt(segments: Iterable[Segment]) -> Iterator[str]:
    for n, x in enumerate(segments, 1):
        words = _line(x).replace("-->", "->")
        yield f"{n}\n{clock(x.start, ',')} --> {clock(x.end, ',')}\n{words}\n\n"


def vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for x in segments:
        yield f"{clock(x.start)} --> {clock(x.end)}\n{html.escape(_line(x), quote=False)}\n\n"


# Each gives its text piece by piece, as the segments come.
FORMATS: dict[str, Callable[[Iterable[Segment]], Iterator[str]]] = {
    "text": plain,
    "srt": srt,
    "vtt": vtt,
}
