import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny_llama
from support.compiling import normal
from support.engines import engine_of, grow, require_greedy, text
from support.tiny_llama import TOKENS

import snell.llm
from snell import nn
from snell.llm import loading
from snell.llm.drafting.costs import COUNTS, StepCosts
from snell.llm.drafting.lookup import Lookup
from snell.llm.drafting.policy import Drafting
from snell.llm.graphs import WINDOW_PAGES, Capacity
from snell.llm.sliding import SlidingPages
from snell.llm.sources import exported

COUNT, SIZE, WINDOW, PLACES = 12, 2, 3, 6
TEXTS = st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=14)
ACTIONS = st.tuples(st.integers(0, 2), TEXTS, st.integers(0, 4))


@settings(max_examples=400)
@given(st.lists(ACTIONS, max_size=60))
def test_each_window_holds_its_own_text_and_no_place_is_lost(actions):
    capacity = Capacity(9, COUNT * SIZE, page=SIZE, window=WINDOW, window_pages=PLACES)
    pages, memory, active = SlidingPages(capacity), {}, {}
    for slot, tokens, count in actions:
        if slot not in active:
            active[slot] = pages.hold(tokens[:-1], 0), tokens
        hold, tokens = active[slot]
        stop = min(hold.filled + 2 * count, len(tokens))
        if stop > hold.filled and pages.extend(hold, stop):
            table = pages.tables(hold)[WINDOW_PAGES]
            for n in range(hold.filled, stop):
                memory[table[n // SIZE], n % SIZE] = tokens[: n + 1]
            for n in range(max(hold.filled + 1 - WINDOW, 0), stop):
                assert memory[table[n // SIZE], n % SIZE] == tokens[: n + 1]
            hold.filled = stop
            pages.share(hold, tokens)
        else:
            pages.release(*active.pop(slot))
        assert sorted([*pages.places.values(), *pages.free_places]) == [*range(PLACES)]


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    """Two of its three layers see 70 tokens."""
    settings = tiny_llama.AWKWARD["gemma3_text"] | {"sliding_window": 70}
    folder = tmp_path_factory.mktemp("sliding")
    return tiny_llama.write(folder, family="gemma3_text", max_position_embeddings=2048, **settings)


LONG = np.random.default_rng(1).integers(0, 256, 1500).tolist()


def test_layers_that_slide_keep_little_more_than_their_windows(sliding):
    engine = engine_of(sliding, "cpu", context=2048, cache_tokens=8192, batch=2)
    engine.drafting = Drafting(Lookup.follow, StepCosts(COUNTS[:2], (1, 1), 0))
    states = engine.program._states
    assert [states[f"model.layers.{n}.self_attn.keys"].shape[1] for n in range(3)] == [16, 16, 128]
    grow(engine, texts := [text(LONG), text(LONG[300:])], 80)
    # The end of a text is still there to go on from, and its start is gone.
    later = [text([*texts[1].tokens, *LONG[:40]]), text(LONG[:200])]
    for own in later:
        grow(engine, [own], 80)
    assert [x.reused for x in later] == [1279, 0]
    require_greedy(sliding, texts + later, 80)


@pytest.mark.slow
def test_a_sliding_model_is_exported_with_its_smaller_cache(sliding, tmp_path):
    source = loading.find(str(sliding), context=2048, device="cpu").shared(8192, 2)
    exported.write(source, path := tmp_path / "model.snell", 0, None)
    model = snell.llm.load(path)
    assert (model._engine.capacity.window, model._engine.capacity.window_pages) == (70, 16)
    grow(model._engine, [own := text(LONG)], 5)
    require_greedy(sliding, [own], 5)


@pytest.mark.parametrize("features", [64, 24])
def test_an_8_bit_cache_gives_back_what_q8_0_keeps(features, device):
    graph, new = snell.Graph(), normal(2, 5, features) * np.float32([[0], [1], [99], [1e-3], [1]])
    pages, positions = np.int32([2, 0]), np.arange(2, 7, dtype=np.int32)
    table = nn.PageTable(*(graph.input(x, (n,), snell.i32) for x, n in (("p", 2), ("at", 5))), 4)
    cache = nn.QuantisedKVCache(graph, "keys", (2, 3, 4, features))
    graph.output("y", cache(graph.input("new", new.shape), table))
    found = graph.compile(device=device)(new=new, p=pages, at=positions)["y"]
    padded, kind = (
        np.pad(new, [(0, 0), (0, 0), (0, -features % 32)]),
        gguf.GGMLQuantizationType.Q8_0,
    )
    expected = gguf.dequantize(gguf.quantize(padded, kind), kind)[..., :features]
    np.testing.assert_array_equal(found, np.pad(expected, [(0, 0), (2, 1), (0, 0)]))


def test_a_model_with_an_8_bit_cache_is_near_transformers(tiny):
    model = snell.llm.load(tiny, kv_dtype="q8_0", context=256)
    ends = [150, 155, 156]
    expected = tiny_llama.logits(tiny, TOKENS[:156])[[n - 1 for n in ends]]
    error = np.linalg.norm(tiny_llama.logits_in_steps(model, ends) - expected)
    assert 1e-4 < error / np.linalg.norm(expected) < 0.02
    grow(model._engine, [own := text(TOKENS[:20] * 3)], 20)
    require_greedy(tiny, [own], 20, slack=0.1)
