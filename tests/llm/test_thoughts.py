"""A reasoning model's thought is parted from its answer."""

import re
from itertools import pairwise

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import templates

from snell.llm import thoughts
from snell.llm.thought_forms import Tags
from snell.llm.thoughts import ThoughtReader
from snell.llm.tokenizer import Tokenizer

TAGS = Tags("<think>", "</think>")
PIECES = [*TAGS, "<", "</th", "ink>", "<th", " ", "\n", "a", "b."]


def parted(reader, pieces):
    found = [*map(reader.take, pieces), reader.flush()]
    return "".join(x.thought for x in found), "".join(x.words for x in found)


def tokenizer_with(template, special=()):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    native = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    native.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    native.decoder = tokenizers.decoders.ByteLevel()
    native.add_special_tokens(list(special))
    return Tokenizer("m", native, template, {})


HARMONY = tokenizer_with(templates.HARMONY)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join), st.lists(st.integers(0, 60)))
def test_however_a_text_is_cut_it_is_parted_as_a_whole_one_is(text, cuts):
    whole = re.fullmatch(r"\s*<think>(.*?)(?:</think>\s*(.*))?", text, re.DOTALL)
    expected = (whole[1].strip(), whole[2] or "") if whole else ("", text)
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    assert parted(ThoughtReader(TAGS), pieces) == expected


@pytest.mark.parametrize("special", [(), TAGS])
@pytest.mark.parametrize(
    ("prompt", "begun", "expected"),
    [
        ("Hi\nassistant\n<think>\n", "", ("a", "b")),
        ("What is <think>\nassistant\n", "", ("", " a</think>b")),
        ("Hi\nassistant\n", "<think>So", (" a", "b")),
        ("Hi\nassistant\n", "<think>So.</think>It is", ("", " a</think>b")),
    ],
)
def test_the_prompt_tells_whether_a_thought_is_open(special, prompt, begun, expected):
    tokenizer = tokenizer_with("{# </think> #}", special)
    reader = thoughts.reader(tokenizer, tokenizer.native.encode(prompt + begun).ids, begun)
    assert parted(reader, " a</think>b") == expected


def test_a_model_whose_template_has_no_tags_doesnt_think():
    assert thoughts.reader(tokenizer_with("{{ messages }}", TAGS), [1]) is None


@settings(max_examples=50)
@given(st.lists(st.integers(0, 120)))
def test_a_form_that_only_its_template_shows_is_read_however_it_is_cut(cuts):
    text = (
        "<|channel|>analysis<|message|>Hm <|end|><|start|>assistant"
        "<|channel|>final<|message|>So <|channel|> it is"
    )
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    assert parted(thoughts.reader(HARMONY, [1]), pieces) == ("Hm", "So <|channel|> it is")
