"""The commands that take any graph."""

import json

import numpy as np
import onnx
import pytest
from support import commands, libraries
from support.compiling import normal
from support.onnx_models import encoder, model, oracle, tokens
from support.server import Server, output

import snell
from snell.library.names import library_name

FIXED = "--dim", "batch=1", "--dim", "length=8"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    onnx.save(encoder(), path := tmp_path_factory.mktemp("onnx") / "my-encoder v2.onnx")
    return path


def as_json(*words):
    done = commands.run(*words, "--json")
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_an_onnx_file_is_timed_and_built(file, tmp_path):
    assert as_json("bench", file, *FIXED)["main"]["seconds"] > 0
    built = as_json("build", file, "-o", tmp_path / "new" / "out", *FIXED, "--isa", "portable")
    assert built["name"] == "my_encoder_v2"
    library, feed = libraries.Library(tmp_path / "new" / "out", built["name"]), tokens(1, 8)
    got = np.empty((1, 8, 16), "f4"), np.empty((1, 16), "f4")
    library(*feed.values(), *got)
    np.testing.assert_allclose(got[0], oracle(file).run(None, feed)[0], atol=1e-4)


@pytest.mark.slow
def test_any_graph_is_tuned_and_explained_at_the_sizes_given(tmp_path, cache):
    proto = model(
        "(float[n, 256] x) => (float[n, 256] y) { [layer] y = MatMul(x, w) }", w=normal(256, 256)
    )
    onnx.save(proto, file := tmp_path / "layer.onnx")
    snell.load(file, device="reference").save(saved := tmp_path / "layer.snell")
    for path in (file, saved):
        before = set(cache.glob("records/*/*"))
        assert as_json("tune", path, "--dim", "n=64", "--budget", 5)["seconds"] > 0
        assert set(cache.glob("records/*/*")) > before
        assert "MatMul layer" in commands.run("explain", path, "--dim", "n=64").stdout
    assert as_json("bench", saved, "--dim", "n=64")["main"]["dims"] == {"n": 64}


@pytest.mark.slow
def test_an_onnx_file_is_served_and_deployed(file, tmp_path):
    with Server(tmp_path, file, "--name", "first") as server:
        assert not server.deploy(file, "--name", "second", *FIXED).returncode
        for name, feed in (("first", tokens(3, 20)), ("second", tokens(1, 8))):
            expected = oracle(file).run(None, feed)[0]
            np.testing.assert_allclose(output(server.infer(name, **feed)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["build", "--target", "riscv64-linux"], "there is no target 'riscv64-linux'"),
        (["build", "--target", "wasm32", "--static"], "has no static form"),
        (["build", "--target", "arm64-macos", "--isa", "avx2"], "no instruction set 'avx2'"),
        (["build", "--name", "class"], "give another --name"),
        (["bench", "--dim", "batch"], "NAME=N or NAME=MIN..MAX"),
        (["explain", "--context", "9"], "--context is for a language model"),
    ],
)
def test_bad_options_are_refused_and_nothing_is_written(words, message, file, tmp_path):
    where = ["-o", tmp_path / "out"] * (words[0] == "build")
    assert message in commands.refusal(*words, file, *where)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("stem", "name"),
    [("résumé.v1", "resume_v1"), ("3d", "model_3d"), ("main", "model_main"), ("模型", "model")],
)
def test_a_files_name_becomes_one_that_c_takes(stem, name):
    assert library_name(None, stem) == name
