"""GLM-4, and the mixtures of experts from GLM-4.5 on."""

from dataclasses import replace
from typing import ClassVar

from snell import Tensor
from snell.models.config import Config
from snell.models.families.deepseek import SharedExperts
from snell.models.families.llama import Llama
from snell.models.rope import Rope
from snell.models.step import Step
from snell.models.weights import Weights

_USUAL = {"max_position_embeddings": 131_072, "partial_rotary_factor": 0.5}


class Glm4(Llama):
    """Norms after each block as well as before. RoPE turns neighbours, in half of each head."""

    usual: ClassVar = _USUAL | {"head_dim": 128, "num_key_value_heads": 2}
    usual |= {"rms_norm_eps": 1.5625e-7, "attention_bias": True}
    may_have_biases = ("attention",)
    turns_part = may_be_traced = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.out_bias = False

    def read_rope(self, given: Config, theta: float, width: int | None = None) -> Rope:
        return replace(super().read_rope(given, theta), is_interleaved=True)

    def mixer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        y = super().mixer(weights, x, step, layer)
        return self.norm(weights, "post_self_attn_layernorm", y)

    def layer(self, weights: Weights, x: Tensor, step: Step, layer: int) -> Tensor:
        x = x + self.mixer(weights, self.norm(weights, "input_layernorm", x), step, layer)
        y = self.norm(weights, "post_attention_layernorm", x)
        y = self.feed_forward(weights / "mlp", y, layer)
        return x + self.norm(weights, "post_mlp_layernorm", y)


class Glm4Moe(SharedExperts):
    """DeepSeek's experts, with plain attention."""

    usual: ClassVar = _USUAL | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    usual |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    usual |= {"first_k_dense_replace": 1, "norm_topk_prob": True}
    turns_part = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.out_bias, self.has_head_norms = False, config.flag("use_qk_norm")

    def head_norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return self.norm(weights, name, x) if self.has_head_norms else x
