"""A checkpoint: a config.json, a tokenizer.json and safetensors files."""

from copy import copy
from functools import cached_property
from typing import Self

from snell import ArgumentError, ModelError
from snell.driver import settings
from snell.llm import end_tokens, tokenizer
from snell.llm.decoding.defaults import Defaults, checkpoint_settings
from snell.llm.pictures.eyes import Eyes
from snell.llm.sources.source import Built, default_kv_dtype
from snell.llm.tokenizer import Tokenizer
from snell.models import adapters, checkpoint, prequantised
from snell.models.config import Config
from snell.models.decoder import Decoder
from snell.models.families.llama import Llama
from snell.models.files import Files
from snell.models.stored import Checkpoint
from snell.models.towers import TOWERS


class Folder(Built):
    """The weights of a family's are fetched last."""

    def __init__(
        self,
        files: Files,
        model: Decoder,
        quant: str,
        context: int | None,
        kv_dtype: str | None,
        device: str | None,
    ) -> None:
        self.files, self.raw = files, files.json("config.json", required=True)
        width = 4 if (self.raw.get("dtype") or self.raw.get("torch_dtype")) == "float32" else 2
        method = prequantised.method_of(self.raw)
        stored = model.parameters * (method.bits + 1) // 8 if method else model.parameters * width
        usual = "f16" if method and quant == "auto" else default_kv_dtype(quant)
        super().__init__(files.model, model, stored, quant, context, kv_dtype or usual, device)

    def read_tokenizer(self) -> Tokenizer:
        """An adapter may come with its own."""
        is_own = self.adapter and not self.adapter.single and self.adapter.find("tokenizer.json")
        return tokenizer.read(self.adapter if self.adapter and is_own else self.files)

    def read_defaults(self) -> Defaults:
        stored = self.files.json("generation_config.json")
        found = (x.get("eos_token_id") for x in (stored, self.raw, self.model.settings))
        own = checkpoint_settings(stored, self.raw)
        own["eos_token_id"] = next((x for x in found if x is not None), [])
        ends = end_tokens.of_tokenizer(self.tokenizer)
        return Defaults.parse(end_tokens.added_to(own, ends))

    def checkpoint(self) -> Checkpoint:
        stored = checkpoint.read(self.files)
        return adapters.from_peft(stored, self.adapter) if self.adapter else stored

    @cached_property
    def eyes(self) -> Eyes:
        kind = TOWERS.get(self.raw["model_type"])
        if kind is None or not (isinstance(self.model, Llama) and self.raw.get("vision_config")):
            return super().eyes
        tower = kind(Config(self.raw), self.model.hidden)
        return Eyes(tower, self.files, self.tokenizer, self.checkpoint)

    def with_pictures(self, budget: float | None, threads: int | None) -> Self:
        """If its tower is refused, it still reads text. An image then gets the error."""
        try:
            self.eyes.settings = settings.resolve(self.device, budget, threads)
        except (ArgumentError, ModelError):
            return self
        twin = copy(self)
        twin.extras = self.extras._replace(tower=self.eyes.tower)
        return twin
