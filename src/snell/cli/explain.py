"""`snell explain`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from snell.cli import graphs
from snell.cli.options import (
    AnyModel,
    AnyQuant,
    Budget,
    Context,
    Device,
    Dims,
    Json,
    KvDtype,
    Lora,
    Threads,
    load,
    require_writable,
)
from snell.driver import settings
from snell.llm.drafting.drafters import NONE
from snell.llm.graphs import CHUNK
from snell.llm.loading import find
from snell.llm.model import PHASES, phase_tokens


def explain(
    model: AnyModel,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page, and print only the tables.")
    ] = None,
    source: Annotated[bool, typer.Option("--source", help="Print each kernel's code.")] = False,
    phase: Annotated[
        str | None, typer.Option(metavar="|".join(PHASES), help="By default, both.")
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(help=f"Tokens to prefill in one call. By default {CHUNK}.")
    ] = None,
    depth: Annotated[int, typer.Option(min=0, help="Tokens of context before each phase.")] = 0,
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
    """Show each kernel: its lines, its schedule, its time and its share of the roofline."""
    from snell.explain import require_kernels  # the other commands shouldn't wait for this

    require_kernels(settings.resolve(device, budget, threads).device)
    if html:
        require_writable(html)
    case: dict[str, Any] = {"prompt_tokens": prompt_tokens, "depth": depth, "phase": phase}
    others = {"lora": lora, "context": context, "kv_dtype": kv_dtype, **case}
    if found := graphs.find(model, dims, quant, **others):
        report = found.program(device, budget, threads).explain(**found.sizes)
    else:
        chosen = find(model, quant, context, kv_dtype, device, lora=lora)
        phase_tokens(chosen.context, prompt_tokens, depth, phase)  # refuse before the weights load
        report = load(chosen, budget, threads, NONE).explain(**case)
    report = replace(report, title=model if quant == "auto" else f"{model}, {quant}")
    if html:
        report.write_html(html)
        print(f"Wrote {html}", file=sys.stderr)
    print(report.json() if as_json else report.text(details=not html, source=source))
