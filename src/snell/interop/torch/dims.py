"""Chooses the dims of a program: which of a trace's symbols each stands for, and how far it goes.

PyTorch gives each size of each argument its own symbol, so a KV cache has dozens for one length.
As so many dims, they would make equal layers differ, and leave no room for buckets.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import torch
from torch import fx

from snell.backends.registry import REFERENCE
from snell.interop.torch import symbols
from snell.interop.torch.kinds import blank
from snell.interop.torch.symbols import Symbol
from snell.interop.torch.translate import RefusalError, Translator, traced
from snell.ir import dtypes
from snell.tensor.graph import Graph
from snell.tensor.tensor import zeros

# A dim reaches at least so far. The shorter are for shapes whose elements 64 bits couldn't count.
REACHES = 1 << 20, 1 << 16, 1 << 10
HEADROOM = 8  # and to so many times its first size
LARGEST_SIZE = 1 << 36  # a larger number is a constant of the program
MOST_UNTIED = 3  # symbols. So few have buckets as they are, and may well be equal by chance

Values = Mapping[Symbol, Any]
Tie = tuple[Symbol, ...]


def symbols_of(nodes: Sequence[fx.Node]) -> dict[Symbol, Any]:
    near = dict.fromkeys(x for node in nodes for x in (*node.all_input_nodes, node))
    return symbols.free([traced(node) for node in near])


@dataclass(frozen=True)
class Dims:
    """Each dim is a *tie*: symbols that a call must give the same value."""

    values: Values  # in the call that the program is compiled for
    bounds: Mapping[Symbol, tuple[float, float]]  # that the trace holds for
    ties: tuple[Tie, ...]
    reach: int
    fixed: frozenset[Symbol] = frozenset()  # constants of the program

    @classmethod
    def of(
        cls,
        known: Mapping[Symbol, Any],
        inputs: Sequence[fx.Node],
        calls: Sequence[Values],
        reach: int,
    ) -> Self:
        """For the last of these `calls`. Where there are many symbols, those are tied that have
        been equal in all the calls, and have the same place in their tensors' shapes."""
        places = _places(inputs)
        ties = defaultdict[Hashable, list[Symbol]](list)
        for symbol in known:
            history = tuple(call[symbol] for call in calls)
            may_tie = symbol.is_integer and len(known) > MOST_UNTIED
            ties[(places.get(symbol), history) if may_tie else symbol].append(symbol)
        bounds = {x: symbols.bounds(x, environment) for x, environment in known.items()}
        return cls(calls[-1], bounds, tuple(map(tuple, ties.values())), reach)

    @property
    def leaders(self) -> dict[Symbol, Symbol]:
        """For each symbol, the first of its tie."""
        return {symbol: tie[0] for tie in self.ties for symbol in tie}

    def range(self, tie: Tie) -> tuple[Any, Any]:
        value = self.values[tie[0]]
        is_size = isinstance(value, int) and 0 <= value <= LARGEST_SIZE
        if not is_size or not self.fixed.isdisjoint(tie):
            return value, value
        lows, highs = zip(*(self.bounds[x] for x in tie), strict=True)
        limit = max(HEADROOM << (value - 1).bit_length(), self.reach)
        return int(min(max(*lows, 0), value)), int(min(*highs, limit))

    def declare(self, graph: Graph) -> dict[Symbol, Any]:
        """Each symbol as a number, or as a dim of the graph that is named for its tie's place."""
        sizes: dict[Symbol, Any] = {}
        for number, tie in enumerate(self.ties):
            low, high = self.range(tie)
            size = graph.dim(_name(number), min=low, max=high) if low < high else low
            sizes |= dict.fromkeys(tie, size)
        return sizes

    def narrowed_for(self, node: fx.Node) -> "Dims | None":
        """Dims that cover fewer calls, for a node that was refused with these, or None if it has
        no dim to give up. All is conceded, and then what the node doesn't need is taken back."""
        own = symbols_of([node]).keys()
        loose = [x for x in self.ties if not own.isdisjoint(x) and self._is_loose(x)]
        if not loose:
            return None
        equal = [
            (a, b)
            for a, b in itertools.combinations(loose, 2)
            if self.values[a[0]] == self.values[b[0]]
        ]
        # From the dearest. An operator may need sizes to be equal although the trace doesn't say
        # so, as attention does those of its keys and its values.
        concessions = [
            *(partial(Dims._fixing, tie=tie) for tie in loose),
            *(partial(Dims._joining, pair=pair) for pair in equal),
            *(partial(Dims._shortening, reach=x) for x in REACHES[::-1] if x < self.reach),
        ]
        for concession in list(concessions):
            others = [x for x in concessions if x is not concession]
            if others and self._conceding(others)._can_translate(node):
                concessions = others
        return self._conceding(concessions)

    def shortened(self) -> Self | None:
        """With the next reach, if there is one."""
        return next((self._shortening(x) for x in REACHES if x < self.reach), None)

    def _is_loose(self, tie: Tie) -> bool:
        low, high = self.range(tie)
        return bool(low < high)

    def _conceding(self, concessions: Sequence[Callable[["Dims"], "Dims"]]) -> "Dims":
        return reduce(lambda dims, concede: concede(dims), concessions, self)

    def _fixing(self, tie: Tie) -> Self:
        return replace(self, fixed=self.fixed.union(tie))

    def _joining(self, pair: tuple[Tie, Tie]) -> Self:
        joined = [x for x in self.ties if pair[0][0] in x or pair[1][0] in x]
        others = [x for x in self.ties if x not in joined]
        return replace(self, ties=(*others, tuple(itertools.chain(*joined))))

    def _shortening(self, reach: int) -> Self:
        return replace(self, reach=min(reach, self.reach))

    def _can_translate(self, node: fx.Node) -> bool:
        def argument(x: fx.Node) -> Any:
            return blank(trial.shape(traced(x)), traced(x))

        trial = Translator(self.declare(Graph()), argument, lambda: zeros((), dtype=dtypes.i64))
        try:
            trial.add(node)
        except RefusalError:
            return False
        return True


