"""The dims of one attempt at a translation, and what it assumes about them.

A file gives a dim no range, and doesn't say which dims are equal. So a question about them is
settled by their examples, and the answer becomes a guard. Where it can, it also becomes a revision:
a narrower range, or a dim that is put in terms of others. The next attempt starts from those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from snell.errors import ShapeError
from snell.ir import symbolic
from snell.ir.graph import Guard
from snell.ir.symbolic import Expr, Size, Var, as_expr
from snell.tensor.base import origin

SHORTEST_LEADING = 16  # to which a default maximum of a batch shrinks before any other does


@dataclass
class Revisions:
    """By the names of dims."""

    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    equals: dict[str, Expr] = field(default_factory=dict)
    count: int = 0  # of changes so far


class Dims:
    """`are_examples_real` if they are the sizes of a call, and not just any large ones."""

    def __init__(
        self, revisions: Revisions, are_examples_real: bool, earlier: Mapping[Var, int] = {}
    ) -> None:
        self.revisions, self.are_examples_real = revisions, are_examples_real
        self.examples = dict(earlier)
        self.own: dict[str, Var] = {}  # that can be revised, oldest first
        self.floors: dict[Var, int] = {}  # below which `limit` may not take a maximum
        self.leading: set[Var] = set()
        self.guards: list[Guard] = []
        self._values: dict[str, Expr] = {x.name: x.expr for x in earlier}

    def new(self, name: str, low: int, high: int, example: int, floor: int | None = None) -> Expr:
        """The dim of that name, or what it has been found to equal."""
        if name in self._values:
            return self._values[name]
        if (equal := self.revisions.equals.get(name)) is not None:
            value = equal.substitute({x: self._values[x.name] for x in equal.leaves})
        else:
            dim = Var(name, *self.revisions.ranges.get(name, (low, high)))
            if (value := dim.expr).leaves:
                self.own[name], self.examples[dim] = dim, min(max(example, dim.lo), dim.hi)
                self.floors[dim] = dim.hi if floor is None else floor
        return self._values.setdefault(name, value)

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that goes back to what is assumed now."""
        guards, examples, revisions = len(self.guards), dict(self.examples), self.revisions
        before = dict(revisions.ranges), dict(revisions.equals), revisions.count

        def restore() -> None:
            del self.guards[guards:]
            self.examples |= examples
            revisions.ranges, revisions.equals, revisions.count = before

        return restore

    def example(self, size: Size) -> int:
        return as_expr(size).evaluate(self.examples)

    def at_most(self, a: Size, b: Size, usually: bool | None = None) -> bool:
        """`usually` is the answer to take where there are no real examples."""
        gap = as_expr(b) - a
        if symbolic.at_most(a, b) or symbolic.at_most(b, as_expr(a) - 1):
            return symbolic.at_most(a, b)
        is_open = usually is not None and not self.are_examples_real
        holds = bool(usually) if is_open else self.example(gap) >= 0
        self._require(gap if holds else -gap - 1, f"{a} {'<=' if holds else '>'} {b}")
        return holds

    def same(self, a: Size, b: Size) -> bool:
        """Of two sizes that have to be equal: whether they can be."""
        gap = as_expr(a) - b
        if gap == 0 or not gap.lo <= 0 <= gap.hi:
            return gap == 0
        if self.are_examples_real and self.example(gap):
            return False
        self.guards += [self._guard(x, f"{a} = {b}") for x in (gap, -gap)]
        unsettled = [x for x in self.own.values() if x.name not in self.revisions.equals]
        # Only the newest dim can be put in terms of the others, which are made before it.
        own = [x for x in self.own.values() if x in gap.leaves]
        if own and own[-1] in unsettled and (stride := gap.stride(dim := own[-1])):
            rest = gap.substitute({dim: 0}) * -1
            if rest % stride == 0:
                self.revisions.equals[dim.name] = value = rest // stride
                self.revisions.count += 1
                self.examples[dim] = self.example(value)
        return True

    def fixed(self, size: Size) -> int:
        """For what no dim can stand for, such as an axis."""
        value = as_expr(size)
        if value.leaves and not self.are_examples_real:
            dims = ", ".join(sorted(x.name for x in value.leaves))
            raise ShapeError(f"this needs a fixed number where it has {value}: fix {dims}")
        for dim in sorted(value.leaves):
            self.same(dim.expr, self.examples[dim])
        return self.example(value)

    def limit(self, nbytes: Expr, most: int) -> None:
        """Lowers the maxima that are only defaults, as far as it takes for a value to fit."""
        highs = {x: self._range(x)[1] for x in self.own.values() if x in nbytes.leaves}
        before = dict(highs)
        while nbytes.substitute({x: Var("", x.lo, n).expr for x, n in highs.items()}).hi > most:
            movable = [x for x, n in highs.items() if n // 2 >= max(self.floors[x], x.lo, 2)]
            batches = [x for x in movable if x in self.leading and highs[x] > SHORTEST_LEADING]
            if not movable:
                break
            highs[max(batches or movable, key=highs.__getitem__)] //= 2
        for dim in (x for x in highs if highs[x] != before[x]):
            self._narrow(dim, dim.lo, highs[dim])

    def adopt(self, guards: Iterable[Guard]) -> None:
        """Those that operations have added, which may narrow a range too."""
        for guard in guards:
            if not self.are_examples_real or self.example(guard.slack) >= 0:
                self._narrow_to(guard.slack)

    def _guard(self, slack: Expr, claim: str) -> Guard:
        return Guard(slack, f"the model was translated for {claim}\n  {origin()}")

    def _require(self, slack: Expr, claim: str) -> None:
        self.guards.append(self._guard(slack, claim))
        self._narrow_to(slack)

    def _narrow_to(self, slack: Expr) -> None:
        if len(slack.leaves) != 1 or (dim := min(slack.leaves)) != self.own.get(dim.name):
            return
        if stride := slack.stride(dim):
            at_zero = slack.evaluate({dim: 0})
            bounds = (-(at_zero // stride), dim.hi) if stride > 0 else (dim.lo, at_zero // -stride)
            self._narrow(dim, *bounds)

    def _range(self, dim: Var) -> tuple[int, int]:
        return self.revisions.ranges.get(dim.name, (dim.lo, dim.hi))

    def _narrow(self, dim: Var, low: int, high: int) -> None:
        old = self._range(dim)
        new = max(low, old[0]), min(high, old[1])
        if new != old and new[0] <= new[1]:
            self.revisions.ranges[dim.name] = new
            self.revisions.count += 1
            self.examples[dim] = min(max(self.examples[dim], new[0]), new[1])
