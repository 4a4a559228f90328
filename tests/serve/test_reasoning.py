"""A thought is neither the answer nor a call, and no format holds in it."""

import pytest
from support.scripted import HI, Reply, Scripted, call, tool
from support.tiny_llama import TEMPLATE

from snell.serve.answering import Answers
from snell.serve.openai.answers import ChatWriter

TAGS = "<think>", "</think>"
MAY_OPEN, OPENS = "{# </think> #}" + TEMPLATE, TEMPLATE + "<think>\n"
SWITCHED = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
OBJECT = {"response_format": {"type": "json_object"}}
NOW, CALLED = {"tools": [tool("now")]}, (("now", "{}"),)
FORCED = NOW | {"tool_choice": "required"}


@pytest.fixture(scope="module", params=[{}, {"special": TAGS}, {"added": TAGS}], ids=str)
def models(tiny, request):
    """Each with what it writes to open a thought."""
    starts = {MAY_OPEN: "<think>\n", OPENS: ""}
    return [(Scripted(tiny, template, **request.param), x) for template, x in starts.items()]


@pytest.mark.parametrize(
    ("text", "asked", "expected"),
    [
        ("Hm.\n</think>\n\nNo </think>.", {}, Reply("No </think>.", thought="Hm.")),
        ("Hm, and", {}, Reply(thought="Hm, and")),
        (f"{call('now')}?</think>No.", NOW, Reply("No.", thought=f"{call('now')}?")),
        (f"Hm.</think>\n\n{call('now')}", NOW, Reply("", CALLED, "Hm.", "tool_calls")),
        (f"Hm.</think>\n\n{call('now')}", FORCED, Reply("", CALLED, "Hm.", "tool_calls")),
        (f"{{}}</think>{call('now')}", NOW | OBJECT, Reply("", CALLED, "{}", "tool_calls")),
        ("Hm.</think>No.", FORCED, None),
        ("{} <b>\n</think>\n\n{}", OBJECT, Reply("{}", thought="{} <b>")),
        ("Hm.</think>No.", OBJECT, None),
        ("It ends here", OBJECT, None),
        ("Hm.\n</think>\n\nOne\nTwo", {"stop": "\n"}, Reply("One", thought="Hm.")),
        ("Hm.</think>Yes.", {"stop": "..."}, Reply("Yes.", thought="Hm.")),
        ("Hm, so</think>Yes.", {"stop": ","}, Reply(thought="Hm")),
        ("Hm.</think>Yes.", {"stop": "</think>"}, Reply(thought="Hm.")),
    ],
)
def test_a_thought_is_parted_from_what_follows_it(models, text, asked, expected):
    for model, start in models:
        assert model.wishing(start + text, **asked) == expected


def test_a_model_that_may_think_need_not(models):
    (model, _), _ = models
    assert model.wishing(" <b>", **NOW) == Reply(" <b>")
    assert model.wishing("{}", **OBJECT) == Reply("{}")
    assert model.wishing(call("now"), **FORCED).calls == CALLED


def test_the_tags_are_words_for_a_model_that_doesnt_think(tiny):
    assert Scripted(tiny).wishing("<think>a</think>b") == Reply("<think>a</think>b")


@pytest.mark.parametrize("template", [SWITCHED, OPENS, MAY_OPEN])
@pytest.mark.parametrize(
    "asked", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_switched_off_whatever_the_template(tiny, template, asked):
    model = Scripted(tiny, template, special=TAGS, **asked)
    assert [x for x in model.tokens() if x > 257] == [258, 259]
    assert model.wishing("Yes.") == Reply("Yes.")
    assert model.wishing("<think>a</think>{}", **OBJECT) is None


def test_the_effort_and_earlier_thoughts_reach_the_template(tiny):
    template = "{{ reasoning_effort }} {{ enable_thinking }} {{ tone }} "
    model = Scripted(tiny, template + "{{ messages | map(attribute='reasoning_content') | join }}")
    said = [{"role": "assistant", "content": "", x: x} for x in ("reasoning_content", "reasoning")]
    asked = {"reasoning_effort": "low", "chat_template_kwargs": {"tone": "dry"}}
    assert model.prompt(messages=said + HI, **asked) == "low True dry reasoning_contentreasoning"


def test_a_client_gets_the_thought_as_reasoning_content(tiny):
    model = Scripted(tiny, OPENS, added=TAGS)
    choice = model.choice()
    deltas = [choice.take(x) for x in model.source.tokenizer.tokens("a</think>b", special=False)]
    writer = ChatWriter(Answers(model, [choice], None, 1))
    message = writer.fields(0, deltas, streaming=False)["message"]
    assert (message["reasoning_content"], message["content"]) == ("a", "b")
    streamed = [writer.fields(0, [x], streaming=True)["delta"] for x in deltas]
    assert streamed == [{"reasoning_content": "a"}, {}, {"content": "b"}]
    assert choice.thought_tokens == 2
