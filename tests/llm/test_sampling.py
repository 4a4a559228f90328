import itertools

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
from snell.llm.generation import _Stops
from snell.llm.sampling import GREEDY, Sampler, Sampling, drawn, in_graph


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


@given(
    penalty=st.sampled_from([1.0, 0.7, 1.9]),
    temperature=st.sampled_from([0.3, 1.0, 4.0]),
    top_k=st.sampled_from([0, 1, 5, 99]),
    top_p=st.sampled_from([1.0, 0.9, 0.3, 0.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.6, 1.0]),
    seed=st.integers(0, 99),
)
def test_cuts_and_penalties_are_those_of_transformers(
    penalty, temperature, top_k, top_p, min_p, seed
):
    logits, seen = np.random.default_rng(seed).standard_normal(60, np.float32) * 2, [3, 9, 3, 41]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 60),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([seen]), torch.tensor(logits)[None]
    )
    sums = scores[0].double().softmax(0).cumsum(0).numpy()
    sampler = Sampler(Sampling(penalty, temperature, top_k, top_p, min_p), seed)
    for draw in (sampler.draw() for _ in range(30)):
        assert sampler.pick(logits, seen, draw) == sums.searchsorted(draw[1], side="right")


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2)
)
def test_text_ends_before_the_first_stop_string_that_is_complete(pieces, strings):
    stops, so_far = _Stops(strings), ["", *itertools.accumulate(pieces)]
    text = next((x for x in so_far if any(stop in x for stop in strings)), so_far[-1])
    end = min((text.find(x) for x in strings if x in text), default=len(text))
    assert "".join(map(stops.step, pieces)) + stops.held == text[:end]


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


def test_a_default_that_is_not_applied_is_named(scratch_model):
    tiny_llama.edit(scratch_model / "generation_config.json", no_repeat_ngram_size=3, typical_p=0.9)
    with pytest.warns(UserWarning, match="sets no_repeat_ngram_size, which"):
        reference(scratch_model).generate("hi")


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
