import codecs
import json
import os
import select
import signal
import subprocess
import sys
from shlex import join

import pytest
import tokenizers
from support import thinking, tiny_llama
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


def prompt_of(folder, printed):
    native = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return native.decode(json.loads(printed)["prompt_token_ids"])


def test_piped_text_goes_before_a_prompt_and_after_a_system_prompt(tiny):
    done = run(
        "generate", tiny, "Sum", "up", "--system", "Hi", "-n", 0, "--json", *QUICK, given=b"Log\n"
    )
    assert prompt_of(tiny, done.stdout) == "[system] Hi\n[user] Log\n\nSum up\n[assistant]"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_slow_command_in_a_pipeline_is_waited_for(tiny, tmp_path):
    words = "generate", tiny, "-p", "Sum up", "--raw", "-n", 0, "--json", *QUICK
    slow = "until grep -qs 'snell: ' said; do sleep 0.2; done; echo Log"
    line = f"({slow}) | {join([*SNELL, *map(str, words)])} 2> said"
    done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, check=True)
    assert prompt_of(tiny, done.stdout) == "Log\n\nSum up"


@pytest.mark.slow
@pytest.mark.parametrize("late", [b"", b"Log"])
def test_a_pipe_that_a_caller_left_open_doesnt_hold_a_prompt_up(tiny, late):
    command = [*SNELL, *map(str, ["generate", tiny, "Hi", "--raw", "-n", 20, "--json", *QUICK])]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        assert b"the prompt is used alone" in process.stderr.readline()
        process.stdin.write(late)
        assert process.wait(120) == bool(late)
        assert (b"piped in too late" in process.stderr.read()) == bool(late)
        assert prompt_of(tiny, process.stdout.read()) == "Hi"


@pytest.mark.parametrize(
    ("words", "unit"),
    [
        (["generate", "Hi"], b"word\n"),
        pytest.param(["generate", "Hi", "--system-file", "-"], b"word\n", marks=pytest.mark.slow),
        pytest.param(["chat"], b"word ", marks=pytest.mark.slow),
        pytest.param(["chat"], b'"""word\n', marks=pytest.mark.slow),
    ],
)
def test_endless_input_is_refused(tiny, words, unit):
    command = [*SNELL, *map(str, [words[0], tiny, *words[1:], *QUICK])]
    with subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        with pytest.raises(OSError):
            for _ in range(1000):
                process.stdin.write(unit * 1000)
        assert b"has over 200 tokens, and the context holds 200" in process.stderr.read()


def test_a_chat_takes_commands_and_keeps_a_thought_out_of_its_answers(scratch_model, tmp_path):
    (notes := tmp_path / "my notes.txt").write_text("Notes\n")
    lines = ["gone", "/clear", "/set system Be brief.", "/frobnicate", f"/read {notes}", '"""one']
    lines += ['two"""', "/set nothink", "/set parameter num_predict 2", "//clear", "/regen"]
    lines += ["/usr/bin", "/bye", "unread"]
    words = "chat", thinking.teach(scratch_model), *QUICK
    done = run(*words, "--json", given="\n".join(lines).encode())
    said = [x["content"] for x in json.loads(done.stdout)["messages"]]
    assert said == ["Be brief.", "Notes\n\none\ntwo", "Yes", "/clear", " Y", "/usr/bin", " Y"]
    assert "/frobnicate isn't a command here, and wasn't sent" in done.stderr
    assert "[thinking] Hm\n[done thinking]\nYes\n" in done.stderr


@pytest.mark.slow
def test_generate_prints_a_thought_apart_from_its_answer(scratch_model):
    words = "generate", thinking.teach(scratch_model), "Well?", *QUICK
    done = run(*words)
    assert (done.stdout, done.stderr) == ("Yes\n", "[thinking] Hm\n[done thinking]\n")
    printed = json.loads(run(*words, "--json").stdout)
    assert (printed["reasoning_content"], printed["text"]) == ("Hm", "Yes")


@pytest.mark.slow
def test_a_setting_that_cant_be_applied_is_refused_and_may_be_ignored(scratch_model):
    tiny_llama.edit(scratch_model / "generation_config.json", num_beams=2, max_new_tokens=3)
    words = "generate", scratch_model, "Hi", "--json", *QUICK
    assert "give --ignore-setting num_beams" in refusal(*words)
    assert len(json.loads(run(*words, "--ignore-setting", "num_beams").stdout)["token_ids"]) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_at_a_terminal_lines_can_be_edited_and_ctrl_c_stops_only_the_answer(scratch_model):
    special = list(range(256, tiny_llama.SETTINGS["vocab_size"]))  # so that no answer ends itself
    tiny_llama.edit(scratch_model / "generation_config.json", suppress_tokens=special)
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
