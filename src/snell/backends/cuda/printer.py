"""Prints a thread's program as CUDA text. Every loop in it comes from the nest."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

from snell.backends.cuda.targets import VECTOR_BYTES, WARPGROUP
from snell.backends.cuda.values import Values, c_type, combined, index_type
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Index, Load
from snell.compiler.roles import Role
from snell.ir.symbolic import Expr
from snell.schedulers.gpu import library
from snell.schedulers.gpu.boxes import Box
from snell.schedulers.gpu.emit import nest
from snell.schedulers.gpu.emit.emitter import emit
from snell.schedulers.gpu.emit.nest import ThreadProgram
from snell.schedulers.gpu.library import Gemm
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.gpu.storage import Memory
from snell.schedulers.nest import Declare, For, If, Let

SOURCES = Path(__file__).with_name("cu")


@dataclass(frozen=True)
class Part:
    """One kernel as a device function. Its arguments are its buffers and then its boxes."""

    name: str
    text: str
    threads: int = 0
    blocks: int = 0
    shared_bytes: int = 0
    scratch_bytes: int = 0  # for all its blocks
    buffers: int = 0
    boxes: tuple[tuple[int, Box], ...] = ()  # each with the number of its buffer
    uses_matrices: bool = False
    gemm: Gemm | None = None  # if a library computes it, and there is no function

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def arguments(self) -> int:
        return self.buffers + len(self.boxes)


def part(schedule: GpuSchedule) -> Part:
    kernel, name = schedule.kernel, f"kernel_{schedule.label[:8]}"
    lines = [f"// {line}".rstrip() for line in schedule.heading]
    if schedule.library:
        return Part(name, "\n".join(lines), buffers=len(kernel.buffers), gemm=library.match(kernel))
    code = emit(schedule)
    lines += [
        f"INLINE void {name}(const Call call, const int block) {{",
        *_Printer(code).body(),
        "}",
    ]
    return Part(
        name,
        "\n".join(lines),
        threads=schedule.threads + schedule.producers,
        blocks=code.blocks,
        shared_bytes=code.storage.shared_bytes,
        scratch_bytes=code.storage.scratch_bytes * code.blocks,
        buffers=len(kernel.buffers),
        boxes=tuple((kernel.buffers.index(x.source), x) for x in code.boxes),
        uses_matrices=any(x.product for x in schedule.stages),
    )


def source(parts: Sequence[Part]) -> str:
    """One launch for kernels that don't depend on each other. Each has its own blocks."""
    if parts[0].gemm:
        return parts[0].text
    calls, block, argument = list[str](), 0, 0
    for x in parts:
        call = f"{x.name}({{frame, first + {argument}}}, block - {block});"
        block, argument = block + x.blocks, argument + x.arguments
        calls.append(f"if (block < {block}) " * (len(calls) + 1 < len(parts)) + call)
    return Template((SOURCES / "kernel.template.cu").read_text(encoding="utf-8")).substitute(
        parts="\n\n".join(dict.fromkeys(x.text for x in parts)),
        threads=parts[0].threads,
        calls="\n  else ".join(calls),
    )


