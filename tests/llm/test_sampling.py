import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_llama
from support.compiling import normal
from support.devices import CUDA

import snell
import snell.llm
from snell.llm.decoding.settings import Sampling
from snell.llm.sampling import GREEDY, Sampler, drawn, in_graph


@pytest.mark.parametrize(
    ("device", "vocabulary"),
    [("cpu", 1), ("cpu", 257), ("cpu", 1000), pytest.param(CUDA, 1000, marks=pytest.mark.cuda)],
)
def test_the_graph_samples_by_the_running_sum(device, vocabulary):
    sample, logits = snell.jit(in_graph, device=device), normal(vocabulary) * 3
    logits[7::7], logits[300:802:501] = -np.inf, logits.max() + 1
    for temperature in (0, 1e-20, 0.5, 2, 1e30):
        sampler = Sampler(Sampling(temperature=temperature), seed=1)
        for draw in (sampler.draw() for _ in range(20)):
            sums = np.exp((logits.astype(float) - logits.max()) / draw[0]).cumsum()
            expected = sums.searchsorted(draw[1] * sums[-1], side="right")
            assert drawn(sample(logits, draw)) == sampler.pick(logits, [], draw) == expected
    logits[1:][-40:] = -np.inf
    last = np.flatnonzero(logits > -np.inf)[-1]
    assert sample(logits, np.array([1e30, 1], np.float32)) == last
    for bad in (np.nan, np.inf):
        logits[vocabulary // 2] = bad
        with pytest.raises(snell.ModelError, match="aren't finite"):
            drawn(sample(logits, GREEDY))


def chances(settings, logits, seed=0):
    """The share of evenly spread draws that picks each token."""
    draws = np.float32([[settings.temperature, (n + 0.5) / 200] for n in range(200)])
    picks = [Sampler(settings, seed).pick(np.float32(logits), [], x) for x in draws]
    return np.bincount(picks, minlength=len(logits)) / len(draws)


WARPERS = {
    "top_h": (transformers.TopHLogitsWarper, [0.3, 0.8]),
    "top_k": (transformers.TopKLogitsWarper, [1, 5, 199]),
    "top_p": (transformers.TopPLogitsWarper, [0.9, 0.3, 0.0]),
    "min_p": (transformers.MinPLogitsWarper, [0.05, 0.6, 1.0]),
    "typical_p": (transformers.TypicalLogitsWarper, [0.2, 0.9]),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, [0.01, 0.9]),
    "eta_cutoff": (transformers.EtaLogitsWarper, [0.003, 0.5]),
}


@given(
    penalty=st.sampled_from([1.0, 0.7, 1.9]),
    temperature=st.sampled_from([0.3, 1.0, 4.0]),
    cuts=st.fixed_dictionaries({}, optional={x: st.sampled_from(y[1]) for x, y in WARPERS.items()}),
    seed=st.integers(0, 99),
)
def test_cuts_and_penalties_are_those_of_transformers(penalty, temperature, cuts, seed):
    logits, seen = np.random.default_rng(seed).standard_normal(120, np.float32) * 2, [3, 9, 3, 41]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        *(warper(cuts[name]) for name, (warper, _) in WARPERS.items() if name in cuts),
    ]
    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([seen]), torch.tensor(logits)[None]
    )
    sums = scores[0].double().softmax(0).cumsum(0).numpy()
    sampler = Sampler(Sampling(penalty, temperature, **cuts), seed)
    for draw in (sampler.draw() for _ in range(10)):
        assert sampler.pick(logits, seen, draw) == sums.searchsorted(draw[1], side="right")


@pytest.mark.parametrize("cut", [{"top_p": 1e-6}, {"min_p": 1}, {"top_k": 1}], ids=str)
@pytest.mark.parametrize("temperature", [1e-25, 1e12, 1e30])
def test_the_narrowest_cut_keeps_the_likeliest_token_at_any_temperature(cut, temperature):
    assert chances(Sampling(temperature=temperature, **cut), [1, 3, 2, -np.inf])[1] == 1


