import errno
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import saved
from support.compiling import builder, executable, linear, normal
from support.devices import CUDA, require_cpu
from support.random_graphs import random_graph

import snell
from snell.backends.cpu import backend as cpu_backend
from snell.backends.cpu import toolchain
from snell.backends.cpu.targets import usable_targets
from snell.compiler.graph.fold import fold
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record, Trial
from snell.driver import building
from snell.driver.settings import resolve
from snell.ir.dtypes import DTYPES
from snell.store import container
from snell.tuning.bench import Bench

X = normal(256, 96, seed=1)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a model's [copy] é.snell"


def layer(quant="f32"):
    return linear(quant, rows=len(X))


def tune(graph, option):
    """Record a winner as a search would have, and give its steps."""
    own, compiled = builder(), executable(graph)
    (kernel,) = compiled.tunable
    space = propose(kernel, own.scheduler).space
    choices = {name: x.ranked[: x.likely][option] for name, x in space.items()}
    candidate = propose(kernel, own.scheduler, choices)
    trials = {candidate.label: Trial(candidate.choices, 1e-3, 0)}
    own.records.put(kernel.record, Record(candidate.choices, trials))
    return candidate.schedule.steps


def steps(program):
    engine = program._engine
    return program._builder.schedule(*engine.executable.tunable).steps


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_a_random_graph_comes_back_the_same(tmp_path_factory, seed):
    sample, file = random_graph(random.Random(seed)), tmp_path_factory.getbasetemp() / "random"
    (program := sample.graph.compile(device="reference")).save(file)
    loaded = snell.load(file, device="reference")
    before, after = (x._functions()["main"] for x in (program, loaded))
    assert str(after) == str(before)
    assert not fold(fold(after)[0])[1]  # or else the winners' keys would change on the way
    for _ in range(3):
        arguments = sample.arguments()
        got, expected = ({**x(**arguments), **x.state} for x in (loaded, program))
        assert list(got) == list(expected)
        for name, value in expected.items():
            np.testing.assert_array_equal(got[name], value, strict=True)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_weights_of_every_dtype_and_odd_shapes_keep_their_bits(device, file):
    values = np.arange(15).reshape(5, 3).T
    arrays = {x.name: values.astype(x.numpy) for x in DTYPES}
    arrays |= {"scalar": np.array(-0.0), "empty": np.zeros((0, 3), np.float32), "": np.array(True)}
    graph = snell.Graph()
    for name, array in arrays.items():
        graph.output(name, graph.weight(name, array))
    graph.compile(device=device).save(file)
    for name, got in snell.load(file, device="reference")().items():
        assert (got.dtype, got.shape) == (arrays[name].dtype, arrays[name].shape)
        assert got.tobytes() == arrays[name].tobytes()
    np.testing.assert_array_equal(safetensors.numpy.load_file(file)["arrays/i16"], values)


def test_the_file_has_the_weights_that_the_program_computes_with(device, file):
    graph, plain, folded = snell.Graph(), normal(96, 8), normal(8)
    y = graph.input("x", X.shape) @ graph.weight("plain", plain)
    graph.output("y", y + graph.weight("folded", folded).exp())
    program, expected = graph.compile(device=device), X @ plain + np.exp(folded)
    plain[:] = folded[:] = 0
    program.save(file)
    np.testing.assert_array_equal(snell.load(file, device=device)(x=X)["y"], program(x=X)["y"])
    np.testing.assert_allclose(snell.load(file, device="reference")(x=X)["y"], expected, atol=1e-4)


def test_quantised_weights_are_saved_small(file):
    (program := layer("q4_0").compile()).save(file)
    sizes = [len(x[2]) for name, x in saved.entries(file).items() if name.startswith("arrays/")]
    assert sum(sizes) == 72 * 96 * 4.5 / 8
    np.testing.assert_array_equal(snell.load(file)(x=X)["y"], program(x=X)["y"])


def test_state_starts_from_its_first_value_and_outlives_the_file(file):
    graph = snell.Graph()
    count = graph.state("count", np.array([5, 7]))
    graph.state("cache", np.zeros(1 << 20, np.float32))
    graph.update(count, count + 1)
    (program := graph.compile(device="reference"))()
    program.save(file)
    assert file.stat().st_size < 2000
    (loaded := snell.load(file, device="reference"))()
    assert loaded.state["count"].tolist() == [6, 8]
    file.write_bytes(b"")
    loaded.reset()
    assert loaded.state["count"].tolist() == [5, 7]


