"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from typing import ClassVar

from snell import Tensor
from snell.models.config import Config
from snell.models.families.experts import Experts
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

    usual: ClassVar = _USUAL | {"num_key_value_heads": 4, "num_experts_per_tok": 8}
    usual |= {"moe_intermediate_size": 768}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        count = config.count("num_experts", config.count("num_local_experts", 128))
        self.experts = Experts.read(config, count, renormalises=config.flag("norm_topk_prob"))
        self.sparse = sparse_layers(config, self.layers)

    def first_sliding_layer(self, config: Config) -> int:
        return 0

    def width(self, layer: int) -> int:
        return self.experts.width if layer in self.sparse else self.inner

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        if layer not in self.sparse:
            return super().feed_forward(weights, x, layer)
        return self.experts(weights, x, self.activation)


def sparse_layers(config: Config, layers: int) -> set[int]:
    step, dense = config.count("decoder_sparse_step", 1), config.numbers("mlp_only_layers")
    return {n for n in range(layers) if n not in dense and (n + 1) % step == 0}
