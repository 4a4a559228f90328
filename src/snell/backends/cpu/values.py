"""Prints terms as C: one statement for each value, as a vector over the current lanes."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np

from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Const, Index, Load, Loaded, Reduce, Term
from snell.compiler.roles import CALLERS, Role
from snell.ir import dtypes
from snell.ir.dtypes import DType, Scalar
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Atom, Compound, Expr, Size, Var
from snell.schedulers.cpu.access import is_lookup
from snell.schedulers.cpu.nest import SCALAR, Lanes, Register

_STORED_AS = {dtypes.boolean: "u8", dtypes.f16: "u16", dtypes.bf16: "u16"}
_OPERATORS: dict[object, str] = {Op.ADD: "+", Op.MUL: "*", Op.DIV: "/", Op.MOD: "%", Op.AND: "&"}


def c_type(dtype: DType, width: int | None = None) -> str:
    name = "u8" if dtype.is_field else _STORED_AS.get(dtype, dtype.name)
    return name + (f"x{width}" if width else "")


def literal(value: Scalar, dtype: DType, width: int) -> str:
    if dtype.is_float and dtype.bits == 16:
        text = hex(np.array(value, dtype.numpy).view(np.uint16))
    elif dtype.is_float and not math.isfinite(value):
        text = f"({dtype})" + {math.inf: "INFINITY", -math.inf: "-INFINITY"}.get(value, "NAN")
    elif dtype.is_float:
        text = str(dtype.scalar_type(value)) + "f" * (dtype == dtypes.f32)
    else:
        text = str(int(value)) if abs(value) < 2**31 else f"({dtype}){int(value) % 2**64:#x}ULL"
    return f"(({c_type(dtype, width)}){text})"


def combine(combiner: Combiner, a: str, b: str) -> str:
    return f"{a} + {b}" if combiner is Combiner.SUM else f"LARGER({a}, {b})"


def width_of(lanes: Lanes) -> int:
    return math.prod(axis.extent.lo for axis in lanes.axes)


def has_mask(lanes: Lanes) -> bool:
    """Whether its real lanes can be named by the bits of whole bytes."""
    return len(lanes.axes) == 1 and width_of(lanes) % 8 == 0


@dataclass
class Scope:
    is_loop: bool
    bound: set[Var] = field(default_factory=set)
    lines: list[str] = field(default_factory=list)
    known: dict[object, str] = field(default_factory=dict)


class Values:
    """Writes into a stack of open scopes, and reuses what they have already computed."""

    def __init__(self) -> None:
        self.scopes = [Scope(is_loop=False)]
        self.numbers = itertools.count()
        self.loaded: set[str] = set()  # buffers from which something known may have come
        self.sources: dict[Term, frozenset[str]] = {}

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    @contextlib.contextmanager
    def scope(self, head: str, *counters: Var) -> Iterator[None]:
        self.scopes.append(Scope(bool(counters), set(counters)))
        yield
        inner = self.scopes.pop().lines
        self.scopes[-1].lines += [f"{head} {{", *(f"  {line}" for line in inner), "}"]

    @contextlib.contextmanager
    def each_lane(self, lanes: Lanes, term: Term) -> Iterator[str]:
        """Scalar code for each real lane, for what no vector instruction does. Gives its number.
        The indices that `term` computes from data are still made a vector at a time."""
        indices = {x: self.value(x, lanes) for x in _computed_indices(term, lanes)}
        with contextlib.ExitStack() as stack:
            number = "0"
            for axis in lanes.axes:
                count = lanes.count if axis == lanes.axes[0] else axis.extent
                head = f"for (i64 {axis} = 0; {axis} < {self.index(count)}; {axis}++)"
                stack.enter_context(self.scope("UNROLLED " * count.is_constant + head, axis))
                number = str(axis) if number == "0" else f"{number} * {axis.extent} + {axis}"
            for index, name in indices.items():
                one = self.define(index.dtype, 1, f"{name}[{number}]")
                self.scopes[-1].known[index, SCALAR] = one
            yield number

    def recall(self, key: object) -> str | None:
        return next((x.known[key] for x in reversed(self.scopes) if key in x.known), None)

    def forget(self, buffer: str) -> None:
        """What was computed from a buffer is stale once that is written."""
        for scope in self.scopes if buffer in self.loaded else ():
            for key in [x for x in scope.known if isinstance(x, tuple)]:
                if buffer in (self.sources.get(key[0]) or self._sources(key[0])):
                    del scope.known[key]
        self.loaded.discard(buffer)

    def _sources(self, root: Term) -> frozenset[str]:
        """The buffers that it reads."""
        for term in terms.walk([root], lambda x: x not in self.sources):
            if term not in self.sources:
                own = frozenset([term.buffer.name] if isinstance(term, Load) else [])
                self.sources[term] = own.union(*(self.sources[x] for x in term.children))
        return self.sources[root]

    def define(self, dtype: DType, width: int, text: str) -> str:
        name = f"t{next(self.numbers)}"
        self.line(f"{c_type(dtype, width)} {name} = {text};")
        return name

    # Indices

    def index(self, expr: Expr) -> str:
        return expr.format(self._atom)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Loaded):
            return self.recall(atom) or self._checked(atom)
        if not isinstance(atom, Compound):
            return str(atom)
        a, b = self.index(atom.a), self.index(atom.b)
        if atom.op in ("min", "max"):
            return f"{atom.op}({a}, {b})"
        b = b if atom.b.lo > 0 else f"max({b}, 1)"  # an empty tensor's size
        if atom.a.lo < 0:
            return f"floor_{'mod' if atom.op == '%' else 'div'}({a}, {b})"
        a, b = (f"({x})" if " " in x else x for x in (a, b))
        return f"(i64)((u64){a} {atom.op[0]} {b})"

    def _checked(self, index: Loaded) -> str:
        """Load and check an index outside every loop that it doesn't depend on."""
        inner: list[Scope] = []
        if not any(x.buffer.role is Role.TILE for x in terms.loads([index.value])):
            while self.scopes[-1].is_loop and self.scopes[-1].bound.isdisjoint(index.value.free):
                inner.append(self.scopes.pop())
        if (name := self.recall(index)) is None:
            name, size = f"{self.value(index.value, SCALAR)}[0]", self.index(index.extent)
            if not _needs_no_check(index):
                fails = f"(u64){name} >= (u64)({size})"
                self.line(f"if ({fails}) return bad_index(frame, {name}, {size});")
            self.scopes[-1].known[index] = name
        self.scopes += reversed(inner)
        return name

    def strides(self, expr: Expr, lanes: Lanes) -> list[int | None]:
        """How the lanes move an index; None where they don't move it evenly."""
        hidden = {axis for x in expr.leaves if isinstance(x, Loaded) for axis in x.value.free}
        return [None if axis in hidden else expr.stride(axis) for axis in lanes.axes]

    def is_dense(self, expr: Expr, lanes: Lanes) -> bool:
        sizes = [axis.extent.lo for axis in lanes.axes]
        return self.strides(expr, lanes) == [math.prod(sizes[n + 1 :]) for n in range(len(sizes))]

    def first_lane(self, expr: Expr, lanes: Lanes) -> str:
        return self.index(expr.substitute(dict.fromkeys(lanes.axes, 0)))

    def real_lanes(self, lanes: Lanes, dtype: DType) -> str:
        """A condition that holds for the lanes within the count."""
        kind = c_type(dtypes.SIGNED[8 * dtype.itemsize], width_of(lanes))
        steps = ", ".join(map(str, range(width_of(lanes))))
        return f"({kind}){{{steps}}} < ({kind})({kind.split('x')[0]})({self.index(lanes.count)})"

    # Values

    def value(self, root: Term, lanes: Lanes) -> str:
        """A term as a vector as wide as `lanes`."""
        width = width_of(lanes)
        if isinstance(root, Const):
            return literal(root.value, root.dtype, width)
        if width > 1 and root.free.isdisjoint(lanes.axes):
            return f"(({c_type(root.dtype, width)}){self.value(root, SCALAR)}[0])"

        self.compute([root], lanes)
        return str(self.recall((root, lanes)))

    def compute(self, roots: Sequence[Term], lanes: Lanes) -> None:
        """The terms take turns, so that a core finds work while each waits for its last step."""
        width = width_of(lanes)

        def is_due(term: Term) -> bool:
            varies = width == 1 or not term.free.isdisjoint(lanes.axes)
            return varies and not isinstance(term, Const) and self.recall((term, lanes)) is None

        def opens(term: Term) -> bool:
            if isinstance(term, Load):
                return bool(_computed_indices(term, lanes)) and is_due(term)
            whole = isinstance(term, Apply) and (width == 1 or not _lane_by_lane(term))
            return whole and not terms.magnitude_of(term) and is_due(term)

        turns = itertools.zip_longest(*(terms.walk([root], opens) for root in roots))
        for term in (x for turn in turns for x in turn if x and is_due(x)):
            text = self._compute(term, lanes)
            if _is_callers_bool(term):
                text = f"TRUTH({c_type(term.dtype, width)}, {text} != 0)"
            name = text if text.isidentifier() else self.define(term.dtype, width, text)
            self.scopes[-1].known[term, lanes] = name

    def _compute(self, term: Term, lanes: Lanes) -> str:
        width = width_of(lanes)
        kind = c_type(term.dtype, width)
        self.loaded.update([term.buffer.name] if isinstance(term, Load) else [])
        match term:
            case Register(name=name, instruction=row):
                return row.finish.format(acc=name, row=term.row) if row else name
            case Reduce(combiner=combiner, axes=(lane,), body=body):
                name, count = self.value(body, Lanes((lane,), lane.extent)), lane.extent.lo
                while count := count // 2:
                    halves = (f"({c_type(term.dtype, count)}){name}.{x}" for x in ("lo", "hi"))
                    name = self.define(term.dtype, count, combine(combiner, *halves))
                return name
            case Index(expr=expr) if width == 1:
                return f"({kind})({c_type(term.dtype)})({self.index(expr)})"
            case Index(expr=expr) if None not in (strides := self.strides(expr, lanes)):
                grid = itertools.product(*(range(axis.extent.lo) for axis in lanes.axes))
                steps = (sum(n * (x or 0) for n, x in zip(at, strides, strict=True)) for at in grid)
                start = f"({c_type(term.dtype)})({self.first_lane(expr, lanes)})"
                return f"({kind}){{{', '.join(map(str, steps))}}} + {start}"
            case Index(expr=expr) if text := self._clamped(expr, term.dtype, lanes):
                return text
            case Load(buffer=buffer, index=(offset,)) if width == 1:
                return f"({kind}){buffer.name}[{self.index(offset)}]"
            case Load() if text := self._vector_load(term, lanes):
                return text
            case Apply() if signed := terms.magnitude_of(term):
                return f"__builtin_elementwise_abs({self.value(signed, lanes)})"
            case Apply() if step := terms.horner_step(term):
                return f"horner_{kind}({', '.join(self.value(x, lanes) for x in step)})"
            case Apply() if width == 1 or not _lane_by_lane(term):
                return self._apply(term, [self.value(arg, lanes) for arg in term.args], width)
        name = self.define(term.dtype, width, "0")
        with self._unless_in_a_row(term, lanes, name), self.each_lane(lanes, term) as number:
            self.line(f"{name}[{number}] = {self.value(term, SCALAR)}[0];")
        return name

    def _clamped(self, expr: Expr, dtype: DType, lanes: Lanes) -> str | None:
        """An index that is a clamp away from one which the lanes move evenly."""
        clamp = next((x for x in expr.compounds if not x.leaves.isdisjoint(lanes.axes)), None)
        if clamp is None or clamp.op not in ("min", "max") or expr.terms.get((clamp,)) != 1:
            return None
        parts = clamp.a, clamp.b, expr - clamp.expr
        if not all(dtype.holds((x.lo, x.hi)) for x in parts):
            return None
        a, b, rest = (self.value(terms.index_value(x, dtype), lanes) for x in parts)
        return f"__builtin_elementwise_{clamp.op}({a}, {b}) + {rest}"

    def _unless_in_a_row(self, term: Term, lanes: Lanes, name: str) -> AbstractContextManager[None]:
        """An index that is clamped or divided leaves most vectors side by side, or on one element.
        This loads those whole, and gives the scope for the rest."""
        if not isinstance(term, Load) or len(lanes.axes) > 1 or lanes.is_partial:
            return contextlib.nullcontext()
        (offset,), (lane,), width = term.index, lanes.axes, width_of(lanes)
        if not offset.compounds or _steps(offset, lane) != (0, 1):
            return contextlib.nullcontext()
        first, last = (self.index(offset.substitute({lane: n})) for n in (0, width - 1))
        kind, element = c_type(term.dtype, width), f"{term.buffer.name}[{first}]"
        self.line(f"if ({last} == {first} + {width - 1}) {name} = UNALIGNED({kind}, &{element});")
        self.line(f"else if ({last} == {first}) {name} = ({kind}){element};")
        return self.scope("else")

    def transpose(self, loads: Sequence[Load], lanes: Lanes) -> None:
        """Loads whose lanes lie apart, each one element after the last, are a square's columns.
        This reads its rows, and swaps ever larger blocks across its diagonal."""
        width, first, rows = width_of(lanes), loads[0], self._rows(loads, lanes)
        for block in (1 << n for n in range(width.bit_length() - 1)):
            upper = [n + (width - block) * bool(n & block) for n in range(width)]
            swapped = []
            for n in range(width):
                picks = ", ".join(str(at + (n & block)) for at in upper)
                text = f"__builtin_shufflevector({rows[n & ~block]}, {rows[n | block]}, {picks})"
                swapped.append(self.define(first.dtype, width, text))
            rows = swapped
        self.scopes[-1].known |= {(x, lanes): row for x, row in zip(loads, rows, strict=True)}

    def _rows(self, columns: Sequence[Load], lanes: Lanes) -> list[str]:
        """Those of a square. At a margin, where columns repeat, each element is read alone."""
        (lane,), width, first = lanes.axes, width_of(lanes), columns[0]

        def straight(row: Size) -> str:
            start = first.index[0].substitute({lane: row})
            return self.value(replace(first, index=(start + lane.expr,)), lanes)

        gaps = [x.index[0] - first.index[0] for x in columns]
        tests = [f"{self.index(gap)} == {n}" for n, gap in enumerate(gaps) if gap != n]
        if not tests:
            return [straight(n) for n in range(width)]
        kind, rows = c_type(first.dtype, width), f"rows{next(self.numbers)}"
        row = Var("row", 0, width - 1)
        each_row = f"for (i64 {row} = 0; {row} < {width}; {row}++)"
        self.line(f"{kind} {rows}[{width}];")
        with self.scope(f"if ({' && '.join(tests)})"), self.scope(f"UNROLLED {each_row}", row):
            self.line(f"{rows}[{row}] = {straight(row.expr)};")
        with self.scope("else"), self.scope(each_row, row):
            loads = [replace(x, index=(x.index[0].substitute({lane: row.expr}),)) for x in columns]
            elements = ", ".join(f"{self.value(x, SCALAR)}[0]" for x in loads)
            self.line(f"{rows}[{row}] = ({kind}){{{elements}}};")
        return [f"{rows}[{n}]" for n in range(width)]

    def _vector_load(self, load: Load, lanes: Lanes) -> str | None:
        (offset,), buffer, kind = load.index, load.buffer, c_type(load.dtype, width_of(lanes))
        if self.is_dense(offset, lanes) and not (lanes.is_partial and buffer.role in CALLERS):
            return f"UNALIGNED({kind}, &{buffer.name}[{self.first_lane(offset, lanes)}])"
        at, width = offset.atom, width_of(lanes)
        if self.is_dense(offset, lanes) and has_mask(lanes):
            address, count = f"&{buffer.name}[{self.first_lane(offset, lanes)}]", lanes.count
            return f"LOAD_FIRST({kind}, {width}, {address}, {self.index(count)})"
        if self.strides(offset, lanes) == [2] and not lanes.is_partial:
            start = self.first_lane(offset, lanes)  # the two overlap, and so end at the last lane
            halves = (f"UNALIGNED({kind}, &{buffer.name}[{start} + {n}])" for n in (0, width - 1))
            picks = (str(2 * n + (2 * n >= width)) for n in range(width))
            return f"__builtin_shufflevector({', '.join([*halves, *picks])})"
        if self.strides(offset, lanes) == [-1] and not lanes.is_partial:
            last = (
                f"UNALIGNED({kind}, &{buffer.name}[{self.first_lane(offset, lanes)} - {width - 1}])"
            )
            backwards = ", ".join(map(str, reversed(range(width))))
            return f"__builtin_shufflevector({last}, {last}, {backwards})"
        picks_bytes = is_lookup(load) and load.dtype.bits == 8 and width >= 4
        if picks_bytes and isinstance(at, Loaded) and _needs_no_check(at):
            places = self.value(terms.cast(at.value, dtypes.u8), lanes)
            return f"BITS({kind}, look_up_x{width}(UNALIGNED(u8x16, {buffer.name}), {places}))"
        if self.strides(offset, lanes) == [0, 1] and load.dtype.itemsize <= 2:  # the same few each
            word, count = (
                f"u{lanes.axes[1].extent.lo * load.dtype.itemsize * 8}",
                lanes.axes[0].extent,
            )
            address = f"&{buffer.name}[{self.first_lane(offset, lanes)}]"
            return f"BITS({kind}, ({word}x{count})UNALIGNED({word}, {address}))"
        return None

    def _apply(self, term: Apply, args: list[str], width: int) -> str:
        kind, x = c_type(term.dtype, width), args[0]
        match term.op:
            case Op.CAST:
                return _cast(term, x, width)
            case Op.BITCAST:
                return f"BITS({kind}, {x})"
            case Op.SELECT:
                mask = c_type(dtypes.SIGNED[8 * term.dtype.itemsize], width)
                return f"CONVERT({mask}, {x}) != 0 ? {args[1]} : {args[2]}"
            case Op.LESS_THAN:
                return f"TRUTH({kind}, {x} {'<=' if term.attrs[0] else '<'} {args[1]})"
            case Op.SQRT:
                return f"__builtin_elementwise_sqrt({x})"
            case Op.RECIP:
                return f"1 / {x}"
            case Op.EXP2 | Op.LOG2 | Op.SIN:
                return f"{term.op.name.lower()}_{kind}({', '.join([x, *map(str, term.attrs)])})"
            case Op.ADD if term.dtype == dtypes.boolean:
                return f"{x} | {args[1]}"
            case Op.MOD if term.dtype.is_float:
                return f"({kind})({term.dtype})float_mod({x}[0], {args[1]}[0])"
        text = f"{x} {_OPERATORS[term.op]} {args[1]}"
        if terms.checks_divisor(term):
            self.line(f"if ({args[1]}[0] == 0) return ZERO_DIVISOR;")
        if _lane_by_lane(term) and term.args[1].range[0] < 0:  # the lowest value / -1 would trap
            answer = f"-{x}" if term.op is Op.DIV else f"({kind})0"
            return f"{args[1]}[0] == -1 ? {answer} : {text}"
        return text


