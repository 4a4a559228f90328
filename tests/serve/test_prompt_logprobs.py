import numpy as np
import pytest
import scipy.special
from support import tiny_llama
from support.tiny_llama import TOKENS


def complete(server, prompt, **options):
    fixed = {"model": "tiny", "echo": True, "logprobs": 2, "temperature": 0}
    return server.openai.completions.create(prompt=prompt, **fixed | options)


@pytest.mark.parametrize("new", [0, 1])
def test_each_token_of_a_prompt_has_the_logprob_that_transformers_gives(talker, tiny, new):
    prompts = [TOKENS[:70], TOKENS[:70], TOKENS[:18], TOKENS[:1]]
    for prompt, choice in zip(
        prompts, complete(talker, prompts, max_tokens=new).choices, strict=True
    ):
        scores, found = (
            scipy.special.log_softmax(tiny_llama.logits(tiny, prompt), -1),
            choice.logprobs,
        )
        wanted = [*scores[range(len(prompt) - 1), prompt[1:]], scores[-1].max()]
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert len(found.tokens) == len(found.text_offset) == len(prompt) + new
        np.testing.assert_allclose(
            found.token_logprobs[1:], wanted[: len(prompt) - 1 + new], atol=1e-4
        )
        best = [max(x.values()) for x in found.top_logprobs[1:]]
        np.testing.assert_allclose(best, scores.max(-1)[: len(best)], atol=1e-4)


def test_an_answer_that_ends_at_once_still_has_its_logprob_and_a_stream_has_the_same(talker):
    options = {"max_tokens": 1, "logit_bias": {"257": 100}}
    whole = complete(talker, "Say no more", **options).choices[0]
    assert whole.logprobs.tokens[-2:] == ["e", "</s>"] and whole.finish_reason == "stop"
    assert whole.logprobs.text_offset[:4] == [0, 0, 1, 2]
    (event,) = complete(talker, "Say no more", stream=True, **options)
    assert event.choices[0].logprobs == whole.logprobs
