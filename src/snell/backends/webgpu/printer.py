"""Prints a thread's program as WGSL. Every loop in it comes from the nest."""

from snell.backends.webgpu.shaders import ATOMIC, INSIDE, VECTOR, Part, accessors
from snell.backends.webgpu.values import Values
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Load
from snell.compiler.roles import Role
from snell.schedulers.gpu.emit import nest
from snell.schedulers.gpu.emit.emitter import emit
from snell.schedulers.gpu.schedule import GpuSchedule
from snell.schedulers.gpu.storage import Space
from snell.schedulers.nest import Declare, For, If, Let

MOST_UNROLLED = 12_000  # lines. Drivers unroll little themselves, and compile much code slowly
PAIRS_LINES = 100  # that a function on pairs may well come to


def part(schedule: GpuSchedule) -> Part:
    code, kernel = emit(schedule), schedule.kernel
    printer, storage = _Printer(code), code.storage
    sizes = [f"let {x} = dims[{int(x.name[1:]) // 4}][{int(x.name[1:]) % 4}];" for x in kernel.dims]
    body = printer.block("fn work(thread: i32)", code.body, sizes)
    tiles = []
    for name, home in storage.homes.items():
        if home.space is Space.SHARED:
            form = ATOMIC if name in printer.mixed else VECTOR if name in printer.whole else "u32"
            count = home.pitch // (16 if form == VECTOR else 4)
            tiles.append(f"var<workgroup> {name}: array<{form}, {count}>;")
            tiles.append(accessors(name, [name], form))
        else:
            start = f"block * {storage.scratch_bytes // 4} + {home.offset // 4}"
            tiles.append(accessors(name, ["scratch"], INSIDE, start))
    text = "\n".join([*(f"// {x}".rstrip() for x in schedule.heading), *tiles, *body])
    counts = schedule.threads, code.blocks, code.tasks, storage.scratch_bytes * code.blocks
    return Part(text, kernel, *counts, frozenset(printer.vectors), frozenset(printer.mixed))


class _Printer(Values):
    def __init__(self, code: nest.Nest) -> None:
        super().__init__(code.storage.homes)
        self.mixed, self.vectors = set[str](), set[str]()  # written by bytes, and read by vectors
        # To write one word of a vector may rewrite the rest, so these tiles get only whole ones.
        self.whole = {name for name, home in self.homes.items() if home.space is Space.SHARED}
        for x in nest.flattened(code.body):
            if isinstance(x, nest.Assign) or (isinstance(x, nest.Move) and x.nbytes < 16):
                self.whole.discard((x.target if isinstance(x, nest.Move) else x.store).buffer.name)
        is_state = any(x.role is Role.STATE for x in code.schedule.kernel.writes)
        is_global = is_state or code.storage.scratch_bytes > 0
        self.barrier = "report(); " * is_state + "storageBarrier(); " * is_global

    def block(self, head: str, statements: nest.Block, first: list[str] = []) -> list[str]:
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
                text = self.block(f"for (var {n} = 0; {n} < {self.index(count)}; {n}++)", body)
            case nest.Unrolled(n, body):
                _, *inner = text = self.block(f"for (var {n} = 0; {n} <= {n.hi}; {n}++)", body)
                weight = sum(PAIRS_LINES if "f64" in x else 1 for x in inner)
                if weight * (n.hi + 1) <= MOST_UNROLLED:
                    text = [x for k in range(n.hi + 1) for x in (f"{{ let {n} = {k}i;", *inner)]
            case If(positive, body, otherwise):
                text = self.block(f"if {self.index(positive)} > 0", body)
                text += self.block("else", otherwise) if otherwise else []
            case nest.When(test, body):
                text = self.block(f"if {self.value(test)} != 0", body)
            case Let(local, value):
                own = self.index(value.expr) if isinstance(value, terms.Index) else self.low(value)
                text = [f"let {local} = {own};"]
            case Declare(array):
                text = [f"var {array.name} = array<u32, {-(-array.nbytes.hi // 4)}>();"]
            case nest.Assign(store):
                new = store.value
                new = terms.combine(store.combiner, store.read, new) if store.combiner else new
                text = self.write(store.read, self.words(new), store.dtype.itemsize)
            case nest.Accumulate(target, row, operands):
                a, b, acc = map(self.value, (*operands, target))
                new_sum = f"bitcast<u32>({row.text.format(acc=acc, a=a, b=b)})"
                text = self.write(target, [new_sum], 4)
            case nest.Move(target, source, nbytes):
                at, bit = self.place(source)
                at, name = self.define(at), source.buffer.name
                words = [self.word(source, f"{at} + {n}") for n in range(nbytes // 4)]
                if nbytes == 16 and not self.is_own(source):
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
