"""Prints a loop nest as a C file. Every loop in it comes from the nest."""

import itertools
import re
from collections.abc import Iterator
from string import Template

from snell.backends.cpu import polling
from snell.backends.cpu.toolchain import SOURCES
from snell.backends.cpu.values import Values, c_type, combine, has_mask, literal, width_of
from snell.compiler.kernel import terms
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Index, Store
from snell.compiler.roles import IN_PLACE
from snell.ir.graph import Combiner
from snell.schedulers.cpu import nest
from snell.schedulers.cpu.access import unclamped
from snell.schedulers.cpu.nest import (
    SCALAR,
    Accumulate,
    Lanes,
    Multiply,
    Nest,
    Prefetch,
    Register,
    Write,
)
from snell.schedulers.nest import Declare, For, If, Let

SIDE_BY_SIDE = 4  # steps of an unrolled loop


def source(code: Nest, suffix: str = "", earlier: str = "") -> str:
    """It may follow `earlier` kernels in one file, if its functions' names have a `suffix`."""
    schedule, kernel = code.schedule, code.schedule.kernel
    printer = _Printer()
    if code.once:
        with printer.scope("if (first)"):
            printer.statements(code.once)
    printer.statements(code.body)
    body = "\n".join(f"  {line}" for line in printer.scopes[0].lines)
    widths = sorted({int(n) for n in re.findall(r"_b?f\d\dx(\d+)\(", body)})
    floats = [f'#define LANES {width}\n#include "floats.h"' for width in widths]
    parameters, arguments = zip(*_parameters(code), strict=True)
    return Template((SOURCES / "kernel.template.c").read_text(encoding="utf-8")).substitute(
        header="\n".join(f"// {line}".rstrip() for line in schedule.heading),
        floats="\n".join(x for x in floats if x not in earlier),
        suffix=suffix,
        parameters=",\n    ".join(parameters),
        arguments=",\n    ".join(arguments),
        dims="".join(f"  const i64 {dim} = dims[{dim.name[1:]}];\n" for dim in kernel.dims),
        body=body,
        tasks=printer.index(code.tasks),
        operations=" + ".join(
            " * ".join([f"{count}.0", *(f"({printer.index(axis.extent)})" for axis in axes)])
            for axes, count in polling.operations(kernel).items()
        ),
    )


def _parameters(code: Nest) -> Iterator[tuple[str, str]]:
    kernel = code.schedule.kernel
    in_place = kernel.overwritable and kernel.writes[0].role in IN_PLACE
    yield "const i64 *dims", "frame->dims"
    for number, buffer in enumerate(kernel.buffers):
        shared = in_place and buffer in (*kernel.overwritable, *kernel.writes)
        kind = "const " * (buffer not in kernel.writes) + c_type(buffer.dtype)
        yield (
            f"{kind} *{'restrict ' * (not shared)}{buffer.name}",
            f"frame->memory[slots[{number}]]",
        )
    for tile, offset in code.scratch.items():
        yield f"{c_type(tile.dtype)} *restrict {tile.name}", f"(void *)(frame->scratch + {offset})"


