"""transformers' `generate` gives eager's tokens under `torch.compile`, which it needs only once."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

slow = pytest.mark.slow
# Rows, the prompt's length and the new tokens. A length comes twice, and then one past 1,024.
ONE_ROW = (1, 9, 4), (1, 9, 3), (1, 2, 5), (1, 40, 3), (1, 1030, 2)
PADDED = (4, 9, 4), (2, 16, 3), (3, 5, 4), (18, 21, 3)


@pytest.fixture(autouse=True)
def _afresh():
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)


def tiny(family="Llama", **more):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=97,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.5,
        pad_token_id=0,
        eos_token_id=None,
        **more,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def agree(model, eager, rows, length, count, **how):
    prompt = torch.randint(1, 97, (rows, length))
    prompt[1:, : length // 2] = 0
    given = {"attention_mask": (prompt > 0).long(), "max_new_tokens": count, "do_sample": False}
    expected = eager.generate(prompt, **given)
    assert model.generate(prompt, **given, **how).tolist() == expected.tolist()


def counts_after_each(calls, model, eager, compilations, **how):
    """Of Dynamo's graphs, and of snell's programs."""
    counts = []
    for call in calls:
        agree(model, eager, *call, **how)
        counts.append((counters["stats"]["unique_graphs"], len(compilations)))
    return counts


@pytest.mark.parametrize(
    ("cache", "calls", "dynamic", "options"),
    [
        ("dynamic", ONE_ROW, None, {"device": "reference"}),
        pytest.param("static", ONE_ROW, None, {"freeze": True}, marks=slow),
        pytest.param("dynamic", ONE_ROW, True, {"device": "reference", "freeze": True}, marks=slow),
        pytest.param("static", ONE_ROW, True, {"device": "reference"}, marks=slow),
        pytest.param("dynamic", PADDED, None, {}, marks=slow),
        pytest.param("static", PADDED, None, {"device": "reference"}, marks=slow),
    ],
)
def test_the_first_call_compiles_for_prompts_and_for_tokens_and_no_other_compiles(
    cache, calls, dynamic, options, compilations
):
    model = copy.deepcopy(eager := tiny())
    options = {"fallback": False, **options}
    model.forward = torch.compile(model.forward, backend="snell", dynamic=dynamic, options=options)
    counts = counts_after_each(calls, model, eager, compilations, cache_implementation=cache)
    assert counts == [(2, 2)] * len(calls)


def test_a_compile_config_compiles_once_for_caches_of_any_length(compilations):
    model, config = copy.deepcopy(eager := tiny()), transformers.CompileConfig(backend="snell")
    config._compile_all_devices = True
    how = {"cache_implementation": "static", "compile_config": config}
    assert counts_after_each(ONE_ROW, model, eager, compilations, **how) == [(1, 1)] * len(ONE_ROW)


@slow
def test_a_compiled_module_sees_weights_that_change_between_calls(compilations):
    model = copy.deepcopy(eager := tiny())
    model.compile(backend="snell", options={"device": "reference"})
    for call in ONE_ROW[:4]:
        agree(model, eager, *call)
        for x in (model, eager):
            x.model.layers[0].mlp.up_proj.weight.data.neg_()
            x.lm_head.weight.data = x.lm_head.weight.data.roll(1, 0)
    assert len(compilations) == 2


@slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_sliding_window_stops_compiling_once_it_has_been_filled(cache, compilations):
    model = copy.deepcopy(eager := tiny("Mistral", sliding_window=8))
    model.compile(backend="snell", options={"device": "reference"})
    calls = (1, 4, 9), (1, 12, 4), (1, 3, 12), (1, 30, 5)
    counts = counts_after_each(calls, model, eager, compilations, cache_implementation=cache)
    assert counts[1:] == counts[1:2] * 3
