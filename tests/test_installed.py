"""The README's command on the real model, from a fresh installation."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
import transformers

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_answers_without_pytorch_or_a_c_compiler(source, tmp_path, cache):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    subprocess.run([programs / "pip", "install", "-q", requirement], check=True)
    assert not list((tmp_path / "env").rglob("site-packages/torch"))

    words = (
        "generate",
        MODEL,
        "--prompt",
        "Why is the sky blue?",
        "--quant",
        "q8_0",
        "--max-tokens",
        "40",
        "--json",
    )
    bare = os.environ | {"PATH": str(programs), "PYTHONPATH": ""}
    answer = json.loads(
        subprocess.check_output([programs / "snell", *words], env=bare, cwd=tmp_path)
    )
    prompt, chosen = answer["prompt_token_ids"], answer["token_ids"]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    logits = oracle(torch.tensor([prompt + chosen])).logits[0, len(prompt) - 1 : -1]
    assert len(chosen) == 40
    assert (logits.amax(-1) - logits[range(40), chosen]).max() < 1
