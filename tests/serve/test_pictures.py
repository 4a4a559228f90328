import anthropic
import numpy as np
import openai
import pytest
import scipy.special
from support import tiny_vision
from support.server import Server
from support.tiny_vision import noise, saved, turn, url

IMAGE = noise(40, 25)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.write(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    words = "--name", "m", "--device", "reference", "--context", 256, "--cache-tokens", 1024
    with Server(tmp_path_factory.mktemp("server"), folder, *words) as server:
        yield server


def ask(server, address):
    image = {"type": "image_url", "image_url": {"url": address}}
    parts = [{"type": "text", "text": "Is"}, image, {"type": "text", "text": "red?"}]
    said = [{"role": "user", "content": parts}]
    return server.openai.chat.completions.create(
        model="m", messages=said, max_tokens=3, temperature=0, logprobs=True
    )


def test_each_api_shows_an_image_where_it_stands(server, folder):
    said, address = [turn("user", "Is", IMAGE, "red?")], url(saved(IMAGE))
    prompt, _, logits = tiny_vision.answer(folder, "qwen3_vl", said, 3)
    answer = ask(server, address)
    assert answer.usage.prompt_tokens == len(prompt)
    found = [x.logprob for x in answer.choices[0].logprobs.content]
    np.testing.assert_allclose(found, scipy.special.log_softmax(logits, -1).max(-1), atol=2e-4)

    source = {"type": "base64", "media_type": "image/png", "data": address.partition(",")[2]}
    before, after = ({"type": "text", "text": x} for x in ("Is", "red?"))
    said = [{"role": "user", "content": [before, {"type": "image", "source": source}, after]}]
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    assert client.messages.count_tokens(model="m", messages=said).input_tokens == len(prompt)
    image = {"type": "input_image", "image_url": address, "detail": "auto"}
    parts = [before | {"type": "input_text"}, image, after | {"type": "input_text"}]
    said = [{"role": "user", "content": parts}]
    again = server.openai.responses.create(
        model="m", input=said, max_output_tokens=3, temperature=0
    )
    assert again.output_text == answer.choices[0].message.content


def test_only_a_sound_data_url_is_taken(server):
    for address, words in (
        (f"{server.url}/health", "fetches no other"),
        ("file:///photo.png", "fetches no other"),
        ("data:image/png;base64,@@", "isn't valid base64"),
        (url(saved(IMAGE)[:99]), "damaged"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            ask(server, address)
