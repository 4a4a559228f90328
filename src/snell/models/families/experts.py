"""A mixture of experts: how its router chooses, and what the chosen experts compute."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import snell
from snell import ModelError, Tensor, nn
from snell.models.config import Config
from snell.models.weights import Weights

Choice = tuple[Tensor, Tensor]  # each token's shares, and the experts that get them


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    inner: int
    renormalises: bool = True
    is_sigmoid: bool = False  # and else its scores are a softmax
    scale: float = 1
    groups: int = 1  # A token keeps to the `best_groups` of so many
    best_groups: int = 1

    @classmethod
    def read(
        cls,
        config: Config,
        count: int,
        active: str = "num_experts_per_tok",
        inner: str = "moe_intermediate_size",
        **others: Any,
    ) -> Self:
        """`active` and `inner` are keys."""
        found = cls(count, config.count(active), config.count(inner), **others)
        each, rest = divmod(count, found.groups)
        if rest or found.best_groups > found.groups or (found.groups > 1 and each < 2):
            raise ModelError(
                f"{config.where} picks {found.best_groups} of {found.groups} groups of experts, "
                f"and has {count} experts"
            )
        if found.active > count:
            raise ModelError(f"{config.where} has {active} {found.active}, of {count} experts")
        return found

    @property
    def width(self) -> int:
        return self.count * self.inner

    def __call__(
        self,
        weights: Weights,
        x: Tensor,
        activation: Callable[[Tensor], Tensor],
        bias: Tensor | None = None,
    ) -> Tensor:
        choice = self.choose(self.route(weights, x), bias)
        return self.mix(weights, x, choice, lambda gate, up: activation(gate) * up)

    def route(self, weights: Weights, x: Tensor) -> Tensor:
        matrix = weights.take(weights.name("gate.weight"), self.count, x.shape[-1])
        return weights.product(matrix, is_exact=True)(x)

    def choose(self, logits: Tensor, bias: Tensor | None = None) -> Choice:
        """A bias sways which are chosen, and not their shares."""
        scores = logits.sigmoid() if self.is_sigmoid else logits.softmax(-1)
        ranked = scores if bias is None else scores + bias.float()
        if self.best_groups < self.groups:
            grouped = ranked.unflatten(-1, (self.groups, -1))
            _, best = grouped.topk(2)[0].sum(-1).topk(self.best_groups)
            is_kept = (best[..., None] == snell.arange(self.groups)).any(-2)
            ranked = snell.where(is_kept[..., None], grouped, -math.inf).flatten(-2)
        shares, chosen = ranked.topk(self.active)
        if ranked is not scores:
            shares = scores.gather(-1, chosen)
        if self.renormalises:
            shares = shares / shares.sum(-1, keepdim=True)
        return shares if self.scale == 1 else shares * self.scale, chosen

    def mix(
        self,
        weights: Weights,
        x: Tensor,
        choice: Choice,
        gated: Callable[[Tensor, Tensor], Tensor],
        has_biases: bool = False,
    ) -> Tensor:
        shares, chosen = choice
        routing = nn.Routing(chosen, self.count)

        def expert(name: str, outputs: int, tiles: Tensor) -> Tensor:
            y = routing.linear(weights.experts(name, self.count, outputs, tiles.shape[-1]))(tiles)
            if not has_biases:
                return y
            biases = weights.tensor(f"experts.{name}_bias", self.count, outputs)
            return y + biases.index_select(0, routing.experts)[:, None].float()

        tiles = routing.spread(x)
        mixed = gated(expert("gate_proj", self.inner, tiles), expert("up_proj", self.inner, tiles))
        answers = routing.collect(expert("down_proj", x.shape[-1], mixed))
        return answers.mul(shares[..., None]).sum(1)
