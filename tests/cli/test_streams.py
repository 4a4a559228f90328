"""What the commands write to a pipe, whatever encoding Python starts with."""

import pytest
from support.commands import refusal, run

import snell.llm


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_an_error_in_a_pipe_is_utf_8(encoding):
    message = refusal("generate", "./東京é", "--prompt", "Hi", PYTHONIOENCODING=encoding)
    assert message == "snell: there is no folder ./東京é"


def test_an_answer_in_a_pipe_is_utf_8(tiny):
    model = snell.llm.load(tiny, device="reference", context=200)
    expected = "".join(model.generate("Hi", max_tokens=20, temperature=0))
    assert not expected.isascii()
    words = "--prompt", "Hi", "--max-tokens", 20, "--temperature", 0, "--context", 200
    done = run("generate", tiny, *words, "--device", "reference", PYTHONIOENCODING="cp1252")
    assert done.stdout == f"{expected}\n"
