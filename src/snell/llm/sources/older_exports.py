"""An export with no `chat_bos` key lacks BOS and some ends, which its tokenizer still shows."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tokenizers

from snell.llm import end_tokens
from snell.llm.tokenizer import UNUSED, Tokenizer


def _added_by_gguf(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The tokens that a GGUF file asked for around a text, or None if it was a checkpoint.

    Only snell's rebuilt tokenizers call them `bos` and `eos`, and only transformers signs settings.
    """
    processor = tokenizer.native.post_processor
    if processor is None or "transformers_version" in settings or "do_sample" not in settings:
        return None
    added = json.loads(processor.__getstate__()).get("special_tokens")
    return added if added is not None and added.keys() <= {"bos", "eos"} else None


def completed(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> Tokenizer:
    if (added := _added_by_gguf(tokenizer, settings)) is None:
        return tokenizer
    bos = added["bos"]["ids"][0] if "bos" in added else None
    return replace(tokenizer, native=_without_gaps(tokenizer.native), chat_bos=bos)


def ends(tokenizer: Tokenizer, settings: Mapping[str, Any]) -> list[int]:
    if _added_by_gguf(tokenizer, settings) is None:
        return end_tokens.of_tokenizer(tokenizer)
    vocabulary = tokenizer.native.get_vocab()
    infill = (x for spellings in end_tokens.INFILL_ENDS.values() for x in spellings)
    return [vocabulary[x] for x in (*end_tokens.spellings(vocabulary), *infill) if x in vocabulary]


def _without_gaps(native: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The unused tokens of a GGUF file were left out, and a grammar needs every id."""
    ids = set(native.get_vocab().values())
    gaps = {f"{UNUSED}{n}": n for n in range(max(ids, default=0)) if n not in ids}
    if not gaps:
        return native
    described = json.loads(native.to_str())
    described["model"]["vocab"] |= gaps
    filled = tokenizers.Tokenizer.from_str(json.dumps(described))
    filled.add_special_tokens(list(gaps))
    return filled
