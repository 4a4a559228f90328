"""Picks the next token from its logits."""

import math

import numpy as np
from numpy.typing import NDArray

from snell import ArgumentError, ModelError


class Sampler:
    def __init__(self, temperature: float, seed: int | None) -> None:
        if not isinstance(temperature, int | float | np.number) or not 0 <= temperature < math.inf:
            raise ArgumentError(f"the temperature must be zero or more, not {temperature!r}")
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise ArgumentError(f"the seed must be a whole number from zero, not {seed!r}")
        self.temperature, self.random = min(float(temperature), 1e30), np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ModelError(
                "the logits aren't finite: the weights are damaged, or the KV dtype overflows"
            )
        if self.temperature < 1e-30:
            return best
        with np.errstate(over="ignore"):
            totals = np.exp((logits - logits[best]) / self.temperature).cumsum(dtype=np.float64)
        return int(totals.searchsorted(self.random.random() * totals[-1], side="right"))
