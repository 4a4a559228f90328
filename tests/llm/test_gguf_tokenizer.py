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
from snell.llm.defaults import Defaults
from snell.llm.sampling import Sampling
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


def test_control_tokens_are_whole_and_silent_and_a_template_names_the_end_of_a_turn():
    tokens = ["<eos>", "<end_of_turn>", "<|im_end|>", "<think>", "a", "[PAD5]"]
    types = [Kind.CONTROL] * 3 + [Kind.USER_DEFINED, Kind.NORMAL, Kind.UNUSED]
    ours = rebuilt(
        model="gpt2", tokens=tokens, token_type=types, eos_token_id=0, add_eos_token=True
    )
    assert ours.encode("<think>a<end_of_turn>", raw=True) == [3, 4, 1, 0]
    assert ours.native.decode([3, 4, 1, 5]) == "<think>a"
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0}
    header = Header(Path(), metadata | {"tokenizer.chat_template": "{{ x }}<end_of_turn>"}, {})
    assert gguf_tokenizer.generation_config(header)["eos_token_id"] == [0, 1]


def test_a_templates_markers_are_whole_even_if_the_file_types_them_as_text():
    tokens = ["<start_of_turn>", "<end_of_turn>", "<b>", "<", "b", ">"]
    ours = rebuilt("<start_of_turn>{{ x }}<end_of_turn>", model="gpt2", tokens=tokens)
    assert ours.encode("<start_of_turn><b><end_of_turn>", raw=True) == [0, 3, 4, 5, 1]


def test_any_cut_means_sampling_and_the_end_of_a_text_stops_it():
    metadata = {"tokenizer.ggml.tokens": ["a", "<|endoftext|>"], "general.sampling.top_k": 64}
    defaults = Defaults.parse(gguf_tokenizer.generation_config(Header(Path(), metadata, {})))
    assert (defaults.own, defaults.stop_tokens) == (Sampling(temperature=1, top_k=64), {1})
