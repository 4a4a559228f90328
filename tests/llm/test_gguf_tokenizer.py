import io
import json
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from snell.llm import gguf_tokenizer
from snell.llm.decoding.defaults import Defaults
from snell.llm.decoding.settings import Sampling
from snell.models.gguf.reader import Header

Kind = gguf.TokenType
CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8").splitlines()
CORPUS += ["It's 2026, naïve café: 12345 東京!", "WE'LL  go\tOn"] * 9
PARTS = [
    *" ".join(CORPUS).split()[::3],
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "🙂",
    "e\u0301",
    "'S",
    "4567",
]
TEXTS = st.lists(st.sampled_from(PARTS) | st.just(" ") | st.text(max_size=3)).map("".join)


def rebuilt(template=None, **keys):
    metadata = {f"tokenizer.ggml.{key}": x for key, x in keys.items()}
    metadata["tokenizer.chat_template"] = template
    return gguf_tokenizer.tokenizer(Header(Path("test.gguf"), metadata, {}))


@pytest.fixture(scope="module", params=[True, False], ids=["prefixed", "bare"])
def pieces(request):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=request.param,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tests = {
        Kind.CONTROL: oracle.is_control,
        Kind.UNKNOWN: oracle.is_unknown,
        Kind.BYTE: oracle.is_byte,
    }
    return oracle, rebuilt(
        model="llama",
        tokens=[oracle.id_to_piece(n) for n in range(600)],
        scores=[oracle.get_score(n) for n in range(600)],
        token_type=[next((x for x in tests if tests[x](n)), Kind.NORMAL) for n in range(600)],
        bos_token_id=1,
        add_space_prefix=request.param,
    )


@given(TEXTS)
def test_sentencepiece_agrees_with_its_library(pieces, text):
    oracle, ours = pieces
    assert (tokens := ours.encode(text, raw=True)) == oracle.encode(text, add_bos=True)
    decoder = ours.decoder(continues=False)
    assert "".join(map(decoder.step, tokens)) + decoder.flush() == oracle.decode(tokens)


@pytest.fixture(scope="module", params=["gpt-2", "qwen2"])
def pairs(request):
    """Its merges cross every boundary, so a text that is split wrongly gets other tokens."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trained.train_from_iterator(CORPUS, 700, min_frequency=1, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    kind = {"gpt-2": transformers.GPT2Tokenizer, "qwen2": transformers.Qwen2Tokenizer}[
        request.param
    ]
    return kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"]))), rebuilt(
        model="gpt2",
        pre=request.param,
        tokens=sorted(model["vocab"], key=model["vocab"].get),
        merges=[" ".join(x) for x in model["merges"]],
    )


@given(TEXTS)
def test_byte_pairs_agree_with_transformers(pairs, text):
    oracle, ours = pairs
    assert ours.encode(text, raw=True) == oracle(text).input_ids


def test_control_tokens_are_whole_and_silent():
    tokens = ["<eos>", "<end_of_turn>", "<|im_end|>", "<think>", "a", "[PAD5]"]
    types = [Kind.CONTROL] * 3 + [Kind.USER_DEFINED, Kind.NORMAL, Kind.UNUSED]
    ours = rebuilt(
        model="gpt2", tokens=tokens, token_type=types, eos_token_id=0, add_eos_token=True
    )
    assert ours.encode("<think>a<end_of_turn>", raw=True) == [3, 4, 1, 0]
    assert ours.native.decode([3, 4, 1, 5]) == "<think>a"


def ends(tokens, **keys):
    metadata = {f"tokenizer.ggml.{key}": x for key, x in (keys | {"tokens": tokens}).items()}
    found = gguf_tokenizer.generation_config(Header(Path(), metadata, {}))["eos_token_id"]
    return {tokens[n] for n in found}


def test_an_answer_ends_where_it_does_in_llama_cpp():
    known = ["<eos>", "</s>", "<|im_end|>", "<|end|>", "<EOT>", "<|fim_pad|>", "<|repo_name|>"]
    assert ends(["own", "<|im_start|>", *known], eos_token_id=0) == {"own", *known}
    assert ends(["a", "b", "<|fim_pad|>"], eot_token_id=0, fim_pad_token_id=1) == {"a", "b"}
    assert ends(["<|end|>", "<|return|>", "<|call|>"]) == {"<|return|>", "<|call|>"}
    assert ends(["u", "b", "e"], model="llama", eos_token_id=99) == {"e"}
    assert ends(list("!#$%&'()*+-,.")) == set()


@pytest.mark.parametrize("template", ["{{ bos_token }}", ""])
@pytest.mark.parametrize("asks", [True, False])
def test_a_chat_starts_with_one_bos_if_the_file_asks_for_it(template, asks):
    ours = rebuilt(
        template + "{{ messages[0].content }}",
        model="gpt2",
        tokens=["<s>", "<", "s", ">"],
        token_type=[Kind.CONTROL] + [Kind.NORMAL] * 3,
        bos_token_id=0,
        eos_token_id=0,
        add_bos_token=asks,
        add_eos_token=True,
    )
    assert ours.encode("<s>", raw=False) == [0] * (asks or bool(template)) + [1, 2, 3]


def test_a_files_template_for_tools_is_used_with_them():
    metadata = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.chat_template": "a"}
    metadata["tokenizer.chat_template.tool_use"] = "b"
    ours = gguf_tokenizer.tokenizer(Header(Path(), metadata, {}))
    assert (ours.encode_chat([]), ours.encode_chat([], tools=[{}])) == ([0], [1])


def test_unused_empty_and_repeated_tokens_are_silent_and_leave_no_gaps():
    types = [Kind.NORMAL, Kind.UNUSED, Kind.NORMAL, Kind.NORMAL, Kind.NORMAL]
    ours = rebuilt(model="gpt2", tokens=["a", "b", "", "a", "c"], token_type=types)
    assert sorted(ours.native.get_vocab().values()) == [0, 1, 2, 3, 4]
    assert ours.native.decode([0, 1, 2, 3, 4]) == "ac"


def test_a_templates_markers_are_whole_even_if_the_file_types_them_as_text():
    tokens = ["<start_of_turn>", "<end_of_turn>", "<b>", "<", "b", ">"]
    ours = rebuilt("<start_of_turn>{{ x }}<end_of_turn>", model="gpt2", tokens=tokens)
    assert ours.encode("<start_of_turn><b><end_of_turn>", raw=True) == [0, 3, 4, 5, 1]


def test_any_cut_means_sampling_and_the_end_of_a_text_stops_it():
    metadata = {"tokenizer.ggml.tokens": ["a", "<|endoftext|>"], "general.sampling.top_k": 64}
    defaults = Defaults.parse(gguf_tokenizer.generation_config(Header(Path(), metadata, {})))
    assert (defaults.own, defaults.stop_tokens) == (Sampling(temperature=1, top_k=64), {1})
