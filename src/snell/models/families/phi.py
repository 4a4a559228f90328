"""Phi-3, Phi-3.5 and Phi-4: Llama, with fused matrices and a RoPE that may turn part of a head."""

from typing import ClassVar

from snell.models.config import Config
from snell.models.families.llama import Llama


class Phi3(Llama):
    usual: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    usual |= {"original_max_position_embeddings": 4096}
    may_have_biases = ()
    turns_part = may_be_traced = True

    def __init__(self, config: Config) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            given = config.section(key).raw
            if given.get("rope_type", given.get("type")) in ("su", "yarn"):  # its older names
                config.raw = {**config.raw, key: {**given, "rope_type": "longrope"}}
        super().__init__(config)

    def read_windows(self, config: Config) -> list[int | None]:
        return [self.read_window()] * self.layers
