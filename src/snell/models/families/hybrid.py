"""What families share in which some layers have a recurrent state in place of attention."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from snell import Tensor
from snell.models.decoder import Cached
from snell.models.families.llama import Llama
from snell.models.step import Step
from snell.models.weights import Weights


class Hybrid(Llama):
    may_be_traced: ClassVar = True
    recurs: Sequence[bool]  # for each layer
    state_elements: int  # of one such layer
    recurrent_width: int  # its parameters, for each hidden feature

    @property
    def caches(self) -> Sequence[Cached]:
        return [x for x, recurs in zip(super().caches, self.recurs, strict=True) if not recurs]

    @property
    def state_bytes(self) -> int:
        return 4 * self.state_elements * sum(self.recurs)

    def mixer_width(self, layer: int) -> int:
        return self.recurrent_width if self.recurs[layer] else super().mixer_width(layer)

    def mixer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        if self.recurs[layer]:
            return self.recurrent(weights, x, step)
        return super().mixer(weights, x, step, layer)

    @abstractmethod
    def recurrent(self, weights: Weights, x: Tensor, step: Step) -> Tensor: ...


def convolved(weights: Weights, x: Tensor, step: Step, taps: int, bias: bool = False) -> Tensor:
    """Each channel's filter runs over its last few tokens."""
    channels = x.shape[-1]
    filters = weights.tensor("weight", channels, taps).float().T
    y = (step.recent(weights.graph, weights.name("inputs"), x, taps - 1) * filters).sum(1)
    return y + weights.tensor("bias", channels).float() if bias else y


def decay_rates(weights: Weights, heads: int) -> Tensor:
    """They are negative. A checkpoint holds their logarithms, and a GGUF file the rates."""
    stored = weights.tensor("A_log", heads).float()
    return stored if weights.stored.is_gguf else -stored.exp()
