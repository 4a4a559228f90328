"""Greedy decoding of a CTC model, which gives a letter or a blank for each frame of sound."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from snell import ArgumentError
from snell.models.files import Files
from snell.models.stored import Checkpoint
from snell.tasks.building import Compiled, Options
from snell.tasks.speech.sound import is_silent
from snell.tasks.speech.transcript import Asked, Heard, Segment, Word
from snell.tasks.traced import CHUNK_SECONDS, MAIN, SOUND, Floats, TracedCtc

CONTEXT_SECONDS = 5  # at each end of a chunk: they are heard, and their letters are a neighbour's
PAUSE_SECONDS = 0.5  # between two words, at which a segment ends
SEGMENT_SECONDS = 7  # at most, so that it can be a subtitle
_SILENT = -1  # stands for the token of a frame that the model didn't hear


class Ctc:
    language_names: Mapping[str, str] = {}

    def __init__(
        self, files: Files, preprocessor: Mapping[str, Any], rate: int, options: Options
    ) -> None:
        raw = files.json("config.json", required=True)

        def trace(stored: Checkpoint) -> TracedCtc:
            from snell.tasks.tracing.ctc import trace_ctc

            return trace_ctc(raw, stored, files.folder, preprocessor)

        self.compiled = Compiled(files, raw, trace, preprocessor, options)
        self.traced, self.rate = self.compiled.traced, rate

    def require_possible(self, asked: Asked) -> None:
        """A language is only a hint, which many clients always send."""
        if asked.translate or asked.prompt or asked.temperature:
            raise ArgumentError("a CTC model can't translate, and takes no prompt or temperature")

    def windows(self, samples: Floats, _: Asked) -> Iterator[Heard]:
        """The model runs once for each item. Words span chunks, so the last item has them all."""
        hop, tokens = self.traced.hop, list[int]()
        length, context = (x * self.rate // hop * hop for x in (CHUNK_SECONDS, CONTEXT_SECONDS))
        for start in range(0, len(samples), length - 2 * context):
            own = self._tokens(samples[start : start + length])
            first = context // hop if start else 0
            if start + length >= len(samples):
                tokens += own[first:]
                break
            tokens += own[first : (length - context) // hop]
            yield Heard([])
        yield Heard(segments(self._words(tokens, len(samples) / self.rate)))

    def _tokens(self, chunk: Floats) -> list[int]:
        if is_silent(chunk):
            return [_SILENT] * (len(chunk) // self.traced.hop)
        if self.traced.normalises:
            chunk = (chunk - chunk.mean()) / np.sqrt(chunk.var() + 1e-7)
        chunk = np.pad(chunk, (0, max(self.traced.shortest - len(chunk), 0)))
        tokens: list[int] = self.compiled(MAIN, **{SOUND: chunk[None]}).argmax(-1).tolist()
        return tokens

    def _words(self, tokens: Sequence[int], duration: float) -> list[Word]:
        """A token that is repeated from one frame to the next is one letter."""
        words, frame, is_open = list[Word](), 0, False
        for token, run in groupby(tokens):
            edges = frame, (frame := frame + len(list(run)))
            start, end = (min(x * self.traced.hop / self.rate, duration) for x in edges)
            letter = " " if token == _SILENT else self.traced.spellings[token]
            if letter == " ":
                is_open = False
            elif letter and is_open:
                words[-1] = Word(words[-1].start, end, words[-1].word + letter)
            elif letter:
                words.append(Word(start, end, letter))
                is_open = True
        return words


def segments(words: Sequence[Word]) -> list[Segment]:
    groups: list[list[Word]] = []
    for word in words:
        follows = groups and word.start - groups[-1][-1].end < PAUSE_SECONDS
        if follows and word.end - groups[-1][0].start <= SEGMENT_SECONDS:
            groups[-1].append(word)
        else:
            groups.append([word])
    return [
        Segment(own[0].start, own[-1].end, "".join(f" {x.word}" for x in own), words=tuple(own))
        for own in groups
    ]
