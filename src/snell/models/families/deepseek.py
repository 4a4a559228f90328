"""DeepSeek-V3's experts and latent attention, which GLM-4.7-Flash and others have too."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import snell
from snell import Tensor, nn
from snell.models.config import Config
from snell.models.decoder import Cached
from snell.models.families.experts import Experts
from snell.models.families.further import WithFurtherHead
from snell.models.families.llama import in_heads
from snell.models.rope import Rope
from snell.models.step import Step
from snell.models.weights import Weights

_LATENT_EPS = 1e-6  # in transformers, whatever the config says


class SharedExperts(WithFurtherHead):
    """After a few dense layers, each token takes some experts of its own and some that all do."""

    may_have_biases = ("attention",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.dense = config.count("first_k_dense_replace", zero=True)
        self.shared = config.count("n_shared_experts", 1, zero=True)
        self.experts = Experts.read(
            config,
            config.count("num_local_experts", config.count("n_routed_experts")),
            renormalises=config.flag("norm_topk_prob"),
            is_sigmoid=config.choice(
                "scoring_func", "sigmoid", {"sigmoid": True, "softmax": False}
            ),
            scale=config.number("routed_scaling_factor", 1),
            groups=config.count("n_group", 1),
            best_groups=config.count("topk_group", 1),
        )

    def width(self, layer: int) -> int:
        experts = self.experts
        return self.inner if layer < self.dense else experts.width + self.shared * experts.inner

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        if layer < self.dense:
            return super().feed_forward(weights, x, layer)
        name = "gate.e_score_correction_bias"
        bias = weights.tensor(name, self.experts.count) if weights.has(name) else None
        y = self.experts(weights, x, self.activation, bias)
        if not self.shared:
            return y
        return y + self.gated(weights / "shared_experts", x, self.shared * self.experts.inner)


class DeepseekV3(SharedExperts):
    """All heads share one latent for each token, and the cache holds only that.

    The matrix that would expand it to keys acts on the queries, and that for values on the result.
    """

    usual: ClassVar = {"max_position_embeddings": 4096, "q_lora_rank": 1536, "kv_lora_rank": 512}
    usual |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    usual |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    usual |= {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    usual |= {"first_k_dense_replace": 3, "rope_interleave": True}

    def __init__(self, config: Config) -> None:
        sizes = {"head_dim": 2, "num_key_value_heads": 1}  # neither says anything here
        config.raw = {**config.raw, **sizes}
        super().__init__(config)
        self.rank, self.query_rank = config.count("kv_lora_rank"), config.optional("q_lora_rank")
        self.plain, self.turned = map(config.count, ("qk_nope_head_dim", "qk_rope_head_dim"))
        self.value = config.count("v_head_dim")
        given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        is_scaled = given.get("rope_type", given.get("type", "default")) != "default"
        weight = given.number("mscale_all_dim", 0, zero=True) * is_scaled
        sharpness = 1 + 0.1 * weight * math.log(max(given.number("factor", 1), 1))
        self.score_scale = sharpness**2 / math.sqrt(self.plain + self.turned)

    def read_rope(self, given: Config, theta: float, width: int | None = None) -> Rope:
        rope = super().read_rope(given, theta, self.config.count("qk_rope_head_dim"))
        return replace(rope, is_interleaved=self.config.flag("rope_interleave"))

    @property
    def caches(self) -> Sequence[Cached]:
        return [Cached(self.rank + self.turned, None)] * self.layers

    def mixer_width(self, layer: int) -> int:
        queries = self.heads * (self.plain + self.turned)
        if self.query_rank:
            queries = int(self.query_rank * (1 + queries / self.hidden))
        expansions = self.rank * self.heads * (self.plain + self.value) // self.hidden
        return queries + self.rank + self.turned + expansions + self.heads * self.value

    def latent_norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        eps = self.eps if weights.stored.is_gguf else _LATENT_EPS
        return nn.RMSNorm(weights.tensor(f"{name}.weight", x.shape[-1]), eps)(x)

    def queries(self, weights: Weights, x: Tensor) -> Tensor:
        size = self.plain + self.turned
        if not self.query_rank:
            return in_heads(
                weights.linear("q_proj", self.heads * size, self.hidden, False)(x), size
            )
        rank = int(self.query_rank)
        x = weights.linear("q_a_proj", rank, self.hidden, self.qkv_bias)(x)
        x = self.latent_norm(weights, "q_a_layernorm", x)
        return in_heads(weights.linear("q_b_proj", self.heads * size, rank, False)(x), size)

    def expansions(self, weights: Weights) -> list[nn.Linear]:
        """For each head: from a query to the latent's space, and from there to a value."""
        heads, rank, plain = self.heads, self.rank, self.plain
        if weights.has("k_b_proj.weight"):
            keys = weights.take(weights.name("k_b_proj.weight"), heads, rank, plain)
            values = weights.take(weights.name("v_b_proj.weight"), heads, self.value, rank)
        else:
            both = weights.take(
                weights.name("kv_b_proj.weight"), heads * (plain + self.value), rank
            )
            both = both.reshaped(heads, plain + self.value, rank)
            keys, values = both.sliced(1, 0, plain).transposed(), both.sliced(1, plain, None)
        return [nn.Linear(weights.converted(x)) for x in (keys, values)]

    def attention(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        rotate, (absorb, expand) = self.ropes[layer].rotary(step), self.expansions(weights)
        plain, turned = self.queries(weights, x).split([self.plain, self.turned], -1)
        q = snell.cat([absorb(plain), rotate(turned)], -1)
        down = weights.linear("kv_a_proj_with_mqa", q.shape[-1], self.hidden, self.qkv_bias)
        latent, key = down(x)[None].split([self.rank, self.turned], -1)
        new = snell.cat([self.latent_norm(weights, "kv_a_layernorm", latent), rotate(key)], -1)
        keys = step.cached(weights.graph, weights.name("latents"), new, slides=False)
        mixed = step.attention(q, keys, keys[..., : self.rank], None, self.score_scale)
        values = expand(in_heads(mixed, self.rank)).transpose(0, 1).flatten(1)
        return weights.linear("o_proj", self.hidden, values.shape[-1], self.out_bias)(values)
