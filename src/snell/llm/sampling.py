"""Picks the next token: the one at which the running sum of the weights passes a random number.

The model's own graph does that, where it is fast and the logits needn't leave a GPU. They are read
only if some tokens are to be cut off or penalised.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import snell
from snell import ArgumentError, ModelError, Tensor

GREEDY = np.array([2e-38, 0], np.float32)  # a draw: its temperature, and its number from 0 to 1
ROW = 256  # tokens. A row is picked first, which keeps every running sum short


@dataclass(frozen=True)
class Sampling:
    """The settings, which apply in this order and mean what they do in transformers."""

    repetition_penalty: float = 1
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    stop: Sequence[str] = ()

    def __post_init__(self) -> None:
        def require(name: str, what: str, low: float, high: float = 1e300) -> None:
            value = getattr(self, name)
            kinds = (int, np.integer) if name == "top_k" else (int, float, np.number)
            if not isinstance(value, kinds) or not low <= value <= high:
                raise ArgumentError(f"{name} must be {what}, not {value!r:.80}")

        require("repetition_penalty", "above zero", 1e-6, 1e6)
        require("temperature", "zero or more", 0)
        require("top_k", "a whole number from zero", 0)
        require("top_p", "from 0 to 1", 0, 1)
        require("min_p", "from 0 to 1", 0, 1)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, list | tuple) or not all(x and isinstance(x, str) for x in stop):
            raise ArgumentError(f"stop must be strings that aren't empty, not {self.stop!r:.80}")
        object.__setattr__(self, "stop", tuple(stop))


class Sampler:
    def __init__(self, settings: Sampling, seed: int | None) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ArgumentError(f"the seed must be a whole number from zero, not {seed!r}")
        self.settings, self.random = settings, np.random.default_rng(seed)
        self.is_greedy = settings.temperature < 1e-30
        cuts = (settings.top_k, settings.top_p, settings.min_p) != (0, 1, 0)
        self._is_plain = settings.repetition_penalty == 1 and (self.is_greedy or not cuts)

    @property
    def needs_logits(self) -> bool:
        """Whether `pick` has to be called, and the graph's own token won't do."""
        return not self._is_plain

    def draw(self) -> NDArray[np.float32]:
        """What `in_graph` and `pick` take, for the next token."""
        if self.is_greedy:
            return GREEDY
        return np.array([min(self.settings.temperature, 1e30), self.random.random()], np.float32)

    def pick(
        self, logits: NDArray[np.float32], seen: Sequence[int], draw: NDArray[np.float32]
    ) -> int:
        """Tokens that tie with the last to make a cut make it too."""
        settings, places = self.settings, np.arange(len(logits))
        if (penalty := settings.repetition_penalty) != 1:
            again = logits[repeats := np.asarray(seen)]
            logits = logits.copy()
            logits[repeats] = np.where(again < 0, again * penalty, again / penalty)
        if self.is_greedy:
            return int(logits.argmax())
        if 0 < settings.top_k < len(logits):
            places = np.flatnonzero(
                logits >= np.partition(logits, -settings.top_k)[-settings.top_k]
            )
            logits = logits[places]
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) / draw[0])
        least = settings.min_p
        if settings.top_p < 1:
            sums = (rising := np.sort(weights)).cumsum(dtype=np.float64)
            dropped = sums[:-1].searchsorted((1 - settings.top_p) * sums[-1], side="right")
            least = max(least, rising[dropped])
        kept = np.flatnonzero((weights >= least) & (weights > 0))
        sums = weights[kept].cumsum(dtype=np.float64)
        return int(places[kept[sums[:-1].searchsorted(draw[1] * sums[-1], side="right")]])


def in_graph(logits: Tensor, draw: Tensor) -> Tensor:
    """The token, or that of each row. It is negative if the logits aren't finite: see `drawn`."""
    top, padded = logits.amax(-1), logits.pad((0, -logits.shape[-1] % ROW), value=-math.inf)
    weights = ((padded - top[..., None]) / draw[..., :1]).exp().unflatten(-1, (-1, ROW))
    totals = weights.sum(-1)
    row, rest = _passing(totals, totals.sum(-1) * draw[..., 1])
    chosen = row[..., None, None].expand(*row.shape, 1, ROW)
    column, _ = _passing(weights.gather(-2, chosen)[..., 0, :], rest)
    return snell.where(top.isfinite(), row * ROW + column, -1)


def _passing(weights: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The first place at which the running sum passes a target, and what is left of that before
    it. However the sums round, the place has some weight."""
    places = snell.arange(weights.shape[-1], dtype=snell.i32)
    sums = snell.where(places <= places[:, None], weights[..., None, :], 0.0).sum(-1)
    last = snell.where(weights > 0, places, 0).amax(-1, keepdim=True)
    place = snell.where((sums > target[..., None]) & (weights > 0), places, last).amin(-1)
    return place, target - snell.where(places < place[..., None], weights, 0.0).sum(-1)


def drawn(token: NDArray[np.int32]) -> int:
    if token < 0:
        raise ModelError(
            "the logits aren't finite: the weights are damaged, or the KV dtype overflows"
        )
    return int(token)
