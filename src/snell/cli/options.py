"""What the model commands share: their options, and how they load a model."""

import contextlib
import gc
import re
import sys
from collections.abc import Iterator, Sequence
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
AnyModel = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A language model, or any graph in a .snell or .onnx file."
    ),
]
AnyQuant = Annotated[
    str,
    typer.Option(
        metavar="FORMAT",
        help=f"Of a language model: {', '.join(QUANTS)}. Of a .onnx file: int8 or bf16.",
    ),
]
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
Lora = Annotated[
    str | None,
    typer.Option(
        metavar="ADAPTER", help="A LoRA adapter: PEFT's folder or Hub id, or a GGUF file."
    ),
]
Draft = Annotated[
    str,
    typer.Option(
        metavar="auto|none|MODEL",
        help="What guesses the next tokens, so that one step can try several: the text so far "
        "and any head of the model's own, nothing, or a smaller model.",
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
Dims = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=N",
        help="Fixes a dim of a .onnx file, or bounds it as NAME=MIN..MAX. For a .snell file, the "
        "size to time. It may be repeated.",
    ),
]
GraphQuant = Annotated[
    str, typer.Option(metavar="int8|bf16", help="For the products of a .onnx file with weights.")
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


def ranges_of(dims: Sequence[str] | None) -> dict[str, tuple[int, int]]:
    found = {}
    for given in dims or ():
        if not (parts := re.fullmatch(r"(.+)=([0-9]{1,15})(?:\.\.([0-9]{1,15}))?", given)):
            raise ArgumentError(f"--dim takes NAME=N or NAME=MIN..MAX, not {given!r}")
        if parts[1] in found:
            raise ArgumentError(f"--dim gives {parts[1]} twice")
        found[parts[1]] = int(parts[2]), int(parts[3] or parts[2])
    return found


def require_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ArgumentError(f"{path} can't be written: {problem}")
