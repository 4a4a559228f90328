"""Llama 2 and 3, and Mistral. The other families are Llama with some of its methods replaced.

A graph takes some tokens and their positions: all of one text, or each of a text of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import snell
from snell import ModelError, Tensor, nn
from snell.models import rope
from snell.models.config import Config
from snell.models.decoder import Cached, Decoder
from snell.models.step import Step
from snell.models.weights import Weights

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("silu", "swish"), Tensor.silu),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), partial(Tensor.gelu, approximate="tanh")),
    "gelu": Tensor.gelu,
    "relu": Tensor.relu,
}


class Llama(Decoder):
    # What transformers supposes for a key that config.json lacks.
    usual: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    may_have_biases: ClassVar[tuple[str, ...]] = "attention", "mlp"

    def __init__(self, config: Config) -> None:
        config.raw = {**self.usual, **config.raw}
        self.config = config
        self.vocabulary, self.hidden = config.count("vocab_size"), config.count("hidden_size")
        self.layers = config.count("num_hidden_layers", most=1 << 12)
        self.inner, self.heads = map(config.count, ("intermediate_size", "num_attention_heads"))
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.hidden // self.heads, most=1 << 16)
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ModelError(
                f"{config.where} needs num_attention_heads ({self.heads}) to be a multiple of "
                f"num_key_value_heads ({self.kv_heads}), and an even head_dim ({self.head_dim})"
            )
        self.eps = config.number("rms_norm_eps", 1e-6, zero=True)
        self.tied = config.flag("tie_word_embeddings")
        biased = {part for part in self.may_have_biases if config.flag(f"{part}_bias")}
        self.qkv_bias = self.out_bias = "attention" in biased
        self.mlp_bias = "mlp" in biased
        self.activation = config.choice("hidden_act", "silu", ACTIVATIONS)
        self.score_scale: float = self.head_dim**-0.5
        self.score_cap: float | None = None
        self.windows = self.read_windows(config)  # how many keys each layer sees, if not all
        self.ropes = self.read_ropes(config)  # of each layer
        self.short = next((x.short for x in self.ropes if x.short), None)
        self.rereads = any(x.long is not None for x in self.ropes)

    def read_windows(self, config: Config) -> list[int | None]:
        return [None] * self.layers

    def read_ropes(self, config: Config) -> list[rope.Rope]:
        given = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        return [self.read_rope(given, config.number("rope_theta", 10_000))] * self.layers

    def read_rope(self, given: Config, theta: float) -> rope.Rope:
        positions = self.config.count("max_position_embeddings")
        return rope.parse(self.config, given, theta, self.head_dim, positions)

    def read_window(self) -> int | None:
        switched_on = self.config.optional("sliding_window")
        return self.config.count("sliding_window") if switched_on else None

    def by_layer_type(self, window: int | None, slides: Callable[[int], bool]) -> list[int | None]:
        """The layers that slide are those that the config lists, or else those of the rule."""
        kinds = "full_attention", "sliding_attention"
        types = self.config.get("layer_types", [kinds[slides(n)] for n in range(self.layers)])
        if not isinstance(types, list) or len(types) != self.layers:
            self.config.refuse("layer_types", f": there are {self.layers} layers")
        if any(kind not in kinds for kind in types):
            self.config.refuse("layer_types", f"; snell has {', '.join(kinds)}")
        return [window if kind == "sliding_attention" else None for kind in types]

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.config.raw

    @property
    def identity(self) -> str:
        return repr((type(self), self.config.raw))

    @property
    def positions(self) -> int:
        return max(x.positions for x in self.ropes)

    @property
    def caches(self) -> Sequence[Cached]:
        return [Cached(2 * self.kv_heads * self.head_dim, window) for window in self.windows]

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        layers = sum(attention + 3 * self.width(n) for n in range(self.layers))
        return self.hidden * (layers + self.vocabulary * (1 if self.tied else 2))

    def width(self, layer: int) -> int:
        return self.inner

    def norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return nn.RMSNorm(weights.tensor(f"{name}.weight", x.shape[-1]), self.eps)(x)

    def head_norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return x

    def attention(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        def heads(name: str, count: int) -> Tensor:
            y = weights.linear(name, count * self.head_dim, self.hidden, self.qkv_bias)(x)
            return y.unflatten(-1, (count, -1)).transpose(0, 1)

        def cached(name: str, new: Tensor) -> Tensor:
            return step.cached(weights.graph, weights.name(name), new, bool(self.windows[layer]))

        q = self.head_norm(weights, "q_norm", heads("q_proj", self.heads))
        k = self.head_norm(weights, "k_norm", heads("k_proj", self.kv_heads))
        v = heads("v_proj", self.kv_heads)
        rotate = self.ropes[layer].rotary(step.positions, step.length)
        keys, values = cached("keys", rotate(k)), cached("values", v)
        q, here, context = rotate(q), step.positions[:, None], keys.shape[-2]
        if step.is_batch:
            q, here = q.transpose(0, 1)[:, :, None], here[:, None, None, None]
        places = snell.arange(context, dtype=snell.i32)
        visible = places <= here
        if (window := self.windows[layer]) and window < context:
            visible &= places > here - window
        mixed = nn.attention(q, keys, values, visible, self.score_scale, self.score_cap)
        out = weights.linear("o_proj", self.hidden, self.heads * self.head_dim, self.out_bias)
        return out((mixed if step.is_batch else mixed.transpose(0, 1)).flatten(1))

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        gate = weights.linear("gate_proj", self.inner, self.hidden, self.mlp_bias)
        up = weights.linear("up_proj", self.inner, self.hidden, self.mlp_bias)
        down = weights.linear("down_proj", self.hidden, self.inner, self.mlp_bias)
        return down(self.activation(gate(x)) * up(x))

    def layer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        normed = self.norm(weights, "input_layernorm", x)
        x = x + self.attention(weights / "self_attn", normed, step, layer)
        normed = self.norm(weights, "post_attention_layernorm", x)
        return x + self.feed_forward(weights / "mlp", normed, layer)

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        return table(tokens)

    def logits(self, weights: Weights, step: Step, every: bool) -> Tensor:
        body, shape = weights / "model", (self.vocabulary, self.hidden)
        for each in dict.fromkeys(self.ropes):  # first, so that all layers are alike
            each.rotary(step.positions, step.length)
        table = nn.Embedding(body.matrix("embed_tokens", *shape))
        x = self.embed(table, step.tokens)
        for n in range(self.layers):
            x = self.layer(body / f"layers.{n}", x, step, n)
        head = table.weight if weights.is_tied(self.tied) else weights.matrix("lm_head", *shape)
        return nn.Linear(head)(self.norm(body, "norm", x if every else x[-1]))


class Mistral(Llama):
    usual: ClassVar = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
    usual |= {"sliding_window": 4096}
    may_have_biases = ()

    def read_windows(self, config: Config) -> list[int | None]:
        return self.by_layer_type(self.read_window(), lambda _: True)
