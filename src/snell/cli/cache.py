"""`snell cache`: see what is kept, empty it, and move tuning records between machines."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from snell.backends import registry
from snell.cli import maintenance
from snell.driver import settings
from snell.tuning import exchange
from snell.tuning.machine import Machine

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="See or empty the cache, or move what was tuned to another machine.",
)

File = Annotated[Path, typer.Argument(metavar="FILE", readable=False)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Counts = Mapping[Machine, Mapping[str, int]]

_PHRASES = {
    "untimed": "of them never timed",
    "tuned": "tuned here",
    "replaced": "replaced another winner (local trials are kept)",
    "unchanged": "had the same winner already",
    "kept": "kept as tuned here",
    "newer": "skipped, as the cache has them in a newer format",
    "unreadable": "more damaged or of a newer format",
}


@app.command()
def info(as_json: Json = False) -> None:
    """Show the cache's folder, this machine's name, and what is kept."""
    folder, here = _here()
    machines, code = maintenance.records(folder), maintenance.compiled(folder)
    lines = [
        f"Folder: {folder}",
        f"This machine: {here}",
        f"Compiled code: {code['kernels']} kernels and {code['programs']} programs, "
        + filesize.decimal(code["bytes"]),
        f"Repacked weights: {filesize.decimal(code['weight_bytes'])}",
        "Tuning records:" if machines else "Tuning records: none",
        *_table(machines, here),
    ]
    _print(as_json, lines, folder=folder, machine=here, machines=_named(machines), compiled=code)


@app.command()
def export(file: File, as_json: Json = False) -> None:
    """Write the winning configurations to a file."""
    folder, here = _here()
    machines = exchange.export_records(folder, file)
    lines = [f"Exported to {file}:", *_table(machines, here)]
    _print(as_json, lines, file=file, machine=here, machines=_named(machines))


@app.command("import")
def import_(
    file: File,
    keep_local: Annotated[
        bool, typer.Option("--keep-local", help="Leave the records that were tuned here alone.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Take the winners from a file. On the same hardware they aren't searched again."""
    folder, here = _here()
    machines = exchange.import_records(folder, file, keep_local)
    lines = [f"Imported from {file}:", *_table(machines, here)]
    if here not in machines:
        lines.append(f"None is for this machine, {here}. The nearest will be its starting points.")
    _print(as_json, lines, file=file, machine=here, machines=_named(machines))


@app.command()
def reopen(as_json: Json = False) -> None:
    """Let the search improve on imported records."""
    count = maintenance.reopen(_here()[0])
    _print(as_json, [f"Reopened {count} imported records."], reopened=count)


@app.command()
def clear(
    keep_records: Annotated[
        bool, typer.Option("--keep-records", help="Remove all but the tuning records.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Remove compiled code, repacked weights and tuning records."""
    folder, _ = _here()
    gone = maintenance.clear(folder, keep_records)
    line = (
        f"Removed {gone['files']} files ({filesize.decimal(gone['bytes'])}) from {folder}, "
        f"with {gone['records'] or 'no'} tuning records."
    )
    _print(as_json, [line], folder=folder, **gone)


def _here() -> tuple[Path, Machine]:
    chosen = settings.resolve()
    return chosen.cache, registry.builder(chosen).records.machine


def _named(machines: Counts) -> dict[str, Mapping[str, int]]:
    return {str(machine): counts for machine, counts in machines.items()}


def _table(machines: Counts, here: Machine) -> Iterable[str]:
    for machine, counts in machines.items():
        parts = (
            filesize.decimal(n) if name == "bytes" else f"{n} {_PHRASES.get(name, name)}"
            for name, n in counts.items()
            if n
        )
        whose = "this machine" if machine == here else "other hardware"
        yield f"  {machine} ({whose}): {', '.join(parts) or 'none'}"


def _print(as_json: bool, lines: Iterable[str], **fields: object) -> None:
    print(json.dumps(fields, default=str) if as_json else "\n".join(lines))