class _Printer(Values):
    def statements(self, body: nest.Body) -> None:
        for lanes, run in itertools.groupby(body, lambda x: isinstance(x, Write) and x.lanes):
            pending = list(run)
            if lanes and len(lanes.axes) == 1 and not lanes.is_partial:
                self.squares([x.store for x in pending if isinstance(x, Write)], lanes)
            for start in range(0, len(pending), SIDE_BY_SIDE):
                group = pending[start : start + SIDE_BY_SIDE]
                if lanes and lanes.axes:
                    self.together([x.store for x in group if isinstance(x, Write)], lanes)
                while group:
                    if len(group) > 1 and self.interleave(*group[:2]):
                        del group[:2]
                    else:
                        self.statement(group.pop(0))

    def interleave(self, first: nest.Statement, second: nest.Statement) -> bool:
        """Writes both as two whole vectors, if each fills the other's gaps."""
        if not isinstance(first, Write) or not isinstance(second, Write):
            return False
        even, odd, lanes = first.store, second.store, first.lanes
        is_plain = not (even.combiner or odd.combiner or lanes.is_partial)
        are_neighbours = (even.buffer, even.index[0] + 1) == (odd.buffer, odd.index[0])
        if not (is_plain and are_neighbours and self.strides(even.index[0], lanes) == [2]):
            return False
        if any(x.buffer.name == even.buffer.name for x in terms.loads([even, odd])):
            return False
        width, start = width_of(lanes), self.first_lane(even.index[0], lanes)
        values = [self.value(x.value, lanes) for x in (even, odd)]
        self.forget(even.buffer.name)
        for half in (0, width):
            picks = (str(n // 2 + n % 2 * width) for n in range(half, half + width))
            target = f"{c_type(even.dtype, width)}, &{even.buffer.name}[{start} + {half}]"
            self.line(
                f"UNALIGNED({target}) = __builtin_shufflevector({', '.join([*values, *picks])});"
            )
        return True

    def squares(self, stores: list[Store], lanes: Lanes) -> None:
        """Find the loads of unrolled steps that are the columns of a square, and read them so."""
        written = {x.buffer.name for x in stores}
        columns = {
            (x.buffer.name, unclamped(x.index[0])): x
            for x in terms.loads(stores)
            if x.buffer.name not in written
            and all(index.free.isdisjoint(lanes.axes) for index in x.children)
            and self.strides(x.index[0], lanes) not in ([0], [1])
        }
        for name, offset in list(columns):
            square = [(name, offset + n) for n in range(width_of(lanes))]
            if not all(place in columns for place in square):
                continue
            gaps = (columns[place].index[0] - columns[name, offset].index[0] for place in square)
            if all(gap.leaves.isdisjoint(lanes.axes) for gap in gaps):
                self.transpose([columns.pop(place) for place in square], lanes)

    def together(self, stores: list[Store], lanes: Lanes) -> None:
        """Compute unrolled steps ahead of their stores, unless one may read what another writes."""
        written = {x.buffer.name for x in stores}
        if all(x.buffer.name not in written for x in terms.loads(stores)):
            self.compute([x.value for x in stores], lanes)

    def statement(self, statement: nest.Statement) -> None:
        match statement:
            case For(counter, count, body):
                head = f"for (i64 {counter} = 0; {counter} < {self.index(count)}; {counter}++)"
                with self.scope(head, counter):
                    if period := polling.period(statement):
                        due = f"!({counter} & {period - 1}) && " * (period > 1)
                        self.line(
                            f"if (__builtin_expect({due}*frame->cancelled, 0)) return CANCELLED;"
                        )
                    self.statements(body)
            case If(positive, body, otherwise):
                with self.scope(f"if ({self.index(positive)} > 0)"):
                    self.statements(body)
                if otherwise:
                    with self.scope("else"):
                        self.statements(otherwise)
            case Let(local, value):
                text = (
                    self.index(value.expr)
                    if isinstance(value, Index)
                    else f"{self.value(value, SCALAR)}[0]"
                )
                self.line(f"const i64 {local} = {text};")
                self.scopes[-1].bound.add(local)
            case Declare(Buffer() as tile):
                size = tile.nbytes.hi // tile.dtype.itemsize + 64  # a last vector may be read whole
                self.line(f"{c_type(tile.dtype)} {tile.name}[{size}] __attribute__((aligned(64)));")
            case Declare(Register() as register):
                self.clear(register)
            case Accumulate():
                self.accumulate(statement)
            case Multiply():
                self.multiply(statement)
            case Write():
                self.write(statement)
            case Prefetch(buffer, offset):
                text = f"__builtin_prefetch((const char *){buffer.name} + {self.index(offset)});"
                if self.recall(text) is None:
                    self.scopes[-1].known[text] = text
                    self.line(text)

    def clear(self, register: Register) -> None:
        row, lanes = register.instruction, register.lanes[0].extent.lo if register.lanes else 1
        held = row.accumulator if row and row.accumulator else register.dtype
        width = lanes * (row.height if row else 1) * register.dtype.itemsize // held.itemsize
        start = literal(register.combiner.identity(held), held, width)
        self.line(f"{c_type(held, width)} {register.name} = {start};")

    def accumulate(self, statement: Accumulate) -> None:
        register, lanes = statement.register, statement.lanes
        a, *others = (self.value(operand, lanes) for operand in statement.operands)
        if others and (row := register.instruction):
            new = row.text.format(acc=register.name, a=a, b=others[0])
        elif register.combiner is Combiner.MAX and register.dtype.is_float:
            new = f"larger_{c_type(register.dtype, width_of(lanes))}({register.name}, {a})"
        else:
            new = combine(register.combiner, register.name, a)
        if statement.masked:
            new = f"{self.real_lanes(lanes, register.dtype)} ? {new} : {register.name}"
        self.line(f"{register.name} = {new};")

    def multiply(self, statement: Multiply) -> None:
        register, fields = statement.register, dict[str, object]()
        assert register.instruction
        for name, (buffer, offset, stride) in (("a", statement.a), ("b", statement.b)):
            fields[name] = f"&{buffer.name}[{self.index(offset)}]"
            fields[f"{name}_stride"] = stride * buffer.dtype.itemsize
        new = register.instruction.text.format(acc=register.name, **fields)
        self.line(f"{register.name} = {new};")

    def write(self, statement: Write) -> None:
        store, lanes = statement.store, statement.lanes
        (offset,), value = store.index, self.value(store.value, lanes)
        self.forget(store.buffer.name)

        def assign(target: str, new: str) -> None:
            self.line(
                f"{target} = {combine(store.combiner, target, new) if store.combiner else new};"
            )

        if (
            lanes.axes
            and self.is_dense(offset, lanes)
            and (statement.padded or not lanes.is_partial)
        ):
            address = f"&{store.buffer.name}[{self.first_lane(offset, lanes)}]"
            kind = c_type(store.dtype, width_of(lanes))
            if statement.streamed and not store.combiner:
                self.line(f"STREAM({kind}, {address}, {value});")
            else:
                assign(f"UNALIGNED({kind}, {address})", value)
            return
        if has_mask(lanes) and self.is_dense(offset, lanes) and not store.combiner:
            address = f"&{store.buffer.name}[{self.first_lane(offset, lanes)}]"
            count = self.index(lanes.count)
            self.line(f"STORE_FIRST({width_of(lanes)}, {address}, {count}, {value});")
            return
        with self.each_lane(lanes, store) as lane:
            assign(f"{store.buffer.name}[{self.index(offset)}]", f"{value}[{lane}]")
