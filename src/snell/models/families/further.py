"""A model's own head for further tokens: one more layer, from a token and the state before it."""

import re
from typing import ClassVar

import snell
from snell import Tensor, nn
from snell.models.families.llama import Llama
from snell.models.step import Step
from snell.models.stored import Checkpoint
from snell.models.weights import Weights


class WithFurtherHead(Llama):
    """The layer is stored after the others, and is like the last. It is used only to draft."""

    may_be_traced: ClassVar = True

    def is_spare(self, name: str) -> bool:
        found = re.search(r"^(?:blk|(?:\w+\.)*layers)\.(\d+)\.", name)
        return name.startswith("mtp.") or bool(found and int(found[1]) >= self.layers)

    def has_further_head(self, stored: Checkpoint) -> bool:
        return stored.rename(f"model.layers.{self.layers}.eh_proj.weight") in stored.tensors

    def further(self, weights: Weights, step: Step, before: Tensor) -> tuple[Tensor, Tensor]:
        """From what the head read before each token, to what it would read after the last one,
        and the logits of that."""
        own, shape = weights / f"model.layers.{self.layers}", (self.vocabulary, self.hidden)
        has_table = own.has("embed_tokens.weight")
        table = (
            nn.Embedding(own.matrix("embed_tokens", *shape)) if has_table else self.table(weights)
        )
        both = [self.norm(own, "enorm", table(step.tokens)), self.norm(own, "hnorm", before)]
        x = own.linear("eh_proj", self.hidden, 2 * self.hidden, bias=False)(snell.cat(both, -1))
        x = self.further_layer(own, x, step)[-1]
        if own.has("shared_head.norm.weight"):
            x = self.norm(own, "shared_head.norm", x)
        else:
            x = self.norm(weights / "model", "norm", x)
        if own.has("shared_head.head.weight"):
            return x, own.linear("shared_head.head", *shape, bias=False)(x)
        return x, self.head(weights, x)

    def further_layer(self, weights: Weights, x: Tensor, step: Step) -> Tensor:
        last = self.layers - 1
        normed = self.norm(weights, "input_layernorm", x)
        x = x + self.attention(weights / "self_attn", normed, step, last)
        normed = self.norm(weights, "post_attention_layernorm", x)
        return x + self.feed_forward(weights / "mlp", normed, last)