def _computed_indices(term: Term, lanes: Lanes) -> list[Term]:
    """Those that differ from lane to lane, and take more than a load. Each is left narrow."""
    found: list[Term] = []
    for leaf in (x for x in terms.leaves(term) if isinstance(x, Loaded)):
        index = leaf.value
        if isinstance(index, Apply) and index.op is Op.CAST and index.args[0].dtype.is_integer:
            index = index.args[0]
        if isinstance(index, Apply) and not index.free.isdisjoint(lanes.axes):
            found.append(index)
    return found


def _steps(expr: Expr, lane: Var) -> tuple[float, float]:
    """The least and the most that an index moves from one lane to the next."""
    least = most = 0.0
    for monomial, scale in expr.terms.items():
        moving = [x for x in monomial if lane in terms.index_value(x.expr).free]
        if not moving:
            continue
        ends: Sequence[float] = -math.inf, math.inf
        match monomial:
            case (atom,) if atom == lane:
                ends = (1,)
            case (Compound(op="min" | "max") as clamp,):
                ends = *_steps(clamp.a, lane), *_steps(clamp.b, lane)
            case (Compound(op="//", a=a, b=b),) if lane not in b.leaves and b.lo > 0:
                ends = (0, 1) if set(_steps(a, lane)) <= {0, 1} else ends
        least += min(end * scale for end in ends)
        most += max(end * scale for end in ends)
    return least, most


