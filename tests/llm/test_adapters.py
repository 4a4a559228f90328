import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from support import tiny_llama, tiny_vision
from support.tiny_llama import TOKENS, logits_in_steps

import snell.llm
from snell.llm import graphs


def adapted(base, folder, kind=transformers.AutoModelForCausalLM, **settings):
    """Saves an adapter, and gives PEFT's model."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(kind.from_pretrained(base), config).eval()
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.data.normal_(0, 0.15)
    model.save_pretrained(folder)
    return model


def require_logits(ours, theirs):
    with torch.no_grad():
        wanted = theirs(torch.tensor([TOKENS[:21]])).logits[0, 19:]
    np.testing.assert_allclose(logits_in_steps(ours, [20, 21]), wanted, atol=3e-4)


@pytest.mark.parametrize(
    ("family", "own", "settings"),
    [
        (
            "llama",
            {},
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 1}},
        ),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head", "q_proj"]}),
        ("phi3", {"pad_token_id": 0}, {}),
        ("gpt2", {}, {"fan_in_fan_out": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_peft_folder_is_its_base_model_adapted(family, own, settings, tmp_path):
    base = tiny_llama.write(tmp_path / "base", family=family, **own)
    theirs = adapted(base, tmp_path / "lora", **settings)
    require_logits(snell.llm.load(tmp_path / "lora", device="reference", context=32), theirs)


@pytest.mark.slow
def test_what_is_compiled_and_exported_follows_the_adapter(tiny, tmp_path):
    for number, alpha in enumerate((6, 6, 11)):
        theirs = adapted(tiny, tmp_path / "lora", lora_alpha=alpha)
        require_logits(model := snell.llm.load(tiny, lora=tmp_path / "lora", context=32), theirs)
        if number == 2:
            model.export(tmp_path / "whole.snell")
            require_logits(snell.llm.load(tmp_path / "whole.snell"), theirs)


def test_an_adapter_changes_the_tower_too(tmp_path):
    base, image = tiny_vision.write(tmp_path / "base", "gemma3"), tiny_vision.noise(30, 30)
    kind = transformers.AutoModelForImageTextToText
    adapted(base, tmp_path / "lora", kind).merge_and_unload().save_pretrained(tmp_path / "merged")
    model = snell.llm.load(base, lora=tmp_path / "lora", device="reference", context=64)
    list(model.generate("So?", images=[image], max_tokens=1))
    said = [tiny_vision.turn("user", image, "So?")]
    *_, wanted = tiny_vision.answer(tmp_path / "merged", "gemma3", said, 1)
    np.testing.assert_allclose(graphs.last_logits(model._engine.program), wanted[0], atol=3e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"use_dora": True}, "sets use_dora"),
        (
            {"target_modules": ["embed_tokens"]},
            "lora_embedding_A, for which the model has no place",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_what_is_no_plain_lora_is_refused(tiny, tmp_path, settings, words):
    adapted(tiny, tmp_path, **settings)
    with pytest.raises(snell.ModelError, match=words):
        snell.llm.load(tiny, lora=tmp_path, device="reference")


def test_an_adapter_for_another_model_is_refused(tiny, tmp_path):
    adapted(tiny_llama.write(tmp_path / "deep", num_hidden_layers=3), tmp_path / "lora")
    with pytest.raises(snell.ModelError, match=r"changes layers\.2\.mlp"):
        snell.llm.load(tiny, lora=tmp_path / "lora", device="reference")
    gguf.GGUFWriter(tmp_path / "lora.gguf", "llama").write_header_to_file()
    with pytest.raises(snell.ModelError, match="PEFT's folder"):
        snell.llm.load(tiny, lora=tmp_path / "lora.gguf", device="reference")
