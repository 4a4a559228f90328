"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from typing import ClassVar

from snell import ModelError, Tensor, nn
from snell.models.config import Config
from snell.models.families.llama import Llama
from snell.models.weights import Weights

_USUAL = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


class _Qwen(Llama):
    may_have_biases = ("attention",)

    def read_windows(self, config: Config) -> list[int | None]:
        config.get("sliding_window")  # it counts only if it is switched on
        window = self.read_window() if config.flag("use_sliding_window") else None
        first = self.first_sliding_layer(config)
        return self.by_layer_type(window, lambda layer: layer >= first)

    def first_sliding_layer(self, config: Config) -> int:
        return config.count("max_window_layers", 28, zero=True)


class Qwen2(_Qwen):
    """Queries, keys and values have biases."""

    usual: ClassVar = _USUAL

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.qkv_bias, self.out_bias = True, False


class Qwen3(_Qwen):
    """Each head's query and key has a norm."""

    usual: ClassVar = _USUAL | {"head_dim": 128}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.get("use_qk_norm")  # it has them, whatever this says

    def head_norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return self.norm(weights, name, x)


class Qwen3Moe(Qwen3):
    """A router sends each token through a few of many small feed-forward networks."""

    usual: ClassVar = _USUAL | {"num_key_value_heads": 4}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.experts = config.count("num_experts", config.count("num_local_experts", 128))
        self.active = config.count("num_experts_per_tok", 8)
        if self.active > self.experts:
            raise ModelError(
                f"{config.where} has num_experts_per_tok {self.active}, of {self.experts} experts"
            )
        self.expert_inner = config.count("moe_intermediate_size", 768)
        self.renormalises = config.flag("norm_topk_prob")
        step, dense = config.count("decoder_sparse_step", 1), config.numbers("mlp_only_layers")
        self.sparse = {n for n in range(self.layers) if n not in dense and (n + 1) % step == 0}

    def first_sliding_layer(self, config: Config) -> int:
        return 0

    def width(self, layer: int) -> int:
        return self.experts * self.expert_inner if layer in self.sparse else self.inner

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        if layer not in self.sparse:
            return super().feed_forward(weights, x, layer)
        router = nn.Linear(weights.tensor("gate.weight", self.experts, self.hidden))
        shares, chosen = router(x).softmax(-1).topk(self.active)
        if self.renormalises:
            shares = shares / shares.sum(-1, keepdim=True)
        routing = nn.Routing(chosen, self.experts)

        def expert(name: str, outputs: int, tiles: Tensor) -> Tensor:
            stacked = weights.experts(name, self.experts, outputs, tiles.shape[-1])
            return routing.linear(stacked)(tiles)

        tiles, inner = routing.spread(x), self.expert_inner
        mixed = self.activation(expert("gate_proj", inner, tiles)) * expert("up_proj", inner, tiles)
        answers = routing.collect(expert("down_proj", self.hidden, mixed))
        return answers.mul(shares[..., None]).sum(1)
