import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import tiny_llama
from support.devices import CUDA
from support.tiny_llama import AWKWARD, TOKENS, logits_in_steps

import snell.llm
from snell.llm.sources.folder import Folder

SLOW = pytest.mark.slow
SHORT = {"original_max_position_embeddings": 16, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [*range(1, 9)]}


def agree(folder, device="reference", ends=(30, 37, 38)):
    model = snell.llm.load(folder, device=device, context=max(ends) + 2)
    expected = tiny_llama.logits(folder, TOKENS[: max(ends)])[np.array(ends) - 1]
    np.testing.assert_allclose(logits_in_steps(model, ends), expected, atol=2e-4)
    return model


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "reference") for family in AWKWARD),
        *(pytest.param(x, "cpu", marks=SLOW) for x in AWKWARD),
        *(pytest.param(x, CUDA, marks=[SLOW, pytest.mark.cuda]) for x in ("qwen3_moe", "gemma2")),
    ],
)
def test_logits_and_perplexity_agree_with_transformers(family, device, tmp_path):
    folder = tiny_llama.write(tmp_path, torch.bfloat16, "40KB", family, **AWKWARD[family])
    model = agree(folder, device, (541, 548, 549) if device == "cpu" else (30, 37, 38))
    text = "".join(
        map(chr, np.random.default_rng(0).integers(32, 127, 520 if device == "cpu" else 35))
    )
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(text).input_ids
    losses = [
        torch.nn.functional.cross_entropy(
            torch.tensor(tiny_llama.logits(folder, x)[:-1]), torch.tensor(x[1:]), reduction="none"
        )
        for x in (tokens[:512], tokens[512:])
        if x
    ]
    assert model.perplexity(text) == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "attention_bias": True}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 7}),
        ("qwen3_moe", {"num_experts_per_tok": 6, "mlp_only_layers": [1], "mlp_bias": True}),
        ("mistral", {"sliding_window": None, "hidden_act": "gelu", "attention_bias": True}),
        ("gemma2", {"query_pre_attn_scalar": 7, "attn_logit_softcapping": None}),
        ("gemma3_text", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 2.0}),
    ],
)
def test_rarer_settings_agree_too(family, settings, tmp_path):
    agree(tiny_llama.write(tmp_path, family=family, **AWKWARD[family] | settings))


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3 | SHORT,
        LONGROPE | SHORT,
        LONGROPE | SHORT | {"original_max_position_embeddings": 64, "attention_factor": 1.3},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 3.0, "truncate": False, "beta_fast": 2} | SHORT,
        {"rope_type": "yarn", "factor": 40.0, "mscale": 0.7, "mscale_all_dim": 1.2},
        {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_every_rope_scaling_agrees(rope, tmp_path):
    agree(tiny_llama.write(tmp_path, rope_parameters=rope))


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=SLOW)])
@pytest.mark.parametrize("family", tiny_llama.NEWER)
def test_each_newer_family_agrees(family, device, tmp_path):
    folder = tiny_llama.write(tmp_path, family=family, **tiny_llama.NEWER[family])
    assert type(agree(folder, device)._source) is Folder


def test_dynamic_scaling_follows_the_length_of_the_text(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0}
    agree(tiny_llama.write(tmp_path, rope_parameters=rope, max_position_embeddings=16), ends=[50])


def test_a_text_that_outgrows_the_short_factors_is_read_anew(tmp_path):
    folder = tiny_llama.write(tmp_path, rope_parameters=LONGROPE | SHORT)
    model = snell.llm.load(folder, device="reference", context=32)
    list(answer := model.generate("eleven long", raw=True, max_tokens=9))
    text = answer.prompt_token_ids + answer.token_ids
    assert text[12:] == [tiny_llama.logits(folder, text[:n])[-1].argmax() for n in range(12, 21)]


def test_gemma_3_is_read_under_its_older_keys_and_beside_a_vision_tower(tmp_path):
    folder = tiny_llama.write(tmp_path, family="gemma3_text", **AWKWARD["gemma3_text"])
    expected = logits_in_steps(agree(folder), [30])
    text = json.loads((folder / "config.json").read_text())
    for key in ("layer_types", "rope_parameters", "architectures", "tie_word_embeddings"):
        del text[key]
    whole = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    whole["text_config"] = text | AWKWARD["gemma3_text"]
    (folder / "config.json").write_text(json.dumps(whole))
    tensors = safetensors.torch.load_file(path := folder / "model.safetensors")
    nested = {f"language_model.{name}": x.clone() for name, x in tensors.items()}
    safetensors.torch.save_file(nested | {"vision_tower.patches": torch.ones(3)}, path)
    model = snell.llm.load(folder, device="reference", context=40)
    np.testing.assert_array_equal(logits_in_steps(model, [30]), expected)


def test_experts_may_be_stored_stacked_with_gate_beside_up(tmp_path):
    folder = tiny_llama.write(tmp_path, family="qwen3_moe", **AWKWARD["qwen3_moe"])
    state = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert any(name.endswith("gate_up_proj") for name in state)
    safetensors.torch.save_file(
        {k: x.clone() for k, x in state.items()}, folder / "model.safetensors"
    )
    agree(folder)


def test_keys_that_transformers_passes_over_change_nothing(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    scaling |= {"attn_factor": 0.5, "extrapolation_factor": 2, "low_freq_factor": 3, "tilt": 3}
    folder = tiny_llama.write(tmp_path, rope_parameters=scaling)
    with pytest.warns(UserWarning, match="sets tilt, which has no effect"):
        agree(folder)


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("qwen3", {"final_logit_softcapping": 3}, "sets final_logit_softcapping to 3"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "sets layer_types"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "sets type to 'mrope'"),
        ("qwen2", {"rope_scaling": {"tilt": 3}, "auto_map": {"AutoModel": "own"}}, "sets tilt"),
        ("qwen2", {"rope_scaling": {"partial_rotary_factor": 0.5}}, "sets partial_rotary_factor"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "7, of 6 experts"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "sets use_bidirectional"),
        ("mistral", {"num_hidden_layers": 10**12}, "whole number up to 4,096 for num_hidden_l"),
        ("mistral", {"architectures": ["MistralForSequenceClassification"]}, "architecture"),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(family, changes, words, tmp_path):
    settings = tiny_llama.SETTINGS | AWKWARD[family] | {"model_type": family} | changes
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(snell.ModelError, match=words):
        snell.llm.load(tmp_path)
