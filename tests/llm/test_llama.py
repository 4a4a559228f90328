import codecs

import numpy as np
import pytest
import tokenizers
import transformers
from support import tiny_llama
from support.tiny_llama import TOKENS, logits_in_steps

import snell.llm
from snell.llm import graphs, tokenizer
from snell.llm.text.decoder import Decoder
from snell.models.files import Files


def test_logits_agree_with_transformers(tiny):
    ends = np.array([541, 548, 549, 550])
    expected = tiny_llama.logits(tiny, TOKENS)[ends - 1]
    np.testing.assert_allclose(logits_in_steps(snell.llm.load(tiny), ends), expected, atol=2e-4)


def test_rope_scaling_is_read_under_its_older_keys(scratch_model):
    old = {
        "rope_parameters": None,
        "rope_theta": 300,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    }
    tiny_llama.edit(scratch_model / "config.json", **old)
    got = logits_in_steps(snell.llm.load(scratch_model, device="reference", context=32), [20])
    np.testing.assert_allclose(got[0], tiny_llama.logits(scratch_model, TOKENS[:20])[-1], atol=2e-4)


@pytest.mark.parametrize(
    ("quant", "device"),
    [
        pytest.param(quant, device, marks=[pytest.mark.slow] * (device == "cpu"))
        for quant in ("bf16", "q8_0", "q4_0", "fp8", "mxfp4", "nvfp4")
        for device in ("reference", "cpu")
    ],
)
def test_a_narrow_format_costs_little_more_than_the_rounding_of_its_weights(tiny, quant, device):
    def rounded(x):
        return x.bfloat16().float() if quant == "bf16" else snell.nn.quantise(x, quant).dequantise()

    ends = np.array([30, 37, 38])
    got = logits_in_steps(snell.llm.load(tiny, quant=quant, device=device), ends)
    exact = tiny_llama.logits(tiny, TOKENS[:38], snell.jit(rounded, device="reference"))[ends - 1]
    assert np.linalg.norm(got - exact) / np.linalg.norm(exact) < (0.02 if quant == "bf16" else 0.04)


@pytest.mark.parametrize("raw", [False, True])
def test_greedy_text_is_that_of_transformers(tiny, raw):
    prompt, oracle = "naïve {{ 7 * 7 }} 東京", transformers.AutoTokenizer.from_pretrained(tiny)
    chat = oracle.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True
    )
    answer = snell.llm.load(tiny).generate(prompt, raw=raw, max_tokens=12, temperature=0)
    assert (
        "".join(answer) == answer.text == oracle.decode(answer.token_ids, skip_special_tokens=True)
    )
    assert answer.prompt_token_ids == (oracle(prompt) if raw else chat)["input_ids"]
    scores = tiny_llama.logits(tiny, answer.prompt_token_ids + answer.token_ids)
    assert answer.token_ids == scores[-13:-1].argmax(-1).tolist()


def test_generation_stops_at_any_stop_token_or_a_full_context(scratch_model):
    def run(**options):
        answer = snell.llm.load(scratch_model, **options).generate("ab", raw=True, max_tokens=20)
        list(answer)
        return answer

    free = run()
    assert (len(free.token_ids), free.finish_reason) == (20, "max_tokens")
    full = run(context=8, device="reference")
    assert (full.token_ids, full.finish_reason) == (free.token_ids[:5], "context")
    tiny_llama.edit(scratch_model / "generation_config.json", eos_token_id=[257, free.token_ids[3]])
    stopped = run()
    assert stopped.token_ids == free.token_ids[: free.token_ids.index(free.token_ids[3]) + 1]
    assert stopped.finish_reason == "stop"


def test_a_seed_repeats_a_sample_even_beside_another(tiny):
    model = snell.llm.load(tiny)
    answers = [model.generate("x", max_tokens=16, temperature=1, seed=seed) for seed in (1, 2, 1)]
    list(zip(*answers, strict=False))
    assert answers[0].token_ids == answers[2].token_ids != answers[1].token_ids


def test_a_character_split_across_tokens_comes_out_whole(tiny):
    own = tokenizer.read(Files(str(tiny)))
    decoder, tokens = own.decoder(continues=True), own.encode("é🙂é", raw=True)[1:-1]
    assert [*map(decoder.step, tokens), decoder.flush()] == [
        "",
        "é",
        "",
        "",
        "",
        "🙂",
        "",
        "\ufffd",
    ]


def test_byte_fallback_streams_spaces_and_survives_bytes_that_are_not_text():
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {"▁a": 256}
    native = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    native.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokens = [256, *"日".encode(), 256, 0x0A, 0xE6, 256, 256]
    assert "".join(map(Decoder(native, []).step, tokens)) == "a日 a\n\ufffd a a"
    assert Decoder(native, [256]).step(256) == " a"


def test_tokens_that_only_the_tokenizers_config_lists_are_known(scratch_model):
    added = {"258": {"content": "<|turn|>", "special": True, "normalized": False}}
    tiny_llama.edit(scratch_model / "tokenizer_config.json", added_tokens_decoder=added)
    (scratch_model / "chat_template.jinja").write_text(
        "{%- generation %}<|turn|>{% endgeneration %}"
    )
    assert tokenizer.read(Files(str(scratch_model))).encode("hi", raw=False) == [258]


@pytest.mark.parametrize(
    "wrong", [{"prompt": None}, {"max_tokens": 2.5}, {"seed": 1.5}, {"temperature": "1"}]
)
def test_arguments_of_the_wrong_type_are_refused(tiny, wrong):
    with pytest.raises(snell.ArgumentError, match=next(iter(wrong))):
        snell.llm.load(tiny).generate(**{"prompt": "hi"} | wrong)


def test_files_with_a_byte_order_mark_and_crlf_give_the_same_tokens(tiny, scratch_model):
    for path in (*scratch_model.glob("*.json"), *scratch_model.glob("*.jinja")):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    clean, saved = (
        snell.llm.load(x).generate("hello", max_tokens=4) for x in (tiny, scratch_model)
    )
    assert (list(clean), clean.prompt_token_ids) == (list(saved), saved.prompt_token_ids)


def test_a_second_load_traces_nothing_but_sees_new_weights(scratch_model, monkeypatch):
    before = logits_in_steps(snell.llm.load(scratch_model), [5])
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "traced", None)
        np.testing.assert_array_equal(logits_in_steps(snell.llm.load(scratch_model), [5]), before)
    model = transformers.AutoModelForCausalLM.from_pretrained(scratch_model)
    model.lm_head.weight.data = model.lm_head.weight.data * 2
    model.save_pretrained(scratch_model)
    np.testing.assert_array_equal(logits_in_steps(snell.llm.load(scratch_model), [5]), before * 2)
