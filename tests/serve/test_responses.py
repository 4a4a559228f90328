"""OpenAI's Responses API, through its own client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.scripted_server import ARGUMENTS, CALL, PARAMETERS

from snell import ModelError
from snell.serve import answering
from snell.serve.replies import RefusedError
from snell.serve.responses.store import Store

ADD = {"type": "function", "name": "add", "parameters": PARAMETERS, "strict": False}
FIRST = f"<think>Hm</think>Wait.\n{CALL}"
EARLIER = f"<|user|>Add<|im_end|><|assistant|><think>Hm</think>Wait.{CALL}<|im_end|><|tool|>46"


def streamed(actor, **asked):
    with actor.openai.responses.stream(model="m", tools=[ADD], **asked) as stream:
        return list(stream), stream.get_final_response()


def test_the_chat_client_finishes_a_streamed_tool_loop(actor):
    actor.will_say(FIRST, "It is 46.")
    tools = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
    said = [{"role": "user", "content": "Add"}]
    while True:
        with actor.openai.chat.completions.stream(model="m", messages=said, tools=tools) as stream:
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            break
        (call,) = message.tool_calls
        assert json.loads(call.function.arguments) == ARGUMENTS
        said += [message, {"role": "tool", "tool_call_id": call.id, "content": "46"}]
    assert message.content == "It is 46."
    assert EARLIER in actor.prompts[-1]


@pytest.mark.parametrize("memory", ["stored", "resent", "sealed", "referred to"])
def test_the_responses_client_finishes_a_streamed_tool_loop(actor, memory):
    actor.will_say(FIRST, "It is 46.")
    asked = {"instructions": "Be brief", "include": ["reasoning.encrypted_content"]}
    _, first = streamed(actor, input="Add", store=memory in ("stored", "referred to"), **asked)
    thought, words, call = first.output
    assert (thought.content[0].text, words.content[0].text) == ("Hm", "Wait.")
    assert (call.name, json.loads(call.arguments)) == ("add", ARGUMENTS)
    assert "<|system|>Be brief" in actor.prompts[-1]

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "46"}
    question, sealed = {"role": "user", "content": "Add"}, thought.to_dict() | {"content": None}
    later = {
        "stored": {"previous_response_id": first.id, "input": [result]},
        "resent": {"input": [question, *first.output, result]},
        "sealed": {"input": [question, sealed, words, call, result]},
        "referred to": {"input": [question, *({"id": x.id} for x in first.output), result]},
    }
    events, second = streamed(actor, **later[memory])
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == "It is 46."
    assert second.output_text == "It is 46."
    assert EARLIER in actor.prompts[-1]
    assert "Be brief" not in actor.prompts[-1]  # instructions aren't carried over


def test_every_event_and_a_whole_response_have_the_clients_types(actor, monkeypatch):
    monkeypatch.setattr(answering, "LONGEST_SILENCE", 0)
    actor.will_say(FIRST, FIRST)
    body = {"input": "Add", "tools": [ADD], "metadata": {"a": "b"}}
    text = actor.http.post("/v1/responses", json=body | {"stream": True}).text
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(x[6:]) for x in text.splitlines() if x.startswith("data: ")]
    assert [x.sequence_number for x in events] == list(range(len(events)))
    assert sum(x.type == "response.in_progress" for x in events) > len(CALL)
    whole = Response.model_validate(actor.http.post("/v1/responses", json=body).json())
    assert [x.type for x in whole.output] == [x.type for x in events[-1].response.output]
    count = actor.openai.responses.input_tokens.count(input="Add", tools=[ADD]).input_tokens
    assert (whole.usage.input_tokens, whole.metadata) == (count, {"a": "b"})


def test_an_answer_is_held_to_its_format_and_its_length(actor):
    class Sum(pydantic.BaseModel):
        total: int

    actor.will_say('{"total": 46}', "It is 46.")
    parsed = actor.openai.responses.parse(model="m", input="Add", text_format=Sum)
    assert parsed.output_parsed == Sum(total=46)
    cut = actor.openai.responses.create(model="m", input="Add", max_output_tokens=2)
    assert (cut.output_text, cut.status) == ("It", "incomplete")


def test_a_stored_response_is_only_its_own_keys_until_it_is_deleted(actor):
    actor.will_say("Secret", "Not kept")
    responses, others = actor.openai.responses, actor.openai.copy(api_key="second").responses
    made = responses.create(model="m", input="Hi")
    assert responses.retrieve(made.id) == made
    with pytest.raises(openai.BadRequestError, match="no stored response") as refused:
        others.create(model="m", input="Hi", previous_response_id=made.id)
    assert refused.value.code == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError):
        others.create(model="m", input=[{"id": made.output[0].id}])
    for attempt in (others.retrieve, others.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    responses.delete(made.id)
    for gone in (made, responses.create(model="m", input="Hi", store=False)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_a_client_pushes_out_only_its_own_least_recently_used_responses():
    store = Store(share=3000)

    def keep(client, name, size=1000):
        return store.keep(client, {"id": name, "text": "x" * size}, [])

    assert keep("a", "other") and keep("b", "used") and keep("b", "unused")
    store.response("b", "used")
    assert keep("b", "new") and not keep("b", "large", 3000)
    assert all(store.response(*x) for x in [("a", "other"), ("b", "used"), ("b", "new")])
    with pytest.raises(RefusedError, match="--max-stored"):
        store.response("b", "unused")


def test_a_failure_ends_a_stream_with_an_error(actor):
    actor.will_say(ModelError("the weights are damaged"))
    with pytest.raises(openai.APIError, match="damaged"):
        streamed(actor, input="Hi")


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "takes no images"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": []}, "input is needed"),
        ({"tools": [{"type": "web_search"}]}, "not 'web_search'"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation isn't supported"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"top_k": -5}, "top_k"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(actor, changes, words):
    answer = actor.http.post("/v1/responses", json={"input": "Hi"} | changes)
    assert answer.status_code == 400
    assert words in answer.json()["error"]["message"]
