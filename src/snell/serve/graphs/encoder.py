"""A program and a tokenizer that together turn a text into a vector."""

from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from snell import ArgumentError
from snell.ir.dtypes import Array
from snell.llm.tokenizer import encoded, require_text
from snell.serve.graphs.interface import Arrays, Interface
from snell.serve.replies import RefusedError, invalid

POOLINGS = "mean", "cls"
MASK, SEGMENTS = "attention_mask", "token_type_ids"
_OUTPUTS = "embedding", "sentence_embedding", "last_hidden_state"  # the first that is there counts


class Encoder:
    def __init__(self, interface: Interface, tokenizer: Path, pooling: str | None) -> None:
        try:
            self.native = tokenizers.Tokenizer.from_str(tokenizer.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise ArgumentError(f"the tokenizer isn't a tokenizer.json in UTF-8: {error}") from None
        self.native.no_truncation()
        self.native.no_padding()
        self.longest_token = max(map(len, self.native.get_vocab()), default=1)
        self.inputs, self.pooling = interface.inputs, pooling
        ids = [x for name, x in self.inputs.items() if name not in (MASK, SEGMENTS)]
        if len(ids) != 1 or not ids[0].dtype.is_integer or len(ids[0].shape) not in (1, 2):
            raise ArgumentError(
                f"an encoder takes a row or a batch of token ids, and perhaps {MASK} and "
                f"{SEGMENTS}; this program takes {list(self.inputs)}"
            )
        self.ids, (*batch, self.length) = ids[0].name, ids[0].shape
        self.ndim = len(batch) + 1
        if batch and batch[0].lo > 1:
            raise ArgumentError(f"an encoder must take a batch of one, not of {batch[0].lo}")
        if self.length.is_constant and MASK not in self.inputs:
            raise ArgumentError(f"an encoder of one length needs the input {MASK}, to pad a text")
        self._find_output(interface)

    def _find_output(self, interface: Interface) -> None:
        if self.pooling not in (None, *POOLINGS):
            raise ArgumentError(f"pooling is {' or '.join(POOLINGS)}, not {self.pooling!r}")
        outputs = interface.outputs
        names = [x for x in _OUTPUTS if x in outputs][:1] or list(outputs)
        if len(names) != 1:
            raise ArgumentError(f"of the outputs {names}, one must be named {_OUTPUTS[0]!r}")
        self.output, node = names[0], outputs[names[0]]
        own = node.shape[self.ndim - 1 :]
        is_per_token = len(own) == 2 and own[0] == self.length
        if not (node.dtype.is_float and (is_per_token or len(own) == 1) and own[-1].is_constant):
            raise ArgumentError(f"{self.output!r} is {node.dtype}{list(node.shape)}: no embedding")
        if is_per_token != bool(self.pooling):
            advice = "give --pooling mean or cls" if is_per_token else "leave out --pooling"
            each = "token" if is_per_token else "text"
            raise ArgumentError(f"{self.output!r} has a vector for each {each}: {advice}")
        self.features = own[-1].lo

    def tokens(self, text: str | list[int]) -> list[int]:
        most = self.length.hi
        if isinstance(text, str) and len(text) <= most * self.longest_token:
            text = encoded(self.native, require_text(text, "the input"), special=True)
        if isinstance(text, str) or len(text) > most:
            message = f"an input has more tokens than the model's {most}"
            raise RefusedError(400, message, "context_length_exceeded", "input")
        fewest = 1 if MASK in self.inputs else max(self.length.lo, 1)
        if len(text) < fewest:
            raise invalid("input", f"an input has {len(text)} tokens, and needs {fewest}")
        if not self.inputs[self.ids].dtype.holds((0, max(text))):
            raise invalid("input", f"the model has no token {max(text)}")
        return text

    def arguments(self, tokens: list[int]) -> dict[str, Array]:
        padding = [0] * (self.length.lo - len(tokens))
        rows = {self.ids: tokens, MASK: [1] * len(tokens), SEGMENTS: [0] * len(tokens)}
        return {
            name: np.array(rows[name] + padding, x.dtype.numpy, ndmin=self.ndim)
            for name, x in self.inputs.items()
        }

    def embedding(self, outputs: Arrays, tokens: int) -> NDArray[np.float32]:
        """What is pooled here is scaled to length 1."""
        found = outputs[self.output].astype(np.float32).reshape(-1, self.features)
        if not self.pooling:
            return np.asarray(found[0])
        vector = found[: tokens if self.pooling == "mean" else 1].mean(0)
        return np.asarray(vector / max(np.linalg.norm(vector), 1e-12), np.float32)
