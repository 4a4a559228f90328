"""Picks the next token from its logits."""

import math

import numpy as np
from numpy.typing import NDArray

from snell import ArgumentError, ModelError


class Sampler:
    def __init__(self, temperature: float, seed: int | None) -> None:
        if not 0 <= temperature < math.inf:
            raise ArgumentError(f"the temperature must be zero or more, not {temperature}")
        if seed is not None and seed < 0:
            raise ArgumentError(f"the seed must be zero or more, not {seed}")
        self.temperature, self.random = temperature, np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ModelError(
                "the logits aren't finite: the weights are damaged, or the KV dtype overflows"
            )
        if self.temperature < np.finfo(np.float32).tiny:
            return best
        with np.errstate(over="ignore"):
            totals = np.exp((logits - logits[best]) / self.temperature).cumsum(dtype=np.float64)
        return int(totals.searchsorted(self.random.random() * totals[-1], side="right"))
