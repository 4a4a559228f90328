"""The official client, against a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import transformers
from scipy.special import log_softmax
from support import tiny_llama
from support.scripted import formatted
from support.server import Server, eventually

SAID = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "naïve {{ 7 }}"}]
PRINTABLE = dict.fromkeys(map(str, range(94)), 20)  # as a bias, it keeps the tiny model to ASCII


def chat(server, messages=SAID, **options):
    options = {"model": "tiny", "max_tokens": 8, "temperature": 0} | options
    return server.openai.chat.completions.create(messages=messages, **options)


def complete(server, prompt="Once", **options):
    options = {"model": "tiny", "max_tokens": 8, "temperature": 0} | options
    return server.openai.completions.create(prompt=prompt, **options)


def greedy(tiny, prompt, count, change=lambda scores, new: scores):
    """transformers' tokens, and its logprobs before each."""
    new, logprobs = [], []
    for _ in range(count):
        logprobs.append(log_softmax(scores := tiny_llama.logits(tiny, prompt + new)[-1]))
        new.append(int(change(scores, new).argmax()))
    return new, np.array(logprobs)


@pytest.fixture(scope="module")
def oracle(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


def test_a_chat_gives_transformers_answer_and_logprobs_whole_or_streamed(talker, tiny, oracle):
    prompt = oracle.apply_chat_template(SAID, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = greedy(tiny, prompt, 8)
    whole = chat(talker, logprobs=True, top_logprobs=3)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (oracle.decode(tokens), "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 8)
    found = [[x.logprob for x in (y, *y.top_logprobs)] for y in choice.logprobs.content]
    np.testing.assert_allclose(found, -np.sort(-logprobs)[:, [0, 0, 1, 2]], atol=2e-4)
    spelled = bytes(byte for x in choice.logprobs.content for byte in x.bytes)
    assert spelled.decode(errors="replace") == choice.message.content

    *chunks, last = chat(talker, stream=True, stream_options={"include_usage": True})
    deltas = [x.choices[0] for x in chunks]
    assert "".join(x.delta.content or "" for x in deltas) == choice.message.content
    assert deltas[0].delta.role == "assistant"
    assert [x.finish_reason for x in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], len(prompt) + 8)


def test_a_completion_takes_texts_or_tokens_and_several_at_once(talker, tiny, oracle):
    prompts = ["Once", "Twice upon"]
    tokens = [oracle(x)["input_ids"] for x in prompts]
    expected = [oracle.decode(greedy(tiny, x, 4)[0]) for x in tokens]
    answer = complete(talker, prompts, max_tokens=4, n=2, echo=True)
    pairs = zip(prompts, expected, strict=True)
    assert [x.text for x in answer.choices] == [a + b for a, b in pairs for _ in range(2)]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (16, 16)
    assert complete(talker, tokens[1], max_tokens=4).choices[0].text == expected[1]
    streamed = ["", ""]
    for chunk in complete(talker, tokens, max_tokens=4, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    assert complete(talker, max_tokens=0).choices[0].finish_reason == "length"


def test_biases_and_penalties_mean_what_openai_says(talker, tiny, oracle):
    def steered(scores, new):
        counts = np.bincount(np.array(new, int), minlength=264)
        return scores + 20 * (np.arange(264) < 4) - 0.7 * counts + 1.5 * (counts > 0)

    tokens, logprobs = greedy(tiny, oracle("Once")["input_ids"], 8, steered)
    penalties = {"frequency_penalty": 0.7, "presence_penalty": -1.5}
    (choice,) = complete(
        talker, logit_bias=dict.fromkeys("0123", 20), logprobs=1, **penalties
    ).choices
    assert choice.logprobs.tokens == [*choice.text] == [*oracle.decode(tokens)]
    assert choice.logprobs.text_offset == [*range(4, 12)]
    np.testing.assert_allclose(
        choice.logprobs.token_logprobs, logprobs[range(8), tokens], atol=2e-4
    )


def test_an_answer_ends_at_a_stop_string_an_end_token_or_the_context(talker):
    text = complete(talker, logit_bias=PRINTABLE).choices[0].text
    chunks = [
        x.choices[0] for x in complete(talker, logit_bias=PRINTABLE, stop=text[3:6], stream=True)
    ]
    assert "".join(x.text for x in chunks) == text[: text.index(text[3:6])]
    assert chunks[-1].finish_reason == "stop"
    ended = chat(talker, logit_bias={"257": 100})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    full = complete(talker, [5] * 766, max_tokens=-1, logit_bias=PRINTABLE)
    assert (full.usage.completion_tokens, full.choices[0].finish_reason) == (2, "length")


def test_a_seed_repeats_and_its_choices_differ(talker):
    def texts(seed):
        return [x.text for x in complete(talker, temperature=None, n=2, seed=seed).choices]

    assert (first := texts(-3)) == texts(-3)
    assert len({*first, *texts(4)}) == 4


def test_clients_together_get_what_each_gets_alone_and_share_a_start(talker):
    def ask(n):
        return chat(
            talker, [{"role": "user", "content": f"{'A long start. ' * 6}{n}"}], max_tokens=12
        )

    alone, before = [ask(n) for n in range(4)], talker.metric("batch_size_bucket", le="1.0")
    calls = talker.metric("batch_size_count")
    with ThreadPoolExecutor(4) as pool:
        together = [*pool.map(ask, range(4))]
    assert [x.choices for x in together] == [x.choices for x in alone]
    assert all(x.usage.prompt_tokens_details.cached_tokens >= 64 for x in together)
    singles = talker.metric("batch_size_bucket", le="1.0") - before
    assert talker.metric("batch_size_count") - calls > singles
    assert talker.metric("time_to_first_token_seconds_count") >= 8
    assert talker.metric("tokens_per_second") > 0 < talker.metric("execution_seconds_total")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_its_pages(talker, stream):
    before = talker.metric("generated_tokens_total")
    options = {"max_tokens": 700, "n": 2, "extra_body": {"ignore_eos": True}}
    if stream:
        with chat(talker, stream=True, **options) as chunks:
            next(chunks)
            assert talker.metric("kv_pages", state="held")
    else:
        with pytest.raises(openai.APITimeoutError):
            chat(talker, timeout=0.3, **options)
    eventually(lambda: not talker.metric("kv_pages", state="held"))
    assert talker.metric("generated_tokens_total") - before < 1000
    assert talker.metric("requests_total", status="499")


class Reading(pydantic.BaseModel):
    is_warm: bool
    unit: str = pydantic.Field(pattern="^(°C|K)$")
    digits: list[int] = pydantic.Field(min_length=0, max_length=0)


def test_an_answer_follows_its_schema(talker):
    asked = {"model": "tiny", "messages": SAID, "temperature": 1, "seed": 1, "n": 3}
    answer = talker.openai.chat.completions.parse(response_format=Reading, **asked)
    assert [(type(x.message.parsed), x.finish_reason) for x in answer.choices] == [
        (Reading, "stop")
    ] * 3
    closing = {str(ord(x) - 33): 30 for x in '"}'}
    (choice,) = chat(
        talker, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=30
    ).choices
    assert isinstance(json.loads(choice.message.content), dict)


SCHEMA = {"properties": {"at": {"$ref": "#/$defs/city"}}, "required": ["at"]}
SCHEMA |= {"$defs": {"city": {"enum": ["Oslo", "Århus"]}}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]


def test_a_call_that_is_asked_for_fits_its_tool_and_can_be_sent_back(talker):
    named = {"type": "function", "function": {"name": "weather"}}
    options = {"tools": TOOLS, "tool_choice": named, "max_tokens": 80}
    (choice,) = chat(talker, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    with talker.openai.chat.completions.stream(
        model="tiny",
        messages=SAID,
        temperature=0,
        **options
        | {"tools": [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]},
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    jsonschema.validate(streamed.function.parsed_arguments, SCHEMA)
    result = {"role": "tool", "tool_call_id": call.id, "content": "cold"}
    said = [*SAID, choice.message.model_dump(), result]
    assert (
        chat(talker, said, tools=TOOLS, tool_choice="none", max_tokens=1).usage.prompt_tokens > 150
    )


def test_the_models_are_listed(talker):
    assert [x.id for x in talker.openai.models.list()] == [talker.openai.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError) as caught:
        chat(talker, model="../other")
    assert caught.value.code == "model_not_found"


def _schema(schema):
    return formatted(schema, strict=True)


def _content(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("route", "changes", "words"),
    [
        ("chat/completions", {"verbosity": "high"}, "verbosity isn't supported"),
        ("chat/completions", {"dry_multiplier": 0.8}, "dry_multiplier isn't supported"),
        ("chat/completions", {"samplers": ["top_k", "penalties"]}, "penalties first"),
        ("chat/completions", {"repeat_penalty": 2, "repetition_penalty": 3}, "disagree"),
        ("chat/completions", {"max_tokens": -2}, "max_tokens"),
        ("chat/completions", {"continue_final_message": True}, "from the assistant"),
        ("chat/completions", {"add_generation_prompt": False}, "add_generation_prompt"),
        ("chat/completions", {"chat_template_kwargs": {"messages": []}}, "can't set messages"),
        ("chat/completions", {"guided_regex": "a", "json_schema": {}}, "give only one"),
        ("chat/completions", {"guided_json": "{"}, "guided_json isn't valid"),
        ("chat/completions", {"guided_regex": "("}, "guided_regex can't be enforced"),
        ("chat/completions", {"functions": []}, "functions isn't supported"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"temperature": -1}, "temperature"),
        ("chat/completions", {"stop": [""]}, "stop"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"logit_bias": {"264": 1}}, "the token 264"),
        ("chat/completions", {"tool_choice": "required"}, "no such tool"),
        ("chat/completions", _content([{"type": "input_audio"}]), "messages.0.content.0"),
        ("chat/completions", {"grammar": "root ::= other"}, "Rule 'other' not found"),
        ("chat/completions", _content("x" * 768), "tokens, and the context holds 768"),
        ("chat/completions", _content("x" * 900_000), "over 768 tokens"),
        ("chat/completions", _content("\ud800"), "nicode"),
        ("chat/completions", _schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("chat/completions", _schema({"$ref": "#/nothing"}), "can't be enforced"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"best_of": 2}, "best_of"),
        ("completions", {"prompt": [264]}, "the token 264"),
        ("completions", {"prompt": [-1] * 200_000}, "prompt.0: Input should be greater"),
        ("completions", dict.fromkeys(map(str, range(999)), 1), "over 256 fields"),
        ("completions", {"prompt": [[]]}, "no tokens"),
        ("completions", {"prompt": ["a", "b"], "n": 65}, "from 1 to 1 texts"),
        ("embeddings", {}, "is a language model"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(talker, route, changes, words):
    own = {"completions": {"prompt": "a"}, "embeddings": {"input": "a"}}.get(
        route, {"messages": SAID}
    )
    body, kind = json.dumps({"model": "tiny"} | own | changes), {"Content-Type": "application/json"}
    answer = talker.http.post(f"/v1/{route}", content=body, headers=kind)
    error = answer.json()["error"]
    assert (answer.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]


def test_what_changes_no_answer_is_accepted(talker):
    extra = {"user": "me", "metadata": {"a": "b"}, "reasoning_effort": None, "tools": None}
    extra |= {"prediction": {"type": "content", "content": "Hi"}, "verbosity": "medium"}
    others = {"model": None, "id_slot": -1, "dry_multiplier": 0.0, "dry_base": 1.75, "grammar": ""}
    others |= {"logit_bias": [], "use_beam_search": False, "reasoning_format": "auto", "best_of": 1}
    others |= {"samplers": ["penalties", "dry", "top_k", "typ_p", "xtc", "temperature"]}
    assert chat(talker, extra_body=others, **extra).choices == chat(talker).choices


@pytest.mark.parametrize("window", [-1, 2])
def test_llama_cpps_penalty_and_bans_apply(talker, tiny, oracle, window):
    prompt = oracle("Once")["input_ids"]

    def steered(scores, new):
        scores = scores + 20 * (np.arange(264) < 4)
        scores[0] = -np.inf
        scores[(prompt + new)[-window:] if window > 0 else new] /= 3
        return scores

    extra = {"repeat_penalty": 3, "repeat_last_n": window, "n_predict": 6, "cache_prompt": True}
    extra["logit_bias"] = [[0, False], [1, 20], [2, 20], [3, 20]]
    expected = oracle.decode(greedy(tiny, prompt, 6, steered)[0])
    assert complete(talker, extra_body=extra).choices[0].text == expected


def test_vllms_ends_apply(talker):
    def length(**extra):
        return chat(talker, logit_bias={"5": 100}, extra_body=extra).usage.completion_tokens

    assert length(stop_token_ids=[5]) == 1
    assert length(stop_token_ids=[5], min_tokens=3) == 4


def test_a_last_message_from_the_assistant_is_continued(talker, tiny, oracle):
    said = [*SAID, {"role": "assistant", "content": "It is"}]
    prompt = oracle.apply_chat_template(said, continue_final_message=True)["input_ids"]
    assert chat(talker, said).choices[0].message.content == oracle.decode(
        greedy(tiny, prompt, 8)[0]
    )


def test_a_silent_token_or_a_stray_byte_keeps_its_place_in_the_logprobs(talker, oracle):
    def repeated(token, **extra):
        options = {"max_tokens": 2, "logprobs": 0, "extra_body": extra}
        (choice,) = complete(talker, logit_bias={str(token): 100}, **options).choices
        return choice.text, choice.logprobs.tokens[0], choice.logprobs.text_offset

    assert repeated(256) == ("", "<s>", [4, 4])
    assert repeated(256, skip_special_tokens=False) == ("<s><s>", "<s>", [4, 7])
    assert repeated(oracle.convert_tokens_to_ids("ÿ")) == ("\ufffd" * 2, "\\xff", [4, 5])


@pytest.mark.parametrize("length", [40, 100])  # part of a page, and a whole one
def test_pages_are_shared_only_under_the_same_names(talker, length):
    def cached(**extra):
        usage = complete(talker, [length] * length, max_tokens=1, extra_body=extra).usage
        return usage.prompt_tokens_details.cached_tokens

    assert cached(cache_prompt=False) == 0
    names = "user", "cache_salt", "prompt_cache_key", "safety_identifier"
    for extra in ({}, *({x: "a"} for x in names), {"user": "b"}, {"user": "a", "cache_salt": "a"}):
        assert cached(**extra) == 0 < cached(**extra)
    assert cached(user="a", cache_salt="a", cache_prompt=False) == 0


@pytest.mark.slow
def test_pages_are_shared_only_under_the_same_key(tiny, tmp_path):
    keys = "--api-key", "mine", "--api-key", "yours"
    with Server(tmp_path, tiny, "--name", "tiny", "--device", "reference", *keys) as server:

        def cached(key):
            headers = {"Authorization": f"Bearer {key}"}
            usage = complete(server, [5] * 100, max_tokens=1, extra_headers=headers).usage
            return usage.prompt_tokens_details.cached_tokens

        assert [cached(x) > 0 for x in ("mine", "yours", "mine")] == [False, False, True]


@pytest.mark.slow
def test_many_logprobs_come_whole(talker):
    asked = {"logprobs": True, "top_logprobs": 20, "extra_body": {"ignore_eos": True}}
    answer = chat(talker, n=8, max_tokens=50, **asked)
    counts = [len(x.top_logprobs) for choice in answer.choices for x in choice.logprobs.content]
    assert counts == [20] * 400


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b""])
def test_a_body_that_is_not_a_json_object_is_refused(talker, body):
    kind = {"Content-Type": "application/json"}
    answer = talker.http.post("/v1/completions", content=body, headers=kind)
    assert (answer.status_code, "body" in answer.json()["error"]["message"]) == (400, True)
