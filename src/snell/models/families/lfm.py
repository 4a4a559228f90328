"""LFM2 and its mixtures of experts: most layers are a gated convolution of a few taps."""

from typing import ClassVar

from snell import Tensor
from snell.models.config import Config
from snell.models.families.experts import Experts
from snell.models.families.hybrid import Hybrid, convolved
from snell.models.step import Step
from snell.models.weights import Weights

_USUAL = {"max_position_embeddings": 128_000, "rope_theta": 1e6, "num_key_value_heads": 8}
_USUAL |= {"tie_word_embeddings": True}


class Lfm2(Hybrid):
    usual: ClassVar = _USUAL | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1}
    may_have_biases = ()
    spellings: ClassVar = {
        "model.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "o_proj": "out_proj",
        "q_norm": "q_layernorm",
        "k_norm": "k_layernorm",
        "gate.e_score_correction_bias": "expert_bias",
        "mlp": "feed_forward",
        "gate_proj": "w1",
        "down_proj.weight": "w2.weight",
        "up_proj": "w3",
    }

    def __init__(self, config: Config) -> None:
        older = {"intermediate_size": "block_ff_dim", "tie_word_embeddings": "tie_embedding"}
        own = {key: config.get(x) for key, x in older.items() if config.get(x) is not None}
        config.raw = {**config.raw, **own}
        super().__init__(config)
        self.eps = config.number("norm_eps", 1e-5, zero=True)
        self.taps, self.conv_bias = config.count("conv_L_cache", 3), config.flag("conv_bias")
        attending = config.get("full_attn_idxs", range(self.layers))
        self.recurs = self.layers_of_type(
            ["full_attention"], ["conv"], lambda n: n not in attending
        )
        self.state_elements, self.recurrent_width = (self.taps - 1) * self.hidden, 4 * self.hidden
        self.inner = self.read_inner(config)

    def read_inner(self, config: Config) -> int:
        if not config.flag("block_auto_adjust_ff_dim"):
            return self.inner
        inner, unit = 2 * self.inner // 3, config.count("block_multiple_of", 256)
        if (multiplier := config.optional("block_ffn_dim_multiplier")) is None:
            return inner
        return -(-int(multiplier * inner) // unit) * unit

    def head_norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return self.norm(weights, name, x)

    def recurrent(self, weights: Weights, x: Tensor, step: Step) -> Tensor:
        own, hidden, bias = weights / "conv", self.hidden, self.conv_bias
        before, after, x = own.linear("in_proj", 3 * hidden, hidden, bias)(x).chunk(3, -1)
        y = after * convolved(own / "conv", before * x, step, self.taps, bias)
        return own.linear("out_proj", hidden, hidden, bias)(y)


class Lfm2Moe(Lfm2):
    usual: ClassVar = _USUAL | {"num_experts_per_tok": 4, "moe_intermediate_size": 1792}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.dense = config.count("num_dense_layers", 2, zero=True)
        self.has_expert_bias = config.flag("use_expert_bias", True)
        self.experts = Experts.read(
            config,
            config.count("num_experts", 32),
            renormalises=config.flag("norm_topk_prob", True),
            is_sigmoid=config.choice(
                "scoring_func", "sigmoid", {"sigmoid": True, "softmax": False}
            ),
            scale=config.number("routed_scaling_factor", 1),
        )

    def read_inner(self, config: Config) -> int:
        return self.inner

    def width(self, layer: int) -> int:
        return self.inner if layer < self.dense else self.experts.width

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        if layer < self.dense:
            return super().feed_forward(weights, x, layer)
        name = "gate.e_score_correction_bias"
        bias = weights.tensor(name, self.experts.count) if self.has_expert_bias else None
        return self.experts(weights, x, self.activation, bias)