class Cover:
    """Tells the calls that some dims cover. A call has its values in the order of theirs."""

    def __init__(self, dims: Dims) -> None:
        order = list(dims.values)
        place, leaders = {symbol: n for n, symbol in enumerate(order)}, dims.leaders
        self.places = {_name(n): place[tie[0]] for n, tie in enumerate(dims.ties)}  # of each dim
        self._ranges = [(place[tie[0]], *dims.range(tie)) for tie in dims.ties]
        self._leaders = [place[leaders[symbol]] for symbol in order]

    def holds(self, values: Sequence[Any]) -> bool:
        are_tied = list(map(values.__getitem__, self._leaders)) == list(values)
        return are_tied and all(_within(values[n], low, high) for n, low, high in self._ranges)


def _within(value: Any, low: Any, high: Any) -> bool:
    return repr(value) == repr(low) if isinstance(value, float) else bool(low <= value <= high)


def reach(device: str, is_inference: bool) -> int:
    """How far dims go at first. A GPU would count in 64 bits for the longest reach, and a backward
    pass would recompute what it needn't."""
    return REACHES[0] if is_inference and device in ("cpu", REFERENCE) else REACHES[-1]


def _name(number: int) -> str:
    return f"size{number}"


def _places(inputs: Sequence[fx.Node]) -> dict[Symbol, int]:
    """Which size each symbol is, of the first tensor that has it."""
    places: dict[Symbol, int] = {}
    for x in map(traced, inputs):
        for dim, size in enumerate(x.shape if isinstance(x, torch.Tensor) else ()):
            for symbol in symbols.free(size):
                places.setdefault(symbol, dim)
    return places
