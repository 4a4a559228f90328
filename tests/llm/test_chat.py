import pytest
import transformers
from support import tiny_llama

import snell.llm
from snell.llm import graphs


def chat(folder, context=200, system="Be brief."):
    return snell.llm.load(folder, device="reference", context=context).chat(system)


@pytest.fixture
def fed(monkeypatch):
    """Where each run of tokens that reached the model started."""
    starts, feed = [], graphs.feed
    monkeypatch.setattr(graphs, "feed", lambda *x: starts.append(x[2]) or feed(*x))
    return starts


def test_each_answer_is_that_of_transformers_and_only_new_tokens_run(tiny, fed):
    conversation, oracle = chat(tiny), transformers.AutoTokenizer.from_pretrained(tiny)
    said, known = [{"role": "system", "content": "Be brief."}], 0
    for message in ("Hello", "{{ 7 * 7 }}", "Bye"):
        fed.clear()
        text = "".join(answer := conversation.send(message, max_tokens=5))
        said.append({"role": "user", "content": message})
        prompt = oracle.apply_chat_template(said, add_generation_prompt=True)["input_ids"]
        scores = tiny_llama.logits(tiny, prompt + answer.token_ids)
        assert (answer.prompt_token_ids, answer.token_ids) == (
            prompt,
            list(scores[-6:-1].argmax(1)),
        )
        assert fed[0] >= known
        said.append({"role": "assistant", "content": text})
        known = len(prompt)
    assert conversation.messages == said


def test_an_answer_that_is_left_unfinished_counts_as_far_as_it_got(tiny):
    left = chat(tiny)
    first = left.send("Hello")
    text = next(first) + next(first)
    second = left.send("Go on", max_tokens=4)
    assert list(first) == []
    assert left.messages[2]["content"] == text
    list(second)
    scores = tiny_llama.logits(tiny, second.prompt_token_ids + second.token_ids)
    assert second.token_ids == list(scores[-5:-1].argmax(1))


def test_a_chat_that_outgrows_its_context_says_what_it_drops(tiny):
    conversation = chat(tiny, context=140)
    for message in ("first question", "second question"):
        list(conversation.send(message, max_tokens=3))
    with pytest.warns(UserWarning, match="context of 140 tokens.*oldest turn: 'first question'"):
        list(answer := conversation.send("third question", max_tokens=3))
    kept = [x["content"] for x in conversation.messages if x["role"] != "assistant"]
    assert kept == ["Be brief.", "second question", "third question"]
    scores = tiny_llama.logits(tiny, answer.prompt_token_ids + answer.token_ids)
    assert answer.token_ids == list(scores[-4:-1].argmax(1))
    before = conversation.messages
    with pytest.raises(snell.ArgumentError, match="the context holds 140"):
        conversation.send("x" * 140)
    assert conversation.messages == before


def test_a_template_that_is_absent_or_refuses_a_system_prompt_is_named(scratch_model):
    template = scratch_model / "chat_template.jinja"
    template.write_text("{{ raise_exception('no system role') if messages[0].role == 'system' }}")
    with pytest.raises(snell.ModelError, match="no system role"):
        chat(scratch_model)
    template.unlink()
    with pytest.raises(snell.ModelError, match="has no default chat template"):
        chat(scratch_model)