def _is_callers_bool(term: Term) -> bool:
    """Arithmetic takes a bool to be 0 or 1, and in a caller's array any other byte is true too."""
    return (
        isinstance(term, Load) and term.dtype == dtypes.boolean and term.buffer.role is Role.INPUT
    )


def _needs_no_check(index: Loaded) -> bool:
    return index.value.range[0] >= 0 and index.value.range[1] < index.extent.lo


def _lane_by_lane(term: Apply) -> bool:
    """Division by data: lanes that aren't real must not trap, and no CPU has it for vectors."""
    if term.op not in (Op.DIV, Op.MOD) or term.dtype.is_float:
        return term.op is Op.MOD
    return not (isinstance(term.args[1], Const) and term.args[1].value not in (0, -1))


def _cast(term: Apply, x: str, width: int) -> str:
    source, target, kind = term.args[0].dtype, term.dtype, c_type(term.dtype, width)
    if term.attrs[0]:
        x = f"{term.attrs[0]}_{source}x{width}({x})"
    if source.is_float and source.bits == 16:
        return f"from_{source}x{width}({x})"
    if target.is_float and target.bits == 16:
        return f"to_{target}x{width}({x})"
    if target == dtypes.boolean:
        return f"TRUTH({kind}, {x} != 0)"
    if source.is_float and not target.is_float:
        through = (
            "i32" if dtypes.i32.holds(target.range) else "u64" if target == dtypes.u64 else "i64"
        )
        x = f"{through}_of_{source}x{width}({x})"
    wraps = target.is_field and (source.is_float or not target.holds(term.args[0].range))
    return f"CONVERT({kind}, {x})" + (f" & {target.range[1]}" if wraps else "")
