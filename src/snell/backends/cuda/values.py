"""Prints terms as CUDA: scalars, with a name for each value that a statement uses twice."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from snell.backends.cuda.targets import VECTOR_BYTES
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Const, Index, Load, Loaded, Term
from snell.compiler.roles import Role
from snell.ir import dtypes
from snell.ir.dtypes import DType, Scalar
from snell.ir.graph import Combiner, Op
from snell.ir.symbolic import Atom, Compound, Expr
from snell.schedulers.gpu.emit.nest import TRUE, Exchange, NoFault, Word
from snell.schedulers.gpu.storage import Allocation

_STORED_AS = {dtypes.boolean: "u8", dtypes.f16: "u16", dtypes.bf16: "u16"}
_OPERATORS: dict[object, str] = {Op.ADD: "+", Op.MUL: "*", Op.DIV: "/", Op.MOD: "%", Op.AND: "&"}


def c_type(dtype: DType) -> str:
    return "u8" if dtype.is_field else _STORED_AS.get(dtype, dtype.name)


def literal(value: Scalar, dtype: DType) -> str:
    if dtype.is_float and dtype.bits == 16:
        return f"(u16){np.array(value, dtype.numpy).view(np.uint16):#x}"
    if dtype.is_float and not math.isfinite(value):
        return f"({dtype})" + {math.inf: "INFINITE", -math.inf: "-INFINITE"}.get(value, "NO_NUMBER")
    if dtype.is_float:
        text = str(dtype.scalar_type(value)) + "f" * (dtype == dtypes.f32)
    else:
        text = str(int(value)) if abs(value) < 2**31 else f"{int(value) % 2**64:#x}ULL"
        text = text if dtype == dtypes.i32 and abs(value) < 2**31 else f"({c_type(dtype)}){text}"
    return f"({text})" if text[0] == "-" else text


def is_narrow(expr: Expr) -> bool:
    """Whether every step of working it out fits in 32 bits."""
    sizes = (abs(c) * math.prod(max(-x.lo, x.hi, 1) for x in m) for m, c in expr.terms.items())
    return sum(sizes) < 2**31


def index_type(expr: Expr) -> str:
    return "int" if is_narrow(expr) else "i64"


def combined(combiner: Combiner, dtype: DType, a: str, b: str) -> str:
    if combiner is Combiner.MAX:
        return f"larger({a}, {b})"
    return _arithmetic(Op.ADD, dtype, a, b)


def _arithmetic(op: Op, dtype: DType, a: str, b: str) -> str:
    """Integers wrap, which C++ only promises of unsigned ones."""
    if dtype.is_float:
        return f"({a} {_OPERATORS[op]} {b})"
    if dtype == dtypes.boolean or op is Op.AND:
        return f"({c_type(dtype)})({a} {'|' if op is Op.ADD else '&'} {b})"
    wide = "u64" if dtype.bits == 64 else "u32"
    return f"({c_type(dtype)})(({wide}){a} {_OPERATORS[op]} ({wide}){b})"


class Values:
    def __init__(self, allocations: dict[str, Allocation]) -> None:
        self.allocations, self.lines, self.indent = allocations, list[str](), "  "
        self.numbers = itertools.count()
        self.known: dict[object, str] = {}  # within one statement
        self.real, self.may_flush = "true", False

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def define(self, kind: str, text: str) -> str:
        name = f"t{next(self.numbers)}"
        self.line(f"const {kind} {name} = {text};")
        return name

    def begin(self, parts: Iterable[Term] = (), real: Term = TRUE, may_flush: bool = False) -> None:
        """Starts a statement with these terms."""
        self.known, self.may_flush = {}, may_flush
        checks = (
            terms.checks_divisor(x) or any(isinstance(y, Loaded) for y in terms.leaves(x))
            for x in terms.walk(parts)
        )
        self.real = self.value(real) if real != TRUE and any(checks) else "true"

    # Indices

    def index(self, expr: Expr) -> str:
        return expr.format(self._atom if is_narrow(expr) else lambda x: f"(i64){self._atom(x)}")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Loaded):
            if atom not in self.known:
                value, size = self.value(atom.value), self.index(atom.extent)
                text = f"checked(call, {value}, {size}, {self.real})"
                self.known[atom] = self.define(index_type(atom.expr), text)
            return self.known[atom]
        if not isinstance(atom, Compound):
            return str(atom)
        a, b = self.index(atom.a), self.index(atom.b)
        both_narrow = is_narrow(atom.a) and is_narrow(atom.b)
        signed, unsigned = ("int", "u32") if both_narrow else ("i64", "u64")
        if atom.op in ("min", "max"):
            return f"{'least' if atom.op == 'min' else 'most'}<{signed}>({a}, {b})"
        b = b if atom.b.lo > 0 else f"most<{signed}>({b}, 1)"  # an empty tensor's size
        if atom.a.lo < 0:
            return f"floor_{'mod' if atom.op == '%' else 'div'}<{signed}>({a}, {b})"
        a, b = (f"({x})" if " " in x else x for x in (a, b))
        return f"({signed})(({unsigned}){a} {atom.op[0]} {b})"

    def is_own(self, access: Load) -> bool:
        """Whether it is in one of the thread's own arrays."""
        return access.buffer.role is Role.TILE and access.buffer.name not in self.allocations

    def address(self, access: Load, swizzled: bool = True) -> str:
        name, offsets = access.buffer.name, [self.index(x) for x in access.index]
        allocation = self.allocations.get(name)
        if allocation and allocation.swizzle and swizzled:
            mask = (allocation.swizzle - VECTOR_BYTES) // access.dtype.itemsize
            return f"{name} + swizzled({offsets[0]}, {offsets[1]}, {mask})"
        return " + ".join([name, *(f"({x})" if " " in x else x for x in offsets if x != "0")])

    def exists(self, access: Load) -> str:
        """A test, where a loaded index may have nothing to fall back on."""
        indices = (x for x in terms.leaves(access) if isinstance(x, Loaded) and x.extent.lo < 1)
        return " && ".join(f"{self.index(x.extent)} > 0" for x in indices)

    # Values

    def value(self, root: Term) -> str:
        order = terms.walk(
            [root], lambda x: isinstance(x, Apply | Exchange) and x not in self.known
        )
        uses = Counter(child for term in order for child in term.children)
        for term in (x for x in order if x not in self.known):
            text = self._compute(term)
            if isinstance(term, Load) and term.dtype == dtypes.boolean:
                text = f"(u8)({text} != 0)"  # in a caller's array, any other byte is true too
            is_short = re.fullmatch(r"[\w.()\[\]-]{,24}", text) and not term.children
            named = (uses[term] > 1 and not is_short) or (len(text) > 72 and term != root)
            self.known[term] = self.define(c_type(term.dtype), text) if named else text
        return self.known[root]

    def _compute(self, term: Term) -> str:
        match term:
            case Const(value=value):
                return literal(value, term.dtype)
            case Index(expr=expr):
                return f"({c_type(term.dtype)})({self.index(expr)})"
            case Load(buffer=buffer, index=index) if self.is_own(term):
                return f"{buffer.name}[{self.index(index[0])}]"
            case Load():
                verb = "constant" if term.buffer.role is Role.WEIGHT else "load"
                text, exists = f"{verb}({self.address(term)})", self.exists(term)
                return f"({exists} ? {text} : ({c_type(term.dtype)})0)" if exists else text
            case Word(first=first):
                return f"word({self.address(first)})"
            case Exchange(value=value, mask=mask):
                return f"exchange({self.known[value]}, {mask})"
            case NoFault():
                return "no_fault(call)"
        assert isinstance(term, Apply)
        signed = terms.magnitude_of(term)
        if signed and signed.dtype.bits > 16:
            return f"magnitude({self.known[signed]})"
        return self._apply(term)

    def _apply(self, term: Apply) -> str:
        kind, (x, *rest) = c_type(term.dtype), (self.known[arg] for arg in term.args)
        match term.op:
            case Op.CAST if (
                x.startswith("to_bf16(") and term.dtype == dtypes.f32 and term.attrs == (None,)
            ):
                return x.replace("to_bf16", "as_bf16", 1)
            case Op.CAST:
                return _cast(term, x)
            case Op.BITCAST:
                return f"bits<{kind}>({x})"
            case Op.SELECT if all(isinstance(y, Load) and self.is_own(y) for y in term.args[1:]):
                return f"either({x}, {rest[0]}, {rest[1]})"
            case Op.SELECT:
                return f"({kind})({x} ? {rest[0]} : {rest[1]})"
            case Op.LESS_THAN:
                return f"(u8)({x} {'<=' if term.attrs[0] else '<'} {rest[0]})"
            case Op.RECIP:
                return f"(1 / {x})"
            case Op.EXP2 if self.may_flush and term.dtype == dtypes.f32:
                return f"exp2_flushed({x})"
            case Op.SQRT | Op.EXP2 | Op.LOG2 | Op.SIN:
                return f"{term.op.name.lower()}_{kind}({', '.join([x, *map(str, term.attrs)])})"
            case Op.MOD if term.dtype.is_float:
                return f"mod_{kind}({x}, {rest[0]})"
            case Op.DIV | Op.MOD if not term.dtype.is_float:
                divisor = term.args[1]
                if isinstance(divisor, Const) and divisor.value not in (0, -1):
                    return f"({kind})({x} {_OPERATORS[term.op]} {rest[0]})"
                real = self.real if terms.checks_divisor(term) else "false"
                name = "quotient" if term.op is Op.DIV else "rest_of"
                return f"{name}<{kind}>(call, {x}, {rest[0]}, {real})"
        assert isinstance(term.op, Op)
        return _arithmetic(term.op, term.dtype, x, rest[0])


def _cast(term: Apply, x: str) -> str:
    source, target = term.args[0].dtype, term.dtype
    if term.attrs[0]:
        x = f"{term.attrs[0]}_{source}({x})"
    if source.is_float and source.bits == 16:
        return f"from_{source}({x})"
    if target.is_float and target.bits == 16:
        return f"to_{target}({x})"
    if target == dtypes.boolean:
        return f"(u8)({x} != 0)"
    if source.is_float and not target.is_float:
        wide = "u64" if target == dtypes.u64 else "i64"
        x = f"{'i32' if dtypes.i32.holds(target.range) else wide}_of({x})"
    wraps = target.is_field and (source.is_float or not target.holds(term.args[0].range))
    return f"(u8)({x} & {target.range[1]})" if wraps else f"({c_type(target)}){x}"
