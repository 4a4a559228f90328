"""/tokenize and /detokenize agree with transformers."""

import pytest
import transformers
from support.scripted import HI

TEXT = "é</s>"


@pytest.fixture(scope="module")
def oracle(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.mark.parametrize(
    ("body", "theirs"),
    [
        ({"content": TEXT}, {"add_special_tokens": False}),
        ({"content": TEXT, "add_special": True}, {}),
        (
            {"content": TEXT, "add_special": True, "parse_special": False},
            {"split_special_tokens": True},
        ),
        ({"prompt": TEXT, "model": "tiny"}, {}),
        ({"prompt": TEXT, "add_special_tokens": False}, {"add_special_tokens": False}),
    ],
)
def test_a_text_is_tokenised_and_comes_back(talker, oracle, body, theirs):
    found, expected = talker.http.post("/tokenize", json=body).json(), oracle.encode(TEXT, **theirs)
    assert (found["tokens"], found["count"], found["max_model_len"]) == (
        expected,
        len(expected),
        768,
    )
    text = talker.http.post("/detokenize", json={"tokens": expected}).json()
    assert text == dict.fromkeys(("content", "prompt"), oracle.decode(expected))


def test_a_chat_is_tokenised_through_its_template(talker, oracle):
    found = talker.http.post("/tokenize", json={"messages": HI, "return_token_strs": True}).json()
    expected = oracle.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert found["tokens"] == expected
    assert found["token_strs"] == oracle.convert_ids_to_tokens(expected)


def test_a_piece_that_is_part_of_a_character_comes_as_bytes(talker):
    found = talker.http.post("/tokenize", json={"content": "aé", "with_pieces": True}).json()
    assert [x["piece"] for x in found["tokens"]] == ["a", [0xC3], [0xA9]]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {"content": "a", "prompt": "a"}, "give one of"),
        ("/tokenize", {"content": "x" * 400_000}, "over 262144 tokens"),
        ("/tokenize", {"messages": [{"role": "nobody"}]}, "messages.0.role"),
        ("/detokenize", {"tokens": [264]}, "the token 264"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(talker, route, body, words):
    answer = talker.http.post(route, json=body)
    assert answer.status_code == 400
    assert words in answer.json()["error"]["message"]
