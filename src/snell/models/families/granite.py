"""Granite 3 and 4: Llama with four multipliers. Some have experts, and some Mamba-2 layers."""

import math
from collections.abc import Sequence
from typing import ClassVar

from snell import ModelError, Tensor, nn
from snell.models.config import Config
from snell.models.families.experts import Experts
from snell.models.families.hybrid import Hybrid, convolved, decay_rates
from snell.models.families.llama import Llama
from snell.models.rope import Rope
from snell.models.step import Step
from snell.models.weights import Weights


class Granite(Llama):
    may_be_traced = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.score_scale = config.number("attention_multiplier", 1)
        self.into = config.number("embedding_multiplier", 1)
        self.residual = config.number("residual_multiplier", 1)
        self.out_of = config.number("logits_scaling", 1)

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        return table(tokens) * self.into

    def layer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        y = self.mixer(weights, self.norm(weights, "input_layernorm", x), step, layer)
        x = x + y * self.residual
        normed = self.norm(weights, "post_attention_layernorm", x)
        return x + self.feed_forward(weights / "mlp", normed, layer) * self.residual

    def head(self, weights: Weights, x: Tensor) -> Tensor:
        return super().head(weights, x) / self.out_of


class GraniteMoeHybrid(Granite, Hybrid):
    """Every token takes the shared network, and its experts if there are any."""

    usual: ClassVar = {"max_position_embeddings": 2048, "num_local_experts": 8}
    usual |= {"num_experts_per_tok": 2}
    may_have_biases = ("attention",)
    spellings: ClassVar = {
        "mlp.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
        "mlp.experts.down_proj": "block_sparse_moe.output_linear.weight",
        "mlp.gate": "block_sparse_moe.router.layer",
        "mlp.shared_experts": "mlp",
        "mlp.gate_up_proj": "shared_mlp.input_linear",
        "mlp.down_proj": "shared_mlp.output_linear",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        count = config.count("num_local_experts", 0, zero=True)
        self.experts = Experts.read(config, count, inner="intermediate_size") if count else None
        self.shared = config.count("shared_intermediate_size", 1024, zero=True)
        names = ["full_attention", "attention"], ["linear_attention", "mamba"]
        self.recurs = self.layers_of_type(*names, lambda _: True)
        self.channels = round(config.number("mamba_expand", 2) * self.hidden)
        self.scan_heads = config.count("mamba_n_heads", 128)
        self.groups, self.rank = (
            config.count("mamba_n_groups", 1),
            config.count("mamba_d_state", 256),
        )
        if any(self.recurs) and (self.channels % self.scan_heads or self.scan_heads % self.groups):
            raise ModelError(
                f"{config.where} can't part {self.channels} channels into {self.scan_heads} heads, "
                f"and those into {self.groups} groups"
            )
        self.taps = config.count("mamba_d_conv", 4)
        self.conv_bias = config.flag("mamba_conv_bias", True)
        self.scan_bias = config.flag("mamba_proj_bias")
        unlimited = [0, math.inf], [0, {"__float__": "Infinity"}]
        if config.get("time_step_limit", unlimited[0]) not in unlimited:
            config.refuse("time_step_limit")
        self.convolved = self.channels + 2 * self.groups * self.rank
        self.state_elements = self.channels * self.rank + (self.taps - 1) * self.convolved
        self.recurrent_width = 2 * self.channels + self.convolved + self.scan_heads

    def read_ropes(self, config: Config) -> list[Rope]:
        ropes = super().read_ropes(config)
        is_on = config.get("position_embedding_type") == "rope"
        return ropes if is_on else [ropes[0].switched_off()] * self.layers

    def width(self, layer: int) -> int:
        return self.shared + (self.experts.width if self.experts else 0)

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        if self.experts is None:
            return self.gated(weights, x, self.shared)
        y = self.experts(weights, x, self.activation)
        return y + self.gated(weights / "shared_experts", x, self.shared) if self.shared else y

    def recurrent(self, weights: Weights, x: Tensor, step: Step) -> Tensor:
        own, heads, groups = weights / "mamba", self.scan_heads, self.groups
        sizes = [self.channels, self.convolved, heads]
        gate, x, times = own.linear("in_proj", sum(sizes), self.hidden, self.scan_bias)(x).split(
            sizes, -1
        )
        x = self.activation(convolved(own / "conv1d", x, step, self.taps, self.conv_bias))
        x, keys, queries = x.split([self.channels, *[groups * self.rank] * 2], -1)
        x = x.unflatten(-1, (groups, heads // groups, -1))
        keys, queries = (y.unflatten(-1, (groups, 1, 1, -1)) for y in (keys, queries))
        times = (times + own.tensor("dt_bias", heads).float()).softplus()
        decays = (times * decay_rates(own, heads)).exp().unflatten(-1, (groups, -1, 1, 1))
        values = x * times.unflatten(-1, (groups, -1, 1))

        def advance(state: Tensor, token: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            query, key, value, decay = token
            state = state * decay + value[..., None] * key
            return state, [(state * query).sum(-1)]

        shape, tokens = (*x.shape[1:], self.rank), [queries, keys, values, decays]
        (y,) = step.scan(own.graph, own.name("state"), shape, advance, tokens)
        y = y + x * own.tensor("D", heads).float().reshape(groups, -1, 1)
        y = (y.flatten(1) * gate.silu()).unflatten(-1, (groups, -1))
        stored = y.shape[1:] if own.stored.is_gguf else (self.channels,)
        y = nn.RMSNorm(own.tensor("norm.weight", *stored).reshape(groups, -1), self.eps)(y)
        return own.linear("out_proj", self.hidden, self.channels, self.scan_bias)(y.flatten(1))
