"""Gemma 2, and the part of Gemma 3 that reads text."""

import math
from typing import ClassVar

from snell import Tensor, nn
from snell.models.config import Config
from snell.models.families.llama import ACTIVATIONS, Llama
from snell.models.rope import Rope
from snell.models.step import Step
from snell.models.weights import Weights

_USUAL = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256}
_USUAL |= {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
_USUAL |= {"query_pre_attn_scalar": 256, "sliding_window": 4096}


class Gemma2(Llama):
    """Norms after each block as well as before, soft caps, and a window in every other layer."""

    usual: ClassVar = _USUAL | {"vocab_size": 256_000, "max_position_embeddings": 8192}
    usual |= {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    may_have_biases = ("attention",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
        self.score_scale = config.number("query_pre_attn_scalar") ** -0.5
        self.score_cap = config.optional("attn_logit_softcapping")
        self.logit_cap = config.optional("final_logit_softcapping")

    def read_windows(self, config: Config) -> list[int | None]:
        return self.by_layer_type(self.read_window(), lambda layer: layer % 2 == 0)

    def norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        """A checkpoint holds each weight less one, and a GGUF file holds the weight itself."""
        weight = weights.tensor(f"{name}.weight", x.shape[-1])
        return nn.RMSNorm(weight if weights.stored.is_gguf else weight.float() + 1, self.eps)(x)

    def layer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        y = self.norm(weights, "input_layernorm", x)
        y = self.attention(weights / "self_attn", y, step, layer)
        x = x + self.norm(weights, "post_attention_layernorm", y)
        y = self.norm(weights, "pre_feedforward_layernorm", x)
        y = self.feed_forward(weights / "mlp", y, layer)
        return x + self.norm(weights, "post_feedforward_layernorm", y)

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        return table(tokens) * math.sqrt(self.hidden)

    def logits(self, weights: Weights, step: Step, every: bool) -> Tensor:
        return nn.soft_cap(super().logits(weights, step, every), self.logit_cap)


class Gemma3(Gemma2):
    """Norms on queries and keys in place of a cap. Layers with a window have their own RoPE."""

    usual: ClassVar = _USUAL | {"vocab_size": 262_208, "max_position_embeddings": 131_072}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.score_cap = None  # whatever the config says, as in transformers and llama.cpp

    def read_windows(self, config: Config) -> list[int | None]:
        period = config.count("sliding_window_pattern", 6)
        return self.by_layer_type(self.read_window(), lambda n: (n + 1) % period != 0)

    def read_ropes(self, config: Config) -> list[Rope]:
        both = config.section("rope_parameters")
        far, near = both.section("full_attention"), both.section("sliding_attention")
        both.refuse_unread(every=True)
        if scaling := config.section("rope_scaling").raw:
            far = Config({**far.raw, **scaling}, f"{config.where}'s rope_scaling")
        full = self.read_rope(far, config.number("rope_theta", 1_000_000))
        sliding = self.read_rope(near, config.number("rope_local_base_freq", 10_000))
        return [sliding if window else full for window in self.windows]

    def head_norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return self.norm(weights, name, x)
