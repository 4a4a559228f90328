"""`generate` and `chat` under a schema, a regex or a grammar, and with another chat template."""

import json
import re

import pytest
from support import commands, thinking
from support.scripted import Reply, Scripted

import snell.llm
from snell import ArgumentError

SMALL = {"device": "reference", "context": 96, "draft": "none"}
SCHEMA = {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
SCHEMA["type"] = "object"
CHAIN = range(5000)  # of references, which would overflow llguidance's stack
TEMPLATE = "{% for m in messages %}Q: {{ m.content }}\r\n{% endfor %}A:\r\n"


@pytest.fixture(scope="module")
def model(tiny):
    return snell.llm.load(tiny, **SMALL)


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"regex": r"[0-9]{2}/é"}, r"[0-9]{2}/é"),
        ({"regex": r"^(yes|no)$"}, "yes|no"),
        ({"json_schema": SCHEMA}, r'\{"a": [12]\}'),
        ({"json_schema": json.dumps(SCHEMA)}, r'\{"a": [12]\}'),
        ({"grammar": 'root ::= "<" ("a" | "b"){2} ">"'}, "<[ab]{2}>"),
        ({"grammar": 'start: "<" LETTER LETTER ">"\nLETTER: /[ab]/'}, "<[ab]{2}>"),
    ],
)
def test_a_random_model_is_held_to_a_constraint(model, option, expected):
    asked = option | {"temperature": 1, "seed": 0}
    for answer in (model.generate("Hi", raw=True, **asked), model.chat().send("Hi", **asked)):
        assert re.fullmatch(expected, "".join(answer))
        assert answer.finish_reason == "stop"


def test_a_constraint_holds_only_after_the_thought(scratch_model):
    answer = snell.llm.load(thinking.teach(scratch_model), **SMALL).generate("Hi", regex="No")
    assert ("".join(answer), answer.reasoning_content) == ("No", "Hm")


@pytest.mark.parametrize(
    ("grammar", "fits", "unfit"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "cats", "cat"),
        (r'root ::= "\u00e9\[\\" [\x41-\u005A\]-] # "root"', "é[\\]", "é[\\a"),
        ('root ::= start . "a.b"\r\nstart ::= [^"/]', "x\na.b", "/\na.b"),
        ('root ::= item ("," item)*\nitem ::= "[" root? "]" | [0-9]{1,2}', "[1,[]],23", "[1,]"),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(tiny, grammar, fits, unfit):
    model = Scripted(tiny, grammar=grammar)
    assert model.wishing(fits) == Reply(fits)
    assert model.wishing(unfit) is None


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"regex": "("}, "the regex can't be enforced"),
        ({"regex": "a", "grammar": "b"}, "give only one"),
        ({"grammar": "root ::= other"}, "Rule 'other' not found"),
        ({"grammar": "root ::= " + "[" * 100_000}, "never closed"),
        ({"grammar": "a ::= b\n" * 1501}, "over 1500 rules"),
        ({"grammar": "".join(f"a{n}: a{n + 1}\n" for n in CHAIN)}, "over 1500 rules"),
        ({"json_schema": {"$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in CHAIN}}}, "over 1500"),
        ({"grammar": "start: other"}, "the grammar can't be enforced"),
        ({"json_schema": "[1"}, "the schema isn't valid"),
        ({"json_schema": {"type": "thing"}}, "thing"),
    ],
)
def test_a_bad_constraint_is_refused_by_name(model, option, words):
    with pytest.raises(ArgumentError, match=words):
        model.generate("Hi", **option)


def test_what_a_schema_cannot_enforce_is_passed_over_with_a_warning(model):
    with pytest.warns(UserWarning, match="uniqueItems"):
        answer = model.generate("Hi", json_schema={"const": [1], "uniqueItems": True})
    assert "".join(answer) == "[1]"


def test_the_commands_take_files_as_windows_saves_them(tiny, tmp_path):
    template, schema, exported = (tmp_path / x for x in ("t.jinja", "s.json", "m.snell"))
    template.write_bytes(TEMPLATE.encode("utf-8-sig"))
    schema.write_bytes(json.dumps(SCHEMA, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    snell.llm.load(tiny, chat_template=template, **SMALL).export(exported)
    for named in ([tiny, "--chat-template", template], [exported]):
        words = "Hi", "--json-schema", schema, "--device", "reference", "--draft", "none", "--json"
        answer = json.loads(commands.run("generate", *named, *words).stdout)
        assert json.loads(answer["text"]) in ({"a": 1}, {"a": 2})
        assert (
            Scripted(tiny).source.tokenizer.native.decode(answer["prompt_token_ids"]) == "Q: Hi\nA:"
        )


def test_every_answer_of_a_chat_command_fits_its_grammar(tiny, tmp_path):
    (grammar := tmp_path / "g.gbnf").write_bytes('root ::= "é" [0-9]\r\n'.encode("utf-8-sig"))
    words = "--grammar", grammar, "--device", "reference", "--draft", "none"
    assert re.fullmatch(r"(é\d\n){2}", commands.run("chat", tiny, *words, given=b"a\nb\n").stdout)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "can't be read"),
        (b"chatml", "isn't Jinja"),
        (b"\n{% for m in messages %}", "invalid at line 2"),
        (json.dumps({"chat_template": TEMPLATE}).encode(), "is JSON"),
        (TEMPLATE.encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_template_is_refused_before_the_model_is_looked_for(tmp_path, content, words):
    if content:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(ArgumentError, match=words):
        snell.llm.load(tmp_path / "no model", chat_template=tmp_path / "t.jinja")
