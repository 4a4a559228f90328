"""What a model would write is fed in a token at a time, and must be allowed at each."""

import json
from dataclasses import replace

import numpy as np
import pytest

from snell.llm import loading
from snell.llm.sampling import GREEDY
from snell.serve.grammars import Vocabulary
from snell.serve.openai import prompts, requests
from snell.serve.tools import knows_calls

ADD = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}, "required": ["a"]}}
ASKED = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
ASKED["tools"] = [{"type": "function", "function": x} for x in (ADD, {"name": "now"})]
FIRST = '<tool_call>\n{"name": "add", "arguments": {"a": 12}}\n</tool_call>'
SECOND = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
CALLS = [("add", '{"a": 12}'), ("now", "{}")]
OBJECT = {"response_format": {"type": "json_object"}}
TEMPLATE = (
    "{% for x in tools or [] %}TOOL {{ x.function | tojson }}\n{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for x in m.tool_calls or [] %}"
    "<tool_call>{{ x.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)


class Model:
    def __init__(self, folder, special=False, template=None):
        self.source = loading.find(str(folder))
        if special:
            self.source.tokenizer.native.add_special_tokens(["<tool_call>", "</tool_call>"])
        if template:
            self.source.tokenizer = replace(self.source.tokenizer, template=template)
        self.vocabulary = Vocabulary(self.source)

    def choice(self, **changes):
        return prompts.for_chat(self, requests.Chat.model_validate(ASKED | changes))[0]

    def wishing(self, text, **changes):
        """The words, calls and reason of an answer that prefers the next token of `text`."""
        choice, deltas = self.choice(**changes), []
        for token in [*self.source.tokenizer.tokens(text, special=False), 257]:
            logits = np.eye(264, dtype=np.float32)[token]
            if choice.sampler.needs_logits and choice.sampler.pick(logits, [], GREEDY) != token:
                return "forbidden"
            deltas.append(choice.take(token))
            if choice.finish_reason:
                break
        calls = [(x.call.name, x.call.arguments) for x in deltas if x.call]
        return "".join(x.text for x in deltas), calls, choice.finish_reason


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        ("No <tool is a < b ", {}, ("No <tool is a < b ", [], "stop")),
        (f"Wait.\n{FIRST}\n{SECOND}", {}, ("Wait.", CALLS, "tool_calls")),
        (f"{FIRST} Done.", {"stop": "}}x"}, ("Done.", CALLS[:1], "tool_calls")),
        (FIRST + SECOND, {"parallel_tool_calls": False}, ("", CALLS[:1], "tool_calls")),
        (FIRST[11:] + SECOND, {"tool_choice": "required"}, ("", CALLS, "tool_calls")),
        ("Hello", {"tool_choice": "required"}, "forbidden"),
        (FIRST.replace("add", "other"), {}, "forbidden"),
        (FIRST.replace("12", '"12"'), {}, "forbidden"),
        (FIRST, {"stop": [",", "\n"]}, ("", CALLS[:1], "tool_calls")),
    ],
)
def test_words_and_calls_are_told_apart(tiny, special, text, changes, expected):
    assert Model(tiny, special).wishing(text, **changes) == expected


def test_a_call_that_is_cut_short_comes_out_as_words(tiny):
    assert Model(tiny).wishing(FIRST, max_tokens=20) == (FIRST[:20], [], "length")


def test_with_a_schema_too_the_answer_is_a_call_or_fits_it(tiny):
    model, quoting = Model(tiny), json.dumps({"a": "<tool_call>"})
    assert model.wishing(quoting, **OBJECT) == (quoting, [], "stop")
    assert model.wishing(FIRST, **OBJECT) == ("", CALLS[:1], "tool_calls")
    assert model.wishing("Hello", **OBJECT) == "forbidden"


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_the_prompt_has_the_tools_and_earlier_calls_whatever_the_template_knows(tiny, template):
    model = Model(tiny, template=template)
    assert knows_calls(model.source.tokenizer) == bool(template)
    call = {"id": "1", "function": {"name": "add", "arguments": '{"a":12}'}}
    said = [*ASKED["messages"], {"role": "assistant", "tool_calls": [call]}]
    said += [{"role": "tool", "content": x} for x in ("thirteen", "fourteen")]
    prompt = model.source.tokenizer.native.decode(
        model.choice(messages=said).answer.prompt_token_ids
    )
    parts = json.dumps(ADD), '{"name": "add", "arguments": {"a": 12}}', "thirteen", "fourteen"
    assert sorted(parts, key=prompt.index) == [*parts]
    assert prompt.count("[user]") == (1 if template else 2)
