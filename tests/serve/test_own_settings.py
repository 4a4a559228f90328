"""The server applies a model's own generation settings."""

import openai
import pytest
from support import tiny_llama
from support.commands import refusal
from support.server import Server

import snell.llm

pytestmark = pytest.mark.slow
QUICK = "--device", "reference", "--context", 128, "--cache-tokens", 128


def test_a_models_own_settings_are_applied_or_refused_at_the_start(scratch_model, tmp_path):
    own = {
        "sequence_bias": [[[64], 30.0], [[65], 20.0]],
        "no_repeat_ngram_size": 3,
        "max_length": 40,
    }
    tiny_llama.edit(scratch_model / "generation_config.json", num_beams=2, **own)
    words = "serve", scratch_model, "--port", 0, "--store", tmp_path / "store", *QUICK
    assert "--ignore-setting num_beams" in refusal(*words, XDG_CONFIG_HOME=str(tmp_path))
    model = snell.llm.load(scratch_model, device="reference", context=128)
    expected = "".join(model.generate("Hi", ignore_settings=["num_beams"]))
    with Server(
        tmp_path, scratch_model, "--name", "m", "--ignore-setting", "num_beams", *QUICK
    ) as server:

        def ask(text):
            said = [{"role": "user", "content": text}]
            return server.openai.chat.completions.create(model="m", messages=said, temperature=0)

        answer = ask("Hi")
        assert (answer.choices[0].message.content, answer.usage.total_tokens) == (expected, 40)
        assert expected.startswith("aaab")
        with pytest.raises(openai.BadRequestError, match="max_length of 40"):
            ask("Hi" * 20)
