import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import tiny_llama
from support.engines import FREE, drafting_from, engine_of, grow, require_greedy, text, totals
from support.scripted import Scripted, formatted
from support.tiny_llama import TOKENS

import snell.llm
from snell.llm.decoding.settings import Sampling
from snell.llm.drafting import costs
from snell.llm.drafting.costs import COUNTS, StepCosts
from snell.llm.drafting.lookup import LONGEST_MATCH, Lookup, longest_match
from snell.llm.drafting.policy import Drafting, Prospect
from snell.llm.engine import Text
from snell.llm.sampling import Sampler

SLOPED = StepCosts(COUNTS, tuple(0.8 + 0.2 * n for n in COUNTS), 0)


@pytest.fixture(scope="module")
def engine(tiny):
    return engine_of(tiny, "cpu", context=256, batch=16)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_the_match_is_the_latest_of_the_longest_earlier_copies_of_the_end(tokens):
    copies = [
        (length, stop)
        for stop in range(1, len(tokens))
        for length in range(1, min(stop, LONGEST_MATCH) + 1)
        if tokens[stop - length : stop] == tokens[-length:]
    ]
    found = longest_match(np.array(tokens, np.int32))
    assert (found and (found.length, found.stop)) == max(copies, default=None)


def test_a_lookup_goes_on_into_its_own_draft():
    lookup = Lookup([9, 1, 2, 1, 2])
    assert len(lookup.chances(5)) == 5
    assert lookup.draft(5) == [1, 2, 1, 2, 1]


def drafted_along(start, rest):
    """How many tokens would be drafted before each of the rest."""
    tokens, counts = list(start), []
    lookup, drafting = Lookup(tokens), Drafting(Lookup.follow, SLOPED)
    for token in rest:
        counts += drafting.counts([Prospect(len(tokens), lookup.chances(15))])
        tokens.append(token)
    return counts


def test_a_lookup_stops_while_it_does_not_pay_and_starts_again_when_it_would():
    noise = np.random.default_rng(0).integers(0, 12, 400).tolist()
    counts = drafted_along(noise[:100], noise[100:] + noise[:100])
    assert sum(counts[100:300]) < 10
    assert min(counts[340:]) >= 7


def test_the_number_drafted_follows_what_a_step_costs():
    sure, unsure = Prospect(10, [0.9**n for n in range(1, 16)]), Prospect(10, [0.1, 0.01])
    linear = StepCosts(COUNTS, tuple(map(float, COUNTS)), 0)
    assert [Drafting(Lookup.follow, x).counts([sure]) for x in (FREE, SLOPED, linear)] == [
        [15],
        [7],
        [0],
    ]
    assert Drafting(Lookup.follow, SLOPED).counts([unsure, sure]) == [0, 6]
    assert Drafting(Lookup.follow, FREE).counts([sure] * 16) == [0] * 16
    assert Drafting(Lookup.follow, FREE).counts([sure._replace(token_seconds=1)]) == [0]
    assert Drafting(Lookup.follow, replace(FREE, per_key=1e-3)).counts(
        [sure._replace(length=10**5)]
    ) == [0]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.9, "top_k": 20, "repetition_penalty": 1.3},
        {"temperature": 1, "xtc_probability": 0.5, "xtc_threshold": 0.02},
        {"temperature": 1, "mirostat": 2},
    ],
)
def test_a_seed_gives_the_same_text_whatever_is_drafted(engine, settings):
    def answer(drafting):
        engine.drafting = drafting
        own = Text(TOKENS[:50], Sampler(Sampling(**settings), 3), shares=True)
        return own.tokens, totals(grow(engine, [own], 90))

    plain, none = answer(None)
    flawed = [x ^ (n % 7 == 0) for n, x in enumerate(plain)]
    right, (_, all_accepted) = answer(drafting_from(plain))
    mixed, (drafted, accepted) = answer(drafting_from(flawed))
    assert plain == right == mixed
    assert none == (0, 0) and all_accepted == 74
    assert 0 < accepted < drafted


def test_drafting_leaves_the_distribution_as_transformers_has_it(engine, tiny):
    """Of the third new token, where the first two are the likeliest, and were drafted."""
    temperature, script = 0.25, TOKENS[:6]
    for _ in range(3):
        script = [*script, int(tiny_llama.logits(tiny, script)[-1].argmax())]
    scores = tiny_llama.logits(tiny, script)[5:8].astype(float) / temperature
    odds = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    engine.drafting = drafting_from(script)
    texts = [text(script[:6], temperature, seed) for seed in range(1500)]
    accepted = sum(totals(grow(engine, texts[n : n + 3], 3))[1] for n in range(0, len(texts), 3))
    assert accepted > 100
    for place, expected in enumerate(odds, 6):
        drawn = [x.tokens[place] for x in texts if x.tokens[:place] == script[:place]]
        counts, is_common = np.bincount(drawn, minlength=264), expected * len(drawn) >= 5
        bins = ([*x[is_common], x[~is_common].sum()] for x in (counts, expected * len(drawn)))
        assert is_common.sum() > 1 and scipy.stats.chisquare(*bins).pvalue > 0.01


