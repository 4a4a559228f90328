"""Picks the next token: the one at which the running sum of the weights passes a random number.

The model's own graph does that, where it is fast and the logits needn't leave a GPU. They are read
only if some tokens are to be cut off or penalised.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import snell
from snell import ArgumentError, ModelError, Tensor
from snell.llm.decoding import cuts, processors
from snell.llm.decoding.settings import OFF, ORDER, Sampling

GREEDY = np.array([2e-38, 0], np.float32)  # a draw: its temperature, and its number from 0 to 1
ROW = 256  # tokens. A row is picked first, which keeps every running sum short


class Sampler:
    """Picks the tokens of one answer, which sets its `bounds`."""

    def __init__(self, settings: Sampling, seed: int | None) -> None:
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ArgumentError(f"the seed must be a whole number from zero, not {seed!r}")
        self.settings, self.random = settings, np.random.default_rng(seed)
        self.bounds = processors.Bounds()
        self.is_greedy = settings.temperature < 1e-30
        order = dict.fromkeys([*settings.order, *ORDER])
        self._steps = [x for x in order if getattr(settings, x) != getattr(OFF, x)]
        self._mirostat = None
        if settings.mirostat:
            pace = settings.mirostat_tau, settings.mirostat_eta
            self._mirostat = cuts.Mirostat(settings.mirostat, *pace)
        is_cut = not self.is_greedy and (self._steps != ["temperature"] or settings.mirostat)
        self._is_plain = not (is_cut or processors.active(settings))

    @property
    def needs_logits(self) -> bool:
        """Whether `pick` has to be called, and the graph's own token won't do."""
        return not self._is_plain

    def draw(self) -> NDArray[np.float32]:
        """What `in_graph` and `pick` take, for the next token."""
        if self.is_greedy:
            return GREEDY
        return np.array([min(self.settings.temperature, 1e30), self.random.random()], np.float32)

    def upcoming(self, count: int) -> list[NDArray[np.float32]]:
        """What the next calls of `draw` will give, unless `pick` takes numbers in between."""
        state = self.random.bit_generator.state
        draws = [self.draw() for _ in range(count)]
        self.random.bit_generator.state = state
        return draws

    def pick(
        self, logits: NDArray[np.float32], seen: Sequence[int], draw: NDArray[np.float32]
    ) -> int:
        scores = processors.processed(logits, seen, self.settings, self.bounds)
        if self.is_greedy:
            return int(scores.argmax())
        tokens, scores = self._candidates(scores, temperature=draw[0])
        weights = np.exp(scores - scores.max())
        possible = np.flatnonzero(weights)
        sums = weights[possible].cumsum(dtype=np.float64)
        place = possible[sums[:-1].searchsorted(draw[1] * sums[-1], side="right")]
        if self._mirostat:
            self._mirostat.learn(weights[place] / sums[-1])
        return int(tokens[place])

    def _candidates(
        self, scores: NDArray[np.float32], temperature: np.float32
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The tokens that make every cut, and their scores."""
        settings, vocabulary = self.settings, len(scores)
        tokens = np.arange(vocabulary)
        for name in self._steps:
            if name == "temperature":
                with np.errstate(over="ignore"):
                    scores = (scores - scores.max()) / temperature
                continue
            if name in cuts.CUTS:
                kept = cuts.CUTS[name](scores, getattr(settings, name))
            elif self.random.random() < settings.xtc_probability:
                kept = cuts.xtc(scores, settings.xtc_threshold)
            else:
                continue
            tokens, scores = tokens[kept], scores[kept]
        if self._mirostat:
            kept = self._mirostat.cut(scores, vocabulary)
            tokens, scores = tokens[kept], scores[kept]
        return tokens, scores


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
