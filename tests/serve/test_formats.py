"""An answer is held to the format that a request asks for."""

import json
from pathlib import Path

import pydantic
import pytest
from support.scripted import HI, Reply, Scripted, call, formatted, tool

from snell import ArgumentError
from snell.serve.replies import RefusedError

INTEGER = {"type": "integer"}


@pytest.fixture(scope="module")
def model(tiny):
    return Scripted(tiny, added=["<b>"])


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (set[int], [1, 2]),
        (Path, "a/b"),
        (pydantic.conint(ge=-(2**63), le=2**63 - 1), 7),
        (pydantic.constr(pattern=r"\bab\b"), "ab"),
    ],
)
def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(model, kind, value):
    schema = pydantic.create_model("It", a=(kind, ...)).model_json_schema()
    text = json.dumps({"a": value})
    assert model.wishing(text, **formatted(schema)) == Reply(text)
    assert model.wishing('{"a": {}}', **formatted(schema)) is None
    assert model.wishing(call("f", text), tools=[tool("f", schema)]).calls == (("f", text),)
    with pytest.raises(RefusedError, match="can't be enforced"):
        model.choice(**formatted(schema, strict=True))


@pytest.mark.parametrize(
    ("asked", "fits", "unfit"),
    [
        ({"response_format": {"type": "json_object", "schema": INTEGER}}, "12", "{}"),
        ({"response_format": {"type": "json_schema", "schema": INTEGER}}, "12", "{}"),
        ({"json_schema": INTEGER}, "12", "{}"),
        ({"guided_json": json.dumps(INTEGER)}, "12", "{}"),
        ({"guided_regex": r"\d/[a-c]+"}, "1/ab", "1/d"),
        ({"guided_choice": ['"no"', "sí 🙂"]}, "sí 🙂", "sí"),
        ({"grammar": 'root ::= "(" root? ")"'}, "(())", "(()"),
        ({"guided_grammar": 'start: "a" /[0-9]/+'}, "a12", "a"),
        ({"structured_outputs": {"grammar": 'root ::= "a" | "b"'}}, "b", "c"),
        ({"structured_outputs": {"json": INTEGER}}, "12", "{}"),
        ({"structured_outputs": {"choice": ["a", "b"]}}, "b", "c"),
    ],
)
def test_formats_are_taken_as_llama_cpp_and_vllm_ask_for_them(model, asked, fits, unfit):
    assert model.wishing(fits, **asked) == Reply(fits)
    assert model.wishing(unfit, **asked) is None


def test_a_schema_spells_a_special_token_as_text(model):
    assert model.wishing('"a<', '/s>"', **formatted({"const": "a</s>"})) == Reply('"a</s>"')
    assert model.wishing('"<b>"', **formatted({"type": "string"})) == Reply('"<b>"')
    assert model.wishing('"<s>"', **formatted({"type": "string"})) is None


def test_an_answer_that_has_begun_goes_on_in_its_format(model):
    def after(begun):
        said = [*HI, {"role": "assistant", "content": begun}]
        return {"messages": said, "response_format": {"type": "json_object"}}

    assert model.wishing(" 1}", **after('{"a":')) == Reply(" 1}")
    assert model.wishing("{}", **after("Here it is:")) == Reply("{}")


def test_a_schema_of_too_many_parts_is_refused(model):
    with pytest.raises(ArgumentError, match="over 20000 parts"):
        model.choice(**formatted({"anyOf": [{}] * 20_000}))
