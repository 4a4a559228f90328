"""The tokens that end an answer though a model's settings may not list them."""

from collections.abc import Container, Mapping
from typing import Any

from snell.llm.tokenizer import Tokenizer

_DEEPSEEK = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# llama.cpp ends an answer at each of these that a vocabulary has.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", _DEEPSEEK),
)
# And at these, from the training of code models, unless a file's key of this name gives an id.
INFILL_ENDS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


def spellings(vocabulary: Container[str]) -> list[str]:
    found = {x for x in _ENDS if x in vocabulary}
    if {"<|return|>", "<|call|>"} <= found or {"<|flush|>", "<|calls|>"} <= found:
        found.discard("<|end|>")  # there it ends only a part of an answer
    if "<|tool_response>" in found:
        found.discard("</s>")  # there it is HTML
    return sorted(found)


def of_tokenizer(tokenizer: Tokenizer) -> list[int]:
    """A checkpoint's eos_token, and the ends of turns that its templates write."""
    added = {x.content for x in tokenizer.native.get_added_tokens_decoder().values()}
    templates = tokenizer.templates.sources.values()
    ends = [x for x in spellings(added) if any(x in template for template in templates)]
    if "eos_token" in tokenizer.special:
        ends.append(tokenizer.special["eos_token"])
    return [n for n in map(tokenizer.native.token_to_id, ends) if n is not None]


def added_to(settings: Mapping[str, Any], ends: list[int]) -> dict[str, Any]:
    """Generation settings whose eos_token_id has these too."""
    own = settings.get("eos_token_id")
    listed = [] if own is None else own if isinstance(own, list) else [own]
    more = [x for x in dict.fromkeys(ends) if x not in listed]
    return {**settings, "eos_token_id": listed + more}
