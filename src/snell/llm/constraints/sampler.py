"""Picks only tokens that a grammar allows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from snell import ArgumentError
from snell.llm.sampling import Sampler

if TYPE_CHECKING:
    from snell.llm.constraints.grammars import Grammar


class ConstrainedSampler(Sampler):
    grammar: "Grammar | None" = None  # it may change from token to token

    @property
    def needs_logits(self) -> bool:
        return super().needs_logits or self.grammar is not None

    def pick(
        self, logits: NDArray[np.float32], seen: Sequence[int], draw: NDArray[np.float32]
    ) -> int:
        if self.grammar is None:
            return super().pick(logits, seen, draw)
        allowed = self.grammar.allowed(len(logits))
        masked = np.where(allowed, logits, np.float32(-np.inf))
        token = super().pick(masked, seen, draw) if masked.max() > -np.inf else None
        if token is None or not allowed[token]:
            raise ArgumentError("every token that the grammar allows is banned by another setting")
        self.grammar.take(token)
        return token
