"""Made-up arguments for one kernel, on which candidates are checked and timed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from snell.compiler.estimates import typical
from snell.compiler.kernel import masks, terms
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.layout import Buffer
from snell.compiler.kernel.terms import Load, Loaded
from snell.compiler.roles import Role
from snell.compiler.search.oracle import Oracle
from snell.ir import dtypes
from snell.ir.dtypes import Array, Range
from snell.ir.symbolic import Var
from snell.runtime import layouts, memory
from snell.schedulers import skipping
from snell.schedulers.heuristics import TYPICAL_MASKED_STEPS

DISTINCT = 100_003  # values drawn for a buffer; a larger one repeats them, at this prime period
GUARD = 0xA5  # fills the bytes after each result
COLD_BYTES = 128 << 20  # to go through before a weight is read again: more than any cache holds
MOST_COPIES = 512


@dataclass(frozen=True)
class Scene:
    """What a kernel is timed on: its dims, and those of its arguments that aren't to be made up."""

    dims: Mapping[Var, int]
    given: Mapping[Buffer, Array] = field(default_factory=dict)

    @staticmethod
    def typical(kernel: Kernel) -> "Scene":
        return Scene({dim: typical(dim) for dim in kernel.dims})

    def draw(
        self, kernel: Kernel, buffers: Iterable[Buffer], style: str = "timing", seed: int = 0
    ) -> dict[Buffer, Array]:
        rng, known = np.random.default_rng(seed), _index_ranges(kernel, self.dims, style)
        given = {**_flags(kernel, self.dims, style), **self.given}
        return {
            x: given[x]
            if x in given
            else _draw(x, _shape(x, self.dims), known.get(x), style == "extreme", rng)
            for x in buffers
        }


class Fixture:
    """`style` is "random", "extreme", or "timing", in which masks hide a typical share."""

    def __init__(
        self,
        kernel: Kernel,
        dims: Mapping[Var, int],
        style: str,
        seed: int = 0,
        given: Mapping[Buffer, Array] = {},
        slack: float = 0,
    ) -> None:
        self.kernel, self.dims, self.seed, self.slack = kernel, dims, seed, slack
        self.arrays = Scene(dims, given).draw(kernel, kernel.buffers, style, seed)
        self.packed = {buffer: self.pack(buffer) for buffer in kernel.buffers}

    @classmethod
    def at(cls, kernel: Kernel, size: int | None, style: str, slack: float = 0) -> Self:
        """With each dim as near to `size` as it can be, or else at its typical size."""
        dims = {x: min(max(size, x.lo), x.hi) if size else typical(x) for x in kernel.dims}
        return cls(kernel, dims, style, slack=slack)

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return _shape(buffer, self.dims)

    def pack(self, buffer: Buffer) -> Array:
        data = memory.allocate(buffer.nbytes.evaluate(self.dims) + 64)
        data[-64:] = GUARD
        layouts.pack(buffer.layout, self.arrays[buffer], data)
        return data

    @cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.kernel, self.arrays, self.dims, self.seed, slack=self.slack)

    @property
    def numbered_dims(self) -> list[int]:
        """As a kernel looks them up. Those that it lacks are zero."""
        sizes = {int(dim.name[1:]): size for dim, size in self.dims.items()}
        return [sizes.get(n, 0) for n in range(max(sizes, default=-1) + 1)]

    @property
    def resident_bytes(self) -> int:
        return sum(len(data) for buffer, data in self.packed.items() if is_resident(buffer))

    def mismatch(self, written: Mapping[Buffer, Array]) -> str | None:
        """What is wrong with the bytes that a kernel left in its results, if anything."""
        if any((written[buffer][-64:] != GUARD).any() for buffer in self.kernel.writes):
            return "it wrote past the end of its result"
        results = {
            x: layouts.unpack(x.layout, written[x], self.shape(x), x.dtype)
            for x in self.kernel.writes
        }
        return self.outlier(results)

    def outlier(self, results: Mapping[Buffer, Array]) -> str | None:
        """Where plain results leave the oracle's bounds, if they do."""
        for store, (where, (low, high)) in zip(
            self.kernel.stores, self.oracle.expected, strict=True
        ):
            got, lows, highs = np.broadcast_arrays(results[store.buffer][where], low, high)
            with np.errstate(invalid="ignore"):
                unknown = (
                    (lows != lows) | (highs != highs) | ((lows == -np.inf) & (highs == np.inf))
                )
                excused = unknown if low is not high else unknown & (got != got)
                wrong = np.flatnonzero(~((lows <= got) & (got <= highs) | excused))
            for n in wrong[:1]:
                bounds = f"[{lows.flat[n]}, {highs.flat[n]}]"
                return (
                    f"{len(wrong)} of {got.size} values are wrong: {got.flat[n]} isn't in {bounds}"
                )
        return None


class Witnessed(Fixture):
    """For a recurrence, which the oracle can't follow. Every schedule keeps its steps in order,
    and so must give what the first that ran here gave."""

    first: Mapping[Buffer, Array] | None = None

    def outlier(self, results: Mapping[Buffer, Array]) -> str | None:
        self.first = self.first or {x: results[x].copy() for x in self.kernel.writes}
        for buffer, expected in self.first.items():
            got = results[buffer]
            is_number = (got == got) | (expected == expected)
            if wrong := np.count_nonzero(is_number & (got != expected)):
                return f"{wrong} of {got.size} values are wrong: the incumbent gives others"
        return None


