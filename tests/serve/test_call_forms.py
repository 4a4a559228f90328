"""Whatever call a template writes, a model may write, and it reads back as it was made."""

import functools
import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import templates
from support.scripted import END, HI, Reply, Scripted, tool
from support.templates import FORMS

from snell.llm.sampling import GREEDY
from snell.serve.replies import RefusedError

NODE = {"$ref": "#/$defs/node"}
PARAMETERS = {
    "properties": {
        "count": {"type": "integer", "minimum": 0},
        "deep": NODE,
        "digits": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 3},
        "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "mode": {"enum": ["12", "true"]},
        "ratios": {"type": "array", "items": {"type": "number"}, "maxItems": 2},
        "share": {"type": "number", "minimum": 0.25, "maximum": 0.75},
        "text": {"type": "string"},
    },
    "required": ["count"],
    "$defs": {
        "node": {"type": "object", "properties": {"label": {"type": "string"}, "next": NODE}}
    },
}
TOOLS = [tool("edit", PARAMETERS, description="Edits"), tool("edit_now")]
TEXTS = st.lists(st.sampled_from([*"a1 \n\"'\\,}])é", "true", "<b>", "</"]), max_size=5).map(
    "".join
)
ARGUMENTS = st.fixed_dictionaries(
    {"count": st.integers(0, 999)},
    optional={
        "deep": TEXTS.map(lambda x: {"label": x, "next": {"next": {}}}),
        "digits": st.sampled_from(["007", "12"]),
        "flag": st.sampled_from([True, False, None]),
        "mode": st.sampled_from(["12", "true"]),
        "ratios": st.lists(st.sampled_from([1, -2.5]), max_size=2),
        "share": st.just(0.5),
        "text": TEXTS,
    },
).map(lambda x: dict(sorted(x.items())))
SINGLE = "bare JSON", "harmony"


@pytest.fixture(scope="module")
def models(tiny):
    @functools.cache
    def model(form):
        special = sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|\[[A-Z_]+\]", FORMS[form])))
        found = Scripted(tiny, FORMS[form], special=special, tools=TOOLS)
        found.source.capacity = replace(found.source.capacity, context=4096)
        return found

    return model


def message(calls, form=None):
    """With a `form`, it is as that template expects it, and otherwise as a client sends it."""
    made = []
    for n, (name, arguments) in enumerate(calls):
        as_text = form in (None, "fenced text")
        function = {"name": name, "arguments": json.dumps(arguments) if as_text else arguments}
        ids = {None: f"call_of_the_client_{n}", "a name in the id": f"functions.{name}:{n}"}
        made.append({"id": ids.get(form, f"abcdefgh{n}"), "function": function})
    return {"role": "assistant", "content": None, "tool_calls": made}


def written(model, form, *calls):
    said, variables = [message(calls, form)], {"add_generation_prompt": False}
    text = model.source.tokenizer.render(said, variables=variables).replace(r"\u00e9", "é")
    text = re.sub(r"^<\|assistant\|>|^<\|start\|>assistant|<\|(im_end|call)\|>$", "", text)
    return text + "<|calls_end|>" * (form == "fenced text" and len(calls) == 1)


def read(reply):
    return [(name, json.loads(arguments)) for name, arguments in reply.calls]


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=8, phases=[Phase.generate])
@given(arguments=ARGUMENTS, mode=st.sampled_from(["auto", "required"]), cut=st.integers(0, 60))
def test_a_call_reads_back_with_its_schemas_types(models, form, arguments, mode, cut):
    calls = [("edit", arguments), ("edit_now", {})][: 1 if form in SINGLE else 2]
    text = written(models(form), form, *calls)
    reply = models(form).wishing(text[:cut], text[cut:], tool_choice=mode)
    assert json.dumps(read(reply), sort_keys=True) == json.dumps(calls, sort_keys=True)
    assert (reply.words, reply.reason) == ("", "tool_calls")


