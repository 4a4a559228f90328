import json
import subprocess
import sys

import pytest


def run(*words):
    command = [sys.executable, "-m", "snell", "explain", *map(str, words)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


@pytest.mark.slow
def test_it_explains_prefill_and_decoding_from_a_warm_cache_too(tiny, tmp_path):
    page = tmp_path / "page.html"
    done = run(tiny, "--prompt-tokens", 40, "--depth", 700, "--json", "--html", page)
    prefill, decode = json.loads(done.stdout)["phases"]
    assert (prefill["sizes"], decode["sizes"]) == ({"count": 40}, {"count": 1})
    for phase, keys in ((prefill, 740), (decode, 701)):
        kernels = [x for x in phase["kernels"] if keys in map(x["axes"].get, x["passes"])]
        assert {x["lines"][0]["file"] for x in kernels} == {"snell/models/families/llama.py"}
        assert all("nn.attention" in x["lines"][0]["text"] and x["calls"] == 2 for x in kernels)
    assert "40 tokens at depth 700" in page.read_text(encoding="utf-8")

    text = run(tiny, "--phase", "decode", "--source").stdout
    assert "== decode: 1 token at depth 0" in text and "prefill" not in text
    assert "nn.attention" in text and "EXPORT int run" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device", "reference"], "no kernels to explain"),
        (["--prompt-tokens", 513], "several calls"),
        (["--depth", 1000, "--prompt-tokens", 100], "the context holds 1024"),
        (["--depth", 1024], "from 0 to 1023"),
        (["--phase", "train"], "prefill or decode"),
        (["--html", "no such folder/page.html"], "there is no folder"),
    ],
)
def test_what_cannot_be_explained_is_refused_before_compiling(options, cause, tiny, cache):
    done = run(tiny, *options)
    (message,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout, cause in message) == (1, "", True)
    assert not cache.exists()
