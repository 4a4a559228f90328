"""Writes down all that the compiler makes of the gate's programs, for one device.

    python snapshot.py DEVICE OUTPUT.json [DECISIONS.json]

Nothing is compiled to machine code or run, so any machine can do this for every device. Each commit
has its own copy of this file, which knows that commit's modules.

Besides the first candidates, it follows other decisions: those in DECISIONS.json, which an earlier
snapshot took, or else ones drawn at random.
"""

import json
import random
import sys
from dataclasses import replace
from pathlib import Path

from programs import PROGRAMS

from snell.backends.cpu import printer as c_printer
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target
from snell.backends.cuda import printer as cuda_printer
from snell.backends.cuda.targets import EXAMPLES
from snell.backends.webgpu import printer as wgsl_printer
from snell.backends.webgpu.shaders import shader
from snell.backends.webgpu.target import Target as Adapter
from snell.compiler.algebra.forms import forms
from snell.compiler.buckets import buckets
from snell.compiler.decisions import IllegalError
from snell.compiler.graph.fold import fold
from snell.compiler.graph.regions import partition
from snell.compiler.kernel.lower import lower
from snell.compiler.pipeline import compile_functions
from snell.compiler.plan.planner import plan
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record
from snell.schedulers.cpu.emit import emit
from snell.schedulers.cpu.scheduler import CpuScheduler
from snell.schedulers.gpu.scheduler import GpuScheduler

OTHER_PLANS, OTHER_SCHEDULES = 2, 3  # of each region, and of each kernel that is worth a search


def open_device(name):
    """Its scheduler, and the function that prints a schedule."""
    if name in EXAMPLES:
        hardware = EXAMPLES[name].hardware(libraries=("cublaslt",))
        return GpuScheduler(hardware), lambda schedule: cuda_printer.source(
            [cuda_printer.part(schedule)]
        )
    if name == "webgpu":
        adapter = Adapter("gate", "DiscreteGPU", ("subgroup",), 32 << 10)

        def wgsl(schedule):
            part = wgsl_printer.part(schedule)
            return shader(part, [({buffer: 0}, 1) for buffer in part.names], 0, adapter)[0]

        return GpuScheduler(adapter.hardware()), wgsl
    isa = next(isa for isa in INSTRUCTION_SETS if isa.name == name)
    hardware = replace(Target(isa, "", "linux").hardware(4), private_cache=512 << 10)
    return CpuScheduler(hardware), lambda schedule: c_printer.source(emit(schedule))


class NoRecords:
    def get(self, key):
        return Record()


def lines(items):
    return "\n".join(map(str, items))


def code(source):
    """A source without its comments, which only repeat the schedule."""
    return lines(line for line in source.splitlines() if not line.lstrip().startswith("//"))


class Snapshot:
    def __init__(self, device, decisions):
        self.scheduler, self.source = open_device(device)
        self.decisions, self.texts, self.seen = decisions, {}, set()

    def others(self, title, space, count):
        """Sets of decisions that differ from the first candidate's."""
        rng = random.Random(title)
        drawn = [
            {name: rng.choice(x.ranked[:4]) for name, x in space.items()} for _ in range(count)
        ]
        return enumerate(self.decisions.setdefault(title, drawn if space else []))

    def add_program(self, name, function):
        executable = compile_functions({"main": function}, self.scheduler, NoRecords())
        self.texts[f"{name}: keys"] = lines(
            [*executable.plans, *(x.record for x in executable.tunable)]
        )
        self.texts[f"{name}: layouts"] = lines(executable.buffers.values())
        self.texts[f"{name}: waves"] = lines(executable.entries["main"].assemblies)
        self.add_plans(name, function)
        for number, kernel in enumerate(executable.kernels):
            if kernel not in self.seen:
                self.seen.add(kernel)
                self.add_kernel(f"{name}: kernel {number}", kernel, kernel in executable.tunable)

    def add_plans(self, name, function):
        largest = zip(function.dims, buckets(function)[0], strict=True)
        dims = {dim: bucket.expr for dim, bucket in largest}
        for number, region in enumerate(dict.fromkeys(partition(fold(function).function).regions)):
            title, found = f"{name}: region {number}", forms(lower(region, dims))
            first = plan(found, self.scheduler)
            self.texts[f"{title}, first plan"] = str(first)
            for other, choices in self.others(title, first.space, OTHER_PLANS):
                self.texts[f"{title}, plan {other}"] = str(plan(found, self.scheduler, choices))

    def add_kernel(self, title, kernel, is_tunable):
        first = propose(kernel, self.scheduler)
        self.texts[title] = lines([kernel.record, *kernel.buffers, kernel])
        self.texts[f"{title}, first schedule"] = self.described(first.schedule)
        self.texts[f"{title}, source"] = code(self.source(first.schedule))
        for other, choices in self.others(title, first.space, OTHER_SCHEDULES * is_tunable):
            try:
                candidate = propose(kernel, self.scheduler, choices)
            except IllegalError:
                self.texts[f"{title}, schedule {other}"] = "illegal"
                continue
            self.texts[f"{title}, schedule {other}"] = self.described(candidate.schedule)
            self.decisions[title][other] = candidate.choices  # as a record would have them

    def described(self, schedule):
        return lines(
            [
                *schedule.steps,
                schedule,
                [round(cycles) for cycles in self.scheduler.counts(schedule)],
            ]
        )


def main(device, output, decisions=None):
    snapshot = Snapshot(device, json.loads(Path(decisions).read_text()) if decisions else {})
    for name, build in PROGRAMS.items():
        snapshot.add_program(name, build()._function())
    Path(output).write_text(json.dumps({"texts": snapshot.texts, "decisions": snapshot.decisions}))


if __name__ == "__main__":
    main(*sys.argv[1:])
