"""Prints what each stage of the compiler makes of one matmul, for a two-core CPU with AVX2."""

from dataclasses import replace

import numpy as np

import snell
from snell.backends.cpu import printer
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target
from snell.compiler.algebra.forms import forms
from snell.compiler.buckets import buckets
from snell.compiler.graph.regions import partition
from snell.compiler.kernel.lower import lower
from snell.compiler.pipeline import compile_functions
from snell.compiler.plan.planner import plan
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.schedulers.cpu.emit import emit
from snell.schedulers.cpu.schedule import CpuSchedule
from snell.schedulers.cpu.scheduler import CpuScheduler

graph = snell.Graph()
x = graph.input("x", (graph.dim("s", max=512), 576))
w = graph.weight("w", np.ones((1536, 576), np.float32))
graph.output("y", (x @ w.T).relu())


class NoRecords:
    def get(self, key):
        return Record()


def lines(items):
    return "\n".join(map(str, items))


def described(decision):
    name, options = decision
    others = len(options.ranked) - options.likely
    return f"{name}: {' | '.join(options.ranked[: options.likely])}" + (
        f", and {others} more" if others else ""
    )


def stages():
    avx2 = next(isa for isa in INSTRUCTION_SETS if isa.name == "avx2")
    hardware = replace(Target(avx2, "x86_64", "linux").hardware(2), private_cache=512 * 1024)
    scheduler = CpuScheduler(hardware)
    function = graph._function()
    yield "graph", str(function)

    (region,), (largest,) = partition(function).regions, buckets(function)[0]
    definitions = lower(region, {function.dims[0]: largest.expr})
    yield "lower", lines(definitions)
    yield "plan", str(plan(forms(definitions), scheduler))

    executable = compile_functions({"main": function}, scheduler, NoRecords())
    assembly = executable.entries["main"].assemblies[0]
    kernel = assembly.waves[0][0].kernel
    yield "layouts", lines([*kernel.buffers, kernel])

    candidate = propose(kernel, scheduler)
    yield "naive schedule", str(CpuSchedule.naive(kernel, hardware))
    yield "steps", lines(candidate.schedule.steps)
    yield "first schedule", str(candidate.schedule)
    yield "search space", lines(map(described, candidate.space.items()))
    yield "source", printer.source(emit(candidate.schedule))
    yield "assembly", str(assembly)


if __name__ == "__main__":
    for title, text in stages():
        print(f"== {title}\n{text}\n")
