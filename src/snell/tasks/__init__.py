"""Embedding, reranking and transcribing, with a model from the Hub or a folder."""

from snell.tasks.loading import load
from snell.tasks.speech.transcriber import Transcriber
from snell.tasks.speech.transcript import Segment, Transcript, Word
from snell.tasks.texts.embedder import Embedder
from snell.tasks.texts.reranker import Reranker
from snell.tasks.texts.tokens import TruncationWarning

__all__ = [
    "Embedder",
    "Reranker",
    "Segment",
    "Transcriber",
    "Transcript",
    "TruncationWarning",
    "Word",
    "load",
]
