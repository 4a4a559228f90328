"""Prints a thread's program as WGSL. Every loop in it comes from the nest."""

from collections.abc import Iterator

from snell.backends.webgpu.shaders import ATOMIC, INSIDE, VECTOR, Part, accessors
from snell.backends.webgpu.target import VECTOR_BYTES
from snell.backends.webgpu.values import Values
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Load
from snell.compiler.roles import Role
from snell.schedulers.gpu.emit import nest
from snell.schedulers.gpu.emit.emitter import emit
from snell.schedulers.gpu.hardware import WORD
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.gpu.storage import Memory, Storage
from snell.schedulers.nest import Declare, For, If, Let

MOST_UNROLLED = 12_000  # lines. Drivers unroll little themselves, and compile much code slowly
PAIRS_LINES = 100  # that a function on pairs may well come to


def part(schedule: GpuSchedule) -> Part:
    code, kernel = emit(schedule), schedule.kernel
    printer = _Printer(code)
    sizes = []
    for dim in kernel.dims:
        vector, component = divmod(int(dim.name[1:]), 4)
        sizes.append(f"let {dim} = dims[{vector}][{component}];")
    body = printer.braces("fn work(thread: i32)", code.body, sizes)
    heading = (f"// {line}".rstrip() for line in schedule.heading)
    return Part(
        "\n".join([*heading, *_tiles(code.storage, printer), *body]),
        kernel,
        threads=schedule.threads,
        blocks=code.blocks,
        tasks=code.tasks,
        scratch_bytes=code.storage.scratch_bytes * code.blocks,
        vectors=frozenset(printer.vectors),
        mixed=frozenset(printer.mixed),
    )


def _tiles(storage: Storage, printer: "_Printer") -> Iterator[str]:
    """Declares each tile, in the form that suits how the printed body uses it."""
    for name, allocation in storage.allocations.items():
        if allocation.memory is Memory.SCRATCH:
            start = f"block * {storage.scratch_bytes // WORD} + {allocation.offset // WORD}"
            yield accessors(name, ["scratch"], INSIDE, start)
            continue
        unmixed = VECTOR if name in printer.whole else "u32"
        form = ATOMIC if name in printer.mixed else unmixed
        count = allocation.pitch // (VECTOR_BYTES if form == VECTOR else WORD)
        yield f"var<workgroup> {name}: array<{form}, {count}>;"
        yield accessors(name, [name], form)


class _Printer(Values):
    def __init__(self, code: nest.ThreadProgram) -> None:
        super().__init__(code.storage.allocations)
        self.mixed, self.vectors = set[str](), set[str]()  # written by bytes, and read by vectors
        # To write one word of a vector may rewrite the rest, so these tiles get only whole ones.
        self.whole = {name for name, x in self.allocations.items() if x.memory is Memory.SHARED}
        for x in nest.flattened(code.body):
            if isinstance(x, nest.Assign):
                self.whole.discard(x.store.buffer.name)
            elif isinstance(x, nest.Move) and x.nbytes < VECTOR_BYTES:
                self.whole.discard(x.target.buffer.name)
        is_state = any(x.role is Role.STATE for x in code.schedule.kernel.writes)
        is_global = is_state or code.storage.scratch_bytes > 0
        self.barrier = "report(); " * is_state + "storageBarrier(); " * is_global

    def braces(self, head: str, statements: nest.Body, first: list[str] = []) -> list[str]:
        outer, self.lines = self.lines, [*first]
        for statement in statements:
            self.known, self.real = {}, "true"
            if (real := getattr(statement, "real", nest.TRUE)) != nest.TRUE:
                self.real = f"{self.value(real)} != 0"
            self.statement(statement)
        inner, self.lines = self.lines, outer
        return [f"{head} {{", *(f"  {line}" for line in inner), "}"]

    def statement(self, statement: nest.Statement) -> None:
        match statement:
            case For(n, count, body):
                text = self.braces(f"for (var {n} = 0; {n} < {self.index(count)}; {n}++)", body)
            case nest.Unrolled(n, body):
                _, *inner = text = self.braces(f"for (var {n} = 0; {n} <= {n.hi}; {n}++)", body)
                weight = sum(PAIRS_LINES if "f64" in x else 1 for x in inner)
                if weight * (n.hi + 1) <= MOST_UNROLLED:
                    text = [x for k in range(n.hi + 1) for x in (f"{{ let {n} = {k}i;", *inner)]
            case If(positive, body, otherwise):
                text = self.braces(f"if {self.index(positive)} > 0", body)
                text += self.braces("else", otherwise) if otherwise else []
            case nest.When(test, body):
                text = self.braces(f"if {self.value(test)} != 0", body)
            case Let(local, value):
                own = self.index(value.expr) if isinstance(value, terms.Index) else self.low(value)
                text = [f"let {local} = {own};"]
            case Declare(array):
                text = [f"var {array.name} = array<u32, {-(-array.nbytes.hi // 4)}>();"]
            case nest.Assign(store):
                new = store.value
                new = terms.combine(store.combiner, store.read, new) if store.combiner else new
                text = self.write(store.read, self.words(new), store.dtype.itemsize)
            case nest.MultiplyAdd(target, row, operands):
                a, b, acc = map(self.value, (*operands, target))
                new_sum = f"bitcast<u32>({row.text.format(acc=acc, a=a, b=b)})"
                text = self.write(target, [new_sum], 4)
            case nest.Move(target, source, nbytes):
                at, bit = self.place(source)
                at, name = self.define(at), source.buffer.name
                words = [self.word(source, f"{at} + {n}") for n in range(nbytes // 4)]
                if nbytes == VECTOR_BYTES and not self.is_own(source):
                    self.vectors.add(name)
                    four = self.define(f"{name}_get4({at})")
                    words = [f"{four}.{x}" for x in "xyzw"]
                text = self.write(target, words or [f"{self.word(source, at)} >> {bit}"], nbytes)
            case nest.Barrier():
                text = [f"{self.barrier}workgroupBarrier();"]
            case _:
                assert isinstance(statement, nest.AwaitEarlier)  # each dispatch waits for the last
                text = []
        self.lines += text

    def write(self, target: Load, words: list[str], nbytes: int) -> list[str]:
        (at, bit), name, is_own = self.place(target), target.buffer.name, self.is_own(target)
        if name in self.whole:
            return [f"{name}[{at} >> 2] = vec4u({', '.join(words)});"]
        if nbytes < 4 and is_own:
            return [f"{name}[{at}] = insertBits({name}[{at}], {words[0]}, {bit}, {8 * nbytes});"]
        if nbytes < 4:
            self.mixed.add(name)
            return [f"{name}_mix({at}, {256**nbytes - 1}u << {bit}, ({words[0]}) << {bit});"]
        form = "{0}[{1} + {2}] = {3};" if is_own else "{0}_put({1} + {2}, {3});"
        return [form.format(name, at, n, word) for n, word in enumerate(words)]
