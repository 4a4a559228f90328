"""A model in a GGUF file. Only those who have one wait to import the `gguf` package."""

from snell.llm import gguf_tokenizer
from snell.llm.decoding.defaults import Defaults
from snell.llm.sources.source import Built, default_kv_dtype
from snell.llm.tokenizer import Tokenizer
from snell.models.families.llama import Llama
from snell.models.files import Files
from snell.models.gguf import model, reader
from snell.models.stored import Checkpoint


class Gguf(Built):
    model: Llama

    def __init__(
        self,
        files: Files,
        quant: str,
        context: int | None,
        kv_dtype: str | None,
        device: str | None,
    ) -> None:
        self.header = reader.read(str(files.single), files.shard)
        tensors = self.header.tensors.values()
        is_quantised = quant == "auto" and any(x.kind for x in tensors)
        usual = "f16" if is_quantised else default_kv_dtype(quant)
        form = quant, context, kv_dtype or usual, device
        stored = sum(x.nbytes for x in tensors)
        super().__init__(files.model, model.family(self.header), stored, *form)

    def read_tokenizer(self) -> Tokenizer:
        return gguf_tokenizer.tokenizer(self.header)

    def read_defaults(self) -> Defaults:
        return Defaults.parse(gguf_tokenizer.generation_config(self.header))

    def checkpoint(self) -> Checkpoint:
        stored = model.checkpoint(self.header, self.model)
        if self.adapter is None:
            return stored
        return model.adapted(stored, self.header, self.model, self.adapter)
