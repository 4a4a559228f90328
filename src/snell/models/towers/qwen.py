"""The tower of Qwen3-VL and Qwen3.5, which takes a picture of any size whole."""

import math
from typing import Any, ClassVar

import numpy as np

import snell
from snell import ArgumentError, Tensor, nn
from snell.models.config import Config
from snell.models.families.llama import ACTIVATIONS, in_heads
from snell.models.towers.tower import Picture, Piece, Spell, Tower, holding, layer_norm, mixed
from snell.models.weights import Weights

MOST_TOKENS = 16_384  # of one picture
_EPS = 1e-6


class Qwen35Tower(Tower):
    processor: ClassVar = "Qwen2VLImageProcessorPil"
    has_coordinates: ClassVar = True
    usual_token: ClassVar = 248_056

    def __init__(self, config: Config, width: int) -> None:
        super().__init__(config, width)
        self.token = self.placeholder = config.count("image_token_id", self.usual_token, zero=True)
        own = config.section("vision_config")
        self.hidden, self.heads = own.count("hidden_size", 1152), own.count("num_heads", 16)
        self.inner = own.count("intermediate_size", 4304)
        self.layers = own.count("depth", 27, most=1 << 12)
        self.activation = own.choice("hidden_act", "gelu_pytorch_tanh", ACTIVATIONS)
        patch = own.count("patch_size", 16)
        self.kernel = 3, own.count("temporal_patch_size", 2), patch, patch
        self.merge = own.count("spatial_merge_size", 2)  # patches along the side of a token
        self.places = own.count("num_position_embeddings", 2304)
        self.theta = own.section("rope_parameters").number("rope_theta", 10_000)
        self.tapped = self.read_tapped(own)
        self.depth = 1 + len(self.tapped)

    def read_tapped(self, config: Config) -> list[float]:
        """The layers whose results go to the text's first layers too."""
        return []

    def picture(self, processor: Any, image: Any, spell: Spell) -> Picture:
        """The patches of a token follow each other."""
        found, merge = processor([image], return_tensors="np"), self.merge
        sides = found["image_grid_thw"][0, 1:]
        rows, columns = (sides // merge).tolist()
        if rows * columns > MOST_TOKENS:
            raise ArgumentError(f"it takes {rows * columns:,} tokens, of at most {MOST_TOKENS:,}")
        grid = np.indices(sides, np.float32).reshape(2, rows, merge, columns, merge)
        inputs = {
            "pixels": found["pixel_values"].reshape(rows * columns, merge**2, -1),
            "places": grid.transpose(1, 3, 2, 4, 0).reshape(rows * columns, merge**2, 2),
            "sides": sides,
        }
        piece = Piece({name: x.astype(np.float32) for name, x in inputs.items()}, rows, columns)
        return Picture(spell(self.token) * piece.tokens, [piece])

    def features(self, weights: Weights) -> Tensor:
        graph, own = weights.graph, holding(weights, "patch_embed.proj.weight")
        each = graph.dim("tokens", min=1, max=MOST_TOKENS), self.merge**2
        pixels = graph.input("pixels", (*each, math.prod(self.kernel))).flatten(0, 1)
        places = graph.input("places", (*each, 2)).flatten(0, 1)
        kernel = own.take(own.name("patch_embed.proj.weight"), self.hidden, *self.kernel)
        x = own.product(kernel.reshaped(self.hidden, math.prod(self.kernel)))(pixels)
        x = x + own.tensor("patch_embed.proj.bias", self.hidden).float()
        x = x + self.embedded(own, places, graph.input("sides", (2,)))
        rotate, deep = self.rotary(places), []
        for n in range(self.layers):
            x = self.layer(own / f"blocks.{n}", x, rotate)
            if n in self.tapped:
                merger = own / f"deepstack_merger_list.{self.tapped.index(n)}"
                deep.append(self.merged(merger, layer_norm(merger, "norm", self.rows(x), _EPS)))
        merger = own / "merger"
        last = self.merged(merger, self.rows(layer_norm(merger, "norm", x, _EPS)))
        return snell.stack([last, *deep], 1)

    def embedded(self, weights: Weights, places: Tensor, sides: Tensor) -> Tensor:
        """A square of embeddings is stretched over the picture, and each patch blends four."""
        table = nn.Embedding(weights.tensor("pos_embed.weight", self.places, self.hidden))
        side = math.isqrt(self.places)
        exact = (places * (side - 1) / (sides - 1).clamp(min=1))[..., None]
        near = exact.floor() + snell.arange(2, dtype=snell.f32)
        y, x = near.to(snell.i32).clamp(0, side - 1).unbind(1)
        y_share, x_share = (1 - (exact - near).abs()).unbind(1)
        shares = y_share[:, :, None] * x_share[:, None]
        return (table(y[:, :, None] * side + x[:, None]) * shares[..., None]).sum((1, 2))

    def rotary(self, places: Tensor) -> nn.Rotary:
        """Half of the pairs turn by the row, and half by the column."""
        pairs = self.hidden // self.heads // 4
        frequencies = np.tile(self.theta ** -(np.arange(pairs) / pairs), 2).astype(np.float32)
        return nn.Rotary(places.repeat_interleave(pairs, 1), Tensor._tensor(frequencies))

    def layer(self, weights: Weights, x: Tensor, rotate: nn.Rotary) -> Tensor:
        hidden, normed = self.hidden, layer_norm(weights, "norm1", x, _EPS)
        project = weights.linears("attn.qkv", dict.fromkeys("qkv", hidden), hidden, True)
        q, k, v = (in_heads(project(name)(normed), hidden // self.heads) for name in "qkv")
        x = x + weights.linear("attn.proj", hidden, hidden, True)(mixed(rotate(q), rotate(k), v))
        up = weights.linear("mlp.linear_fc1", self.inner, hidden, True)
        down = weights.linear("mlp.linear_fc2", hidden, self.inner, True)
        return x + down(self.activation(up(layer_norm(weights, "norm2", x, _EPS))))

    def rows(self, x: Tensor) -> Tensor:
        """One for each token."""
        return x.reshape(-1, self.hidden * self.merge**2)

    def merged(self, weights: Weights, x: Tensor) -> Tensor:
        wide = x.shape[-1]
        up = weights.linear("linear_fc1", wide, wide, True)
        return weights.linear("linear_fc2", self.width, wide, True)(up(x).gelu())


class Qwen3VLTower(Qwen35Tower):
    usual_token: ClassVar = 151_655

    def read_tapped(self, config: Config) -> list[float]:
        config.raw = {"deepstack_visual_indexes": [8, 16, 24], **config.raw}
        tapped = config.numbers("deepstack_visual_indexes")
        if not set(tapped) <= set(range(self.layers)) or len(set(tapped)) < len(tapped):
            config.refuse("deepstack_visual_indexes", f": there are {self.layers} layers")
        return tapped
