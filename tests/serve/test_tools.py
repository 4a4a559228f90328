"""What a model would write is fed in a token at a time, and must be allowed at each."""

import json
from typing import Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripted import Reply, Scripted, call, tool

from snell.serve.replies import RefusedError

ADD = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [tool("add", ADD), tool("now")]
FIRST = call("add", '{"a": 12}')
SECOND = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
CALLS = (("add", '{"a": 12}'), ("now", "{}"))
OBJECT = {"response_format": {"type": "json_object"}}
TAGS = "<tool_call>", "</tool_call>"


@pytest.fixture(scope="module", params=[{}, {"special": TAGS}, {"added": TAGS}], ids=str)
def model(tiny, request):
    return Scripted(tiny, tools=TOOLS, **request.param)


def called(words="", count=1):
    return Reply(words, CALLS[:count], reason="tool_calls")


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": x}} for x in names]
    return {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    }


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("No <tool is a < b ", {}, Reply("No <tool is a < b ")),
        (f"Wait.\n{FIRST}\n{SECOND}", {}, called("Wait.", 2)),
        (f"{FIRST} Done.", {"stop": "}}x"}, called("Done.")),
        (FIRST + SECOND, {"parallel_tool_calls": False}, called()),
        (FIRST + SECOND, {"tool_choice": "required"}, called(count=2)),
        ("Hello", {"tool_choice": "required"}, None),
        (FIRST.replace("add", "other"), {}, None),
        (FIRST.replace("12", '"12"'), {}, None),
        (FIRST, allowed("auto", "add"), called()),
        (SECOND, allowed("auto", "add"), None),
        ("Hello", allowed("auto", "add"), Reply("Hello")),
        ("Hello", allowed("required", "add"), None),
        (f"{FIRST}\n{SECOND}", {"stop": [",", "\n", "_", "<", ">"]}, called(count=2)),
        (f"I see.{FIRST}", {"stop": "..."}, called("I see.")),
        (f"I see.\n{FIRST}", {"stop": "\n"}, Reply("I see.")),
        (f"a <<s>b{FIRST}", {"stop": "<s>"}, Reply("a <")),
        (f"{FIRST} One. {SECOND}", {"stop": "."}, called("One")),
    ],
)
def test_words_and_calls_are_told_apart(model, text, changes, expected):
    assert model.wishing(text, **changes) == expected


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text("a. <\n", max_size=6), st.text("a. <\n", min_size=1, max_size=2))
def test_a_stop_string_counts_only_in_the_words_before_a_call(model, words, stop):
    expected = Reply(words.partition(stop)[0]) if stop in words else called(words.rstrip())
    assert model.wishing(words + FIRST, stop=stop) == expected


def test_a_call_that_is_cut_short_comes_out_as_words(tiny):
    reply = Scripted(tiny, tools=TOOLS).wishing(f"So {FIRST}", max_tokens=23, stop='"')
    assert reply == Reply(f"So {FIRST[:20]}", reason="length")


def test_with_a_schema_too_the_answer_is_a_call_or_fits_it(model):
    quoting = json.dumps({"a": "<tool_call>"})
    assert model.wishing(quoting, **OBJECT) == Reply(quoting)
    assert model.wishing(FIRST, **OBJECT) == called()
    assert model.wishing("Hello", **OBJECT) is None


def test_only_a_tool_that_is_offered_can_be_allowed(tiny):
    with pytest.raises(RefusedError, match="no such tool"):
        Scripted(tiny, tools=TOOLS).choice(**allowed("auto", "add", "other"))


def keys(*names, **more):
    return {"type": "object", "properties": {x: {"type": "integer"} for x in names}, **more}


A, B = {"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}
DEFINED = {"$defs": {"a": keys("a"), "b": keys("b")}}


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Node(pydantic.BaseModel):
    kind: Literal["node"]
    child: "Node | Leaf" = pydantic.Field(discriminator="kind", description="Below it")
    next: "Node | None" = None


def node(**more):
    return {"kind": "node", "child": {"kind": "node", "child": {"kind": "leaf", **more}}}


@pytest.mark.parametrize(
    ("parameters", "declared", "undeclared"),
    [
        (None, {}, {"z": 1}),
        ({"type": "object"}, {}, {"z": 1}),
        (keys("a"), {"a": 1}, {"a": 1, "z": 1}),
        (keys("a", required=["b"]), {"a": 1, "b": "x"}, {"b": 1, "z": 1}),
        ({"properties": {"x": {"items": keys("a")}}}, {"x": [{"a": 1}]}, {"x": [{"z": 1}]}),
        ({"properties": {"x": {"type": "object"}}}, {"x": {"z": 1}}, {"z": 1}),
        ({"properties": {"x": {"anyOf": [A, B]}}, **DEFINED}, {"x": {"b": 1}}, {"x": {"z": 1}}),
        (Node.model_json_schema(), node(), node(z=1)),
        ({**A, **DEFINED}, {"a": 1}, {"z": 1}),
        ({"allOf": [A, B], **DEFINED}, {"a": 1, "b": 2}, {"a": 1, "z": 1}),
        (keys("c", anyOf=[A, B], **DEFINED), {"c": 1, "b": 2}, {"c": 1, "z": 1}),
        ({"properties": {"properties": keys("a")}}, {"properties": {"a": 1}}, {"a": 1}),
        (keys("a", additionalProperties={"type": "integer"}), {"a": 1, "z": 1}, {"z": "x"}),
    ],
)
def test_a_call_has_only_keys_that_its_tool_declares(tiny, parameters, declared, undeclared):
    model = Scripted(tiny, "A short prompt", tools=[tool("f", parameters)])
    arguments = json.dumps(declared)
    assert model.wishing(call("f", arguments)).calls == (("f", arguments),)
    assert model.wishing(call("f", json.dumps(undeclared))) is None
