import inspect
import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import tiny_llama
from support.compiling import calls
from support.gpu import schedule_of

import snell.llm
from snell.compiler.algebra import forms, linearity
from snell.models.families import FAMILIES
from snell.schedulers import rewrites as shared_rewrites
from snell.schedulers.cpu import rewrites as cpu_rewrites
from snell.schedulers.gpu import rewrites as gpu_rewrites

ROOT = Path(__file__).parents[1]


def rewrites(module):
    """Its public functions that take a schedule and then a stage."""
    functions = inspect.getmembers(module, inspect.isfunction)
    own = {name: x for name, x in functions if x.__module__ == module.__name__ and name[0] != "_"}
    return {name for name, x in own.items() if x.__code__.co_varnames[0] in ("schedule", "_")}


def test_the_architecture_page_shows_each_stages_real_output():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    stages = dict(runpy.run_path(ROOT / "examples" / "follow_a_matmul.py")["stages"]())
    assert re.search(r"```c\n(.*?)```", page, re.S)[1] in stages.pop("source")
    assert [title for title, text in stages.items() if f"```\n{text}\n```" not in page] == []


def test_the_api_page_runs_and_names_only_what_exists():
    page, names = (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1].replace("budget=10", "budget=0"), names)
    assert (names["y"] == 1 / 8).all()
    table = page.split("## Tensor")[1].split("`snell.nn`")[0]
    listed = {name for code in re.findall(r"`([\w ]+)`", table) for name in code.split()}
    assert listed - {*dir(snell.Tensor), *dir(snell), "snell"} == set()


@pytest.mark.slow
def test_the_loops_page_runs():
    page, names = (ROOT / "docs" / "loops.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert np.tanh(1 + names["last"]) == pytest.approx(names["last"])


@pytest.mark.slow
def test_the_tasks_page_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    page, names = (ROOT / "docs" / "tasks.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert names["vectors"].shape == (2, 384)
    assert names["scores"][0] > names["scores"][1]
    assert "young man" in names["transcript"].text


def test_the_readmes_example_makes_one_pass():
    page, names = (ROOT / "README.md").read_text(encoding="utf-8"), {}
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(code.replace("budget=10", "budget=0").replace("2048", "300"), names)
    (kernel,) = names["attention"].explain(*(names[x] for x in "qkv")).kernels
    assert [n for axis, n in kernel.passes.items() if kernel.axes[axis] == 300] == [1]


def test_the_rules_page_lists_every_rule():
    page = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
    listed = {
        x for row in re.findall(r"^\| (`.*?) \|", page, re.M) for x in re.findall(r"\w+", row)
    }
    assert listed == {
        *forms.RULES,
        *linearity.RULES,
        *rewrites(shared_rewrites),
        *rewrites(cpu_rewrites),
        "split_k",
        "join",
        "repack",
        "skip_blocks",
    }


def test_the_rule_that_the_rules_page_adds_works(monkeypatch, cache):
    page = (ROOT / "docs" / "rules.md").read_text(encoding="utf-8")
    monkeypatch.setitem(forms.RULES, "negate", re.search(r"```lisp\n(.*?)```", page, re.S)[1])
    graph, x = snell.Graph(), np.random.default_rng(0).standard_normal((64, 900), np.float32)
    tensor = graph.input("x", x.shape)
    graph.output("y", (tensor.amax(-1, keepdim=True) - tensor).exp().reciprocal().sum(-1))
    assert any("rescale" in kernel.rules for kernel in calls(graph))
    expected = np.exp(x - x.max(-1, keepdims=True)).sum(-1)
    np.testing.assert_allclose(graph.compile()(x=x)["y"], expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("matmul", "parallelise out"),
        ("flash_attention", "rescale, siblings (kernels: 1, passes over the keys: 1)"),
    ],
)
def test_an_example_times_each_step_that_it_prints(name, words):
    command = [sys.executable, ROOT / "examples" / f"discover_{name}.py", "--size", "200"]
    text = subprocess.check_output([*command, "--budget", "1"], text=True)
    assert words in text
    times = [float(x) for x in re.findall(r"(\S+) ms  ", text)]
    assert len(times) > 8
    assert all(0 <= x < math.inf for x in times)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "rule"),
    [
        ("winograd", 16, "bilinear F("),
        ("linear_attention", 1024, "blocks of "),
        ("recurrence", 512, "matrix products over blocks of "),
        ("sparse_mask", 1024, "skip_blocks"),
        ("top_k", 20_000, "fuse"),
        ("linearity", 256, "exchange"),
        ("entropy", 4000, "drift"),
    ],
)
def test_each_discovery_has_an_example_whose_steps_keep_the_result(name, size, rule, cache):
    command = [sys.executable, ROOT / "examples" / f"discover_{name}.py", "--size", str(size)]
    text = subprocess.check_output([*command, "--budget", "0"], text=True)
    steps = re.findall(r"(\S+) ms  (\S+)  (.*)", text)
    assert any(what.startswith(rule) for _, _, what in steps)
    assert all(float(ms) > 0 and float(error) < 2e-5 for ms, error, _ in steps)


def test_the_gpu_page_shows_a_real_schedule_and_every_rewrite():
    page = (ROOT / "docs" / "gpu.md").read_text(encoding="utf-8")
    graph = snell.Graph()
    a, b = (graph.input(name, (4096, 4096), snell.bf16) for name in "ab")
    graph.output("y", a @ b)
    assert f"```\n{schedule_of(graph, 'cuda:emulated')}\n```" in page
    table = page.split("| Rewrite |")[1].split("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.M)) == rewrites(gpu_rewrites)


def test_the_family_that_the_families_page_adds_agrees_with_transformers(monkeypatch, tmp_path):
    page = (ROOT / "docs" / "families.md").read_text(encoding="utf-8")
    monkeypatch.setitem(FAMILIES, "granite", None)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
    folder = tiny_llama.write(tmp_path, family="granite", attention_multiplier=0.1, **multipliers)
    got = tiny_llama.logits_in_steps(snell.llm.load(folder, device="reference", context=32), [20])
    np.testing.assert_allclose(
        got[0], tiny_llama.logits(folder, tiny_llama.TOKENS[:20])[-1], atol=2e-4
    )


def test_the_training_page_learns_and_names_only_what_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs" / "training.md").read_text(encoding="utf-8"), {}
    code = re.search(r"```python\n(.*?)```", page, re.S)[1]
    exec(code.replace("compile()", "compile(device='reference')"), names)
    assert names["last"] < 0.2
    assert set(re.findall(r"[A-Z]\w+", " ".join(re.findall(r"`([\w ]{30,})`", page)))) < {
        *snell.nn.__all__
    }


def test_the_spectral_page_runs_and_lists_every_factorisation(monkeypatch):
    monkeypatch.setenv("SNELL_DEVICE", "reference")
    page, names = (ROOT / "docs" / "spectral.md").read_text(encoding="utf-8"), {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    assert abs(names["smooth"] - 1).max() < 1e-6
    assert all(f"`{name}`" in page for name in snell.linalg.__all__)
