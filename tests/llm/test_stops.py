"""From tokens to text, and where that text ends."""

import itertools

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

from snell.llm.decoding.settings import Sampling
from snell.llm.engine import Text
from snell.llm.generation import Answer
from snell.llm.sampling import Sampler
from snell.llm.text.decoder import Decoder
from snell.llm.text.stops import Stops

SPECIAL = "<|turn|>", "<|end|>"


def byte_level(pieces):
    """A tokenizer that has these runs of bytes and special tokens, and their ids."""
    letters = bytes_to_unicode()
    spelled = [x if x in SPECIAL else "".join(letters[n] for n in x) for x in pieces]
    vocabulary = {x: n for n, x in enumerate(dict.fromkeys([*SPECIAL, *spelled]))}
    native = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    native.decoder = tokenizers.decoders.ByteLevel()
    native.add_special_tokens(list(SPECIAL))
    return native, [vocabulary[x] for x in spelled]


def answered(pieces, stop, max_tokens=None):
    """The text, the tokens that it took, and why it ended."""
    native, tokens = byte_level(pieces)
    text = Text([0], Sampler(Sampling(stop=stop), None), shares=False)
    answer, said = Answer(text, Decoder(native, []), frozenset({1}), max_tokens, 99), ""
    for token in itertools.takewhile(lambda _: answer.finish_reason is None, tokens):
        said += answer.take(token)
    assert said == answer.text
    return answer.text, len(answer.token_ids), answer.finish_reason


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2)
)
def test_text_ends_before_the_first_stop_string_that_is_complete(pieces, strings):
    stops, so_far = Stops(strings), ["", *itertools.accumulate(pieces)]
    text = next((x for x in so_far if any(stop in x for stop in strings)), so_far[-1])
    end = min((text.find(x) for x in strings if x in text), default=len(text))
    assert "".join(map(stops.step, pieces)) + stops.held == text[:end]


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|turn|>", "one\n", 2),
        ("\n<|turn|>user", "one", 3),
        ("<|tu", "one\n", 2),
        ("e\nus", "on", 3),
        ("r<|end|>", "one\nuse", 4),
        ("<|turn|>system", "one\nuser", 4),
    ],
)
def test_a_stop_string_may_spell_a_silent_token_or_pass_over_one(stop, text, count):
    assert answered([b"one\n", "<|turn|>", b"user", "<|end|>"], stop) == (text, count, "stop")


def test_a_stop_string_counts_beside_an_unfinished_character():
    assert answered([b"a;\xe6", b"\x97\xa5"], ";") == ("a", 1, "stop")
    assert answered([b"a\xe6", b"\x97\xa5\xe6", b"\x97\xa5"], "日") == ("a", 2, "stop")
    assert answered([b"a\xe6"], "\ufffd", max_tokens=1) == ("a", 1, "stop")


_SCRAPS = [x.encode() for x in ("a", " ", "é", "日", "🙂", "\ufffd")] + [b"\xff", b"\xe6", b"\x97"]


@given(st.lists(st.sampled_from(_SCRAPS), max_size=60), st.integers(1, 4), st.integers(1, 4))
def test_streamed_bytes_are_what_the_tokenizer_decodes_whole(scraps, first, size):
    data = b"x" + b"".join(scraps)
    pieces = [data[:first], *(data[n : n + size] for n in range(first, len(data), size))]
    native, tokens = byte_level([*pieces[:2], "<|turn|>", *pieces[2:]])
    decoder = Decoder(native, [])
    assert "".join(map(decoder.step, [*tokens, 9999])) + decoder.flush() == native.decode(tokens)


def test_a_special_token_is_silent_unless_it_is_to_be_spelled():
    native, tokens = byte_level([b"a", *SPECIAL])
    decoder = Decoder(native, [])
    decoder.spell(["<|end|>", "no token"])
    assert [decoder.step(x) for x in tokens] == ["a", "", "<|end|>"]
    assert [decoder.silent(x) for x in tokens] == ["", "<|turn|>", ""]
