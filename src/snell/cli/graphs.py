"""The commands for any graph, in a `.snell` or a `.onnx` file: `build`, and what `tune`, `bench`
and `explain` do when their model isn't a language model."""

import json
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from snell import ArgumentError, Program, interchange
from snell.cli.options import Budget, Dims, GraphQuant, Json, Threads, compiling, ranges_of
from snell.compiler.buckets import typical_dims
from snell.driver import building, settings, turns
from snell.driver.saving import Saved
from snell.errors import memory_size
from snell.ir.graph import Function
from snell.serve.conversion import holds_graphs
from snell.tuning.encoding import Winners

WARM_CALLS = 2
BENCH_SECONDS = 1  # for which an entry point is called, at least


@dataclass(frozen=True)
class Graphs:
    """Those of one file."""

    functions: Mapping[str, Function]
    winners: Winners
    file: Saved | None  # which stays open for as long as this is held
    sizes: Mapping[str, int]  # that were given for the dims of a saved program

    @classmethod
    def read(cls, path: Path, dims: Sequence[str] | None, quant: str) -> "Graphs":
        ranges, quantised = ranges_of(dims), None if quant == "auto" else quant
        if interchange.is_onnx(path):
            graph = interchange.from_onnx(path, dims=ranges, quant=quantised)
            return cls({"main": graph._function()}, {}, None, {})
        if quantised:
            raise ArgumentError(f"{path} is saved as it will run: quantise its graph before that")
        saved = Saved(path)
        known = {dim.name: dim for function in saved.functions.values() for dim in function.dims}
        for name, (low, high) in ranges.items():
            if name not in known:
                raise ArgumentError(f"{path} has no dim {name!r}, only {list(known)}")
            if low != high or not known[name].lo <= low <= known[name].hi:
                bounds = f"from {known[name].lo} to {known[name].hi}"
                raise ArgumentError(f"in {path}, the dim {name} takes one size, {bounds}")
        sizes = {name: low for name, (low, _) in ranges.items()}
        return cls(saved.functions, saved.winners, saved, sizes)

    def program(self, device: str | None, budget: float | None, threads: int | None) -> Program:
        chosen = replace(settings.resolve(device, budget, threads), focus=self.sizes)
        with compiling(budget):
            origin = self.file.origin if self.file else None
            return building.build_saved(self.functions, self.winners, origin, chosen)

    def timings(self, program: Program, repeats: int) -> dict[str, dict[str, Any]]:
        """Of each entry point, on made-up inputs."""
        found = {}
        for entry, function in self.functions.items():
            sizes = {x: self.sizes.get(x.name, n) for x, n in typical_dims(function).items()}
            arguments, seconds = turns.made_up(function, sizes), list[float]()
            while len(seconds) < WARM_CALLS + repeats or sum(seconds[WARM_CALLS:]) < BENCH_SECONDS:
                start = time.perf_counter()
                program[entry](**arguments)
                seconds.append(time.perf_counter() - start)
            found[entry] = {
                "seconds": statistics.median(seconds[WARM_CALLS:]),
                "calls": len(seconds) - WARM_CALLS,
                "dims": {dim.name: size for dim, size in sizes.items()},
            }
        return found


def find(model: str, dims: Sequence[str] | None, quant: str, **others: object) -> Graphs | None:
    """None for a language model. `others` are the options that only those take."""
    if not holds_graphs(Path(model).expanduser()):
        if dims:
            raise ArgumentError("--dim is for a graph, and not for a language model")
        return None
    for name in (name for name, value in others.items() if value):
        option = f"--{name.replace('_', '-')}"
        raise ArgumentError(f"{option} is for a language model, which {model} isn't")
    return Graphs.read(Path(model).expanduser(), dims, quant)


def timing_lines(timings: Mapping[str, Mapping[str, Any]]) -> str:
    lines = []
    for entry, own in timings.items():
        dims = "".join(f", {name} = {size}" for name, size in own["dims"].items())
        lines.append(f"{entry}{dims}: {own['seconds'] * 1e3:.4g} ms a call")
    return "\n".join(lines)


def build(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .snell or .onnx file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="For the library's files.")
    ],
    name: Annotated[
        str | None, typer.Option(help="Of the library. By default, the file's without its suffix.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="x86_64 or aarch64, then -linux, -macos or -windows; or wasm32. By default, this"
            " machine's."
        ),
    ] = None,
    static: Annotated[bool, typer.Option("--static", help="Make an archive.")] = False,
    isa: Annotated[
        list[str] | None,
        typer.Option(metavar="SET", help="Carry code for just these instruction sets, as avx2."),
    ] = None,
    dims: Dims = None,
    quant: GraphQuant = "auto",
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Compile a graph to a C library or a WebAssembly module, which runs without Python."""
    from snell.library import building as library  # the other commands shouldn't wait for this
    from snell.library.names import library_name
    from snell.library.platforms import Platform

    own = library_name(name, file.stem)
    request = library.Request(own, Platform.named(target), isa or (), static)
    chosen = settings.resolve("cpu", budget, threads)
    if output.exists() and not output.is_dir():
        raise ArgumentError(f"{output} can't be written: it isn't a folder")
    graphs = Graphs.read(file, dims, quant)
    if graphs.sizes and not chosen.budget:
        raise ArgumentError(f"{file} was saved with its dims' ranges, which --dim can't change")
    with compiling(budget):
        chosen = replace(chosen, focus=graphs.sizes)
        written = library.build(graphs.functions, graphs.winners, request, chosen, output)
    sizes = {str(path): path.stat().st_size for path in written}
    lines = (f"Wrote {path} ({_size(nbytes)})" for path, nbytes in sizes.items())
    print(json.dumps({"name": own, "files": sizes}) if as_json else "\n".join(lines))


def _size(nbytes: int) -> str:
    return memory_size(nbytes) if nbytes >= 10 << 20 else f"{-(-nbytes // 1024):,} KiB"
