"""A checkpoint: a config.json, a tokenizer.json and safetensors files."""

from snell.llm import end_tokens, tokenizer
from snell.llm.decoding.defaults import Defaults, checkpoint_settings
from snell.llm.sources.source import Built, default_kv_dtype
from snell.llm.tokenizer import Tokenizer
from snell.models import checkpoint, prequantised
from snell.models.decoder import Decoder
from snell.models.files import Files
from snell.models.stored import Checkpoint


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
        return tokenizer.read(self.files)

    def read_defaults(self) -> Defaults:
        stored = self.files.json("generation_config.json")
        found = (x.get("eos_token_id") for x in (stored, self.raw, self.model.settings))
        settings = checkpoint_settings(stored, self.raw)
        settings["eos_token_id"] = next((x for x in found if x is not None), [])
        ends = end_tokens.of_tokenizer(self.tokenizer)
        return Defaults.parse(end_tokens.added_to(settings, ends))

    def checkpoint(self) -> Checkpoint:
        return checkpoint.read(self.files)
