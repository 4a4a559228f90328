"""An assembly as the table of words that `c/runtime.c` follows. That file describes the rows."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from snell.compiler.kernel.kernel import Kernel
from snell.compiler.link.executable import Assembly, Entry
from snell.ir.symbolic import Atom, Compound, Expr, Var
from snell.runtime import loops

NONE = -1
PLAN_WORDS = 12  # of a `Plan`, with which its table starts
_OPERATIONS = "//", "%", "min", "max"


class Rows(NamedTuple):
    start: int
    count: int  # type: ignore[assignment]


class Table:
    """`numberings` are lists of dims, each in the order of a call's."""

    def __init__(self, numberings: Iterable[Sequence[Var]], reserved: int = 1) -> None:
        self.words = [0] * reserved  # no formula may start at zero, which has no negation
        self._numbers = {dim: n for dims in numberings for n, dim in enumerate(dims)}
        self._formulas: dict[Expr, int] = {}

    def append(self, words: Iterable[int]) -> int:
        start = len(self.words)
        self.words += words
        return start

    def rows(self, rows: Sequence[Sequence[int]]) -> Rows:
        return Rows(self.append(itertools.chain.from_iterable(rows)), len(rows))

    def numbers(self, numbers: Sequence[int]) -> Rows:
        return Rows(self.append(numbers), len(numbers))

    def formula(self, size: Expr) -> int:
        if size not in self._formulas:
            words = [len(size.terms)]
            for monomial, coefficient in size.terms.items():
                words += coefficient, len(monomial), *map(self._factor, monomial)
            self._formulas[size] = self.append(words)
        return self._formulas[size]

    def _factor(self, atom: Atom) -> int:
        if isinstance(atom, Var):
            return self._numbers[atom]
        assert isinstance(atom, Compound)
        parts = self.formula(atom.a), self.formula(atom.b)
        return -self.append([_OPERATIONS.index(atom.op), *parts])


def bucket_ranges(entry: Entry) -> list[int]:
    return [end for x in entry.assemblies for dim in x.dims for end in (dim.lo, dim.hi)]


class Plan:
    """`dims` are the entry's own, which the counts of its loops are in terms of."""

    def __init__(self, assembly: Assembly, dims: Sequence[Var]) -> None:
        self._whole, self.assembly = assembly, loops.without_swaps(assembly)
        self._dims = dims
        self._sizes: dict[Expr, int] = {}

    @cached_property
    def kernels(self) -> list[Kernel]:
        """In the order by which the table numbers them."""
        return list(dict.fromkeys(call.kernel for call in self.assembly.calls))

    @cached_property
    def words(self) -> list[int]:
        assembly = self.assembly
        table = Table([self._dims, assembly.dims], PLAN_WORDS)
        launches, stretches = self._launches(table), self._stretches(table)
        by_birth = sorted(assembly.transients.items(), key=lambda item: item[1].first)
        transients = table.rows([(n, self._size(x.nbytes), x.first, x.last) for n, x in by_birth])
        sizes = table.numbers([table.formula(size) for size in self._sizes])
        indices = sum(len(call.slots) for call in self._whole.calls)
        counts = len(assembly.dims), len(assembly.slots), len(self.kernels), indices
        table.words[:PLAN_WORDS] = *counts, *sizes, *launches, *stretches, *transients
        return table.words

    def _size(self, size: Expr) -> int:
        return self._sizes.setdefault(size, len(self._sizes))

    def _launches(self, table: Table) -> Rows:
        numbers = {kernel: n for n, kernel in enumerate(self.kernels)}
        rows = []
        for wave in self.assembly.waves:
            for place, call in enumerate(wave, 1):
                rows.append((numbers[call.kernel], place == len(wave), *table.numbers(call.slots)))
        return table.rows(rows)

    def _stretches(self, table: Table) -> Rows:
        firsts = [0, *itertools.accumulate(map(len, self.assembly.waves))]  # each wave's launch
        rows, entered = [], [NONE]
        for number, (waves, loop, enters, again, done) in enumerate(loops.stretches(self._whole)):
            calls = (call for n in waves for call in self._whole.waves[n])
            swaps = table.numbers([slot for call in calls if call.can_swap for slot in call.slots])
            flag = NONE if loop is None or loop.flag is None else loop.flag
            trips = NONE if loop is None or loop.count is None else self._size(loop.count)
            test = enters, flag, bool(loop and loop.wanted), trips
            launches = firsts[waves.start], firsts[waves.stop]
            rows.append((*launches, again, done, *test, entered[-1], *swaps))
            if loop:
                entered = [*entered, number] if enters else entered[:-1]
        return table.rows(rows)
