"""The part of a model that turns a picture into the embeddings of some tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from numpy.typing import NDArray

from snell import ModelError, Tensor, nn
from snell.models.config import Config
from snell.models.weights import Weights

Spell = Callable[[int], str]  # from a token to its text


@dataclass(frozen=True, eq=False)
class Piece:
    """What the tower takes in one call: a picture, or a tile of one."""

    inputs: Mapping[str, NDArray[Any]]
    rows: int  # of its tokens
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Picture:
    text: str  # that takes the placeholder's place, with a run of `Tower.token` for each piece
    pieces: list[Piece]


class Tower(ABC):
    """It is made from all of config.json, and from the width of the text's embeddings."""

    processor: ClassVar[str]  # the class of transformers' that resizes and normalises an image
    has_coordinates: ClassVar = False  # whether RoPE turns a picture's tokens by row and column
    is_bidirectional: ClassVar = False  # whether each token of a piece attends to all of them
    token: int  # whose embedding is replaced
    placeholder: int  # the token that a chat template writes for a picture
    depth = 1  # features for each token: its embedding, and what is added after the first layers

    def __init__(self, config: Config, width: int) -> None:
        self.identity, self.width = repr((type(self), config.raw)), width

    @abstractmethod
    def picture(self, processor: Any, image: Any, spell: Spell) -> Picture: ...

    @abstractmethod
    def features(self, weights: Weights) -> Tensor:
        """It declares a piece's inputs, and gives (tokens, depth, width)."""


def holding(weights: Weights, part: str) -> Weights:
    """The module that has this tensor. Versions of transformers nest a tower differently."""
    for name in (x for x in weights.stored.tensors if x.endswith(f".{part}")):
        return weights / name.removesuffix(f".{part}")
    raise ModelError(f"the checkpoint lacks its part for images: it has no tensor {part}")


def layer_norm(weights: Weights, name: str, x: Tensor, eps: float) -> Tensor:
    scale, shift = (weights.tensor(f"{name}.{part}", x.shape[-1]) for part in ("weight", "bias"))
    return nn.LayerNorm(scale, shift, eps)(x)


def mixed(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Every patch attends to every other. From (heads, patches, features) to a row for each."""
    scores = queries @ keys.mT / math.sqrt(queries.shape[-1])
    return (scores.softmax(-1) @ values).transpose(0, 1).flatten(1)
