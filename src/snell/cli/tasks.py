"""`snell embed`, `snell rerank` and `snell transcribe`.

Each imports what does its job only when it runs, so that other commands don't wait for that.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snell import ArgumentError
from snell.cli import reading
from snell.cli.options import Budget, Device, Json, Quant, Threads, compiling
from snell.cli.reading import STDIN

if TYPE_CHECKING:
    from snell.tasks import Segment

Checkpoint = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id, or a folder.")]
Texts = Annotated[list[str] | None, typer.Argument(metavar="[TEXT]...")]
File = Annotated[
    Path | None,
    typer.Option("--file", metavar="FILE", help="A text on each line; - is standard input."),
]
Prompt = Annotated[str | None, typer.Option(metavar="TEXT", help="To put before each text.")]
PromptName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Or one of the model's own, such as query.")
]
MaxTokens = Annotated[
    int | None, typer.Option(help="That are read of a text. By default, the model's own limit.")
]
Truncate = Annotated[
    bool, typer.Option(help="Whether a longer text is cut, with a warning, or else refused.")
]


def _texts(given: list[str] | None, file: Path | None) -> list[str]:
    """A blank line before the last text is one too, so that results keep their lines' numbers."""
    if given and file:
        raise ArgumentError("give texts or --file, not both")
    if given:
        return given
    if file is None and not reading.is_redirected():
        raise ArgumentError("give one or more texts, or --file")
    lines = "".join(reading.pieces(file or STDIN)).split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise ArgumentError(f"there is no text in {file or 'the arguments or standard input'}")
    return lines


def embed(
    model: Checkpoint,
    texts: Texts = None,
    file: File = None,
    prompt: Prompt = None,
    prompt_name: PromptName = None,
    dimensions: Annotated[
        int | None, typer.Option(min=1, help="Keep only the first so many of each vector.")
    ] = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Scale to length 1, even if the model doesn't.")
    ] = False,
    max_tokens: MaxTokens = None,
    truncate: Truncate = True,
    quant: Quant = "auto",
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Print the embedding of each text, one on each line."""
    from snell.tasks import Embedder

    given = _texts(texts, file)
    with compiling(budget):
        embedder = Embedder(
            model, max_tokens=max_tokens, quant=quant, device=device, threads=threads, budget=budget
        )
    vectors = embedder.embed(
        given,
        prompt=prompt,
        prompt_name=prompt_name,
        dimensions=dimensions,
        normalize=normalize,
        truncate=truncate,
    )
    if as_json:
        print(json.dumps({"embeddings": vectors.tolist()}))
        return
    for vector in vectors:
        print(" ".join(map(str, vector)))


def rerank(
    model: Checkpoint,
    query: Annotated[str, typer.Option("--query", "-q", metavar="TEXT", help="What is sought.")],
    texts: Texts = None,
    file: File = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Before the query.")] = None,
    prompt_name: PromptName = None,
    max_tokens: MaxTokens = None,
    truncate: Truncate = True,
    quant: Quant = "auto",
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Score how well each text answers a query, and print them with the best first."""
    from snell.tasks import Reranker

    given = _texts(texts, file)
    with compiling(budget):
        reranker = Reranker(
            model, max_tokens=max_tokens, quant=quant, device=device, threads=threads, budget=budget
        )
    scores = reranker.score(query, given, prompt=prompt, prompt_name=prompt_name, truncate=truncate)
    if as_json:
        print(json.dumps({"scores": scores.tolist()}))
        return
    for place in (-scores).argsort(kind="stable"):
        print(f"{scores[place]:8.3f}  {' '.join(given[place].split())}")


def transcribe(
    model: Checkpoint,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Sound or video, or - for standard input.")
    ],
    language: Annotated[
        str | None, typer.Option(help="Its code or name. By default it is detected.")
    ] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Into English.")] = False,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Words and spellings to expect.")
    ] = None,
    timestamps: Annotated[
        bool, typer.Option("--timestamps", help="Give the times of each segment.")
    ] = False,
    form: Annotated[str, typer.Option("--format", metavar="text|srt|vtt")] = "text",
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    max_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Refuse more. By default, four hours.")
    ] = None,
    quant: Quant = "auto",
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Write down the speech in a recording."""
    from snell.tasks import jobs
    from snell.tasks.speech import sound, transcript
    from snell.tasks.speech.transcriber import Transcriber, sampling_rate

    if form not in transcript.FORMATS:
        raise ArgumentError(f"--format is one of {', '.join(transcript.FORMATS)}, not {form!r}")
    if as_json and form != "text":
        raise ArgumentError("give --json or --format, not both")
    rate = sampling_rate(jobs.files_for(jobs.Job.TRANSCRIBE, model))
    limit = sound.MAX_SECONDS if max_seconds is None else max_seconds
    # A bad file is refused before the model is fetched or compiled.
    samples = sound.read(sys.stdin.buffer if file == STDIN else file, rate, None, limit)
    with compiling(budget):
        transcriber = Transcriber(model, quant=quant, device=device, threads=threads, budget=budget)
    asked = transcript.Asked(language, translate, prompt, timestamps or form != "text", temperature)
    transcriber._require_possible(asked)
    windows = transcriber._windows(samples, asked)
    if as_json:
        whole = transcript.Transcript.of(windows, len(samples) / rate)
        about = {"text": whole.text, "language": whole.language, "duration": whole.duration}
        print(json.dumps(about | {"segments": [_described(x) for x in whole.segments]}))
        return
    write = transcript.timed if timestamps and form == "text" else transcript.FORMATS[form]
    for piece in write(segment for x in windows for segment in x.segments):
        print(piece, end="", flush=True)


def _described(segment: "Segment") -> dict[str, Any]:
    words = {"words": [asdict(x) for x in segment.words]} if segment.words else {}
    return {"start": segment.start, "end": segment.end, "text": segment.text.strip(), **words}
