"""A model's own head for further tokens: one more layer, from a token and the state before it."""

import re
from collections.abc import Callable
from typing import ClassVar

import snell
from snell import Tensor, nn
from snell.models.decoder import Cached, FurtherHead
from snell.models.families.llama import Llama
from snell.models.step import Hidden, Step
from snell.models.stored import Checkpoint
from snell.models.weights import Weights


class WithFurtherHead(Llama):
    """The layer is stored after the others, and is like the last. It is used only to draft."""

    may_be_traced: ClassVar = True

    def is_spare(self, name: str) -> bool:
        found = re.search(r"^(?:blk|(?:\w+\.)*layers)\.(\d+)\.", name)
        return name.startswith("mtp.") or bool(found and int(found[1]) >= self.layers)

    def further_head(self, read: Callable[[], Checkpoint]) -> FurtherHead | None:
        stored = read()
        if stored.rename(f"model.layers.{self.layers}.eh_proj.weight") not in stored.tensors:
            return None
        last = self.layers - 1
        width = self.mixer_width(last) + 3 * self.width(last) + 2 * self.hidden
        cached = Cached(max(x.elements for x in self.caches) + self.hidden, None)
        head = self.hidden * self.vocabulary
        share = 1 / self.layers + head / self.parameters
        return FurtherHead(self.further, width * self.hidden, cached, share)

    def further(self, weights: Weights, step: Step) -> Tensor:
        """Each token stands at the position before its own. The logits are for the token after
        the last, and what they come from is kept for a call that goes on with that token."""
        kept = Hidden(weights.graph, step.pool, self.hidden)
        before = kept.read(step.positions)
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
        kept.write(step.positions[-1:] + 1, x[None])
        if own.has("shared_head.head.weight"):
            return own.linear("shared_head.head", *shape, bias=False)(x)
        return self.head(weights, x)

    def further_layer(self, weights: Weights, x: Tensor, step: Step) -> Tensor:
        last = self.layers - 1
        normed = self.norm(weights, "input_layernorm", x)
        x = x + self.attention(weights / "self_attn", normed, step, last)
        normed = self.norm(weights, "post_attention_layernorm", x)
        return x + self.feed_forward(weights / "mlp", normed, last)
