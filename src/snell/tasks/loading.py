"""From a model's name to whatever does its job."""

import os
from typing import Unpack

from snell import ModelError
from snell.models.files import Files
from snell.tasks.building import Options
from snell.tasks.jobs import Job, job_of
from snell.tasks.speech.transcriber import Transcriber
from snell.tasks.texts.embedder import Embedder
from snell.tasks.texts.reranker import Reranker


def load(
    model: str | os.PathLike[str], **options: Unpack[Options]
) -> Embedder | Reranker | Transcriber:
    """The model's own files say which job it does."""
    match job_of(Files(os.fspath(model))):
        case Job.EMBED:
            return Embedder(model, **options)
        case Job.RERANK:
            return Reranker(model, **options)
        case Job.TRANSCRIBE:
            return Transcriber(model, **options)
    raise ModelError(f"{model} doesn't embed, rerank or transcribe: try `snell.llm.load`")
