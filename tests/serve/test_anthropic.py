"""Anthropic's Messages API, through its own client."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from support.scripted_server import ARGUMENTS, CALL, PARAMETERS

from snell import ModelError
from snell.serve import answering

CACHED = {"cache_control": {"type": "ephemeral"}}
ADD = {"name": "add", "input_schema": PARAMETERS} | CACHED
QUESTION = {"role": "user", "content": "Add"}
ASKED = {"model": "m", "max_tokens": 32000, "messages": [QUESTION]}
THINKS = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
FIRST = f"<think>Hm</think>Wait.\n{CALL}"


def streamed(actor, **changes):
    with actor.anthropic.messages.stream(**ASKED | changes) as stream:
        return stream.get_final_message()


def test_the_client_finishes_a_streamed_tool_loop(actor, monkeypatch):
    monkeypatch.setattr(answering, "LONGEST_SILENCE", 0)  # so that there are pings
    actor.will_say(FIRST, "It is 46.")
    system = [{"type": "text", "text": "Be brief"} | CACHED]
    system.insert(0, {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e3;"})
    asked = {"tools": [ADD], "system": system, "metadata": {"user_id": "u"}} | THINKS
    first = streamed(actor, **asked)
    thought, words, call = first.content
    assert (thought.thinking, words.text, call.input) == ("Hm", "Wait.", ARGUMENTS)
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "46"} | CACHED
    said = [QUESTION, {"role": "assistant", "content": first.content}]
    said.append({"role": "user", "content": [result, {"type": "text", "text": "Go on"}]})
    second = streamed(actor, messages=said, **asked)
    assert (second.content[0].text, second.stop_reason) == ("It is 46.", "end_turn")
    assert actor.prompts[-1].endswith(
        "<|system|>Be brief<|im_end|><|user|>Add<|im_end|>"
        f"<|assistant|><think>Hm</think>Wait.{CALL}<|im_end|>"
        "<|tool|>46<|im_end|><|user|>Go on<|im_end|><|assistant|>"
    )
    del asked["metadata"]
    counted = actor.anthropic.messages.count_tokens(model="m", messages=said, **asked)
    assert counted.input_tokens == second.usage.input_tokens == len(actor.prompts[-1])


def test_every_event_and_a_whole_message_have_the_clients_types(actor):
    actor.will_say(FIRST, FIRST)
    body = ASKED | THINKS | {"tools": [ADD], "context_management": {"edits": []}}
    text = actor.http.post("/v1/messages?beta=true", json=body | {"stream": True}).text
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_json(x[6:]) for x in text.splitlines() if x.startswith("data: ")]
    ends = [(x.type[14:], x.index) for x in events if x.type.endswith(("k_start", "k_stop"))]
    assert ends == [(end, n) for n in range(3) for end in ("start", "stop")]
    whole = Message.model_validate(actor.http.post("/v1/messages", json=body).json())
    assert [x.type for x in whole.content] == ["thinking", "text", "tool_use"]
    assert whole.content[2].input == ARGUMENTS


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("One, two. Three", "end_turn", None)),
        ({"max_tokens": 3}, ("One", "max_tokens", None)),
        ({"stop_sequences": [".", ","]}, ("One", "stop_sequence", ",")),
    ],
)
def test_a_message_tells_why_it_ended(actor, changes, expected):
    actor.will_say("One, two. Three")
    found = streamed(actor, **changes)
    assert (found.content[0].text, found.stop_reason, found.stop_sequence) == expected
    assert actor.prompts[-1].endswith("</think>\n\n")  # thinking wasn't asked for


def test_a_tool_a_format_and_a_start_can_each_be_forced(actor):
    actor.will_say(CALL + CALL, "12 is it", " 46")
    choice = {"type": "any", "disable_parallel_tool_use": True}
    assert [x.input for x in streamed(actor, tools=[ADD], tool_choice=choice).content] == [
        ARGUMENTS
    ]
    wanted = {"format": {"type": "json_schema", "schema": {"enum": [12, 13]}}}
    assert streamed(actor, output_config=wanted).content[0].text == "12"
    begun = [QUESTION, {"role": "assistant", "content": "It is"}]
    assert streamed(actor, messages=begun).content[0].text == " 46"
    assert actor.prompts[-1].endswith("<|assistant|>It is")


def test_the_real_model_makes_a_call_that_it_must(talker):
    with anthropic.Anthropic(base_url=talker.url, api_key="none", max_retries=0) as client:
        forced = {"tools": [{"name": "now", "input_schema": {"type": "object"}}], "model": "tiny"}
        choice = {"type": "tool", "name": "now"}
        made = client.messages.create(**ASKED | forced | {"max_tokens": 99}, tool_choice=choice)
    assert [(x.name, x.input) for x in made.content] == [("now", {})]


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        (saying(IMAGE), 400, "takes no images"),
        (saying({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}), 400, "no images"),
        (saying({"type": "text", "text": "x" * 2000}), 400, "prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "web_search"),
        ({"mcp_servers": []}, 400, "mcp_servers isn't supported"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"model": "other"}, 404, "no model 'other'"),
    ],
)
def test_a_refusal_has_anthropics_shape(actor, changes, status, words):
    answer = actor.http.post("/v1/messages", json=ASKED | changes)
    body, kind = answer.json(), "invalid_request_error" if status == 400 else "not_found_error"
    assert (answer.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]


def test_a_wrong_key_and_a_failure_in_a_stream_are_the_clients_own_errors(actor):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        actor.anthropic.copy(api_key="wrong").messages.create(**ASKED | {"max_tokens": 1})
    actor.will_say(ModelError("the weights are damaged"))
    with pytest.raises(anthropic.APIStatusError, match="damaged"):
        streamed(actor)
