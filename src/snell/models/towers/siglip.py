"""SigLIP, which takes a square of a fixed size, as SmolVLM and Gemma 3 use it."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from snell import ModelError, Tensor, nn
from snell.models.config import Config
from snell.models.families.llama import ACTIVATIONS, in_heads
from snell.models.towers.tower import Picture, Piece, Spell, Tower, holding, layer_norm, mixed
from snell.models.weights import Weights

_PATCHES = "embeddings.patch_embedding"
_ONE_CALL = 512  # tokens. Those that attend to later ones have to be read together


class _Siglip(Tower):
    usual: ClassVar[Mapping[str, Any]]
    side: int  # in tokens, each of which stands for a square of patches

    def __init__(self, config: Config, width: int) -> None:
        super().__init__(config, width)
        own = config.section("vision_config")
        own.raw = {**self.usual, **own.raw}
        self.hidden, self.inner = own.count("hidden_size"), own.count("intermediate_size", 3072)
        self.layers = own.count("num_hidden_layers", 12, most=1 << 12)
        self.heads = own.count("num_attention_heads")
        self.size, self.patch = own.count("image_size", 224), own.count("patch_size")
        self.patches = self.size // self.patch  # along a side
        self.eps = own.number("layer_norm_eps", 1e-6)
        self.activation = own.choice("hidden_act", "gelu_pytorch_tanh", ACTIVATIONS)

    def pieces(self, squares: Any) -> list[Piece]:
        if squares.shape[1:] != (3, self.size, self.size):
            raise ModelError(
                f"the image processor gives pixels of the shape {squares.shape[1:]}, and "
                f"config.json calls for {(3, self.size, self.size)}"
            )
        return [Piece({"pixels": x.astype(np.float32)}, self.side, self.side) for x in squares]

    def encoded(self, weights: Weights) -> Tensor:
        """The patches of each token: (tokens, patches, hidden)."""
        pixels = weights.graph.input("pixels", (3, self.size, self.size))
        own, count, patch = holding(weights, f"{_PATCHES}.weight"), self.patches, self.patch
        whole = pixels[:, : count * patch, : count * patch].reshape(3, count, patch, count, patch)
        kernel = own.take(own.name(f"{_PATCHES}.weight"), self.hidden, 3, patch, patch)
        embed = own.product(kernel.reshaped(self.hidden, 3 * patch**2))
        x = embed(whole.permute(1, 3, 0, 2, 4).reshape(count**2, -1))
        x = x + own.tensor(f"{_PATCHES}.bias", self.hidden).float()
        x = x + own.tensor("embeddings.position_embedding.weight", *x.shape).float()
        for n in range(self.layers):
            x = self.layer(own / f"encoder.layers.{n}", x)
        x = layer_norm(own, "post_layernorm", x, self.eps)
        squares = x.reshape(self.side, count // self.side, self.side, -1, self.hidden)
        return squares.transpose(1, 2).reshape(self.side**2, -1, self.hidden)

    def layer(self, weights: Weights, x: Tensor) -> Tensor:
        def project(name: str, y: Tensor) -> Tensor:
            return weights.linear(f"self_attn.{name}_proj", self.hidden, self.hidden, True)(y)

        normed = layer_norm(weights, "layer_norm1", x, self.eps)
        q, k, v = (in_heads(project(name, normed), self.hidden // self.heads) for name in "qkv")
        x = x + project("out", mixed(q, k, v))
        up = weights.linear("mlp.fc1", self.inner, self.hidden, True)
        down = weights.linear("mlp.fc2", self.hidden, self.inner, True)
        return x + down(self.activation(up(layer_norm(weights, "layer_norm2", x, self.eps))))


class Idefics3Tower(_Siglip):
    """A picture is cut into tiles, and a small copy of all of it follows them."""

    processor: ClassVar = "Idefics3ImageProcessorPil"
    usual: ClassVar = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}

    def __init__(self, config: Config, width: int) -> None:
        super().__init__(config, width)
        self.token = self.placeholder = config.count("image_token_id", 128_257, zero=True)
        self.side, rest = divmod(self.patches, config.count("scale_factor", 2))
        if rest:
            config.refuse("scale_factor", f": a side has {self.patches} patches")

    def picture(self, processor: Any, image: Any, spell: Spell) -> Picture:
        found = processor([[image]], return_row_col_info=True, return_tensors="np")
        rows, columns = (range(1, found[x][0][0] + 1) for x in ("rows", "cols"))
        edge, run = "<fake_token_around_image>", spell(self.token) * self.side**2
        lines = ("".join(f"{edge}<row_{y}_col_{x}>{run}" for x in columns) for y in rows)
        tiles = "\n".join(lines) + "\n\n" if rows else ""
        pieces = self.pieces(found["pixel_values"][0])
        return Picture(f"{tiles}{edge}<global-img>{run}{edge}", pieces)

    def features(self, weights: Weights) -> Tensor:
        x, name = self.encoded(weights).flatten(1), "modality_projection.proj"
        project = holding(weights, f"{name}.weight").linear(name, self.width, x.shape[1], False)
        return project(x)[:, None]


class SmolVLMTower(Idefics3Tower):
    processor: ClassVar = "SmolVLMImageProcessorPil"


class Gemma3Tower(_Siglip):
    processor: ClassVar = "Gemma3ImageProcessorPil"
    usual: ClassVar = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    is_bidirectional: ClassVar = True

    def __init__(self, config: Config, width: int) -> None:
        super().__init__(config, width)
        usual = {"image": 262_144, "boi": 255_999, "eoi": 256_000}
        self.token, self.placeholder, self.end = (
            config.count(f"{name}_token_index", config.get(f"{name}_token_id", x), zero=True)
            for name, x in usual.items()
        )
        self.side = math.isqrt(tokens := config.count("mm_tokens_per_image", 256, _ONE_CALL))
        if self.side**2 != tokens or self.patches % self.side:
            raise ModelError(f"{self.patches}² patches can't be pooled into {tokens} tokens")

    def picture(self, processor: Any, image: Any, spell: Spell) -> Picture:
        """As in transformers, a long picture isn't cut into crops."""
        found = processor([image], do_pan_and_scan=False, return_tensors="np")
        run = spell(self.token) * self.side**2
        text = f"\n\n{spell(self.placeholder)}{run}{spell(self.end)}\n\n"
        return Picture(text, self.pieces(found["pixel_values"]))

    def features(self, weights: Weights) -> Tensor:
        x, own = self.encoded(weights).mean(1), holding(weights, "mm_input_projection_weight")
        x = nn.RMSNorm(own.tensor("mm_soft_emb_norm.weight", self.hidden).float() + 1, self.eps)(x)
        matrix = own.tensor("mm_input_projection_weight", self.hidden, self.width)
        return (x @ matrix.float())[:, None]
