"""A model's own generation settings."""

import dataclasses

import pytest
import torch
import transformers
from support import tiny_llama

import snell.llm
from snell.llm.decoding.defaults import Defaults, checkpoint_settings, gguf_settings
from snell.llm.decoding.settings import Sampling
from snell.llm.sampling import Sampler

PROMPT = "abab"


@pytest.fixture(scope="module")
def oracle(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny)


@pytest.fixture(scope="module")
def model(tiny):
    return snell.llm.load(tiny, device="reference", context=64)


@pytest.fixture(scope="module")
def free(model):
    """The tokens that no setting has steered."""
    list(answer := model.generate(PROMPT, raw=True, max_tokens=8))
    return answer.token_ids


def answer_with(model, stored, prompt=PROMPT, **options):
    own = model._source.shared()
    own.defaults = Defaults.parse(stored)
    answer = dataclasses.replace(model, _source=own).generate(prompt, raw=True, **options)
    list(answer)
    return answer


A, B = 64, 65  # the prompt's tokens
LOOP = {"sequence_bias": [[[B, A], 50.0], [[A, B], 50.0], [[7], 20.0]]}
SETTINGS = {
    "sequence_bias": lambda x: {"sequence_bias": [[[x[0]], -9.0], [[B, 7], 9.0], [[7, 8], 9.0]]},
    "no_repeat_ngram_size": lambda x: LOOP | {"no_repeat_ngram_size": 5},
    "no_repeated_token": lambda x: LOOP | {"no_repeat_ngram_size": 1},
    "encoder_no_repeat_ngram_size": lambda x: LOOP | {"encoder_no_repeat_ngram_size": 2},
    "encoder_repetition_penalty": lambda x: {"encoder_repetition_penalty": 30.0},
    "bad_words_ids": lambda x: {"bad_words_ids": [x[1:3], [x[5]]]},
    "a_bad_end": lambda x: {"bad_words_ids": [[x[2]], [0]], "eos_token_id": x[2]},
    "suppress_tokens": lambda x: {"suppress_tokens": [x[2], 9999]},
    "begin_suppress_tokens": lambda x: {"begin_suppress_tokens": x[:3]},
    "min_length": lambda x: {"min_length": 8, "eos_token_id": x[2:4]},
    "min_new_tokens": lambda x: {"min_new_tokens": 3, "min_length": 30, "eos_token_id": x[2:]},
    "max_new_tokens": lambda x: {"max_new_tokens": 3, "max_length": 7},
    "max_length": lambda x: {"max_new_tokens": None, "max_length": 9},
    "max_time": lambda x: {"max_time": 1e-9},
    "forced_eos_token_id": lambda x: {"forced_eos_token_id": [9, 257]},
    "length_decay": lambda x: {"exponential_decay_length_penalty": [2, 3.0]},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_gives_the_tokens_of_transformers(model, oracle, free, name):
    stored = {"max_new_tokens": 8, "eos_token_id": 257} | SETTINGS[name](free)
    answer = answer_with(model, stored)
    prompt = torch.tensor([answer.prompt_token_ids])
    expected = oracle.generate(prompt, transformers.GenerationConfig(**stored))
    assert answer.token_ids == expected[0, prompt.shape[1] :].tolist() != free


def test_a_forced_first_token_follows_only_an_empty_prompt(model, oracle):
    stored = {"max_new_tokens": 3, "forced_bos_token_id": 9, "begin_suppress_tokens": [9, 10]}
    stored["sequence_bias"] = [[[10], 50.0]]
    expected = oracle.generate(torch.tensor([[256]]), transformers.GenerationConfig(**stored))
    assert answer_with(model, stored, "").token_ids == expected[0, 1:].tolist()
    assert expected[0, 1] == 9 != answer_with(model, stored).token_ids[0]


def test_max_tokens_replaces_a_models_own_limit(model, free):
    assert answer_with(model, {"max_length": 3}, max_tokens=8).token_ids == free
    with pytest.raises(snell.ArgumentError, match="max_length of 3; give max_tokens"):
        answer_with(model, {"max_length": 3})


# These can't change an answer, unless it is through another setting that is refused.
IDLE = """early_stopping length_penalty diversity_penalty num_beam_groups low_memory use_cache
cache_implementation cache_config max_cache_len prefill_chunk_size compile_config disable_compile
continuous_batching_config renormalize_logits remove_invalid_values num_return_sequences
return_dict_in_generate pad_token_id bos_token_id decoder_start_token_id use_mtp speculation_type
prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind transformers_version"""


def test_every_setting_of_transformers_is_known():
    names = set(vars(transformers.GenerationConfig())) - {*IDLE.split(), "eos_token_id"}
    names = {x for x in names if not ("assistant" in x or x.startswith(("_", "output_")))}
    assert checkpoint_settings({}, dict.fromkeys(names)).keys() == names


def test_the_defaults_that_old_versions_wrote_out_change_nothing():
    written = transformers.GenerationConfig._get_default_generation_params()
    settings = Defaults.parse(written).sampling(top_k=0)
    assert settings == Sampling()
    assert not Sampler(settings, None).needs_logits


def test_no_top_k_is_supposed():
    assert Defaults.parse({"do_sample": True}).own.top_k == 0
    assert Defaults.parse({"do_sample": True, "top_k": 0}).own.top_k == 0
    assert not Sampler(Defaults.parse({}).sampling(temperature=1), None).needs_logits


@pytest.mark.parametrize(
    "stored",
    [
        {"num_beams": 4},
        {"penalty_alpha": 0.6},
        {"guidance_scale": 1.5},
        {"dola_layers": "high"},
        {"force_words_ids": [[1]]},
        {"token_healing": True},
        {"watermarking_config": {}},
        {"sequence": "top_k;adaptive_p"},
        {"sequence": "top_k;penalties", "repetition_penalty": 1.1},
        gguf_settings({"general.sampling.dry_multiplier": 0.8}),
    ],
    ids=str,
)
def test_a_setting_that_cant_be_applied_is_refused_until_it_is_ignored(stored):
    defaults, name = Defaults.parse(stored), next(iter(stored))
    with pytest.raises(snell.ModelError, match=f"--ignore-setting {name},"):
        defaults.sampling(temperature=0)
    assert defaults.without([name]).sampling(temperature=0) == Sampling()


@pytest.mark.parametrize(
    "stored",
    [{"bad_words_ids": [1]}, {"sequence_bias": [[1, 2]]}, {"typical_p": "1"}, {"mirostat": 3}],
    ids=str,
)
def test_a_value_that_makes_no_sense_is_named(stored):
    with pytest.raises(snell.ModelError, match=f"the model's {next(iter(stored))} must be"):
        Defaults.parse(stored).sampling()
    assert Defaults.parse(stored).without(stored).sampling() == Sampling()


def test_an_older_checkpoint_has_its_settings_in_its_config(scratch_model, free):
    tiny_llama.edit(scratch_model / "config.json", suppress_tokens=free[:1], max_new_tokens=2)

    def tokens():
        model = snell.llm.load(scratch_model, device="reference", context=13)
        list(answer := model.generate(PROMPT, raw=True))
        return answer.token_ids

    assert tokens() == free
    (scratch_model / "generation_config.json").unlink()
    oracle = transformers.AutoModelForCausalLM.from_pretrained(scratch_model)
    assert (
        tokens() == oracle.generate(torch.tensor([[256, A, B, A, B]]))[0, 5:].tolist() != free[:2]
    )


def of_gguf(**keys):
    return Defaults.parse(gguf_settings({f"general.sampling.{x}": y for x, y in keys.items()})).own


def test_a_gguf_files_keys_mean_what_they_do_in_llama_cpp():
    assert of_gguf(penalty_repeat=1.1) == Sampling(1.1, penalty_last_n=64)
    assert of_gguf(mirostat=2, top_p=0.5, temp=0.7) == Sampling(temperature=0.7, mirostat=2)
    listed = of_gguf(sequence="dry;nucleus;temp", top_p=0.5, min_p=0.1, temp=2, penalty_repeat=2)
    assert (listed.order, listed.min_p, listed.top_k) == (("top_p", "temperature"), 0, 0)
    assert (listed.top_p, listed.repetition_penalty) == (0.5, 1)
