"""An executable as the tables of `c/model.h`, in C."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from snell.backends.cpu import plans
from snell.backends.cpu.blames import blames
from snell.backends.cpu.targets import InstructionSet
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Assembly, Entry, Executable, Named
from snell.ir.graph import Function, Op
from snell.ir.symbolic import product
from snell.library import interface
from snell.library.interface import Port
from snell.library.names import in_string
from snell.library.weights import Weights


class Code(NamedTuple):
    """The kernels for one instruction set."""

    isa: InstructionSet
    suffixes: Sequence[str]  # of each one's functions
    scratch_bytes: int


def kernels_of(executable: Executable) -> list[Kernel]:
    """Those that calls run, in the order by which the tables number them."""
    entries = executable.entries.values()
    own = (plans.Plan(x, entry.dims).kernels for entry in entries for x in entry.assemblies)
    return list(dict.fromkeys(kernel for kernels in own for kernel in kernels))


def _row(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


class Description:
    def __init__(self, executable: Executable, weights: Weights) -> None:
        self.executable, self.weights = executable, weights
        self.kernels = {kernel: n for n, kernel in enumerate(kernels_of(executable))}
        self.states = [key for key in executable.buffers if key.kind is Op.STATE]
        self._parts = ['#include "library.c"']
        self._arrays: dict[tuple[str, str], str] = {}
        self._buckets = 0

    def source(self, functions: Mapping[str, Function], code: Sequence[Code]) -> str:
        own, weights = self.executable, self.weights
        entries = [self._entry(own.entries[name], x) for name, x in functions.items()]
        states = [
            _row(own.buffers[x].nbytes.hi, weights.offsets.get(x, "NONE")) for x in self.states
        ]
        sets = list(map(self._instruction_set, code))
        tables = (
            self._array("Entry", entries),
            self._array("State", states),
            self._array("InstructionSet", sets),
        )
        counts = len(entries), self._buckets, len(states), len(sets)
        model = _row(in_string(weights.header), *tables, weights.nbytes, *counts)
        return "\n\n".join([*self._parts, f"static const Model MODEL = {model};\n"])

    def _array(self, kind: str, items: Iterable[object]) -> str:
        """Defines it, unless an equal one is defined, and gives its name."""
        rows = list(map(str, items)) or ["0" if kind.islower() else "{0}"]
        text = textwrap.fill(", ".join(rows), 96) if kind.islower() else ",\n".join(rows)
        if (kind, text) not in self._arrays:
            name = self._arrays[kind, text] = f"{kind.upper()}_{len(self._arrays)}"
            self._parts.append(
                f"static const {kind} {name}[] = {{\n{textwrap.indent(text, '  ')}\n}};"
            )
        return self._arrays[kind, text]

    def _entry(self, entry: Entry, function: Function) -> str:
        ports, first = interface.ports(function), self._buckets
        table = plans.Table([entry.dims])
        dims = [_row(in_string(x.name), x.lo, x.hi) for x in entry.dims]
        guards = [_row(table.formula(x.slack), in_string(x.message)) for x in function.guards]
        sizes = (product(x.node.shape) * x.node.dtype.itemsize for x in ports)
        rows = [
            _row(in_string(x.title), table.formula(n)) for x, n in zip(ports, sizes, strict=True)
        ]
        buckets = [self._bucket(entry, x, ports, table) for x in entry.assemblies]
        self._buckets += len(buckets)
        return _row(
            self._array("i64", table.words),
            self._array("i64", plans.bucket_ranges(entry)),
            self._array("Dim", dims),
            self._array("Guard", guards),
            self._array("Port", rows),
            self._array("Bucket", buckets),
            *(len(dims), len(guards), sum(not x.is_output for x in ports), len(ports)),
            *(len(buckets), first),
        )

    def _bucket(
        self, entry: Entry, whole: Assembly, ports: Sequence[Port], table: plans.Table
    ) -> str:
        plan = plans.Plan(whole, entry.dims)
        numbers = {Named(None if x.is_output else Op.INPUT, x.name): n for n, x in enumerate(ports)}
        bindings = []
        for number, slot in enumerate(whole.slots):
            if slot in numbers:
                bindings.append(_row(number, "OF_PORT", numbers[slot]))
            elif slot in self.states:
                bindings.append(_row(number, "OF_STATE", self.states.index(slot)))
            elif isinstance(slot, Named):
                bindings.append(_row(number, "OF_WEIGHTS", self.weights.offsets[slot]))
        read = {whole.slots[n] for n in plan.assembly.slots_read}
        lines = [
            _row(x.fault, x.launch, table.formula(x.size), x.check, in_string(x.lines))
            for x in blames(plan.assembly.calls)
        ]
        return _row(
            self._array("i64", map(int, plan.words)),
            self._array("i32", (self.kernels[x] for x in plan.kernels)),
            self._array("Binding", bindings),
            self._array("Blame", lines),
            self._array("u8", (int(x.kind is None and x in read) for x in numbers)),
            *(len(bindings), len(lines)),
        )

    def _instruction_set(self, code: Code) -> str:
        declared = (
            f"i64 tasks{x}(const i64 *); int run{x}(Frame *, const i32 *, i64, int);"
            f" f64 operations{x}(const i64 *);"
            for x in code.suffixes
        )
        self._parts.append("\n".join(declared))
        kernels = [_row(f"tasks{x}", f"run{x}", f"operations{x}") for x in code.suffixes]
        needs = " | ".join(f"HAS_{x.upper()}" for x in code.isa.needs) or "0"
        return _row(
            in_string(code.isa.name), needs, self._array("Kernel", kernels), code.scratch_bytes
        )
