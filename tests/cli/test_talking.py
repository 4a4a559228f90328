import codecs
import json
import os
import select
import signal
import subprocess
import sys

import pytest
from support import tiny_llama
from support.commands import SNELL, refusal, run

import snell.llm

QUICK = "--device", "reference", "--context", 200


def test_a_prompt_is_the_same_from_a_file_or_a_pipe_however_it_was_saved(tiny, tmp_path):
    prompt = "naïve\n\ntwo"
    expected = snell.llm.load(tiny, device="reference").generate(prompt).prompt_token_ids
    saved = codecs.BOM_UTF8 + f"{prompt}\n".replace("\n", "\r\n").encode()
    (path := tmp_path / "prompt.txt").write_bytes(saved)
    words = "generate", tiny, "--max-tokens", 0, "--json", *QUICK
    for done in (run(*words, "--prompt-file", path), run(*words, given=saved)):
        assert json.loads(done.stdout)["prompt_token_ids"] == expected
    path.write_text(prompt, encoding="utf-16")
    assert "prompt.txt isn't UTF-8" in refusal(*words, "--prompt-file", path)
    assert "give a prompt" in refusal(*words)


def test_a_chat_from_a_pipe_has_the_answers_of_the_python_api(tiny):
    options = {"max_tokens": 4, "temperature": 1, "top_k": 3, "seed": 1, "stop": "zz"}
    conversation = snell.llm.load(tiny, device="reference", context=200).chat("Be brief.")
    texts = ["".join(conversation.send(x, **options)) for x in ("one", "two")]
    flags = (x for key, value in options.items() for x in (f"--{key.replace('_', '-')}", value))
    words = "chat", tiny, "--system", "Be brief.", *flags, *QUICK
    assert run(*words, given=b"one\r\n\ntwo\n/exit\nthree").stdout == "\n".join([*texts, ""])
    assert (
        json.loads(run(*words, "--json", given=b"one\ntwo").stdout)["messages"]
        == conversation.messages
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_at_a_terminal_lines_can_be_edited_and_ctrl_c_stops_only_the_answer(scratch_model):
    tiny_llama.edit(scratch_model / "generation_config.json", eos_token_id=[])
    (scratch_model / "chat_template.jinja").write_text(
        "{{ raise_exception('heard ' ~ messages[0].content) if messages | length > 1 }}go"
    )
    ours, theirs = os.openpty()
    command = [*SNELL, "chat", scratch_model, "--device", "reference", "--temperature", "2"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)

    def wait_for(seen):
        text = b""
        while not seen(text):
            assert select.select([ours], [], [], 60)[0], text
            text += os.read(ours, 4096)

    wait_for(lambda text: b"> " in text)
    os.write(ours, b"bc\x01a\n")  # Ctrl-A goes to the line's start
    wait_for(lambda text: len(text.partition(b"\n")[2]) > 20)
    process.send_signal(signal.SIGINT)
    wait_for(lambda text: b"> " in text.partition(b"[stopped]")[2])
    os.write(ours, b"again\n")
    wait_for(lambda text: b"heard abc" in text)
    assert process.wait(60) == 1