def _shape(buffer: Buffer, dims: Mapping[Var, int]) -> tuple[int, ...]:
    return tuple(max(size.evaluate(dims), 0) for size in buffer.shape)


def _flags(kernel: Kernel, dims: Mapping[Var, int], style: str) -> dict[Buffer, Array]:
    """The flags of hints. For timing, their expected share is set, in a band along the diagonal.

    The oracle's bounds are loose where a reduction may skip steps, so one check lets it skip none.
    """
    shares = {}
    if style == "timing":
        shares = {x.flag: x.share for x in skipping.hints(kernel).values()}
    elif style == "random":
        shares = {x.flag: 1 for x in skipping.step_conditions(kernel).values()}
    found = {}
    for flag, share in shares.items():
        for buffer in (x.buffer for x in terms.loads([flag]) if x.dtype.bits == 1):
            found[buffer] = _band(_shape(buffer, dims), share)
    return found


def _band(shape: tuple[int, ...], share: float) -> Array:
    *_, rows, columns = 1, 1, *shape
    down, across = np.arange(rows)[:, None] / max(rows, 1), np.arange(columns) / max(columns, 1)
    return np.resize((across - down) % 1 < share, shape)


def _index_ranges(kernel: Kernel, dims: Mapping[Var, int], style: str) -> dict[Buffer, Range]:
    """Ranges for the integers that become indices, divisors or the limits of loops."""
    wanted: list[tuple[terms.Term, Range]] = []
    for term in kernel.terms:
        indices = (x for x in terms.leaves(term) if isinstance(x, Loaded))
        wanted += [(x.value, (0, x.extent.evaluate(dims) - 1)) for x in indices]
        if terms.checks_divisor(term):
            wanted.append((term.children[1], (1, 100)))
    for axis, limit in masks.limits(kernel).items():
        furthest = min(axis.extent.evaluate(dims), TYPICAL_MASKED_STEPS) - 1
        wanted.append((limit, (furthest * 3 // 4 if style == "timing" else 0, furthest)))
    ranges: dict[Buffer, Range] = {}
    for value, whole in wanted:
        shares = _shares(value, whole)
        for buffer in (x.buffer for x in terms.loads([value]) if x.dtype.is_integer):
            low, high = shares.get(buffer, whole)
            known = ranges.get(buffer, buffer.range or buffer.dtype.range)
            top = max(min(high, known[1]), known[0])
            ranges[buffer] = min(max(low, known[0]), top), top
    return ranges


def _shares(value: terms.Term, whole: Range) -> dict[Buffer, Range]:
    """Ranges for the integers that a value adds up, such as an offset and a rank, which keep it
    within the `whole`. The largest buffer takes what it can first. It is empty if none would do."""
    parts = terms.walk([value], lambda x: not isinstance(x, Load))
    loads = [x for x in parts if isinstance(x, Load) and x.dtype.is_integer]

    def fits(ranges: Mapping[Buffer, Range]) -> bool:
        moved: dict[terms.Term, terms.Term] = {
            x: replace(x, buffer=replace(x.buffer, range=ranges[x.buffer])) for x in loads
        }
        for term in (x for x in parts if not isinstance(x, Load)):
            moved[term] = terms.rebuild(term, moved)
        return whole[0] <= moved[value].range[0] and moved[value].range[1] <= whole[1]

    ranges = {x.buffer: (0, 0) for x in loads}
    if len(ranges) < 2 or not fits(ranges):
        return {}
    for buffer in sorted(ranges, key=lambda x: -x.nbytes.hi):
        top = min(whole[1] // 2, buffer.dtype.range[1])
        while top and not fits(ranges | {buffer: (0, top)}):
            top //= 2
        ranges[buffer] = 0, top
    return ranges


def _draw(
    buffer: Buffer,
    shape: tuple[int, ...],
    known: Range | None,
    extreme: bool,
    rng: np.random.Generator,
) -> Array:
    count, dtype = min(math.prod(shape), DISTINCT), buffer.dtype
    if dtype.is_float:
        values = rng.standard_normal(count)
        if extreme:
            values *= 2.0 ** rng.integers(-12, 12, count) * (rng.random(count) > 0.1)
    else:
        low, high = known or buffer.range or dtype.range
        wide = np.uint64 if dtype == dtypes.u64 else np.int64
        values = rng.integers(low, high, count, wide, endpoint=True)
        if extreme:  # long runs at either end, which is where narrow sums saturate
            bias = np.repeat(rng.choice([0, 0.5, 1], count // 128 + 1), 128)[:count]
            values = np.where(rng.random(count) < bias, wide(high), wide(low))
    stored = values.astype(dtypes.widened(dtype).numpy).astype(dtype.numpy)
    return np.resize(stored, shape)


def is_resident(buffer: Buffer) -> bool:
    """Whether a model reads this buffer once a call, after much else has gone through the cache."""
    return buffer.role in (Role.WEIGHT, Role.STATE)


def copies(resident_bytes: int) -> int:
    """How many copies of a kernel's weights and state must take turns for each to be met cold."""
    return min(math.ceil(COLD_BYTES / resident_bytes), MOST_COPIES) if resident_bytes else 1
