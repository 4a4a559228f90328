"""Integer expressions over variables with known ranges: symbolic sizes, and index arithmetic.

An expression is a polynomial in normal form, so equal sizes compare equal. Its atoms are
variables, and the floor divisions, remainders, minima and maxima that ranges can't remove.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from numbers import Integral
from typing import cast

from snell.errors import ShapeError


class Atom:
    """A factor of a monomial, between `lo` and `hi`, and below `extent` where that is known."""

    leaves: frozenset[Var]

    def __init__(self, key: str, lo: int, hi: int, extent: Expr | None) -> None:
        self.key, self.lo, self.hi, self.extent = key, lo, hi, extent

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def expr(self) -> Expr:
        return _alone(self)


class Var(Atom):
    def __init__(
        self, name: str, lo: int, hi: int, extent: Expr | None = None, unit: int = 1
    ) -> None:
        """For estimates, it takes a `unit` of a dim to make one row of the work."""
        key = f"{name!r}[{lo},{hi},{extent.key if extent else ''}]"
        super().__init__(key if unit == 1 else f"{key}/{unit}", lo, hi, extent)
        self.name, self.unit = name, unit

    @property
    def leaves(self) -> frozenset[Var]:  # type: ignore[override]
        return frozenset((self,))

    def __repr__(self) -> str:
        return self.name


class Compound(Atom):
    def __init__(self, op: str, a: Expr, b: Expr, lo: int, hi: int, extent: Expr | None) -> None:
        super().__init__(f"({a.key}){op}({b.key})", lo, hi, extent)
        self.op, self.a, self.b, self.leaves = op, a, b, a.leaves | b.leaves

    def __repr__(self) -> str:
        if self.op in ("min", "max"):
            return f"{self.op}({self.a}, {self.b})"
        a, b = (f"({x})" if " " in str(x) else str(x) for x in (self.a, self.b))
        return f"({a} {self.op} {b})"


Monomial = tuple[Atom, ...]


class Expr:
    """An immutable polynomial with integer coefficients. It lies between `lo` and `hi`."""

    __slots__ = ("hi", "key", "leaves", "lo", "terms")

    def __init__(self, coefficients: Mapping[Monomial, int]) -> None:
        self.terms = {m: coefficients[m] for m in sorted(coefficients) if coefficients[m]}
        self.key = "+".join("*".join([str(c), *(a.key for a in m)]) for m, c in self.terms.items())
        self.leaves = frozenset(leaf for m in self.terms for atom in m for leaf in atom.leaves)
        self.lo = self.hi = 0
        for monomial, coefficient in self.terms.items():
            ends = [coefficient]
            for atom in monomial:
                ends = [end * factor for end in ends for factor in (atom.lo, atom.hi)]
            self.lo, self.hi = self.lo + min(ends), self.hi + max(ends)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.key == other.key
        return isinstance(other, int) and not self.leaves and self.lo == other

    def __hash__(self) -> int:
        return hash(self.key if self.leaves else self.lo)

    def __repr__(self) -> str:
        return self.format(repr)

    def __add__(self, other: Size) -> Expr:
        return _add(self, as_expr(other)) if isinstance(other, _OPERANDS) else NotImplemented

    def __mul__(self, other: Size) -> Expr:
        return _multiply(self, as_expr(other)) if isinstance(other, _OPERANDS) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Size) -> Expr:
        return self + other * -1

    def __rsub__(self, other: Size) -> Expr:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Expr:
        return self._divmod(divisor)[0] if isinstance(divisor, _OPERANDS) else NotImplemented

    def __mod__(self, divisor: Size) -> Expr:
        return self._divmod(divisor)[1] if isinstance(divisor, _OPERANDS) else NotImplemented

    def __rfloordiv__(self, dividend: Size) -> Expr:
        return as_expr(dividend) // self

    def __rmod__(self, dividend: Size) -> Expr:
        return as_expr(dividend) % self

    def _divmod(self, divisor: Size) -> tuple[Expr, Expr]:
        d = as_expr(divisor)
        if d == 0:
            raise ShapeError(f"can't divide {self} by zero")
        if d.hi <= 0:
            quotient, remainder = _divide(-self, -d)
            return quotient, -remainder
        return _divide(self, d)

    @property
    def is_constant(self) -> bool:
        return not self.leaves

    @property
    def atom(self) -> Atom | None:
        """The atom that this expression is, if it is nothing more."""
        match list(self.terms.items()):
            case [((atom,), 1)]:
                return atom
        return None

    @property
    def compounds(self) -> list[Compound]:
        return [atom for m in self.terms for atom in m if isinstance(atom, Compound)]

    def stride(self, var: Var) -> int | None:
        """How far one step of `var` moves the value, if always by the same number."""
        if any(m != (var,) and any(var in atom.leaves for atom in m) for m in self.terms):
            return None
        return self.terms.get((var,), 0)

    def substitute(self, values: Mapping[Var, Size]) -> Expr:
        def replace(atom: Atom) -> Size:
            if isinstance(atom, Compound):
                return _COMPOUNDS[atom.op](atom.a.substitute(values), atom.b.substitute(values))
            return values[atom] if isinstance(atom, Var) and atom in values else atom.expr

        if self.leaves.isdisjoint(values):
            return self
        result = defaultdict[Monomial, int](int)
        for old, scale in self.terms.items():
            value = as_expr(replace(old[0])) if len(old) == 1 else product(map(replace, old))
            for monomial, coefficient in value.terms.items():
                result[monomial] += scale * coefficient
        return Expr(result)

    def evaluate(self, values: Mapping[Var, int]) -> int:
        if not self.leaves:
            return self.lo
        if self.compounds or not all(leaf in values for leaf in self.leaves):
            return self.substitute(values).lo
        # A call at a new size evaluates many, so this makes no new expressions.
        atoms = cast("Mapping[Atom, int]", values)
        products = (scale * math.prod(atoms[x] for x in m) for m, scale in self.terms.items())
        return int(sum(products))

    def format(self, name: Callable[[Atom], str]) -> str:
        text = ""
        # The largest coefficient comes first, and the constant last.
        for monomial in sorted(self.terms, key=lambda m: (not m, -self.terms[m])):
            coefficient = self.terms[monomial]
            factors = list(map(name, monomial))
            if abs(coefficient) != 1 or not monomial:
                factors.append(str(abs(coefficient)))
            if text:
                text += " - " if coefficient < 0 else " + "
            elif coefficient < 0:
                text = "-"
            text += " * ".join(factors)
        return text or "0"


Size = int | Expr
_OPERANDS = int, Expr, Integral
Shape = tuple[Expr, ...]


_remembered = lru_cache(maxsize=16384)  # the same few sizes and indices come up again and again


@_remembered
def _constant(value: int) -> Expr:
    return Expr({(): value})


def as_expr(value: Size) -> Expr:
    return value if isinstance(value, Expr) else _constant(int(value))


@_remembered
def _alone(atom: Atom) -> Expr:
    return as_expr(atom.lo) if atom.lo == atom.hi else Expr({(atom,): 1})


@_remembered
def _add(a: Expr, b: Expr) -> Expr:
    return Expr({m: a.terms.get(m, 0) + b.terms.get(m, 0) for m in (*a.terms, *b.terms)})


@_remembered
def _multiply(a: Expr, b: Expr) -> Expr:
    result = defaultdict[Monomial, int](int)
    for right, scale in b.terms.items():
        for left, coefficient in a.terms.items():
            result[tuple(sorted(left + right))] += coefficient * scale
    return Expr(result)


def total(values: Iterable[Size]) -> Expr:
    return reduce(_add, map(as_expr, values), _constant(0))


def product(values: Iterable[Size]) -> Expr:
    return reduce(_multiply, map(as_expr, values), _constant(1))


def ceil_div(a: Size, b: int) -> Expr:
    return (as_expr(a) + (b - 1)) // b


@_remembered
def at_most(a: Size, b: Size) -> bool:
    """True only if a <= b whatever the variables are."""
    gap = as_expr(b) - a
    if gap.lo >= 0 or gap.hi < 0:
        return gap.lo >= 0
    worst: list[Expr] = []
    for monomial, c in gap.terms.items():
        shrinks = c < 0 and all(atom.lo >= 0 for atom in monomial)
        factors = (x.extent - 1 if shrinks and x.extent else x.expr for x in monomial)
        worst.append(product([c, *factors]))
    return total(worst).lo >= 0


def minimum(a: Size, b: Size) -> Expr:
    a, b = as_expr(a), as_expr(b)
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    return Compound("min", a, b, min(a.lo, b.lo), min(a.hi, b.hi), b + 1).expr


def maximum(a: Size, b: Size) -> Expr:
    a, b = as_expr(a), as_expr(b)
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    return Compound("max", a, b, max(a.lo, b.lo), max(a.hi, b.hi), None).expr


def _multiples(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """x as quotient * divisor + rest, where the quotient takes the terms that divide exactly."""
    if len(divisor.terms) > 1:
        leading = max(divisor.terms, key=len)
        quotient, _ = _multiples(x, Expr({leading: divisor.terms[leading]}))
        return quotient, x - quotient * divisor
    ((factors, scale),) = divisor.terms.items()
    exact = {}
    for monomial, coefficient in x.terms.items():
        others = list(monomial)
        for factor in factors:
            if factor in others:
                others.remove(factor)
        if len(others) + len(factors) == len(monomial) and not (coefficient % scale and monomial):
            exact[tuple(others)] = coefficient // scale
    return Expr(exact), x - Expr(exact) * divisor


@_remembered
def _divide(x: Expr, d: Expr) -> tuple[Expr, Expr]:
    """The floor of x / d and the remainder, for a positive d."""
    if d.hi <= 0:  # the size of an empty tensor: nothing is ever indexed
        return as_expr(0), as_expr(0)
    quotient, rest = _multiples(x, d)
    if rest.lo >= 0 and at_most(rest + 1, d):
        return quotient, rest
    if not d.is_constant and len(d.terms) > 1:
        quotient, rest = as_expr(0), x
    if d.is_constant:
        whole = rest.lo // d.lo
        if whole == rest.hi // d.lo:
            return quotient + whole, rest - whole * d.lo
        for unit in sorted({math.gcd(c, d.lo) for c in rest.terms.values()} - {1}, reverse=True):
            # In (8 * a + b) // 16 with b < 8, b can't carry.
            high, low = _multiples(rest, as_expr(unit))
            if low.lo >= 0 and low.hi < unit:
                more, remainder = _divide(high, as_expr(d.lo // unit))
                return quotient + more, remainder * unit + low
    ends = [n // m for n in (rest.lo, rest.hi) for m in (max(d.lo, 1), d.hi)]
    more = Compound("//", rest, d, min(ends), max(ends), None).expr
    remainder = Compound("%", rest, d, 0, d.hi - 1, d).expr
    inner = rest.atom
    if isinstance(inner, Compound) and inner.b.is_constant and d.is_constant:
        if inner.op == "//":
            more = inner.a // (inner.b * d)
        elif inner.op == "%" and inner.b.lo % d.lo == 0:
            more, remainder = inner.a // d % (inner.b // d), inner.a % d
    return quotient + more, remainder


@_remembered
def recombine(x: Expr) -> Expr:
    """Join digits that were split apart: (a // d) * d + a % d is a."""
    for monomial, coefficient in x.terms.items():
        for position, atom in enumerate(monomial):
            if isinstance(atom, Compound) and atom.op == "%":
                scale = Expr({monomial[:position] + monomial[position + 1 :]: coefficient})
                joined = x + scale * (atom.a - atom.a // atom.b * atom.b - atom.expr)
                if len(joined.compounds) < len(x.compounds):
                    return recombine(joined)
    return x


_COMPOUNDS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "//": lambda a, b: _divide(a, b)[0],
    "%": lambda a, b: _divide(a, b)[1],
    "min": minimum,
    "max": maximum,
}
