"""The commands. Results go to standard output, and progress and errors to standard error."""

import gc
import io
import json
import sys
import time
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import snell
from snell.cli import cache, graphs, reading
from snell.cli.devices import devices
from snell.cli.explain import explain
from snell.cli.generate import chat, generate
from snell.cli.options import (
    AnyModel,
    AnyQuant,
    Budget,
    CacheTokens,
    ChatTemplate,
    Context,
    Device,
    Dims,
    Json,
    KvDtype,
    Lora,
    MaxBatch,
    Model,
    Quant,
    Threads,
    compiling,
    load,
    require_writable,
)
from snell.cli.serving import deploy, serve
from snell.cli.tasks import embed, rerank, transcribe
from snell.errors import memory_size
from snell.llm import benchmark
from snell.llm import perplexity as scoring
from snell.llm.drafting.drafters import AUTO, NONE
from snell.llm.graphs import SCORE
from snell.llm.loading import find
from snell.llm.sources import exported


class _Commands(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """On Windows, Typer would expand `*`, `~`, `$NAME` and `%NAME%` even in a quoted prompt."""
        options["windows_expand_args"] = False
        return super().main(*arguments, **options)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cache.app, name="cache")


def _version(asked: bool) -> None:
    if asked:
        print(f"snell {snell.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A search-based compiler for neural networks."""


app.command()(generate)
app.command()(chat)
app.command()(embed)
app.command()(rerank)
app.command()(transcribe)


@app.command()
def bench(
    model: AnyModel,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to prefill.")] = 512,
    gen_tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode, one at a time.")] = 128,
    depth: Annotated[int, typer.Option(min=0, help="Tokens of context before each phase.")] = 0,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each phase; the median counts.")] = 3,
    dims: Dims = None,
    lora: Lora = None,
    quant: AnyQuant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Measure tokens a second, for prefill and for decoding; or the time of a graph's call."""
    others = {"depth": depth, "lora": lora, "context": context, "kv_dtype": kv_dtype}
    if found := graphs.find(model, dims, quant, **others):
        timings = found.timings(found.program(device, budget, threads), repeats)
        return print(json.dumps(timings) if as_json else graphs.timing_lines(timings))
    source = find(model, quant, context, kv_dtype, device, lora=lora)
    if (needed := depth + max(prompt_tokens, gen_tokens)) > source.context:
        raise snell.ArgumentError(
            f"this benchmark takes {needed} tokens, and the context holds {source.context}"
        )
    loaded, sizes = load(source, budget, threads, NONE), (prompt_tokens, gen_tokens, depth)
    rates = benchmark.rates(loaded._engine.program, loaded.vocabulary, *sizes, repeats)
    lines = (f"{name.split('_')[0]:8}{rate:10.1f} tokens/s" for name, rate in rates.items())
    print(json.dumps(rates) if as_json else "\n".join(lines))


@app.command()
def tune(
    model: AnyModel,
    dims: Dims = None,
    lora: Lora = None,
    quant: AnyQuant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    device: Device = None,
    threads: Threads = None,
    budget: Annotated[
        float, typer.Option(envvar="SNELL_BUDGET", metavar="SECONDS", help="Time to search.")
    ] = 600,
    as_json: Json = False,
) -> None:
    """Search for this machine's fastest kernels. Later commands use what is found."""
    start = time.monotonic()
    if found := graphs.find(model, dims, quant, lora=lora, context=context, kv_dtype=kv_dtype):
        # A file's own winners would be taken as they are, and what is found goes to the cache.
        replace(found, winners={}).program(device, budget, threads)
    else:
        load(find(model, quant, context, kv_dtype, device, lora=lora), budget, threads, AUTO)
    seconds = round(time.monotonic() - start, 1)
    print(json.dumps({"seconds": seconds}) if as_json else f"Tuned in {seconds:.0f} s.")


@app.command()
def perplexity(
    model: Model,
    file: Annotated[
        Path, typer.Option(metavar="TEXT", help="UTF-8 text, or - for standard input.")
    ],
    lora: Lora = None,
    quant: Quant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Measure how well the model predicts a text, in windows of 512 tokens. Lower is better."""
    text, source = reading.pieces(file), find(model, quant, context, kv_dtype, device, lora=lora)
    windows = scoring.windows(source, text)
    with compiling(budget):
        program = source.program([SCORE], budget, threads)
    for score in scoring.scores(program, windows):
        if sys.stderr.isatty():
            progress = f"window {score.windows} of {len(windows)}: {score.perplexity:.4f}"
            print(f"{progress:50}", end="\r", file=sys.stderr)
    words = f"Perplexity {score.perplexity:.4f}, over {score.scored_tokens:,} tokens."
    print(json.dumps(asdict(score)) if as_json else f"{words:50}")


@app.command()
def export(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A .snell file.")],
    cache_tokens: CacheTokens = None,
    max_batch: MaxBatch = None,
    chat_template: ChatTemplate = None,
    lora: Lora = None,
    quant: Quant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Write the graphs, weights, tuning and tokenizer as one file, which any command takes."""
    require_writable(output)
    found = find(model, quant, context, kv_dtype, device, chat_template, lora)
    source = found.shared(cache_tokens, max_batch)
    with compiling(budget):
        exported.write(source, output, budget, threads)
    size = output.stat().st_size
    words = f"Wrote {output} ({memory_size(size)}), with a context of {source.context:,} tokens."
    print(json.dumps({"path": str(output), "bytes": size}) if as_json else words)


app.command()(explain)
app.command()(graphs.build)
app.command()(devices)
app.command()(serve)
app.command()(deploy)


def _configure_output() -> None:
    """A pipe or a file gets the same bytes on every system: UTF-8, as snell reads."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack some of a model's characters


def main() -> None:
    gc.freeze()  # what the imports made lasts until the end, so no collection need look at it
    _configure_output()
    warnings.formatwarning = lambda message, *_, **__: f"snell: {message}\n"
    try:
        app()
    except (snell.SnellError, MemoryError, OSError) as error:
        sys.exit(f"snell: {str(error) or 'out of memory'}")
