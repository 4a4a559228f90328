"""Architectures that have no family. scripts/every_model tries all of transformers'."""

import subprocess
import sys

import numpy as np
import pytest
from support import tiny_llama
from support.engines import engine_of, grow, require_greedy, text
from support.tiny_llama import TOKENS, logits_in_steps

import snell.llm

SLOW = pytest.mark.slow
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9}
_JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
KINDS = {"gpt2": {}, "mixtral": _EXPERTS, "jamba": _JAMBA, "bloom": {}}
KINDS["xlstm"] = {"num_heads": 4, "qk_dim_factor": 1.0}  # one of its states feeds two others


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_llama.write(tmp_path_factory.mktemp("gpt2"), family="gpt2")


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("gpt2", "reference"),
        ("mixtral", "reference"),
        *(pytest.param(kind, "cpu", marks=SLOW) for kind in KINDS),
    ],
)
def test_a_batch_of_texts_grows_as_in_transformers(kind, device, tmp_path):
    folder = tiny_llama.write(tmp_path, family=kind, **KINDS[kind])
    texts = [text(TOKENS[:62]), text(TOKENS[100:103])]
    grow(engine_of(folder, device, context=128), texts, 4)
    require_greedy(folder, texts, 4)


def test_its_matrices_are_quantised(gpt2):
    model = snell.llm.load(gpt2, quant="q8_0", device="reference", context=32)
    wanted = tiny_llama.logits(gpt2, TOKENS[:21])[19:]
    error = np.linalg.norm(logits_in_steps(model, [20, 21]) - wanted) / np.linalg.norm(wanted)
    assert 1e-3 < error < 0.05


def test_a_warm_start_needs_no_pytorch_and_a_cold_one_says_how_to_get_it(gpt2, tmp_path):
    def answer_without_it(folder):
        code = f"""if True:
            import sys
            sys.modules["torch"] = sys.modules["transformers"] = None
            import snell.llm
            model = snell.llm.load({str(folder)!r}, device="reference", context=32)
            print(ascii("".join(model.generate("Hi", max_tokens=5))))"""
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    model = snell.llm.load(gpt2, device="reference", context=32)
    assert answer_without_it(gpt2).stdout.strip() == ascii(
        "".join(model.generate("Hi", max_tokens=5))
    )
    (tmp_path / "config.json").write_text('{"model_type": "opt"}')
    assert 'pip install ".[transformers]"' in answer_without_it(tmp_path).stderr


def test_code_from_the_repository_never_runs(tmp_path):
    folder = tiny_llama.write(tmp_path, family="gpt2")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny_llama.edit(folder / "config.json", auto_map=classes)
    snell.llm.load(folder, device="reference", context=32)
    tiny_llama.edit(folder / "config.json", model_type="its_own")
    with pytest.raises(snell.ModelError, match="never runs code from a model's repository"):
        snell.llm.load(folder)


@SLOW
def test_a_model_that_cannot_be_traced_is_refused_with_its_line(tmp_path):
    folder = tiny_llama.write(tmp_path, family="jetmoe", kv_channels=16)
    with pytest.raises(snell.ModelError, match=r"(?s)can't trace JetMoe.*modeling_jetmoe.py:\d+"):
        snell.llm.load(folder, device="reference")


def test_a_trace_that_disagrees_with_transformers_is_an_error(monkeypatch, tmp_path):
    folder = tiny_llama.write(tmp_path, family="gpt2", layer_norm_epsilon=1e-4)
    monkeypatch.setattr(snell.nn.Embedding, "__call__", lambda self, x: self.weight[x // 2])
    with pytest.raises(snell.ModelError, match="trace of gpt2 disagrees with transformers"):
        snell.llm.load(folder, device="reference")
