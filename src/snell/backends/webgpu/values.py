"""Prints terms as WGSL. A value is an f32, an i32 or a pair of words, and all memory is words.

A 64-bit integer is a pair only if its range needs that. A 16-bit float is its bits.
"""

import itertools
from functools import reduce

import numpy as np

from snell.backends.webgpu.target import VECTOR_BYTES
from snell.compiler.kernel import terms
from snell.compiler.kernel.terms import Apply, Const, Index, Load, Loaded, Term
from snell.compiler.roles import Role
from snell.ir.dtypes import DType, boolean, f32, f64, i32, u32, u64
from snell.ir.graph import Op, Rounding
from snell.ir.symbolic import Atom, Compound, Expr
from snell.schedulers.gpu.emit.nest import Exchange, NoFault, Word
from snell.schedulers.gpu.storage import Allocation

_SIGNS: dict[object, str] = {Op.ADD: "+", Op.MUL: "*", Op.AND: "&"}


def is_pair(term: Term) -> bool:
    return term.dtype == f64 or (term.dtype.bits == 64 and not i32.holds(term.range))


def _pair(word: int) -> str:
    return f"vec2u({word % 2**32:#x}, {word % 2**64 >> 32:#x})"


def _wrapped(x: str, dtype: DType) -> str:
    """An i32's low bits, as a narrower type has them."""
    if dtype.bits >= 32:
        return x
    if dtype.kind == "int":
        return f"extractBits({x}, 0, {dtype.bits})"
    return f"({x} & {2**dtype.bits - 1})"


