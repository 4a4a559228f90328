"""Texts that are too long to tokenise at once."""

import random
from itertools import chain
from pathlib import Path

import pytest
import tokenizers
import torch
from support import tiny_llama
from tokenizers import normalizers, pre_tokenizers, processors

import snell.llm
from snell.llm import room
from snell.llm.text import long_text
from snell.llm.tokenizer import Tokenizer

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8")


def trained(kind):
    native = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "sentencepiece":  # which puts a space first, and doesn't split words
        native.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        digits = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
        native.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(False)])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False
    )
    native.train_from_iterator([*PROSE.splitlines(), *["12121212 aaaaaaaa 東京🙂"] * 50], trainer)
    native.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return native


@pytest.mark.parametrize("kind", ["sentencepiece", "bytes"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(kind):
    native, scraps = (
        trained(kind),
        [PROSE[:5000], "12" * 3001, "a" * 7001, " " * 5000, "東京🙂" * 999, "</s>"],
    )
    for seed in range(3):
        text = "".join(random.Random(seed).sample(scraps * 2, k=12))
        pieces = (text[n : n + 4999] for n in range(0, len(text), 4999))
        assert list(chain(*long_text.tokens(native, pieces))) == native.encode(text).ids


def test_a_long_prompt_that_just_fits_is_taken():
    native, text = trained("sentencepiece"), (PROSE * 99)[: 3 * room.PIECE]
    context = len(native.encode(text, add_special_tokens=False))
    assert room.joined(Tokenizer("", native, None, {}), room.pieces_of(text), context) == text


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, text: model.generate(text),
        lambda model, text: model.generate(text, raw=True),
        lambda model, text: model.generate("Hi", system=text),
        lambda model, text: model.chat(text),
        lambda model, text: model.chat().send(text),
    ],
)
def test_an_overlong_text_is_refused_before_it_is_tokenised_whole(tiny, ask):
    with pytest.raises(snell.ArgumentError, match="has over 64 tokens, and the context holds 64"):
        ask(snell.llm.load(tiny, device="reference", context=64), "word " * 100_000)


def test_a_prompt_must_leave_room_for_an_answer(tiny):
    model = snell.llm.load(tiny, device="reference", context=4)
    with pytest.raises(snell.ArgumentError, match="no room for an answer"):
        model.generate("abc", raw=True)
    assert len(model.generate("abc", raw=True, max_tokens=0).prompt_token_ids) == 4


@pytest.mark.parametrize("context", [2, 16])
def test_perplexity_has_shorter_windows_in_a_short_context(tiny, context):
    model, text = (
        snell.llm.load(tiny, device="reference", context=context),
        "Light bends at an edge.",
    )
    tokens, losses = model._source.tokenizer.encode(text, raw=True), []
    for window in (tokens[n : n + context] for n in range(0, len(tokens), context)):
        logits = torch.tensor(tiny_llama.logits(tiny, window))
        losses.append(
            torch.nn.functional.cross_entropy(
                logits[:-1], torch.tensor(window[1:]), reduction="none"
            )
        )
    with pytest.warns(UserWarning, match=f"windows have {context} tokens"):
        assert model.perplexity(text) == pytest.approx(
            torch.cat(losses).mean().exp().item(), rel=1e-5
        )
