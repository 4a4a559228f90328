"""GGUF files mean to snell what they mean to llama.cpp, which `make bench` installs."""

import json
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from support import gguf_files, made_up_gguf, tiny_llama
from support.tiny_llama import AWKWARD, TOKENS, logits_in_steps

import snell.llm
from snell.llm import gguf_tokenizer
from snell.llm.text.gguf_splittings import SPLITTINGS
from snell.models.gguf import reader

pytestmark = pytest.mark.slow
WORDS = (Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8").split()
WORDS += [
    "It's",
    "WE'LL",
    "camelCase",
    "naïve",
    "東京",
    "🙂",
    "1234567",
    "a/b",
    "$5+(x)",
    ".\n",
] * 9


@pytest.fixture
def llama_cpp():
    return pytest.importorskip("llama_cpp")


@pytest.mark.parametrize("family", AWKWARD)
def test_each_family_has_its_logits(llama_cpp, family, tmp_path):
    plain = {"sliding_window": None} if family == "mistral" else {}  # llama.cpp gives it none
    folder = tiny_llama.write(tmp_path, family=family, **AWKWARD[family] | plain)
    path = gguf_files.write(
        folder, tmp_path / "model.gguf", edit=lambda writer: writer.add_token_merges(["a b"])
    )
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, type_k=0, type_v=0, verbose=False)
    peer.eval(TOKENS[:30])
    (got,) = logits_in_steps(snell.llm.load(path, device="reference", context=64), [30])
    assert np.linalg.norm(got - peer.scores[29]) / np.linalg.norm(got) < 2e-3  # its GELU is in f16


@pytest.mark.parametrize("case", made_up_gguf.CASES)
def test_each_newer_family_has_its_logits(llama_cpp, case, tmp_path):
    path = made_up_gguf.write(case, tmp_path / "model.gguf")
    peer = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, type_k=0, type_v=0, verbose=False)
    peer.eval(TOKENS[:31])
    got = logits_in_steps(snell.llm.load(path, device="reference", context=64), [30, 31])
    error = np.linalg.norm(got - peer.scores[29:31]) / np.linalg.norm(got)
    assert error < (2e-3 if case.startswith("gemma") else 1e-4)


@pytest.mark.parametrize(
    "splitting", {x: name for name, x in reversed(SPLITTINGS.items())}.values()
)
def test_each_way_of_splitting_text_has_its_tokens(llama_cpp, splitting, tmp_path):
    rng, gaps = random.Random(0), [" "] * 5 + ["", "  ", "\n", " \n\n", "\t"]
    texts = ["".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(20)) for _ in range(200)]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trained.train_from_iterator(texts, 1500, show_progress=False, special_tokens=["<s>"])
    model = json.loads(trained.to_str())["model"]
    writer = gguf.GGUFWriter(tmp_path / "words.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([" ".join(x) for x in model["merges"]])
    writer.add_bos_token_id(0)
    path = gguf_files.finish(writer)
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=options, verbose=False)
    ours = gguf_tokenizer.tokenizer(reader.read(path.name, tmp_path.joinpath))
    for text in texts:
        assert ours.encode(text, raw=True) == peer.tokenize(text.encode(), True, True), text
