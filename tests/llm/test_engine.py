import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import tiny_llama
from support.devices import CUDA
from support.engines import engine_of, grow, require_greedy, text
from support.tiny_llama import TOKENS

import snell.llm
from snell.llm.engine import BUSY_CHUNK


@pytest.mark.parametrize(
    ("name", "quant", "slack"),
    [
        ("cpu", "auto", 1e-4),
        pytest.param("cpu", "q8_0", 0.1, marks=pytest.mark.slow),
        pytest.param(CUDA, "q8_0", 0.1, marks=[pytest.mark.slow, pytest.mark.cuda]),
    ],
)
def test_texts_that_grow_together_each_get_transformers_answer(tiny, name, quant, slack):
    engine = engine_of(tiny, name, quant=quant)
    prompts = TOKENS[:1], TOKENS[5:65], TOKENS[:400], TOKENS[:130] + [7] * 30, TOKENS[9:20]
    steps = grow(engine, texts := [*map(text, prompts)], 12)
    require_greedy(tiny, texts, 12, slack)
    assert max(x.decoded for x in steps) == 4
    assert texts[3].reused == 128
    # A seed repeats, whether or not the prompt is in the cache.
    sampled = [text(TOKENS[300:450], 1, 5) for _ in range(2)]
    logits = [(grow(engine, [x], 8), engine.program.state["logits"])[1] for x in sampled]
    assert [x.reused for x in sampled] == [0, 128]
    assert sampled[0].tokens == sampled[1].tokens
    assert (logits[0] == logits[1]).all()


def test_a_long_prompt_is_read_in_chunks_between_the_tokens_of_others(tiny):
    engine, first, long = engine_of(tiny), text(TOKENS[:3]), text(TOKENS[50:500])
    engine.step([first])
    steps = grow(engine, [first, long], 6)
    assert [(x.decoded, x.read) for x in steps[:4]] == [(1, BUSY_CHUNK)] * 3 + [(1, 66)]
    require_greedy(tiny, [first, long], 6)


def test_when_pages_run_out_the_latest_text_waits_and_is_read_again(tiny):
    engine = engine_of(tiny, context=192, cache_tokens=320)
    texts = [text(TOKENS[n : n + 60]) for n in (0, 100, 200)]
    assert sum(x.preempted for x in grow(engine, texts, 10))
    require_greedy(tiny, texts, 10)


def test_answers_that_take_turns_in_a_cache_too_small_for_both_are_unchanged(tiny):
    model, prompts = snell.llm.load(tiny, device="reference", context=64), ("one", "another")
    alone = [[*model.generate(x, max_tokens=6)] for x in prompts]
    together = zip(*(model.generate(x, max_tokens=6) for x in prompts), strict=True)
    assert [*map(list, zip(*together, strict=True))] == alone
    model._engine.step([])
    assert model._engine.pages.free == [0]


@pytest.mark.parametrize("family", tiny_llama.AWKWARD)
def test_every_family_decodes_in_a_batch(family, tmp_path):
    tiny_llama.write(tmp_path, family=family, **tiny_llama.AWKWARD[family])
    texts = [text(TOKENS[:n]) for n in (3, 30, 62)]
    grow(engine_of(tmp_path, context=128, cache_tokens=512), texts, 5)
    require_greedy(tmp_path, texts, 5)


_LONGROPE = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


@pytest.mark.parametrize(
    "settings",
    [
        {"max_position_embeddings": 100, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "longrope", "original_max_position_embeddings": 100}},
    ],
)
def test_keys_that_turned_at_other_frequencies_are_not_shared(settings, tmp_path):
    is_long = "longrope" in str(settings)
    scaling = settings["rope_scaling"] | (_LONGROPE if is_long else {})
    tiny_llama.write(tmp_path, **settings | {"rope_scaling": scaling})
    engine, texts = engine_of(tmp_path, context=256), [text(TOKENS[:n]) for n in (150, 90, 140)]
    for own in texts:
        grow(engine, [own], 1)
        expected = tiny_llama.logits(tmp_path, own.tokens[:-1])[-1]
        np.testing.assert_allclose(engine.program.state["logits"], expected, atol=2e-4)
    assert [x.reused for x in texts] == [0, 0, 64 * is_long]


def test_a_text_whose_numbers_overflow_harms_no_other(scratch_model):
    weights = load_file(path := scratch_model / "model.safetensors")
    weights["model.embed_tokens.weight"][263] = np.inf
    save_file(weights, path, {"format": "pt"})
    engine = engine_of(scratch_model, context=64, cache_tokens=256)
    good, bad = text(TOKENS[:9]), text([1, 2, 3, 4, 5, 263])
    results = engine.step([good, bad]).results
    assert isinstance(results[bad], snell.ModelError)
    grow(engine, [good, later := text([4])], 3)
    require_greedy(scratch_model, [good, later], 3)