class _Printer(Values):
    def __init__(self, code: ThreadProgram) -> None:
        super().__init__(code.storage.allocations)
        self.code, self.barrier = code, "barrier()"

    def body(self) -> list[str]:
        code, kernel = self.code, self.code.schedule.kernel
        self.line("const int thread = thread_number();")
        for dim in kernel.dims:
            self.line(f"const {index_type(dim.expr)} {dim} = size(call, {dim.name[1:]});")
        for number, buffer in enumerate(kernel.buffers):
            kind = "const " * (buffer not in kernel.writes) + c_type(buffer.dtype)
            self.line(f"{kind} *const {buffer.name} = argument<{kind}>(call, {number});")
        for number in range(len(code.boxes)):
            word = len(kernel.buffers) + number
            self.line(f"const Box *const box_{number} = argument<const Box>(call, {word});")
            self.line(f"if (thread % {code.schedule.threads} == 0) acquire_box(box_{number});")
        for name, allocation in self.allocations.items():
            kind = c_type(allocation.buffer.dtype)
            own = f"scratch(call) + (i64)block * {code.storage.scratch_bytes}"
            start = "shared_memory()" if allocation.memory is Memory.SHARED else own
            self.line(f"{kind} *const {name} = ({kind} *)({start} + {allocation.offset});")
        self.statements(code.body)
        return self.lines

    @contextlib.contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self.indent += "  "
        yield
        self.indent = self.indent[:-2]
        self.line("}")

    def statements(self, body: nest.Body) -> None:
        for statement in body:
            self.begin()
            if isinstance(statement, For | If | nest.Unrolled | nest.When):
                with self.braces(self.head(statement)):
                    self.statements(statement.body)
                if isinstance(statement, If) and statement.otherwise:
                    with self.braces("else"):
                        self.statements(statement.otherwise)
            elif isinstance(statement, nest.Roles):
                self.roles(statement)
            else:
                self.line(f"{self.statement(statement)};")

    def roles(self, roles: nest.Roles) -> None:
        hardware, threads = self.code.schedule.hardware, self.code.schedule.threads
        assert hardware.bulk_copies
        registers = hardware.registers_for(threads, self.code.schedule.producers)
        is_short = registers < hardware.registers
        with self.braces(f"if (thread >= {threads})"):
            if is_short:
                self.line(f"keep_registers<{hardware.bulk_copies.producer_registers}>();")
            self.line(f"const int thread = thread_number() - {threads};")
            self.statements(roles.producer)
        self.barrier = f"barrier_of<{threads}>()"
        with self.braces("else"):
            if is_short:
                self.line(f"take_registers<{registers}>();")
            self.statements(roles.consumer)

    def head(self, statement: For[object] | If[object] | nest.Unrolled | nest.When) -> str:
        match statement:
            case For(n, count, _):
                kind = index_type(n.expr + 1)
                return f"ROLLED for ({kind} {n} = 0; {n} < {self.index(count)}; {n}++)"
            case nest.Unrolled(n, _):
                return f"UNROLLED for (int {n} = 0; {n} <= {n.hi}; {n}++)"
            case If(positive):
                return f"if ({self.index(positive)} > 0)"
        return f"if ({self.value(statement.test)})"

    def statement(self, statement: nest.Statement) -> str:
        address = self.address
        match statement:
            case Let(local, value):
                self.begin([value])
                text = self.index(value.expr) if isinstance(value, Index) else self.value(value)
                if isinstance(value, Index) and self.is_of_warpgroup(value.expr):
                    text = f"uniform({text})"
                return f"const {index_type(local.expr)} {local} = {text}"
            case Declare(array):
                return (
                    f"alignas({VECTOR_BYTES}) {c_type(array.dtype)} {array.name}[{array.shape[0]}]"
                )
            case nest.Assign():
                return self.assign(statement)
            case nest.MultiplyAdd(target, row, operands, real):
                self.begin(operands, real)
                a, b, acc = map(self.value, (*operands, target))
                return f"{acc} = {row.text.format(acc=acc, a=a, b=b)}"
            case nest.Move(target, source, nbytes, real, is_last_use):
                self.begin([target, source], real)
                if is_last_use and nbytes == VECTOR_BYTES:
                    return f"load_once({address(target)}, {address(source)})"
                verb = "load_constant" if source.buffer.role is Role.WEIGHT else "load_vector"
                verb = verb if self.is_own(target) else "store_vector"
                return f"{verb}<{nbytes}>({address(target)}, {address(source)})"
            case nest.Copy(target, source, nbytes, real):
                self.begin([source], real)
                ends = f"{address(target)}, {address(source)}"
                return f"copy_async<{nbytes}>({ends}, {self.value(real)})"
            case nest.CommitCopies():
                return "commit_copies()"
            case nest.AwaitCopies(pending):
                return f"await_copies<{pending}>()"
            case nest.Signal(counter, arrivals):
                return f"start_counter({address(counter)}, {arrivals})"
            case nest.Release(counter, publishes):
                return "publish(), " * publishes + f"release({address(counter)})"
            case nest.Expect(counter, nbytes):
                return f"expect_bytes({address(counter)}, {nbytes})"
            case nest.CopyBox(target, box, coordinates, counter):
                place = ", ".join(map(self.index, coordinates))
                return f"copy_box({address(target, False)}, box_{box}, {address(counter)}, {place})"
            case nest.AwaitCounter(counter, parity):
                return f"await_counter({address(counter)}, {self.index(parity)})"
            case nest.StoreBox(source, box, coordinates):
                place = ", ".join(map(self.index, coordinates))
                return f"store_box({address(source, False)}, box_{box}, {place})"
            case nest.CommitStores():
                return "commit_stores()"
            case nest.AwaitStores():
                return "await_stores()"
            case nest.Barrier():
                return "publish(), " * self.code.publishes + self.barrier
            case nest.LoadMatrices(target, source, count, transposed):
                return (
                    f"load_matrices<{count}, {transposed:d}>({address(target)}, {address(source)})"
                )
            case nest.MatrixMultiply(row, c, a, b):
                flags = (f"{x.transposed:d}" for x in (a, b) if isinstance(x, nest.Operand))
                return row.text.format(
                    acc=address(c),
                    a=self.operand(a),
                    b=self.operand(b),
                    transposed=", ".join(flags),
                )
            case nest.BeginProducts(arrays):
                return f"{_pinned(arrays)}, begin_products()"
            case nest.CommitProducts():
                return "commit_products()"
            case nest.AwaitProducts(arrays, pending):
                return f"await_products<{pending}>(), {_pinned(arrays)}"
            case nest.CopyRange(slot, source, nbytes, counter):
                ends = f"{address(slot)}, {address(source)}"
                return f"copy_range({ends}, {nbytes}, {address(counter)})"
        assert isinstance(statement, nest.AwaitEarlier)
        return "await_earlier()"

    def is_of_warpgroup(self, value: Expr) -> bool:
        """Whether it depends on the thread's warpgroup alone, as wgmma's descriptors do."""
        thread = self.code.thread
        return thread in value.leaves and value == thread.expr // WARPGROUP

    def assign(self, statement: nest.Assign) -> str:
        store, target = statement.store, statement.store.read
        self.begin([store], statement.real, statement.may_flush)
        new = self.value(store.value)
        if store.combiner:
            new = combined(store.combiner, store.dtype, self.value(target), new)
        if self.is_own(target):
            if new.startswith("to_bf16("):  # a thread's own elements are packed into words
                new = "to_packed_bf16" + new.removeprefix("to_bf16")
            return f"{target.buffer.name}[{self.index(target.index[0])}] = {new}"
        text, exists = f"store({self.address(target)}, {new})", self.exists(target)
        return f"if ({exists}) {text}" if exists else text

    def operand(self, operand: Load | nest.Operand) -> str:
        if isinstance(operand, Load):
            return self.address(operand)
        swizzle = self.allocations[operand.first.buffer.name].swizzle
        leading = operand.strip_stride if operand.transposed else VECTOR_BYTES
        distances = f"{leading}, {operand.group_stride}"
        own, rest = operand.first.index
        start = f"{operand.first.buffer.name} + {self.index(own)}"
        vectors = self.index(rest * operand.first.dtype.itemsize // VECTOR_BYTES)
        return f"describe({start}, {vectors}, {distances}, {swizzle})"


def _pinned(arrays: Sequence[Buffer]) -> str:
    return ", ".join(f"pin({x.name})" for x in arrays)