@pytest.mark.parametrize("form", FORMS)
def test_a_call_is_held_to_a_real_tool_and_its_schema(models, form):
    model = models(form)
    for wrong in (
        {"text": "count is missing"},
        {"count": -1},
        {"count": 1, "other": 1},
        {"count": 1, "digits": "1234"},
        {"count": 1, "digits": "1x"},
        {"count": 1, "mode": "other"},
        {"count": 1, "ratios": [1, 2, 3]},
        {"count": 1, "deep": {"next": {"other": 1}}},
    ):
        assert model.wishing(written(model, form, ("edit", wrong))) is None, wrong
    assert model.wishing(written(model, form, ("other", {})), tool_choice="required") is None
    assert model.wishing("Hello", tool_choice="required") is None
    assert model.wishing("Hello {a} <b") == Reply("Hello {a} <b")


@pytest.mark.parametrize("form", [x for x in FORMS if x not in SINGLE])
def test_words_come_before_calls_and_calls_may_be_limited_to_one(models, form):
    model, call = models(form), ("edit_now", {})
    one, two = (written(model, form, *[call] * n) for n in (1, 2))
    assert model.wishing("Wait.\n" + one) == Reply("Wait.", (("edit_now", "{}"),), "", "tool_calls")
    limited = model.wishing(two, parallel_tool_calls=False)
    assert limited is None or read(limited) == [call]
    named = {"type": "function", "function": {"name": "edit"}}
    assert model.wishing(one, tool_choice=named) is None


@pytest.mark.parametrize("form", FORMS)
def test_whatever_tokens_are_picked_a_finished_call_fits_its_schema(models, form):
    model, finished = models(form), 0
    eager = [model.source.tokenizer.tokens(x, special=False)[0] for x in "\"'}])"]
    schema = json.loads(json.dumps(PARAMETERS))
    del schema["properties"]["text"], schema["properties"]["deep"]  # chance never ends a string
    for seed in range(3):
        choice = model.choice(tools=[tool("edit", schema)], tool_choice="required", max_tokens=300)
        random, calls = np.random.default_rng(seed), []
        while not choice.finish_reason:
            logits = random.standard_normal(model.source.vocabulary).astype(np.float32)
            logits[eager] += 1
            logits[END] += 9
            calls += choice.take(choice.sampler.pick(logits, [], GREEDY)).calls
        for call in calls:
            jsonschema.validate(json.loads(call.arguments), schema)
        finished += bool(calls)
    assert finished


@pytest.mark.parametrize("form", FORMS)
def test_earlier_calls_and_their_results_go_through_the_template(models, form):
    model, calls = models(form), [("edit", {"count": 41, "text": "<s>"}), ("edit_now", {})]
    asked = message(calls) | {"content": "Wait", "reasoning_content": "Hm"}
    results = [
        {"role": "tool", "tool_call_id": x["id"], "content": f"result {n}"}
        for n, x in enumerate(asked["tool_calls"])
    ]
    prompt = model.prompt(messages=[*HI, asked, *results])
    pieces = [[x] for x in calls] if form in SINGLE else [calls]
    for piece in pieces:
        with_any_ids = re.sub("abcdefgh.", r"\\w{9}", re.escape(written(model, form, *piece)))
        assert re.search(with_any_ids, prompt)
    assert all(x in prompt for x in ("Edits", "Wait", "result 0", "result 1"))
    assert "<tool_response>" not in prompt
    assert 256 not in model.tokens(messages=[*HI, asked, *results])  # a value's <s> stays text


def test_keyed_arguments_come_in_any_order_and_once_each(models):
    model = models(form := "key and value tags")
    text = written(model, form, ("edit", {"text": "5", "count": 5}))
    assert read(model.wishing(text)) == [("edit", {"text": "5", "count": 5})]
    assert model.wishing(text.replace("text", "count")) is None


@pytest.mark.parametrize("form", ["typed tags", "Python", "a token for quotes"])
def test_an_open_object_takes_other_keys(models, form):
    arguments = {"a": 1, "b": {"c": [None, "d"]}}
    text = written(models(form), form, ("f", arguments))
    open_ended = {"properties": {"a": {"type": "integer"}}, "additionalProperties": True}
    assert read(models(form).wishing(text, tools=[tool("f", open_ended)])) == [("f", arguments)]


def test_a_strict_schema_is_refused_where_the_form_cannot_enforce_it(models):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    models("Python").choice(tools=[tool("f", unique)])
    with pytest.raises(RefusedError, match="uniqueItems can't be enforced"):
        models("Python").choice(tools=[tool("f", unique, strict=True)])


