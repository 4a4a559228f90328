"""Qwen3-Next and Qwen3.5: the gated delta rule in three layers of four, and gated attention."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import snell
from snell import ModelError, Tensor, nn
from snell.models import rope
from snell.models.config import Config
from snell.models.families.experts import Experts
from snell.models.families.further import WithFurtherHead
from snell.models.families.hybrid import Hybrid, convolved, decay_rates
from snell.models.families.llama import KEYS_AND_VALUES, in_heads
from snell.models.families.qwen import sparse_layers
from snell.models.step import Step
from snell.models.stored import Checkpoint
from snell.models.weights import Weights

_USUAL = {"max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25}
_EXPERTS = {"moe_intermediate_size": 512, "num_key_value_heads": 2, "intermediate_size": 1}
_FURTHER = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
_FURTHER |= {"shared_head.norm": "norm"}


class Qwen35(Hybrid, WithFurtherHead):
    usual: ClassVar = _USUAL | {"num_key_value_heads": 4}
    may_have_biases = ("attention",)
    turns_part = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        period = config.count("full_attention_interval", 4)
        names = ["full_attention"], ["linear_attention"]
        self.recurs = self.layers_of_type(*names, lambda n: (n + 1) % period != 0)
        self.key_heads = config.count("linear_num_key_heads", 16)
        self.value_heads = config.count("linear_num_value_heads", 32)
        if self.value_heads % self.key_heads:
            raise ModelError(
                f"{config.where} needs linear_num_value_heads ({self.value_heads}) to be a "
                f"multiple of linear_num_key_heads ({self.key_heads})"
            )
        self.key_dim = config.count("linear_key_head_dim", 128)
        self.value_dim = config.count("linear_value_head_dim", 128)
        self.taps = config.count("linear_conv_kernel_dim", 4)
        self.keys, self.values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        self.convolved = 2 * self.keys + self.values
        self.state_elements = self.values * self.key_dim + (self.taps - 1) * self.convolved
        self.recurrent_width = self.convolved + 2 * self.values + 2 * self.value_heads

    def read_rope(self, given: Config, theta: float, width: int | None = None) -> rope.Rope:
        return rope.with_axes(super().read_rope(given, theta), given, [11, 11, 10])

    def respelled(self, stored: Checkpoint) -> Checkpoint:
        """A checkpoint has its head for further tokens apart from the layers."""

        def rename(name: str) -> str:
            found = re.fullmatch(rf"model\.layers\.{self.layers}\.(.*)\.weight", name)
            if found and found[1] in _FURTHER:
                return f"mtp.{_FURTHER[found[1]]}.weight"
            return stored.rename(name.replace(f"model.layers.{self.layers}.", "mtp.layers.0."))

        return stored if stored.is_gguf else replace(stored, rename=rename)

    def norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        """A checkpoint holds each weight less one, and a GGUF file holds the weight itself."""
        weight = weights.tensor(f"{name}.weight", x.shape[-1])
        return nn.RMSNorm(weight if weights.stored.is_gguf else weight.float() + 1, self.eps)(x)

    def attention(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        size, shared = self.head_dim, self.kv_heads * self.head_dim
        rows = {"q_proj": 2 * self.heads * size} | dict.fromkeys(KEYS_AND_VALUES, shared)
        project = weights.linears("qkv_proj", rows, self.hidden, self.qkv_bias)
        q, gate = in_heads(project("q_proj")(x), 2 * size).chunk(2, -1)
        k, v = (in_heads(project(name)(x), size) for name in KEYS_AND_VALUES)
        q, k = self.norm(weights, "q_norm", q), self.norm(weights, "k_norm", k)
        mixed = (
            self.attend(weights, step, layer, q, k, v) * gate.transpose(0, 1).flatten(1).sigmoid()
        )
        return weights.linear("o_proj", self.hidden, self.heads * size, self.out_bias)(mixed)

    def projected(self, weights: Weights, x: Tensor) -> list[Tensor]:
        """What is convolved, the output's gate, and each head's rate of writing and of decay."""
        rows = {"in_proj_qkv": self.convolved, "in_proj_z": self.values}
        rates = dict.fromkeys(("in_proj_b", "in_proj_a"), self.value_heads)
        wide = weights.linears("in_proj_qkv_z", rows, self.hidden, bias=False)
        narrow = weights.linears("in_proj_b_a", rates, self.hidden, bias=False)
        return [*(wide(name)(x) for name in rows), *(narrow(name)(x) for name in rates)]

    def for_each_value(self, weights: Weights, x: Tensor) -> Tensor:
        """In a GGUF file the value heads that share a key lie apart, and else side by side."""
        share = self.value_heads // self.key_heads
        return x.repeat(1, share, 1) if weights.stored.is_gguf else x.repeat_interleave(share, 1)

    def recurrent(self, weights: Weights, x: Tensor, step: Step) -> Tensor:
        own, heads = weights / "linear_attn", self.value_heads
        mixed, gate, writing, decaying = self.projected(own, x)
        mixed = self.activation(convolved(own / "conv1d", mixed, step, self.taps))
        queries, keys, values = mixed.split([self.keys, self.keys, self.values], -1)
        eps = self.eps if own.stored.is_gguf else 1e-6

        def unit(y: Tensor) -> Tensor:
            y = y.unflatten(-1, (self.key_heads, -1))
            return self.for_each_value(own, y * (y.square().sum(-1, keepdim=True) + eps).rsqrt())

        def advance(state: Tensor, token: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            query, key, value, rate, decay = token
            state = state * decay[:, None, None]
            surprise = (value - (state * key[..., None]).sum(1)) * rate[:, None]
            state = state + key[..., None] * surprise[:, None]
            return state, [(state * query[..., None]).sum(1)]

        times = (decaying + own.tensor("dt_bias", heads).float()).softplus()
        tokens = [unit(queries) * self.key_dim**-0.5, unit(keys), values.unflatten(-1, (heads, -1))]
        tokens += [writing.sigmoid(), (times * decay_rates(own, heads)).exp()]
        shape = heads, self.key_dim, self.value_dim
        (y,) = step.scan(own.graph, own.name("state"), shape, advance, tokens)
        y = nn.RMSNorm(own.tensor("norm.weight", self.value_dim), self.eps)(y)
        return own.linear("out_proj", self.hidden, self.values, False)(y.flatten(1) * gate.silu())


class Qwen35Moe(Qwen35):
    """Beside its experts, each token takes as much of a shared one as a gate lets through."""

    usual: ClassVar = _USUAL | _EXPERTS | {"num_experts": 256, "num_experts_per_tok": 8}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.experts = Experts.read(config, config.count("num_experts"))
        self.shared = config.count("shared_expert_intermediate_size", 512)
        self.sparse = set(range(self.layers))

    def width(self, layer: int) -> int:
        return self.experts.width + self.shared if layer in self.sparse else self.inner

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        if layer not in self.sparse:
            return super().feed_forward(weights, x, layer)
        gate = weights.take(weights.name("shared_expert_gate.weight"), 1, self.hidden)
        share = weights.product(gate, is_exact=True)(x).sigmoid()
        shared = self.gated(weights / "shared_expert", x, self.shared)
        return self.experts(weights, x, self.activation) + share * shared


class Qwen3Next(Qwen35Moe):
    """Its fused matrices have all that belongs to one key head side by side."""

    usual: ClassVar = _USUAL | _EXPERTS | {"num_experts": 512, "num_experts_per_tok": 10}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.experts = replace(self.experts, renormalises=config.flag("norm_topk_prob", True))
        self.sparse = sparse_layers(config, self.layers)

    def projected(self, weights: Weights, x: Tensor) -> list[Tensor]:
        def parts(name: str, *sizes: int) -> list[Tensor]:
            whole = weights.linear(name, sum(sizes), self.hidden, bias=False)(x)
            grouped = whole.unflatten(-1, (self.key_heads, -1))
            return [y.flatten(1) for y in grouped.split([n // self.key_heads for n in sizes], -1)]

        rates = parts("in_proj_ba", self.value_heads, self.value_heads)
        if weights.has("in_proj_qkv.weight"):
            rows = {"in_proj_qkv": self.convolved, "in_proj_z": self.values}
            return [*(weights.linear(*row, self.hidden, False)(x) for row in rows.items()), *rates]
        *mixed, gate = parts("in_proj_qkvz", self.keys, self.keys, self.values, self.values)
        return [snell.cat(mixed, -1), gate, *rates]

    def for_each_value(self, weights: Weights, x: Tensor) -> Tensor:
        return x.repeat_interleave(self.value_heads // self.key_heads, 1)
