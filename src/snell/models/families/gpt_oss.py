"""gpt-oss: a sink in each head, a window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import ClassVar

from snell import Tensor
from snell.models.config import Config
from snell.models.families.experts import Experts
from snell.models.families.llama import Llama
from snell.models.stored import Checkpoint
from snell.models.weights import Weights

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}


class GptOss(Llama):
    usual: ClassVar = {"max_position_embeddings": 131_072, "rope_theta": 150_000}
    usual |= {"rope_parameters": _YARN, "head_dim": 64, "num_key_value_heads": 8}
    usual |= {"sliding_window": 128, "rms_norm_eps": 1e-5, "attention_bias": True}
    usual |= {"num_local_experts": 128, "num_experts_per_tok": 4}
    may_have_biases = ("attention",)
    spellings: ClassVar = {"mlp.gate": "mlp.router"}
    may_be_traced = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        count = config.count("num_experts", config.count("num_local_experts"))
        self.experts = Experts.read(config, count, inner="intermediate_size")
        self.sharpness = config.number("swiglu_alpha", 1.702)
        self.limit = config.number("swiglu_limit", 7)

    def read_windows(self, config: Config) -> list[int | None]:
        return self.by_layer_type(self.read_window(), lambda layer: layer % 2 == 0)

    def width(self, layer: int) -> int:
        return self.experts.width

    def respelled(self, stored: Checkpoint) -> Checkpoint:
        """A checkpoint's experts are transposed, and the outputs of gate and up take turns."""
        tensors = {}
        for name, x in stored.tensors.items():
            is_expert = ".experts." in name and len(x.shape) > 1
            own = x.transposed() if is_expert and name.endswith("_proj") else x
            if is_expert and "gate_up_proj" in name:
                for start, part in enumerate(("gate", "up")):
                    key = name.replace("gate_up", part)
                    tensors[key] = own.sliced(1, start, None, 2).named(key)
            else:
                tensors[name] = own
        return super().respelled(replace(stored, tensors=tensors))

    def sinks(self, weights: Weights) -> Tensor:
        return weights.tensor("sinks", self.heads).float()

    def feed_forward(self, weights: Weights, x: Tensor, layer: int) -> Tensor:
        def gated(gate: Tensor, up: Tensor) -> Tensor:
            gate = gate.clamp(max=self.limit)
            return (
                gate * (gate * self.sharpness).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)
            )

        bias = weights.tensor("gate.bias", self.experts.count).float()
        choice = self.experts.choose(self.experts.route(weights, x) + bias)
        return self.experts.mix(weights, x, choice, gated, has_biases=True)
