"""Which job a model does, as its own files say."""

import os
import re
from enum import StrEnum

from snell import ModelError
from snell.models.families import FAMILIES
from snell.models.files import Files

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
_HEADLESS = re.compile(r"(?<!Head)(?<!Heads)Model$|ForMaskedLM$|ForPreTraining$")


class Job(StrEnum):
    """Each is the name of its command."""

    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"
    TRANSCRIBE = "transcribe"


def architecture(files: Files) -> str:
    """The class that wrote the checkpoint, if its config names one."""
    listed = files.json("config.json").get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def job_of(files: Files) -> Job:
    if files.single:
        return Job.GENERATE
    kind, written_by = files.json("config.json").get("model_type"), architecture(files)
    if files.text(MODULES) is not None:
        is_reranker = files.json(SETTINGS).get("model_type") == "CrossEncoder"
        return Job.RERANK if is_reranker else Job.EMBED
    if written_by.endswith("ForSequenceClassification"):
        return Job.RERANK
    if kind == "whisper" or written_by.endswith("ForCTC"):
        return Job.TRANSCRIBE
    if _HEADLESS.search(written_by) and str(kind) not in FAMILIES:
        return Job.EMBED
    return Job.GENERATE


def files_for(job: Job, model: str | os.PathLike[str]) -> Files:
    """A language model can also embed, as in sentence-transformers."""
    files = Files(os.fspath(model))
    if files.single:
        raise ModelError(
            f"to {job} takes a checkpoint, with a config.json and safetensors weights, "
            f"and {files.single} is a single file"
        )
    found = job_of(files)
    if found is job or (job, found) == (Job.EMBED, Job.GENERATE):
        return files
    if found is Job.GENERATE:
        files.path("config.json")  # the likelier fault is that it is no model at all
        raise ModelError(f"{files.model} can't {job}: it is a {architecture(files) or 'model'}")
    raise ModelError(f"{files.model} can't {job}: it is a model for `snell {found}`")