def test_a_grammar_and_logprobs_see_each_token_as_if_none_were_drafted(engine, tiny):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 12}
    asked = formatted(schema) | {"logprobs": True, "temperature": 1, "seed": 1, "max_tokens": 40}
    server = Scripted(tiny, **asked)

    def answer(drafting):
        engine.drafting, choice, deltas, steps = drafting, server.choice(), [], []
        own = choice.answer.source
        while not choice.finish_reason:
            steps.append(engine.step([own]))
            deltas += map(choice.take, steps[-1].results.values())
        engine.finish(own)
        return own.tokens, [x.logprobs.own for x in deltas if x.logprobs], totals(steps)

    tokens, logprobs, _ = answer(None)
    again, found, (drafted, accepted) = answer(drafting_from([*tokens[:-20], 5, *tokens[-19:]]))
    assert again == tokens and 0 < accepted < drafted
    np.testing.assert_allclose(found, logprobs, atol=1e-4)


def test_texts_draft_side_by_side_in_a_cache_with_no_page_to_spare(tiny):
    engine = engine_of(tiny, context=128, cache_tokens=320, batch=16)
    engine.drafting = Drafting(Lookup.follow, FREE)
    texts = [text(TOKENS[n : n + 58]) for n in (0, 100, 200, 300)]
    steps = grow(engine, texts, 24)
    assert totals(steps)[0] and sum(x.preempted for x in steps)
    require_greedy(tiny, texts, 24)


def test_a_drafted_token_whose_numbers_overflow_harms_no_text(scratch_model):
    weights = load_file(path := scratch_model / "model.safetensors")
    weights["model.embed_tokens.weight"][263] = np.inf
    save_file(weights, path, {"format": "pt"})
    engine = engine_of(scratch_model, context=64, cache_tokens=256, batch=16)
    engine.drafting = drafting_from([263] * 64)
    texts = [text(TOKENS[:9]), text([4])]
    assert totals(grow(engine, texts, 4))[0]
    require_greedy(scratch_model, texts, 4)


def test_no_draft_crosses_the_length_at_which_keys_turn_otherwise(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    scaling = {"rope_type": "longrope", "original_max_position_embeddings": 40} | factors
    tiny_llama.write(tmp_path, rope_scaling=scaling)
    engine = engine_of(tmp_path, context=64, batch=16)
    grow(engine, [plain := text(TOKENS[:36])], 12)
    engine.drafting = drafting_from(plain.tokens)
    assert totals(grow(engine, [drafted := text(TOKENS[:36])], 12))[1]
    assert drafted.tokens == plain.tokens


def test_a_smaller_model_drafts_what_it_would_say_itself(tiny, scratch_model):
    weights = load_file(path := scratch_model / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= 0.9
    save_file(weights, path, {"format": "pt"})
    engine = snell.llm.load(tiny, draft=scratch_model, device="reference", context=128)._engine
    follow, drafts = engine.drafting.follow, []

    def spied(followed):
        guesser, tokens = follow(followed), followed.tokens
        draft, guesser.token_seconds = guesser.draft, lambda: 0.1
        guesser.draft = lambda n: drafts.append((list(tokens), draft(n))) or drafts[-1][1]
        return guesser

    engine.drafting = Drafting(spied, FREE)
    drafted, accepted = totals(grow(engine, [own := text(TOKENS[:50])], 50))
    assert 10 < accepted < drafted
    require_greedy(tiny, [own], 50)
    for start, draft in drafts:
        require_greedy(scratch_model, [text(start + draft)], len(draft))
    pages = follow.__self__.pages
    assert pages.available == pages.count


def test_an_answer_ends_at_its_limits_and_stop_strings_however_far_it_was_drafted(tiny):
    model = snell.llm.load(tiny, device="reference", context=48)

    def answer(**options):
        found = model.generate("abc", raw=True, **options)
        return "".join(found), found.token_ids, found.finish_reason

    whole = answer()
    cases = {}, {"max_tokens": 7}, {"stop": next(x for x in whole[0][3:] if x.isascii())}
    plain = [answer(**options) for options in cases]
    assert [x[2] for x in plain] == ["context", "max_tokens", "stop"]
    model._engine.drafting = drafting_from(
        model.generate("abc", raw=True).prompt_token_ids + whole[1]
    )
    assert [answer(**options) for options in cases] == plain


def test_costs_are_kept_once_they_are_measured_on_a_steady_machine(engine, monkeypatch):
    def measured(steady):
        monkeypatch.setattr(costs, "STEADY", steady)
        return costs.step_costs(engine.program.clone(), 16, 200, 264)

    busy, steady, later = measured(0), measured(np.inf), measured(0)
    assert busy != steady == later and min(steady.seconds) > 0


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, scratch_model, tmp_path):
    larger = shutil.copytree(tiny, tmp_path / "larger")
    tiny_llama.edit(larger / "config.json", vocab_size=300)
    with pytest.raises(snell.ArgumentError, match=r"larger has another vocabulary.*300 tokens"):
        snell.llm.load(tiny, draft=larger)
    described = json.loads((path := scratch_model / "tokenizer.json").read_text())
    ids = described["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(described))
    with pytest.raises(snell.ArgumentError, match=r"another vocabulary.*is 'b', not 'a'"):
        snell.llm.load(tiny, draft=scratch_model)


def test_a_draft_model_that_cannot_be_run_is_named(tiny, scratch_model):
    tiny_llama.edit(scratch_model / "config.json", model_type="unheard_of")
    with pytest.raises(snell.ModelError, match=r"can't be the draft model: .*unheard_of"):
        snell.llm.load(tiny, draft=scratch_model)
