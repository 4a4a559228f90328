"""The part of Gemma 4 that reads text.

Layers with no window have wider heads. The last layers may reuse the keys and values of earlier
ones, each layer may have an embedding of its own, and experts may stand beside its dense network.
"""

import math
import re
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from snell import ModelError, Tensor, nn
from snell.models.config import Config
from snell.models.decoder import Cached
from snell.models.families.experts import Experts
from snell.models.families.llama import ACTIVATIONS, KEYS_AND_VALUES, Llama, in_heads
from snell.models.rope import Rope
from snell.models.step import Step
from snell.models.weights import Weights

_FAR = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
Histories = dict[int | None, tuple[Tensor, Tensor]]  # the latest keys and values, for each window


class Shape(NamedTuple):
    """Of one layer."""

    head_dim: int
    kv_heads: int
    inner: int


class Gemma4(Llama):
    usual: ClassVar = {"max_position_embeddings": 131_072, "head_dim": 256, "sliding_window": 512}
    usual |= {"num_key_value_heads": 4, "tie_word_embeddings": True}
    usual |= {"hidden_size_per_layer_input": 256, "rope_parameters": {"full_attention": _FAR}}
    may_have_biases = ("attention",)
    spellings: ClassVar = {"mlp.experts": "experts", "mlp.gate": "router.proj"}
    may_be_traced = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
        self.logit_cap = config.optional("final_logit_softcapping")
        config.choice("use_bidirectional_attention", "vision", {"vision": None})
        self.keys_are_values = config.flag("attention_k_eq_v")
        self.writers = self.layers - config.count("num_kv_shared_layers", 0, self.layers, zero=True)
        if set(self.windows[: self.writers]) != set(self.windows):
            raise ModelError(f"{config.where} has layers that share a cache which none writes")
        self.own = config.count("hidden_size_per_layer_input", 0, zero=True)
        self.own_vocabulary = config.count("vocab_size_per_layer_input", self.vocabulary)
        self.experts, count = None, config.count("num_experts", 0, zero=True)
        if config.flag("enable_moe_block"):
            self.experts = Experts.read(config, count, active="top_k_experts")
        self.shapes = [self.read_shape(config, n) for n in range(self.layers)]
        far, near = (
            self.ropes_for(config, "full_attention"),
            self.ropes_for(config, "sliding_attention"),
        )
        kinds = zip(self.windows, self.shapes, strict=True)
        self.ropes = [(near if window else far)[x.head_dim] for window, x in kinds]

    def read_windows(self, config: Config) -> list[int | None]:
        windows = self.by_layer_type(config.count("sliding_window"), lambda n: (n + 1) % 6 != 0)
        return [*windows[:-1], None]

    def read_ropes(self, config: Config) -> list[Rope]:
        """They follow from the layers' shapes, which are read later."""
        return []

    def ropes_for(self, config: Config, kind: str) -> dict[int, Rope]:
        """By the width of a head."""
        layers = zip(self.windows, self.shapes, strict=True)
        is_far = kind == "full_attention"
        widths = {x.head_dim for window, x in layers if (window is None) == is_far}
        given = config.section("rope_parameters").section(kind)
        return {width: self.read_rope(given, 10_000, width) for width in widths}

    def read_shape(self, config: Config, layer: int) -> Shape:
        is_doubled = config.flag("use_double_wide_mlp") and layer >= self.writers
        inner, is_far = self.inner * (2 if is_doubled else 1), self.windows[layer] is None
        if config.get("per_layer_config") is not None:
            listed = config.section("per_layer_config")
            key = next((x for x in listed.raw if str(x).isdigit() and int(x) == layer), "")
            own = listed.section(key)
            sizes = {"head_dim": self.head_dim, "num_key_value_heads": self.kv_heads}
            sizes["intermediate_size"] = inner
            shape = Shape(*(own.count(name, usual) for name, usual in sizes.items()))
            own.refuse_unread(every=True)
            return shape
        head_dim = config.count("global_head_dim", 512) if is_far else self.head_dim
        fewer = config.count("num_global_key_value_heads", self.kv_heads)
        return Shape(head_dim, fewer if is_far and self.keys_are_values else self.kv_heads, inner)

    @property
    def caches(self) -> Sequence[Cached]:
        layers = zip(self.shapes[: self.writers], self.windows, strict=False)
        return [Cached(2 * x.kv_heads * x.head_dim, window) for x, window in layers]

    @property
    def parameters(self) -> int:
        return super().parameters + self.own * self.layers * (self.own_vocabulary + 3 * self.hidden)

    def mixer_width(self, layer: int) -> int:
        shape = self.shapes[layer]
        return 2 * (self.heads + shape.kv_heads * (layer < self.writers)) * shape.head_dim

    def width(self, layer: int) -> int:
        return self.shapes[layer].inner + (self.experts.width if self.experts else 0)

    def is_spare(self, name: str) -> bool:
        found = re.search(r"\.(\d+)\.(self_attn\.|attn_)[kv][._]", name)
        return bool(found and int(found[1]) >= self.writers)

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        return table(tokens) * math.sqrt(self.hidden)

    def head(self, weights: Weights, x: Tensor) -> Tensor:
        return nn.soft_cap(super().head(weights, x), self.logit_cap)

    def through_layers(self, body: Weights, x: Tensor, step: Step) -> Tensor:
        histories: Histories = {}
        own = self.own_embeddings(body, x, step) if self.own else None
        for n in range(self.layers):
            weights = body / f"layers.{n}"
            y = self.norm(weights, "input_layernorm", x)
            y = self.shared_attention(weights / "self_attn", y, step, n, histories)
            x = x + self.norm(weights, "post_attention_layernorm", y)
            x = x + self.norm(weights, "post_feedforward_layernorm", self.networks(weights, x, n))
            if own is not None:
                gate = weights.linear("per_layer_input_gate", self.own, self.hidden, False)
                out = weights.linear("per_layer_projection", self.hidden, self.own, False)
                y = out(self.activation(gate(x)) * own[:, n])
                x = x + self.norm(weights, "post_per_layer_input_norm", y)
            if weights.has("layer_scalar"):
                x = x * weights.tensor("layer_scalar", 1).float()
        return x

    def own_embeddings(self, body: Weights, x: Tensor, step: Step) -> Tensor:
        width = self.layers * self.own
        table = nn.Embedding(body.matrix("embed_tokens_per_layer", self.own_vocabulary, width))
        looked_up = table(step.tokens).unflatten(-1, (self.layers, -1)) * math.sqrt(self.own)
        y = body.linear("per_layer_model_projection", width, self.hidden, False)(x)
        y = y.unflatten(-1, (self.layers, -1)) * self.hidden**-0.5
        return (self.norm(body, "per_layer_projection_norm", y) + looked_up) * math.sqrt(0.5)

    def unit(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def shared_attention(
        self, weights: Weights, x: Tensor, step: Step, layer: int, histories: Histories
    ) -> Tensor:
        size, kv_heads, _ = self.shapes[layer]
        rotate, window = self.ropes[layer].rotary(step), self.windows[layer]
        rows = {"q_proj": self.heads * size} | dict.fromkeys(KEYS_AND_VALUES, kv_heads * size)
        project = weights.linears("qkv_proj", rows, self.hidden, self.qkv_bias)
        q = rotate(self.norm(weights, "q_norm", in_heads(project("q_proj")(x), size)))
        if layer < self.writers:
            k = v = in_heads(project("k_proj")(x), size)
            if window or not self.keys_are_values:
                v = in_heads(project("v_proj")(x), size)
            new = {"keys": rotate(self.norm(weights, "k_norm", k)), "values": self.unit(v)}
            keys, values = (
                step.cached(weights.graph, weights.name(name), y, bool(window))
                for name, y in new.items()
            )
            histories[window] = keys, values
        mixed = step.attention(q, *histories[window], window, scale=1)
        return weights.linear("o_proj", self.hidden, self.heads * size, self.out_bias)(mixed)

    def networks(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        normed = self.norm(weights, "pre_feedforward_layernorm", x)
        dense = self.gated(weights / "mlp", normed, self.shapes[layer].inner)
        if (experts := self.experts) is None:
            return dense
        scale = weights.tensor("router.scale", self.hidden).float() * self.hidden**-0.5
        shares, chosen = experts.choose(experts.route(weights / "mlp", self.unit(x) * scale))
        shares = shares * weights.tensor("router.per_expert_scale", experts.count).float()[chosen]
        normed = self.norm(weights, "pre_feedforward_layernorm_2", x)
        sparse = experts.mix(
            weights / "mlp", normed, (shares, chosen), lambda gate, up: self.activation(gate) * up
        )
        dense = self.norm(weights, "post_feedforward_layernorm_1", dense)
        return dense + self.norm(weights, "post_feedforward_layernorm_2", sparse)
