"""Prepares a prompt's images as the model's own files say, and runs its tower on them."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import snell
from snell import ArgumentError, ModelError, Program
from snell.driver import building
from snell.driver.settings import Settings
from snell.llm.pictures import images
from snell.llm.pictures.sight import Sight
from snell.llm.text.authorship import joined, own, split_at_own
from snell.llm.tokenizer import Tokenizer
from snell.models.files import Files
from snell.models.stored import Checkpoint
from snell.models.towers.tower import Picture, Piece, Tower
from snell.models.traced.recalling import require_extra
from snell.models.weights import Weights
from snell.store.weight_cache import Origin

MOST_IMAGES = 32  # in one prompt


class Eyes:
    """The tower is compiled when it is first needed, with the `settings` of the model's program."""

    settings: Settings

    def __init__(
        self, tower: Tower, files: Files, tokenizer: Tokenizer, stored: Callable[[], Checkpoint]
    ) -> None:
        self.tower, self._files, self._tokenizer, self._stored = tower, files, tokenizer, stored

    def pictures(self, given: Sequence[images.Given], context: int) -> list[Picture]:
        if len(given) > MOST_IMAGES:
            raise ArgumentError(f"a prompt has at most {MOST_IMAGES} images, not {len(given)}")
        require_extra("the prompt has an image", "PIL", "torch", "transformers")
        found: list[Picture] = []
        for number, image in enumerate(given, 1):
            name = os.fspath(image) if isinstance(image, str | os.PathLike) else number
            try:
                pixels = images.decoded(image)
                found.append(self.tower.picture(self._processor, pixels, self._spelled))
            except (ArgumentError, ValueError) as error:  # the processor refuses some shapes
                raise ArgumentError(f"the image {name} is refused: {error}") from None
            if (tokens := sum(x.tokens for each in found for x in each.pieces)) > context:
                raise ArgumentError(
                    f"the images take {tokens} tokens or more, and the context holds {context}"
                )
        return found

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """A chat's prompt, in which each placeholder of the template's has become a picture."""
        first, *rest = split_at_own(text, self._spelled(self.tower.placeholder))
        if len(rest) != len(pictures):
            raise ModelError(
                f"the chat template of {self._files.model} shows {len(rest)} of the "
                f"{len(pictures)} images: put them into messages from the user"
            )
        parts = [first]
        for picture, after in zip(pictures, rest, strict=True):
            parts += own(picture.text), after
        return joined(parts)

    def sight(self, pictures: Sequence[Picture], tokens: Sequence[int]) -> Sight:
        pieces = [x for picture in pictures for x in picture.pieces]
        return Sight(self.tower, self._look, pieces, tokens)

    def _look(self, piece: Piece) -> NDArray[np.float32]:
        return self.program["main"](**piece.inputs)["features"]

    @cached_property
    def program(self) -> Program:
        """Its weights stay as they are stored: they are few, and sensitive to rounding."""
        stored = self._stored()

        def trace() -> building.Functions:
            weights = Weights(snell.Graph(), stored, "none")
            weights.graph.output("features", self.tower.features(weights))
            weights.require_adapters_used(for_pictures=True)
            return {"main": weights.graph._function()}

        identity = repr((self.tower.identity, stored.tensors, stored.adapters))
        return building.build_known(identity, trace, self.settings, Origin(stored.files, "tower"))

    @cached_property
    def _processor(self) -> Any:
        import transformers

        nested = self._files.json("processor_config.json").get("image_processor")
        given = nested or self._files.json("preprocessor_config.json", required=True)
        try:
            return getattr(transformers, self.tower.processor).from_dict(given)
        except Exception as error:  # it raises nothing narrower
            problem = f"transformers refuses the image processor of {self._files.model}"
            raise ModelError(f"{problem}: {error}") from None

    def _spelled(self, token: int) -> str:
        if (text := self._tokenizer.native.id_to_token(token)) is None:
            raise ModelError(f"the tokenizer of {self._files.model} lacks the image token {token}")
        return str(text)
