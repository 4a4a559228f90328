"""From a model's name to a compiled model, refusing as early as it can what won't work."""

import os
from pathlib import Path

from snell import ArgumentError, ModelError
from snell.llm.engine import Engine
from snell.llm.model import LanguageModel
from snell.llm.sources.exported import Exported
from snell.llm.sources.source import KV_DTYPES, Folder, Source
from snell.models.files import Files, refuse_pointer
from snell.models.weights import QUANTS


def is_saved(path: Path) -> bool:
    """Whether a file is meant as a `.snell` file."""
    with path.open("rb") as file:
        return b"snell program" in file.read(64) or path.suffix.lower() == ".snell"


def find(
    model: str,
    quant: str = "auto",
    context: int | None = None,
    kv_dtype: str | None = None,
    device: str | None = None,
) -> Source:
    if quant not in QUANTS:
        raise ArgumentError(f"quant is one of {', '.join(QUANTS)}, not {quant!r}")
    if kv_dtype is not None and kv_dtype not in KV_DTYPES:
        raise ArgumentError(
            f"the KV cache's dtype is one of {', '.join(KV_DTYPES)}, not {kv_dtype!r}"
        )
    files, form = Files(model), (quant, context, kv_dtype, device)
    if files.single is None:
        return Folder(files, *form)
    refuse_pointer(path := files.shard(files.single))
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF") or path.suffix.lower() == ".gguf":
        from snell.llm.sources.gguf_source import Gguf

        return Gguf(files, *form)
    if is_saved(path):
        return Exported(path, *form)
    raise ModelError(
        f"{model} is neither GGUF nor from `snell export`; for safetensors, give the folder"
    )


def compiled(source: Source, budget: float | None, threads: int | None) -> LanguageModel:
    _ = source.defaults, source.tokenizer  # so that they fail before any weights are fetched
    program = source.program(source.capacity.entries, budget, threads)
    engine = Engine(program, source.capacity, source.variant, source.rereads)
    return LanguageModel(source.context, source.vocabulary, engine, source, threads)


def load(
    model: str | os.PathLike[str],
    *,
    quant: str = "auto",
    context: int | None = None,
    kv_dtype: str | None = None,
    device: str | None = None,
    budget: float | None = None,
    threads: int | None = None,
) -> LanguageModel:
    """`model` and the options are those of `snell generate`."""
    return compiled(find(os.fspath(model), quant, context, kv_dtype, device), budget, threads)
