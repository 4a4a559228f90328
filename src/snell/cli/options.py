"""What the model commands share: their options, and how they load a model."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from snell import ArgumentError
from snell.llm.loading import compiled
from snell.llm.model import LanguageModel
from snell.llm.sources.source import Source
from snell.models.step import KV_DTYPES
from snell.models.weights import QUANTS

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A Hub id (owner/name or owner/name:Q4_K_M), a folder, or a .gguf or .snell file.",
    ),
]
Quant = Annotated[str, typer.Option(metavar="FORMAT", help=f"Of the weights: {', '.join(QUANTS)}.")]
Context = Annotated[
    int | None, typer.Option(help="Tokens in a prompt and its answer. By default, what fits.")
]
CacheTokens = Annotated[
    int | None,
    typer.Option(help="In the KV cache that all requests share. By default 16,384 or more."),
]
MaxBatch = Annotated[
    int | None,
    typer.Option(help="Answers that are decoded together: by default 16, or 64 on a GPU."),
]
KvDtype = Annotated[
    str | None,
    typer.Option(metavar="|".join(KV_DTYPES), help="By default f16 if quantised, else f32."),
]
ChatTemplate = Annotated[
    Path | None,
    typer.Option(
        "--chat-template",
        "--chat-template-file",
        metavar="FILE",
        help="A Jinja file, in place of the model's own chat template.",
    ),
]
Draft = Annotated[
    str,
    typer.Option(
        metavar="auto|none|MODEL",
        help="What guesses the next tokens, so that one step can try several: the text so far, "
        "nothing, or a smaller model.",
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, webgpu, or another that `snell devices` lists.")
]
Threads = Annotated[int | None, typer.Option(help="By default, one for each core.")]
Budget = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Time to search for faster kernels.")
]
IgnoreSettings = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore-setting",
        metavar="NAME",
        help="Pass over one of the model's own generation settings. It may be repeated.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@contextlib.contextmanager
def compiling(budget: float | None) -> Iterator[None]:
    """A graph is many small objects with no cycles, and scanning them only slows start-up."""
    if not budget:
        gc.disable()
    try:
        yield
    except KeyboardInterrupt:
        print("snell: interrupted; what was compiled or measured so far is kept", file=sys.stderr)
        raise
    finally:
        gc.freeze()
        gc.enable()


def load(source: Source, budget: float | None, threads: int | None, draft: str) -> LanguageModel:
    with compiling(budget):
        return compiled(source, budget, threads, draft)


def require_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ArgumentError(f"{path} can't be written: {problem}")
