"""The `snell` command on Windows."""

import json

import numpy as np
import pytest
import transformers
from support import tiny_llama
from support.commands import refusal, run
from support.server import Server, eventually, lookup, output

pytestmark = pytest.mark.slow
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
ROWS = np.array([3, 9], np.int32)
PROMPT = "東京 и Αθήνα"
GREEDY = "--raw", "--temperature", 0, "--max-tokens", 12


def continuation(folder):
    """What transformers adds to the prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(PROMPT).input_ids
    start = len(tokens)
    for _ in range(12):
        tokens.append(int(tiny_llama.logits(folder, tokens)[-1].argmax()))
    text = tokenizer.decode(tokens[start:], skip_special_tokens=True)
    with pytest.raises(UnicodeEncodeError):  # or the test would show nothing
        text.encode("cp1252")
    return text


def test_text_goes_through_pipes_whole(tiny):
    done = run("generate", tiny, *GREEDY, "--context", 64, given=PROMPT.encode())
    assert done.stdout == continuation(tiny) + "\n", done.stderr
    assert refusal("generate", "./東京", "--prompt", "Hi") == "snell: there is no folder ./東京"


@pytest.mark.parametrize("prompt", ["*", "~ costs $PATH, or %PATH%"])
def test_a_prompt_isnt_expanded(tiny, prompt):
    words = "--raw", "--max-tokens", 0, "--device", "reference", "--json"
    done = run("generate", tiny, "--prompt", prompt, *words)
    expected = transformers.AutoTokenizer.from_pretrained(tiny)(prompt).input_ids
    assert json.loads(done.stdout)["prompt_token_ids"] == expected


def test_an_export_is_written_over_itself_and_answers(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SNELL_DEVICE", "reference")
    path = tmp_path / "模型.snell"
    for source in (tiny, path):
        done = run("export", source, "-o", path, "--context", 64, "--max-batch", 1)
        assert done.returncode == 0, done.stderr
    done = run("generate", path, *GREEDY, "--prompt", PROMPT)
    assert done.stdout == continuation(tiny) + "\n", done.stderr


def test_the_server_generates(tiny, tmp_path):
    with Server(tmp_path, tiny, "--name", "m", "--context", 64, "--max-batch", 1) as server:
        asked = {"model": "m", "prompt": PROMPT, "temperature": 0, "max_tokens": 12}
        assert server.openai.completions.create(**asked).choices[0].text == continuation(tiny)


def test_uploads_answer_and_are_freed_once_replaced_or_removed(tmp_path):
    def stored():
        return [x.name for x in (server.store / "files").iterdir()]

    with Server(tmp_path, "--idle-budget", 0) as server:
        for table in (TABLE, -TABLE):
            done = server.deploy(lookup(tmp_path / "rows.snell", table), "--batch-dim", "b")
            assert done.returncode == 0, done.stderr
            assert (output(server.infer("rows", rows=ROWS)) == table[ROWS] * 2).all()
            eventually(lambda: sum(x.endswith(".snell") for x in stored()) == 1)
        (tmp_path / "bad.snell").write_bytes((tmp_path / "rows.snell").read_bytes()[:-1])
        assert "truncated" in server.deploy(tmp_path / "bad.snell").stderr
        assert server.deploy("--remove", "--name", "rows").returncode == 0
        eventually(lambda: not stored())


def test_the_cache_is_cleared(script, tmp_path, monkeypatch):
    monkeypatch.setenv("SNELL_CACHE_DIR", f"Z:{tmp_path}/cache")
    script("import numpy as np, snell; snell.jit(lambda x: x + 1)(np.ones(2))")
    assert list((tmp_path / "cache").rglob("*.bin"))
    assert run("cache", "clear").returncode == 0
    assert not list((tmp_path / "cache").rglob("*.bin"))