def test_winners_are_used_without_a_search_and_leave_local_records_alone(cache, file, monkeypatch):
    graph = layer()
    theirs, program = tune(graph, -1), graph.compile()
    expected = program(x=X)["y"]
    shutil.rmtree(cache)
    ours = tune(graph, 0)
    program.save(file)
    records = contents(cache / "records")
    monkeypatch.setenv("SNELL_STRICT", "1")
    monkeypatch.setattr(Bench, "measure", None)
    loaded = snell.load(file)
    assert steps(loaded) == theirs != ours == steps(graph.compile())
    np.testing.assert_array_equal(loaded(x=X)["y"], expected)
    assert contents(cache / "records") == records
    shutil.rmtree(cache)
    assert steps(snell.load(file, budget=5)) == theirs


def test_plans_are_saved(cache, file):
    graph = layer()
    (key,) = executable(graph).plans
    builder().records.put(key, Record({"form": "as written"}))
    graph.compile().save(file)
    shutil.rmtree(cache)
    assert snell.load(file)._engine.executable.plans == {key: {"form": "as written"}}


def test_other_hardware_starts_from_the_winners_but_is_not_tuned(cache, file, monkeypatch):
    tune(graph := layer(), -1)
    graph.compile().save(file)
    shutil.rmtree(cache)
    monkeypatch.setattr(cpu_backend, "usable_targets", lambda: usable_targets()[-1:])
    loaded = snell.load(file, threads=3)
    np.testing.assert_allclose(loaded(x=X)["y"], X @ normal(72, 96).T, atol=1e-4)
    engine = loaded._engine
    assert loaded._builder.records.get(engine.executable.tunable[0].record).choices
    monkeypatch.setenv("SNELL_STRICT", "1")
    with pytest.raises(snell.UntunedError, match="2-threads has 1"):
        snell.load(file, threads=3)


def test_a_warm_cache_that_is_read_only_starts_without_compiling(cache, file, monkeypatch):
    tune(graph := layer(), -1)
    graph.compile().save(file)
    shutil.rmtree(cache)
    expected = snell.load(file)(x=X)["y"]
    monkeypatch.setattr(toolchain, "compile_library", None)
    monkeypatch.setattr("snell.compiler.pipeline.Compilation", None)
    monkeypatch.setattr("snell.store.cache.write_whole", None)
    np.testing.assert_array_equal(snell.load(file)(x=X)["y"], expected)


def test_a_cache_that_cannot_be_written_still_gets_the_winners(file, monkeypatch, cache):
    theirs = tune(graph := layer(), -1)
    graph.compile().save(file)
    monkeypatch.setenv("SNELL_CACHE_DIR", str(file / "not a folder"))
    assert steps(snell.load(file)) == theirs


@pytest.mark.parametrize("device", ["reference", "cpu", pytest.param(CUDA, marks=pytest.mark.cuda)])
def test_saving_over_the_loaded_file_gives_the_same_bytes(device, file):
    require_cpu()
    tune(graph := linear("f32", outputs=40, rows=len(X)), -1)
    graph.compile().save(file)
    before, loaded = file.read_bytes(), snell.load(file, device=device)
    loaded.clone().save(file)
    assert file.read_bytes() == before
    np.testing.assert_allclose(loaded(x=X)["y"], X @ normal(40, 96).T, atol=1e-4)


def test_a_loaded_program_names_lines_but_no_folders(file):
    layer().compile().save(file)
    assert os.fsencode(os.path.dirname(saved.__file__)) not in file.read_bytes()  # noqa: PTH120
    line = snell.load(file).explain().kernels[0].lines[0]
    assert (line.file, line.function, line.text) == ("<compiling.py>", "linear", "")


def test_a_program_that_kept_only_outlines_can_be_saved(file):
    def build():
        return building.build_known("to be saved", lambda: {"main": layer()._function()}, resolve())

    build()
    (program := build()).save(file)
    np.testing.assert_array_equal(snell.load(file)(x=X)["y"], program(x=X)["y"])


def test_loading_needs_no_pytorch(file):
    layer().compile().save(file)
    code = (
        "import sys; sys.modules['torch'] = None; import numpy as np, snell;"
        "print(snell.load(sys.argv[1])(x=np.ones((256, 96), np.float32))['y'][0, 0])"
    )
    output = subprocess.check_output([sys.executable, "-c", code, file], text=True)
    assert float(output) == pytest.approx(normal(72, 96)[0].sum(), abs=1e-4)


def test_a_failed_save_leaves_the_old_file_whole(file, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file.write_bytes(b"old")
    monkeypatch.setattr(container, "checksum", full)
    with pytest.raises(snell.ProgramFileError, match="can't be saved: No space left"):
        layer().compile(device="reference").save(file)
    assert contents(file.parent) == {file: b"old"}


def test_a_bad_path_is_named(tmp_path):
    program = layer().compile(device="reference")
    for action in (program.save, snell.load):
        with pytest.raises(snell.ProgramFileError, match=r"missing.*No such file"):
            action(tmp_path / "missing" / "a.snell")
        with pytest.raises(snell.ProgramFileError, match="isn't a regular file"):
            action(tmp_path)
        with pytest.raises(snell.ArgumentError, match="not NoneType"):
            action(None)
