"""What this machine has measured on other kernels, for a search to start from.

The trials and the winners are in the tuning records. This keeps an index of those: which were timed
last, and each kernel's family and sizes. Kernels of one family differ only in their sizes.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from snell.compiler.decisions import Choices
from snell.compiler.estimates import typical_size
from snell.compiler.kernel.kernel import Kernel
from snell.compiler.kernel.terms import Load, Reduce, Store
from snell.compiler.search.cost_model import History, Prior, fit_prior
from snell.compiler.search.records import Record
from snell.ir.digest import digest
from snell.tuning import heuristics
from snell.tuning.records import Records

FOLDER = "shapes"  # in the cache


def family(kernel: Kernel) -> str:
    """The same for kernels that have the same sums of the same operands, whatever their sizes are,
    and whatever they do with the results."""

    def axes(term: Load | Store | Reduce) -> list[str]:
        return sorted(axis.name for axis in term.free)

    sums = [(str(x.combiner), str(x.dtype), axes(x), len(x.axes)) for x in kernel.reductions]
    accesses = (x for x in kernel.terms if isinstance(x, Load | Store))
    operands = (x for x in accesses if not sums or not x.free <= set(kernel.axes))
    described = {str((x.dtype, axes(x), x.buffer.layout.is_split)) for x in operands}
    return digest(str([len(kernel.all_axes), sums, sorted(described)]))[:16]


def _sizes(kernel: Kernel) -> list[int]:
    return [typical_size(axis.extent) for axis in kernel.all_axes]


def _distance(a: Sequence[int], b: Sequence[int]) -> float:
    return sum(abs(math.log(x / y)) for x, y in zip(a, b, strict=True))


class Experience:
    def __init__(self, records: Records) -> None:
        self.records, self.cache = records, records.database.cache
        self.name = f"{FOLDER}/{digest(str(records.machine))}"
        self.histories: dict[str, History] = {}  # by the keys of their records
        self._noted: dict[str, Any] = {}
        self._winners: dict[str, Choices] = {}
        self._prior: Prior | None = None
        self._fitted = self._trials = 0

    @cached_property
    def _index(self) -> dict[str, Any]:
        """Each kernel's family and sizes, by the key of its record. The latest is last."""
        return dict(self.cache.get(self.name) or {})

    def seeds(self, kernel: Kernel) -> list[Choices]:
        """The winners of the kernels that are nearest to it in shape."""
        own, sizes = family(kernel), _sizes(kernel)
        known = (self._index | self._noted).items()
        kin = {key: x["sizes"] for key, x in known if x["family"] == own and key != kernel.record}
        nearest = sorted(kin, key=lambda key: _distance(kin[key], sizes))
        return list(filter(None, map(self._winner, nearest[: heuristics.NEIGHBOURS])))

    def _winner(self, key: str) -> Choices:
        if key not in self._winners:
            self._winners[key] = (self.records.own(key) or Record()).choices
        return self._winners[key]

    def note(self, kernel: Kernel, winner: Choices, history: History, trials: int) -> None:
        """A kernel has had so many more trials."""
        self._winners[kernel.record] = winner
        self._noted[kernel.record] = {"family": family(kernel), "sizes": _sizes(kernel)}
        self.histories[kernel.record] = history
        self._trials += trials

    def prior(self, kinds: int) -> Prior:
        """For a scheduler that counts so many kinds of work."""
        if self._prior is None:
            self._recall(list(self._index)[-heuristics.TEACHERS :], kinds)
        if self._prior is None or self._trials > self._fitted * heuristics.REFIT:
            latest = list(self.histories.values())[-2 * heuristics.TEACHERS :]
            self._prior, self._fitted = fit_prior(latest, kinds), self._trials
        return self._prior

    def _recall(self, keys: Iterable[str], kinds: int) -> None:
        for key in keys:
            if record := self.records.own(key):
                self.histories[key] = History.of(record.trials.values(), kinds)
                self._trials += len(self.histories[key].seconds)

    def save(self) -> None:
        if self._noted:
            stored = self.cache.get(self.name) or {}  # another process may have added to it
            older = [(key, x) for key, x in stored.items() if key not in self._noted]
            entries = [*older, *self._noted.items()][-heuristics.KNOWN_SHAPES :]
            self.cache.put(self.name, dict(entries))
