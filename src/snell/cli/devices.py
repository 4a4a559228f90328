"""`snell devices`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from snell import SnellError
from snell.backends import registry
from snell.cli.options import Json, Threads
from snell.driver import settings
from snell.tuning.bench import Bench


def _described(name: str, threads: int | None, again: bool) -> dict[str, Any]:
    builder = registry.builder(settings.resolve(name, threads=threads))
    if not builder.can_time:
        return builder.description()
    with Bench(builder, cold=False) as bench:
        roofs = bench.roofline(again)
    rates = {"bytes_per_s": roofs.memory, "flops": roofs.peak * builder.hardware.lanes * 2}
    return builder.description() | rates


def _each(threads: int | None, again: bool) -> Iterator[dict[str, Any]]:
    """Each back end's devices, or else why it has none."""
    for backend in registry.names():
        try:
            names = registry.backend(backend).devices(settings.resolve(backend))
        except SnellError as error:
            names = []
            yield {"name": backend, "available": False, "why": str(error)}
        for name in names:
            try:
                yield {"name": name, "available": True} | _described(name, threads, again)
            except SnellError as error:
                yield {"name": name, "available": False, "why": str(error)}


def devices(
    again: Annotated[bool, typer.Option("--again", help="Measure anew.")] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """List each device with its features, bandwidth and peak, or why it can't be used."""
    default, found = settings.resolve(threads=threads).device, list(_each(threads, again))
    if as_json:
        return print(json.dumps({"default": default, "devices": found}))
    for x in found:
        name = x["name"] + " (default)" * (x["name"] == default)
        if not x["available"]:
            print(f"{name}: unavailable\n  {x['why']}")
            continue
        print(f"{name}: {x['model']}\n  {', '.join(x['features'])}")
        if "flops" in x:
            print(f"  {x['bytes_per_s'] / 1e9:,.1f} GB/s, {x['flops'] / 1e9:,.1f} GFLOP/s in f32")
