"""Llama 2 and 3, and Mistral. The other families are Llama with some of its methods replaced.

A graph takes some tokens and their positions: all of one text, or each of a text of its own.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from snell import ModelError, Tensor, nn
from snell.models import rope
from snell.models.config import Config
from snell.models.decoder import Cached, Decoder
from snell.models.step import HIDDEN, Step
from snell.models.stored import Checkpoint
from snell.models.weights import Weights

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("silu", "swish"), Tensor.silu),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), partial(Tensor.gelu, approximate="tanh")),
    "gelu": Tensor.gelu,
    "relu": Tensor.relu,
}
KEYS_AND_VALUES = "k_proj", "v_proj"


class Llama(Decoder):
    # What transformers supposes for a key that config.json lacks.
    usual: ClassVar[Mapping[str, Any]] = {"max_position_embeddings": 2048}
    may_have_biases: ClassVar[tuple[str, ...]] = "attention", "mlp"
    spellings: ClassVar[Mapping[str, str]] = {}  # in its checkpoints, of parts of Llama's names
    turns_part: ClassVar = False  # whether RoPE may leave some of a head's features as they are
    may_be_traced: ClassVar = False  # where its checkpoint has a setting that it refuses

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

    def read_rope(self, given: Config, theta: float, width: int | None = None) -> rope.Rope:
        config, width = self.config, width or self.head_dim
        if self.turns_part:
            part = given.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
            if (width := int(width * part)) % 2 or part > 1:
                raise ModelError(f"{given.where} has RoPE turn {width} of a head's features")
        return rope.parse(config, given, theta, width, config.count("max_position_embeddings"))

    def read_window(self) -> int | None:
        switched_on = self.config.optional("sliding_window")
        return self.config.count("sliding_window") if switched_on else None

    def by_layer_type(self, window: int | None, slides: Callable[[int], bool]) -> list[int | None]:
        """The layers that slide are those that the config lists, or else those of the rule."""
        sliding = self.layers_of_type(["full_attention"], ["sliding_attention"], slides)
        return [window if x else None for x in sliding]

    def layers_of_type(
        self, others: Sequence[str], names: Sequence[str], rule: Callable[[int], bool]
    ) -> list[bool]:
        """Whether each has a type of one of these `names`, in the config or else by the rule."""
        kinds = *others, *names
        usual = [(names if rule(n) else others)[0] for n in range(self.layers)]
        types = self.config.get("layer_types", usual)
        if not isinstance(types, list) or len(types) != self.layers:
            self.config.refuse("layer_types", f": there are {self.layers} layers")
        if any(kind not in kinds for kind in types):
            self.config.refuse("layer_types", f"; snell has {', '.join(kinds)}")
        return [kind in names for kind in types]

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
        layers = sum(self.mixer_width(n) + 3 * self.width(n) for n in range(self.layers))
        return self.hidden * (layers + self.vocabulary * (1 if self.tied else 2))

    def mixer_width(self, layer: int) -> int:
        """The parameters of what mixes a layer's tokens, for each hidden feature."""
        return 2 * (self.heads + self.kv_heads) * self.head_dim

    def width(self, layer: int) -> int:
        return self.inner

    def respelled(self, stored: Checkpoint) -> Checkpoint:
        if stored.is_gguf or not self.spellings:
            return stored

        def rename(name: str) -> str:
            for ours, theirs in self.spellings.items():
                name = re.sub(rf"\b{re.escape(ours)}\b", theirs, name)
            return stored.rename(name)

        return replace(stored, rename=rename)

    def require_whole(self, weights: Weights) -> None:
        weights.require_all_taken(self.is_spare)

    def is_spare(self, name: str) -> bool:
        """Whether a stored tensor may go unused."""
        return False

    def norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return nn.RMSNorm(weights.tensor(f"{name}.weight", x.shape[-1]), self.eps)(x)

    def head_norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return x

    def attention(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        size = self.head_dim
        rows = {"q_proj": self.heads * size} | dict.fromkeys(KEYS_AND_VALUES, self.kv_heads * size)
        project = weights.linears("qkv_proj", rows, self.hidden, self.qkv_bias)
        q = self.head_norm(weights, "q_norm", in_heads(project("q_proj")(x), size))
        k = self.head_norm(weights, "k_norm", in_heads(project("k_proj")(x), size))
        v = in_heads(project("v_proj")(x), size)
        mixed = self.attend(weights, step, layer, q, k, v)
        return weights.linear("o_proj", self.hidden, self.heads * size, self.out_bias)(mixed)

    def attend(
        self, weights: Weights, step: Step, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Each has the shape (heads, tokens, features), and the result (tokens, features)."""
        rotate, window = self.ropes[layer].rotary(step), self.windows[layer]
        keys = step.cached(weights.graph, weights.name("keys"), rotate(k), bool(window))
        values = step.cached(weights.graph, weights.name("values"), v, bool(window))
        scoring = self.score_scale, self.score_cap, self.sinks(weights)
        return step.attention(rotate(q), keys, values, window, *scoring)

    def sinks(self, weights: Weights) -> Tensor | None:
        return None

    def mixer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        """In a hybrid, some layers mix their tokens by a recurrence in place of attention."""
        return self.attention(weights / "self_attn", x, step, layer)

    def gated(self, weights: Weights, x: Tensor, inner: int) -> Tensor:
        rows = dict.fromkeys(("gate_proj", "up_proj"), inner)
        project = weights.linears("gate_up_proj", rows, self.hidden, self.mlp_bias)
        gate, up = map(project, rows)
        down = weights.linear("down_proj", self.hidden, inner, self.mlp_bias)
        return down(self.activation(gate(x)) * up(x))

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        return self.gated(weights, x, self.inner)

    def layer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        x = x + self.mixer(weights, self.norm(weights, "input_layernorm", x), step, layer)
        normed = self.norm(weights, "post_attention_layernorm", x)
        return x + self.feed_forward(weights / "mlp", normed, layer)

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        return table(tokens)

    def table(self, weights: Weights) -> nn.Embedding:
        return nn.Embedding(weights.matrix("model.embed_tokens", self.vocabulary, self.hidden))

    def through_layers(self, body: Weights, x: Tensor, step: Step) -> Tensor:
        for n in range(self.layers):
            x = step.after_layer(self.layer(body / f"layers.{n}", x, step, n), n)
        return x

    def head(self, weights: Weights, x: Tensor) -> Tensor:
        if weights.is_tied(self.tied):
            return weights.adapted("lm_head", nn.Linear(self.table(weights).weight))(x)
        return weights.linear("lm_head", self.vocabulary, self.hidden, bias=False)(x)

    def logits(self, weights: Weights, step: Step, every: bool) -> Tensor:
        body = weights / "model"
        for each in dict.fromkeys(self.ropes):  # first, so that all layers are alike
            each.rotary(step)
        x = step.with_pictures(self.embed(self.table(weights), step.tokens))
        x = self.through_layers(body, x, step)
        if step.keeps_hidden:
            step.cached(weights.graph, HIDDEN, self.norm(body, "norm", x)[None], slides=False)
        return self.head(weights, self.norm(body, "norm", x if every else x[-1]))


def in_heads(x: Tensor, size: int) -> Tensor:
    """From (tokens, features) to (heads, tokens, size)."""
    return x.unflatten(-1, (-1, size)).transpose(0, 1)


class Mistral(Llama):
    usual: ClassVar = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}
    usual |= {"sliding_window": 4096}
    may_have_biases = ()

    def read_windows(self, config: Config) -> list[int | None]:
        return self.by_layer_type(self.read_window(), lambda _: True)
