import pytest
import transformers
from support import thinking, tiny_llama

import snell.llm
from snell.llm import graphs


def chat(folder, context=200, system="Be brief."):
    return snell.llm.load(folder, device="reference", context=context).chat(system)


@pytest.fixture
def fed(monkeypatch):
    """Where each run of tokens that reached the model started."""
    starts, feed = [], graphs.feed
    monkeypatch.setattr(graphs, "feed", lambda *x, **y: starts.append(x[2]) or feed(*x, **y))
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


def test_a_system_prompt_that_the_template_would_drop_is_refused(scratch_model):
    (scratch_model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with pytest.raises(snell.ModelError, match="leaves a system prompt out"):
        chat(scratch_model)


def test_one_prompt_after_a_system_prompt_is_a_chats_first_turn(tiny):
    model = snell.llm.load(tiny, device="reference", context=200)
    expected = model.chat("Be brief.").send("Hello").prompt_token_ids
    assert model.generate("Hello", system="Be brief.").prompt_token_ids == expected
    with pytest.raises(snell.ArgumentError, match="raw skips"):
        model.generate("Hello", system="Be brief.", raw=True)


def test_a_chat_can_answer_anew_or_start_again(tiny):
    conversation = chat(tiny)
    first, second = (conversation.send(x, max_tokens=0) for x in ("one", "two"))
    assert conversation.regenerate().prompt_token_ids == second.prompt_token_ids
    assert len(conversation.messages) == 5
    conversation.clear()
    with pytest.raises(snell.ArgumentError, match="no answer to regenerate"):
        conversation.regenerate()
    assert conversation.send("one").prompt_token_ids == first.prompt_token_ids


@pytest.mark.parametrize("special", [False, True])
def test_a_thought_is_kept_apart_from_the_answer(scratch_model, special):
    model = snell.llm.load(thinking.teach(scratch_model, special), device="reference", context=200)
    conversation = model.chat()
    assert "".join(conversation.send("Well?")) == "Yes"
    assert conversation.messages[1] == {
        "role": "assistant",
        "content": "Yes",
        "reasoning_content": "Hm",
    }
    prompt = conversation.send("Sure?").prompt_token_ids
    assert "[assistant] (Hm)Yes" in model._source.tokenizer.native.decode(prompt)

    def parts(prompt="Well?", **options):
        answer = model.generate(prompt, **options)
        assert "".join(answer) == answer.text
        return answer.reasoning_content, answer.text

    assert parts() == ("Hm", "Yes")
    assert parts(max_tokens=3) == ("H", "")
    assert parts(think=False) == ("", " Yes")
    assert parts("[assistant]", raw=True) == (
        "",
        "\nHm Yes" if special else "<think>\nHm</think> Yes",
    )