def test_top_p_keeps_the_fewest_even_of_tokens_that_tie():
    assert np.count_nonzero(chances(Sampling(temperature=1, top_p=0.45), [0] * 10)) == 5


def test_xtc_leaves_only_the_last_of_the_top_choices():
    logits = np.log([0.5, 0.05, 0.3, 0.15])
    always = Sampling(temperature=1, xtc_probability=1, xtc_threshold=0.2)
    np.testing.assert_allclose(chances(always, logits), [0, 0.1, 0.6, 0.3])
    sampler = Sampler(Sampling(temperature=1, xtc_probability=0.25, xtc_threshold=0.2), seed=0)
    firsts = [sampler.pick(np.float32(logits), [], np.float32([1, 0])) for _ in range(400)]
    assert firsts.count(1) == pytest.approx(100, abs=25)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_steers_the_mean_surprise_to_its_target(version):
    logits = np.float32(-1.1 * np.log(np.arange(1, 2001)))  # Zipf's law, of about 7 bits
    for tau in (2, 4):
        sampler = Sampler(Sampling(temperature=1, mirostat=version, mirostat_tau=tau), seed=0)
        _, counts = np.unique(
            [sampler.pick(logits, [], sampler.draw()) for _ in range(600)], return_counts=True
        )
        assert -(counts @ np.log2(counts / 600)) / 600 == pytest.approx(tau, abs=0.35)


def test_penalties_look_back_as_far_as_they_are_told():
    def pick(seen, **settings):
        return Sampler(Sampling(**settings), None).pick(np.float32([4, 3, 2.5]), seen, GREEDY)

    windows = [pick([0, 1], repetition_penalty=2, penalty_last_n=n) for n in (-1, 0, 1, 2, 9)]
    assert windows == [2, 0, 0, 2, 2]
    assert (pick([0, 0], frequency_penalty=0.6), pick([0, 0], presence_penalty=0.6)) == (1, 0)


def test_bans_give_way_to_a_grammar_that_leaves_nothing_else():
    masked = np.float32([-np.inf, 1, -np.inf])
    for settings in (Sampling(suppress_tokens=[1]), Sampling(forced_bos_token_id=2)):
        assert Sampler(settings, None).pick(masked, [0], GREEDY) == 1


def reference(folder):
    return snell.llm.load(folder, device="reference", context=64)


def test_a_stop_string_ends_an_answer_and_is_left_out(tiny):
    whole = "".join(reference(tiny).generate("ab", raw=True, max_tokens=30))
    at = next(n for n in range(3, 30) if whole.find(whole[n : n + 2]) == n)
    answer = reference(tiny).generate(
        "ab", raw=True, max_tokens=30, stop=["none", whole[at : at + 2]]
    )
    assert ("".join(answer), answer.text, answer.finish_reason) == (whole[:at], whole[:at], "stop")


def test_the_models_own_settings_apply_unless_others_are_given(tiny, scratch_model):
    def tokens(folder, **options):
        list(answer := reference(folder).generate("ab", raw=True, max_tokens=12, seed=3, **options))
        return answer.token_ids

    own = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 3.0}
    tiny_llama.edit(scratch_model / "generation_config.json", do_sample=True, **own)
    assert tokens(scratch_model) == tokens(tiny, **own) != tokens(tiny, temperature=1.5)
    assert tokens(scratch_model, top_k=2) == tokens(tiny, **own | {"top_k": 2})
    assert tokens(scratch_model, temperature=0) == tokens(tiny)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    prompt = transformers.AutoTokenizer.from_pretrained(tiny)("ab", return_tensors="pt").input_ids
    expected = oracle.generate(prompt, max_new_tokens=12, do_sample=False, repetition_penalty=3.0)
    assert tokens(tiny, repetition_penalty=3) == expected[0, 3:].tolist() != tokens(tiny)


@pytest.mark.parametrize(
    "wrong",
    [
        {"top_k": 1.5},
        {"top_p": 2},
        {"min_p": -1},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"k": 1},
    ],
)
def test_a_bad_setting_is_named(tiny, wrong):
    with pytest.raises(snell.ArgumentError, match=next(iter(wrong))):
        reference(tiny).generate("hi", **wrong)
