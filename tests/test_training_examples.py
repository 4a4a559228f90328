"""The examples that train, run as a user runs them."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import train_cartpole
from support import commands
from support.commands import example

import snell

SENTENCE = "The capital of Atlantis is Zorblat, which lies under nine green waves. "


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def figure(pattern, done):
    return float(re.search(pattern, done.stdout)[1])


def test_cartpoles_step_is_gymnasiums():
    rng, env = np.random.default_rng(0), gymnasium.make("CartPole-v1").unwrapped
    carts, right = np.float32(rng.normal(0, [1.5, 1, 0.15, 1], (500, 4))), rng.random(500) < 0.5
    moved, fallen = snell.jit(train_cartpole.physics)(carts.T.copy(), right)
    for n, cart in enumerate(carts):
        env.reset()
        env.state = np.float64(cart)
        seen, _, ended, *_ = env.step(int(right[n]))
        np.testing.assert_allclose(moved[:, n], seen, atol=1e-6)
        assert fallen[n] == ended
    assert 0.1 < fallen.mean() < 0.9


@pytest.mark.slow
def test_the_policy_balances_gymnasiums_own_pole():
    assert figure(r"CartPole-v1: (\S+)", example("train_cartpole")) >= 475
    assert Path("cartpole.png").exists()


@pytest.mark.slow
def test_the_network_reads_digits_that_it_has_not_seen():
    assert figure(r"images: (\S+)%", example("train_digits")) >= 97
    assert Path("digits.png").exists()


@pytest.mark.slow
def test_the_gpt_learns_a_text_and_resumes():
    Path("text").write_text(SENTENCE * 20, encoding="utf-8-sig")
    first = example("train_gpt", "text", "--steps", "300")
    assert "under nine green waves" in first.stdout
    assert first.stdout.endswith(example("train_gpt", "text", "--steps", "300").stdout)


@pytest.mark.slow
def test_what_lora_learns_is_what_generate_says():
    Path("text").write_text(SENTENCE * 20, encoding="utf-8")
    example("train_lora", "text", "--steps", "20")
    words = "--raw", "--prompt", "The capital of Atlantis is", "--temperature", 0
    assert "Zorblat" in commands.run("generate", "tuned", *words, "--max-tokens", 12).stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train_gpt", "train_lora"])
@pytest.mark.parametrize(
    ("content", "reason"), [(None, "No such file"), (b"\xff\xfe", "isn't UTF-8"), (b"a", "short")]
)
def test_a_bad_text_gets_one_line_that_names_it(name, content, reason):
    if content is not None:
        Path("input.bin").write_bytes(content)
    message = example(name, "input.bin", status=1).stderr.splitlines()[-1]
    assert "input.bin" in message
    assert reason in message
