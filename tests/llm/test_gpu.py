"""A two-layer Llama on the CUDA back end."""

import json
import subprocess
import sys

import pytest
from support import tiny_llama
from support.devices import CUDA

import snell
import snell.llm

pytestmark = pytest.mark.cuda
PROMPT = "A prompt of well over sixteen tokens, one a byte."


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "snell", *map(str, words), "--json"],
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("quant", "slack"), [("f32", 1e-4), ("bf16", 0.05), ("q8_0", 0.1), ("q4_0", 1.5)]
)
@pytest.mark.slow
def test_generate_picks_the_tokens_that_transformers_ranks_first(tiny, quant, slack):
    """`slack` is how far below the best logit a pick may be, once the weights are rounded."""
    words = "--prompt", PROMPT, "--max-tokens", 8, "--temperature", 0, "--quant", quant
    answer = command("generate", tiny, *words, "--device", CUDA)
    new = answer["token_ids"]
    scores = tiny_llama.logits(tiny, answer["prompt_token_ids"] + new)[-len(new) - 1 : -1]
    assert len(new) == 8
    assert (scores.max(-1) - scores[range(8), new]).max() <= slack


@pytest.mark.slow
def test_a_seed_gives_the_tokens_that_the_reference_device_gives(tiny):
    answers = [
        snell.llm.load(tiny, quant="f32", device=name).generate(
            "short", max_tokens=10, temperature=1, seed=5, raw=True
        )
        for name in (CUDA, "reference")
    ]
    assert "".join(answers[0]) == "".join(answers[1])
    assert answers[0].token_ids == answers[1].token_ids


@pytest.mark.slow
def test_bench_and_explain_take_the_device(tiny):
    words = tiny, "--quant", "q8_0", "--device", CUDA, "--prompt-tokens", 20
    assert min(command("bench", *words, "--gen-tokens", 4).values()) > 0
    kernels = [x for phase in command("explain", *words)["phases"] for x in phase["kernels"]]
    assert all(x["seconds"] > 0 and "KERNEL(" in x["source"] for x in kernels)
