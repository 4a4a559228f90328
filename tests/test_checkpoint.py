import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support.compiling import normal

import snell
from snell import checkpoint, nn, optim

BATCHES = normal(8, 16, 6)


def trainer(device="reference", width=5, seed=0):
    p = nn.Parameters(graph := snell.Graph(), seed=seed)
    hidden = nn.Linear.new(p, "in", 6, width)(graph.input("x", (16, 6)))
    loss = nn.Dropout(p)(nn.BatchNorm1d.new(p, "norm", width)(hidden)).sin().mean()
    optim.AdamW(p, optim.cosine(0.1, 8, warmup=2)).minimise(loss)
    graph.output("loss", loss)
    return graph.compile(device=device)


def holding(**arrays):
    graph = snell.Graph()
    for name, x in arrays.items():
        graph.output(name, graph.state(name, x))
    return graph.compile(device="reference")


def test_a_resumed_run_equals_one_that_never_stopped(tmp_path):
    steady, losses = trainer("cpu"), []
    for n, x in enumerate(BATCHES):
        if n == 3:
            checkpoint.save(steady, tmp_path / "a")
        losses.append(steady(x=x)["loss"])
    checkpoint.load(resumed := trainer("cpu", seed=1), tmp_path / "a")
    assert [resumed(x=x)["loss"] for x in BATCHES[3:]] == losses[3:]
    np.testing.assert_equal(dict(resumed.state), dict(steady.state))


def test_pytorch_reads_and_writes_the_same_files(tmp_path):
    values = {"a": torch.randn(2, 3).bfloat16(), "n": torch.tensor(7), "b": torch.tensor([True])}
    safetensors.torch.save_file(values, tmp_path / "theirs")
    program = holding(**{name: torch.zeros_like(x) for name, x in values.items()})
    checkpoint.load(program, tmp_path / "theirs")
    checkpoint.save(program, tmp_path / "ours")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "ours"), values)


def test_a_state_of_any_dtype_comes_back(tmp_path):
    dtypes = [x for x in vars(snell).values() if isinstance(x, snell.DType)]
    values = {str(x): np.arange(6).reshape(2, 3).T.astype(x.numpy) for x in dtypes}
    checkpoint.save(holding(**values), tmp_path / "a")
    program = holding(**{name: np.zeros_like(x) for name, x in values.items()})
    checkpoint.load(program, tmp_path / "a")
    np.testing.assert_equal(program(), values)


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"a": np.ones(2)}, "has no tensor 'b'"),
        ({"a": np.ones(2), "b": np.ones(4)}, r"'b' is float64\[4\], and .* float64\[3\]"),
        ({"a": np.ones(2), "b": np.ones(3, "f")}, r"'b' is float32\[3\]"),
        ({"a": np.ones(2), "b": np.ones(3), "c": np.ones(1)}, "no state 'c'"),
    ],
)
def test_one_that_does_not_fit_names_the_tensor_and_changes_nothing(stored, words, tmp_path):
    checkpoint.save(holding(**stored), tmp_path / "a")
    with pytest.raises(snell.CheckpointError, match=words):
        checkpoint.load(program := holding(a=np.zeros(2), b=np.zeros(3)), tmp_path / "a")
    assert not program.state["a"].any()


def test_a_part_can_be_loaded_on_request(tmp_path):
    checkpoint.save(holding(a=np.ones(2), c=np.ones(1)), tmp_path / "a")
    checkpoint.load(program := holding(a=np.zeros(2), b=np.zeros(3)), tmp_path / "a", strict=False)
    np.testing.assert_equal(program(), {"a": np.ones(2), "b": np.zeros(3)})
    with pytest.raises(snell.CheckpointError, match="no tensor in common"):
        checkpoint.load(holding(z=np.ones(1)), tmp_path / "a", strict=False)


def test_a_bad_file_is_named(tmp_path):
    checkpoint.save(program := holding(a=np.ones(100)), tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-8])
    newer = {"kind": "snell checkpoint", "format": "2"}
    safetensors.numpy.save_file({"a": np.ones(100)}, tmp_path / "newer", newer)
    for name, words in (("cut", "can't read"), ("absent", "can't read"), ("newer", "format 2")):
        with pytest.raises(snell.CheckpointError, match=words) as caught:
            checkpoint.load(program, tmp_path / name)
        assert name in str(caught.value)
    with pytest.raises(snell.CheckpointError, match="can't write"):
        checkpoint.save(program, tmp_path / "whole" / "inside")


SAVING = """
import sys, numpy as np, snell
graph = snell.Graph()
graph.update(x := graph.state("x", np.zeros(1 << 22)), x + 1)
program = graph.compile(device="reference")
while True:
    program()
    snell.checkpoint.save(program, sys.argv[1])
    print(flush=True)
"""


def test_a_process_killed_while_saving_leaves_the_last_one_whole(tmp_path):
    with subprocess.Popen([sys.executable, "-c", SAVING, tmp_path / "a"], stdout=-1) as process:
        assert process.stdout.readline()
        while len(list(tmp_path.iterdir())) == 1:  # until the next one is being written
            time.sleep(0.001)
        process.kill()
    checkpoint.load(program := holding(x=np.zeros(1 << 22)), tmp_path / "a")
    assert program.state["x"].min() == program.state["x"].max() >= 1