NOW = (("edit_now", "{}"),)
THINKING = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
CALLING = "<|channel|>commentary to=functions.edit_now <|constrain|>json<|message|>{}"
FINAL = "<|channel|>final<|message|>"
OBJECT = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("form", "text", "asked", "expected"),
    [
        ("harmony", f"{THINKING}{FINAL}Yes", {}, Reply("Yes", (), "Hm")),
        ("harmony", f"{THINKING}{FINAL}Yes", {"tools": []}, Reply("Yes", (), "Hm")),
        ("harmony", f"{FINAL}{{}}", OBJECT, Reply("{}")),
        ("harmony", f"{THINKING}{FINAL}{{}}", OBJECT, Reply("{}", (), "Hm")),
        ("harmony", f"{THINKING}{FINAL}Yes", OBJECT, None),
        ("harmony", THINKING + CALLING, {}, Reply("", NOW, "Hm", "tool_calls")),
        ("harmony", THINKING + CALLING, OBJECT, Reply("", NOW, "Hm", "tool_calls")),
        ("harmony", CALLING, {"tool_choice": "required"}, Reply("", NOW, "", "tool_calls")),
        (
            "harmony",
            f"{THINKING}<|channel|>commentary<|message|>Wait<|end|><|start|>assistant{CALLING}",
            {},
            Reply("Wait", NOW, "Hm", "tool_calls"),
        ),
        ("a token for quotes", "<|channel>thought\nHm\n<channel|>Yes", {}, Reply("Yes", (), "Hm")),
        ("bare JSON", '{"name": "Ada"}', {}, Reply('{"name": "Ada"}')),
        ("bare JSON", 'See {"name": "edit"}', {}, Reply('See {"name": "edit"}')),
        (
            "a name and its arguments",
            "[TOOL_CALLS]edit_now[ARGS]{}",
            {},
            Reply("", NOW, "", "tool_calls"),
        ),
    ],
)
def test_what_models_write_and_templates_do_not_show(models, form, text, asked, expected):
    assert models(form).wishing(text, **asked) == expected


def test_a_prompt_can_skip_a_thought_whose_closing_starts_every_turn(models):
    model, asked = models("harmony"), {"reasoning_effort": "none"}
    assert model.prompt(**asked).endswith("assistant" + THINKING.replace("Hm", ""))
    assert model.wishing(f"{THINKING}{FINAL}{{}}", **asked, **OBJECT) is None


def test_words_that_a_template_would_put_after_the_results_join_the_thought(tiny):
    words_of = "{{ loop.previtem.content if m.role == 'tool' }}<|im_end|>"
    template = templates.CHANNEL.replace("m.content or ''", "m.content if not m.tool_calls")
    model = Scripted(tiny, template.replace("<|im_end|>", words_of))
    said = [*HI, message([("f", {})]) | {"content": "Wait"}, {"role": "tool", "content": "1"}]
    assert "thought\nWait\n<channel|><|tool_call>" in model.prompt(messages=said)
    assert "<|tool|>1Wait" in model.prompt(messages=said + HI)  # that turn is over


IN_FIELD = "{% if messages[0].tools %}<|tool|>{{ messages[0].tools }}<|/tool|>{% endif %}"


@pytest.mark.parametrize(
    ("listing", "special", "text"),
    [
        (templates.LIST, ["<|tool_call_start|>"], "<|tool_call_start|>[f(a=1)]<|tool_call_end|>"),
        (templates.LIST, ["<|tool_call|>"], '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'),
        (IN_FIELD, [], '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]<|/tool_call|>'),
    ],
)
def test_a_template_that_writes_no_calls_is_known_by_its_tags(tiny, listing, special, text):
    tools = [tool("f", {"properties": {"a": {"type": "integer"}}}, description="Figures")]
    model = Scripted(tiny, templates.chat("", listing), special=special, tools=tools)
    assert read(model.wishing(text)) == [("f", {"a": 1})]
    prompt = model.prompt(messages=[*HI, message([("f", {"a": 1})])])
    assert (prompt.count("Figures"), prompt.count(text), "You have" in prompt) == (1, 1, False)