class Values:
    def __init__(self, allocations: dict[str, Allocation]) -> None:
        self.allocations, self.lines, self.numbers = allocations, list[str](), itertools.count()
        self.known: dict[object, str] = {}  # within one statement
        self.real = "true"  # whether its element isn't padding, so that a check counts

    def define(self, text: str) -> str:
        name = f"t{next(self.numbers)}"
        self.lines.append(f"let {name} = {text};")
        return name

    def index(self, expr: Expr) -> str:
        """In 32 bits, which each call checks to be enough."""
        return f"{expr.lo}i" if expr.is_constant else f"({expr.format(self._atom)})"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Loaded) and atom not in self.known:
            value, extent = self.pair(atom.value), self.index(atom.extent)
            self.known[atom] = self.define(f"checked({value}, {extent}, {self.real})")
        if not isinstance(atom, Compound):
            return self.known.get(atom, str(atom))
        a, b = self.index(atom.a), self.index(atom.b)
        if atom.op in ("min", "max"):
            return f"{atom.op}({a}, {b})"
        if atom.a.lo < 0:
            quotient = f"floor_div({a}, {b})"
            return f"({a} - {quotient} * {b})" if atom.op == "%" else quotient
        return f"i32(u32({a}) {atom.op[0]} u32({b}))"

    def _wide(self, atom: Atom) -> str:
        return f"wide({self._atom(atom)})"

    def place(self, access: Load) -> tuple[str, str]:
        """The word in which an element starts, and its first bit there."""
        item, offsets = access.dtype.itemsize, [self.index(x) for x in access.index]
        at, allocation = f"({' + '.join(offsets)})", self.allocations.get(access.buffer.name)
        if allocation and allocation.swizzle:
            mask = (allocation.swizzle - VECTOR_BYTES) // item
            at = f"swizzled({offsets[0]}, {offsets[1]}, {mask})"
        if item < 4:
            at = self.define(at)
            return f"({at} >> {3 - item})", f"u32(({at} * {8 * item}) & 31)"
        return (at if item == 4 else self.define(f"{at} * 2")), "0"

    def is_own(self, access: Load) -> bool:
        """Whether it is in one of the thread's own arrays."""
        return access.buffer.role is Role.TILE and access.buffer.name not in self.allocations

    def word(self, access: Load, at: str) -> str:
        name = access.buffer.name
        return f"{name}[{at}]" if self.is_own(access) else f"{name}_get({at})"

    def value(self, root: Term) -> str:
        order = terms.walk([root], lambda x: type(x) in (Apply, Exchange) and x not in self.known)
        for term in (x for x in order if x not in self.known):
            text = self._compute(term)
            self.known[term] = text if text.isidentifier() else self.define(text)
        return self.known[root]

    def pair(self, term: Term) -> str:
        x = self.value(term)
        if is_pair(term):
            return x
        return f"vec2u(u32({x}), 0)" if term.dtype == u32 else f"wide({x})"

    def low(self, term: Term) -> str:
        return f"i32({self.value(term)}.x)" if is_pair(term) else self.value(term)

    def words(self, term: Term) -> list[str]:
        """As it is stored."""
        if term.dtype.bits == 64:
            return [f"{self.pair(term)}.{half}" for half in "xy"]
        return [f"bitcast<u32>({self.value(term)})"]

    def _from_words(self, term: Term, words: list[str]) -> str:
        if is_pair(term):
            return f"vec2u({', '.join(words)})"
        return f"bitcast<{'f32' if term.dtype == f32 else 'i32'}>({words[0]})"

    def _compute(self, term: Term) -> str:
        match term:
            case Const(dtype=dtype, value=value):
                if dtype.is_float:
                    value = int(np.array(value, dtype.numpy).view(f"u{dtype.itemsize}"))
                if is_pair(term):
                    return _pair(int(value))
                if dtype == f32:
                    return f"constant({value:#x})"
                return f"i32({(int(value) + 2**31) % 2**32 - 2**31})"
            case Index(expr=expr) if is_pair(term):
                factors = ([_pair(c), *map(self._wide, m)] for m, c in expr.terms.items())
                products = (reduce("mul64({}, {})".format, x) for x in factors)
                return reduce("add64({}, {})".format, products)
            case Index(expr=expr):
                return self.index(expr)
            case Load(dtype=dtype):
                at, bit = self.place(term)
                if dtype.itemsize >= 4:
                    return self._from_words(term, [self.word(term, x) for x in (at, f"{at} + 1")])
                word = f"{'i32' if dtype.kind == 'int' else 'u32'}({self.word(term, at)})"
                bits = f"extractBits({word}, {bit}, {8 * dtype.itemsize})"
                # In a caller's array, any byte but zero is true.
                return f"i32({bits} != 0)" if dtype == boolean else f"i32({bits})"
            case Word(first=first):
                return f"i32({self.word(first, self.place(first)[0])})"
            case Exchange(value=value, mask=mask):
                return self._from_words(term, [f"exchange({x}, {mask})" for x in self.words(value)])
            case NoFault():
                return "i32(atomicLoad(&fault[5]) == 0)"
            case Apply(op=Op.CAST, args=(x,), attrs=(rounding,)):
                return self._cast(term, x, rounding)
            case Apply(op=Op.BITCAST, args=(x,)):
                return _wrapped(self._from_words(term, self.words(x)), term.dtype)
            case Apply(dtype=dtype) if dtype == f32 and (signed := terms.magnitude_of(term)):
                return f"magnitude_f32({self.value(signed)})"
            case Apply(op=Op.SELECT, args=(test, a, b)):
                side = self.pair if is_pair(term) else self.low
                return f"select({side(b)}, {side(a)}, {self.value(test)} != 0)"
            case Apply(op=Op.LESS_THAN, args=(a, b), attrs=(True,)):
                numbers = (f" && !is_nan{'64' * is_pair(x)}({self.value(x)})" for x in (a, b))
                return f"i32(!{self._less(b, a)}{''.join(numbers) * a.dtype.is_float})"
            case Apply(op=Op.LESS_THAN, args=(a, b)):
                return f"i32({self._less(a, b)})"
        assert isinstance(term, Apply)
        return self._real(term) if term.dtype.is_float else self._integer(term)

    def _less(self, a: Term, b: Term) -> str:
        if a.dtype.is_float or is_pair(a) or is_pair(b):
            side = self.value if a.dtype.is_float else self.pair
            return f"less_{a.dtype}({side(a)}, {side(b)})"
        kind = "u32" if a.dtype == u32 else "i32"
        return f"({kind}({self.value(a)}) < {kind}({self.value(b)}))"

    def _real(self, term: Apply) -> str:
        if term.op is Op.MUL and term.args[1] == Const(f32, -1):
            return f"negated_f32({self.value(term.args[0])})"
        name, args = term.op.name.lower(), [*map(self.value, term.args), *map(str, term.attrs)]
        if term.op is Op.RECIP:
            name, args = "div", [self.value(Const(term.dtype, 1)), *args]
        return f"{name}_{term.dtype}({', '.join(args)})"

    def _integer(self, term: Apply) -> str:
        dtype, op, (a, b) = term.dtype, term.op, term.args
        if op in _SIGNS and not is_pair(term):
            sign = "|" if (dtype, op) == (boolean, Op.ADD) else _SIGNS[op]
            text = f"({self.low(a)} {sign} {self.low(b)})"
            return _wrapped(text, dtype) if term.range == dtype.range else text
        x, y = self.pair(a), self.pair(b)
        if op in _SIGNS:
            return f"({x} & {y})" if op is Op.AND else f"{op.name.lower()}64({x}, {y})"
        if terms.checks_divisor(term):
            self.lines.append(f"fail({self.real} && all({y} == vec2u()), vec4u(2));")
        if dtype.bits < 64 or (not is_pair(a) and not is_pair(b) and b.range[0] >= 0):
            # WGSL's gives `a` for a divisor of zero, and for the lowest value over -1.
            kind, x, y = "u32" if dtype == u32 else "i32", self.value(a), self.value(b)
            text = f"i32({kind}({x}) / {kind}({y}))"
            text = _wrapped(text if op is Op.DIV else f"({x} - {text} * {y})", dtype)
            return f"wide({text})" if is_pair(term) else text
        shift = b.range[0].bit_length() - 1
        is_shift = a.range[0] >= 0 and b.range == (2**shift, 2**shift)
        text = f"right64({x}, {shift})" if is_shift else f"div_{dtype}({x}, {y})"
        text = text if op is Op.DIV else f"sub64({x}, mul64({text}, {y}))"
        return text if is_pair(term) else f"i32({text}.x)"

    def _cast(self, term: Term, source: Term, rounding: Rounding | None) -> str:
        old, new, x = source.dtype, term.dtype, self.value(source)
        if rounding:
            own = {Rounding.EVEN: "round", Rounding.FLOOR: "floor_f32"}.get(rounding, rounding)
            x = f"{rounding}_f64({x})" if old == f64 else f"{own}({x})"
        if old == new and old.is_float:
            return x
        if old == new:
            return self.pair(source) if is_pair(term) else self.low(source)
        if old.is_float and old.bits == 16:
            return f"from_{old}({x})"
        if new.is_float and new.bits == 16:
            return f"to_{new}({x})"
        if new == boolean:
            sizes = {f32: f"vec2u(size({x}), 0)", f64: f"size64({x})"}
            return f"i32(any({sizes.get(old) or self.pair(source)} != vec2u()))"
        if new == f32 and not is_pair(source):
            return f"constant(bits(f32({'u32' if old == u32 else 'i32'}({x}))))"
        if new.is_float and old.is_float:
            return f"{new}_of_{old}({x})"
        if new.is_float:
            return f"{new}_of_{'u64' if old == u64 else 'i64'}({self.pair(source)})"
        if not old.is_float:
            return self.pair(source) if is_pair(term) else _wrapped(self.low(source), new)
        if old == f32 and i32.holds(new.range):
            return _wrapped(f"whole32({x})", new)
        most = 31 if i32.holds(new.range) else 64 if new == u64 else 63
        x = x if old == f64 else f"f64_of_f32({x})"
        x = f"whole64({x}, {most}, {_pair(1 << min(most, 63))})"
        return x if is_pair(term) else _wrapped(f"i32({x}.x)", new)
