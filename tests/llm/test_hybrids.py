"""The engine, for models that have recurrent layers or their own head for further tokens."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import tiny_llama
from support.devices import CUDA, WEBGPU
from support.engines import FREE, drafting_from, engine_of, grow, require_greedy, text, totals
from support.tiny_llama import NEWER, TOKENS

import snell.llm
from snell.llm import loading
from snell.llm.drafting import own_head
from snell.llm.drafting.policy import Drafting
from snell.llm.graphs import SLOTS, Capacity
from snell.llm.paging import pages_of

SLOW = pytest.mark.slow
_MAMBA = {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8}
_MAMBA["time_step_limit"] = (0.3, 1.0)
HYBRIDS = {"qwen3_5_text": NEWER["qwen3_5_text"], "mamba2": _MAMBA}  # a family, and a trace


@pytest.fixture(scope="module", params=HYBRIDS)
def hybrid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return tiny_llama.write(folder, family=request.param, **HYBRIDS[request.param])


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=SLOW)])
def test_texts_are_batched_and_give_way_and_drafts_are_rejected(hybrid, device):
    engine = engine_of(hybrid, device, context=128, cache_tokens=320, batch=16)
    texts = [text(TOKENS[n : n + 60]) for n in (0, 100, 200)]
    assert sum(x.preempted for x in grow(engine, texts, 12))
    require_greedy(hybrid, texts, 12)
    engine.drafting = drafting_from([*texts[0].tokens[:-5], 5, *texts[0].tokens[-4:]])
    drafted, accepted = totals(grow(engine, texts := [text(x.tokens[:60]) for x in texts[:2]], 12))
    assert 0 < accepted < drafted
    require_greedy(hybrid, texts, 12)


@SLOW
@pytest.mark.parametrize("device", [pytest.param(CUDA, marks=pytest.mark.cuda), WEBGPU[0]])
def test_a_batch_grows_on_a_gpu(device, tmp_path):
    folder = tiny_llama.write(tmp_path, family="qwen3_5_text", **NEWER["qwen3_5_text"])
    texts = [text(TOKENS[:20]), text(TOKENS[30:33])]
    grow(engine_of(folder, device, context=64, cache_tokens=192), texts, 3)
    require_greedy(folder, texts, 3, slack=1e-3)


def test_a_text_goes_on_from_the_state_that_an_earlier_one_left(hybrid):
    engine = engine_of(hybrid, context=256)
    grow(engine, [first := text(TOKENS[:90])], 3)
    texts = [text(first.tokens + TOKENS[:20]), text(TOKENS[:70] + TOKENS[:30]), text(TOKENS[:40])]
    grow(engine, texts, 3)
    assert [x.reused for x in texts] == [92, 64, 0]
    require_greedy(hybrid, texts, 3)


def test_a_prompt_is_reviewed_token_by_token(hybrid):
    own, found = text(TOKENS[:21]), {}
    own.review, own.shares = found.__setitem__, False
    grow(engine_of(hybrid, context=64), [own], 1)
    wanted = tiny_llama.logits(hybrid, TOKENS[:20])
    np.testing.assert_allclose([found[n] for n in range(1, 21)], wanted, atol=3e-4)


@SLOW
def test_an_export_goes_on_as_its_model_does(hybrid, tmp_path):
    model = snell.llm.load(hybrid, context=64)
    model.export(tmp_path / "hybrid.snell")
    again = snell.llm.load(tmp_path / "hybrid.snell")
    texts = [text(TOKENS[:30]), text(TOKENS[30:40])]
    grow(again._engine, texts, 8)
    require_greedy(hybrid, texts, 8)
    assert again.perplexity("Some words.") == pytest.approx(model.perplexity("Some words."))


TEXTS = st.lists(st.integers(0, 1), min_size=1, max_size=12)
ACTIONS = st.tuples(st.integers(0, 1), TEXTS, st.integers(0, 3), st.integers(0, 3))


@settings(max_examples=300)
@given(st.lists(ACTIONS, max_size=40))
def test_each_call_reads_the_state_of_its_own_past_and_no_slot_is_lost(actions):
    pages, states, active = pages_of(Capacity(12, 30, batch=2, page=3, slots=6)), {}, {}

    def call(hold, tokens, row, count):
        source, target = pages.tables(hold, row)[SLOTS]
        start = hold.filled + row
        assert start == 0 or states[source] == tokens[:start]
        states[target] = tokens[: start + count]

    for place, new, count, accepted in actions:
        if place not in active:
            active[place] = pages.hold(new[:-1], 0), new
            continue
        hold, tokens = active[place]
        if not (count := min(count, len(tokens) - hold.filled)):
            pages.release(*active.pop(place))
        elif not accepted:
            assert pages.extend(hold, hold.filled + count)
            call(hold, tokens, 0, count)
            pages.advance(hold, count, tokens)
        elif pages.extend(hold, hold.filled + count, is_draft=True):
            tried = tokens[: hold.filled + accepted] + [9] * count
            for row in range(count):
                call(hold, tried, row, 1)
            for _ in range(min(accepted, count)):
                pages.advance(hold, 1, tokens)
            pages.drop_draft(hold)
    for each in active.values():
        pages.release(*each)
    assert {*pages.free_slots, *(x.slot for x in pages.snapshots.values())} == set(range(6))


def with_further_head(folder):
    """Qwen3.5's. Gives what it guesses after a text, by transformers' own layers."""
    tiny_llama.write(folder, family="qwen3_5_text", **NEWER["qwen3_5_text"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    body = model.model
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    head = torch.nn.ModuleDict({x: type(body.norm)(64) for x in norms})
    head["fc"] = torch.nn.Linear(128, 64, bias=False)
    head["layers"] = torch.nn.ModuleList([type(body.layers[3])(model.config, 3)])
    own = tiny_llama.randomised(head).state_dict(prefix="mtp.")
    save_file(load_file(path := folder / "model.safetensors") | own, path, {"format": "pt"})

    @torch.no_grad()
    def scores(tokens, draft):
        """For each token of a draft."""
        hidden, found = body(torch.tensor([tokens[:-1]])).last_hidden_state, []
        for n in range(len(draft)):
            embedded = body.embed_tokens(torch.tensor([tokens[1:] + draft[:n]]))
            x = head.fc(torch.cat([head[norms[0]](embedded), head[norms[1]](hidden)], -1))
            turns = body.rotary_emb(x, torch.arange(x.shape[1]).expand(3, 1, -1))
            mask = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
            x = head.norm(head.layers[0](x, position_embeddings=turns, attention_mask=mask))
            hidden = torch.cat([hidden, x[:, -1:]], 1)
            found.append(model.lm_head(x[0, -1]))
        return torch.stack(found)

    return scores


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=SLOW)])
def test_a_models_own_head_drafts_what_it_would_in_pytorch(device, tmp_path):
    scores, drafts = with_further_head(tmp_path), []
    source = loading.find(str(tmp_path), context=128, device=device).shared(256, 4)
    engine = loading.compiled(source, 0, None, "auto")._engine

    def spied(followed):
        guesser = own_head._Head(engine.program, 0, followed)
        draft, chances = guesser.draft, guesser.chances
        guesser.chances = lambda most: [1.0 for _ in chances(min(most, 3))]
        guesser.draft = lambda n: drafts.append((list(followed.tokens), draft(n))) or drafts[-1][1]
        return guesser

    if device == "cpu":
        assert engine.drafting.follow.func is own_head.follow
        grow(engine, [plain := text(TOKENS[300:340])], 20)
        require_greedy(tmp_path, [plain], 20)
    engine.drafting = Drafting(spied, FREE)
    grow(engine, texts := [text(TOKENS[:61]), text(TOKENS[100:105])], 6)
    require_greedy(tmp_path, texts, 6)
    assert len(drafts) > 6
    for tokens, draft in drafts:
        found = scores(tokens, draft)
        assert (found.amax(-1) - found[range(len(draft)), draft]).max() < 0.05  # it is kept in bf16


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3"])
def test_a_head_that_is_stored_as_a_last_layer_drafts_or_is_passed_over(family, tmp_path):
    tiny_llama.write(tmp_path, family=family, **NEWER[family] | {"num_hidden_layers": 3})
    tiny_llama.edit(tmp_path / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    tensors = load_file(path := tmp_path / "model.safetensors")
    tensors["model.layers.2.eh_proj.weight"] = torch.randn(64, 128)
    save_file(tensors, path, {"format": "pt"})
    with pytest.warns(UserWarning, match=r"isn't used: .* model\.layers\.2\.enorm"):
        snell.llm.load(tmp_path, device="reference", context=64)
    norms = {f"model.layers.2.{x}.weight": torch.randn(64) for x in ("enorm", "hnorm")}
    save_file(tensors | norms, path, {"format": "pt"})
    engine = snell.llm.load(tmp_path, device="reference", context=64)._engine
    engine.drafting = Drafting(partial(own_head.follow, engine.program, FREE, 0), FREE)
    drafted, _ = totals(grow(engine, [own := text(TOKENS[:20])], 4))
    assert drafted
    require_greedy(tmp_path, [own], 4)
