"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from typing import ClassVar

from snell.models.config import Config
from snell.models.families.llama import Llama
from snell.models.rope import Rope


class SmolLM3(Llama):
    usual: ClassVar = {"max_position_embeddings": 32_768, "num_key_value_heads": 4}
    usual |= {"rope_theta": 2_000_000, "tie_word_embeddings": True}
    may_be_traced = True

    def turning(self) -> list[bool]:
        """Despite its name, no_rope_layers has a 1 for each layer that has RoPE."""
        period = self.config.count("no_rope_layer_interval", 4)
        usual = [(n + 1) % period for n in range(self.layers)]
        listed = self.config.numbers("no_rope_layers")
        if 0 < len(listed) < self.layers:
            self.config.refuse("no_rope_layers", f": there are {self.layers} layers")
        return [bool(x) for x in (listed or usual)[: self.layers]]

    def read_windows(self, config: Config) -> list[int | None]:
        turning, is_on = self.turning(), config.flag("use_sliding_window")
        return self.by_layer_type(self.read_window(), lambda n: is_on and not turning[n])

    def read_ropes(self, config: Config) -> list[Rope]:
        rope = super().read_ropes(config)[0]
        off = rope.switched_off()
        return [rope if turns else off for turns in self.turning()]
