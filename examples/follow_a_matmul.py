"""Prints what each stage of the compiler makes of one matmul, for a two-core CPU with AVX2."""

from dataclasses import replace

import numpy as np

import snell
from snell.backends.cpu import printer
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target
from snell.compiler.algebra.forms import forms
from snell.compiler.graph.regions import partition
from snell.compiler.kernel.lower import lower
from snell.compiler.pipeline import buckets, compile_functions
from snell.compiler.plan.fusion import plan
from snell.compiler.search.rounds import Record, Tuning
from snell.schedulers.cpu.emit import emit
from snell.schedulers.cpu.recipe import propose
from snell.schedulers.schedule import Schedule

graph = snell.Graph()
x = graph.input("x", (graph.dim("s", max=512), 576))
w = graph.weight("w", np.ones((1536, 576), np.float32))
graph.output("y", (x @ w.T).relu())


class NoRecords:
    def get(self, key):
        return Record()


def lines(items):
    return "\n".join(map(str, items))


def stages():
    avx2 = next(isa for isa in INSTRUCTION_SETS if isa.name == "avx2")
    hardware = replace(Target(avx2, "x86_64", "linux").hardware(2), private_cache=512 * 1024)
    function = graph._function()
    yield "graph", str(function)

    (region,), (largest,) = partition(function).regions, buckets(function.dims)[0]
    definitions = lower(region, {function.dims[0]: largest.expr})
    yield "lower", lines(definitions)
    yield "plan", str(plan(forms(definitions), hardware))

    executable = compile_functions({"main": function}, hardware, Tuning(NoRecords(), None))
    assembly = executable.entries["main"].assemblies[0]
    kernel = assembly.waves[0][0].kernel
    yield "layouts", lines([*kernel.buffers, kernel])

    candidate = propose(kernel, hardware)
    yield "naive schedule", str(Schedule.naive(kernel, hardware))
    yield "steps", lines(" ".join(map(str, step)) for step in candidate.schedule.steps)
    yield "first schedule", str(candidate.schedule)
    yield "search space", lines(f"{name}: {' '.join(x)}" for name, x in candidate.space.items())
    yield "source", printer.source(emit(candidate.schedule))
    yield "assembly", str(assembly)


if __name__ == "__main__":
    for title, text in stages():
        print(f"== {title}\n{text}\n")
