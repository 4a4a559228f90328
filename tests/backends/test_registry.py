"""A device from outside the package joins the table, and runs programs like any other."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.compiling import normal
from support.toy_device import TimedToyBackend, ToyBackend

import snell
from snell.backends import registry
from snell.cli.devices import devices

W = normal(4, 3)


@pytest.fixture(autouse=True)
def own_table(monkeypatch, cache):
    monkeypatch.setattr(registry, "_loaded", {})


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts a package's metadata on the path, as pip would."""

    def install(row):
        (folder := tmp_path / "toy_device-1.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: toy-device\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[snell.backends]\n{row}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def layer():
    graph = snell.Graph()
    x = graph.input("x", (graph.dim("rows", max=8), 4))
    total = graph.state("total", np.ones(3, np.float32))
    y = (x @ (graph.weight("w", W) * 2)).relu() + total
    graph.update(total, y.sum(0))
    graph.output("y", y)
    return graph


def check(program):
    total = np.ones(3)
    for rows in (1, 5, 8):
        x = normal(rows, 4, seed=rows)
        y = np.maximum(x @ (W * 2.0), 0) + total
        np.testing.assert_allclose(program(x=x)["y"], y, rtol=1e-5)
        total = y.sum(0)
        np.testing.assert_allclose(program.state["total"], total, rtol=1e-5)


def test_a_registered_device_runs_a_program_with_a_dim_a_weight_and_a_state():
    registry.register("toy", ToyBackend())
    program = layer().compile(device="toy")
    twin = program.clone()
    assert program.device == "toy"
    check(program)
    check(twin)
    program.reset()
    check(program)


def test_what_it_saves_runs_on_it_and_on_another_device(tmp_path):
    registry.register("toy", ToyBackend())
    layer().compile(device="toy").save(file := tmp_path / "layer.snell")
    for device in ("toy", "reference"):
        check(snell.load(file, device=device))


def test_a_device_that_has_no_loops_says_so():
    registry.register("toy", ToyBackend())
    graph = snell.Graph()
    graph.output("y", snell.while_loop(lambda x: x < 9, lambda x: x * 2, graph.input("x", ())))
    with pytest.raises(snell.DeviceError, match="toy has no loops"):
        graph.compile(device="toy")


def test_an_installed_device_is_found_by_its_entry_point(install):
    install("toy = support.toy_device:ToyBackend")
    assert registry.names() == ["cpu", "cuda", "webgpu", "toy"]
    check(layer().compile(device="toy"))


def test_a_device_that_cannot_time_says_so_and_still_runs():
    registry.register("toy", ToyBackend())
    with pytest.warns(RuntimeWarning, match="toy can't time candidates, so the budget is ignored"):
        program = layer().compile(device="toy", budget=1)
    check(program)
    with pytest.raises(snell.DeviceError, match="toy can't time its kernels"):
        program.explain()


def test_it_is_listed_with_the_others(monkeypatch, capsys):
    monkeypatch.setattr(registry, "BUILT_IN", {})
    monkeypatch.setenv("SNELL_DEVICE", "toy")
    registry.register("toy", ToyBackend())
    devices(as_json=True)
    row = {"name": "toy", "available": True, "model": "toy-0k-1-threads", "features": []}
    assert json.loads(capsys.readouterr().out) == {"default": "toy", "devices": [row]}


def test_its_candidates_are_timed_in_a_process_where_it_was_never_registered():
    registry.register("toy", TimedToyBackend())
    program = layer().compile(device="toy", budget=2)
    check(program)
    records = program._builder.records
    trials = [
        trial
        for kernel in program._engine.executable.tunable
        for trial in records.get(kernel.record).trials.values()
    ]
    assert {x.choices.get("order") for x in trials} >= {"as written", "reversed"}
    assert all(x.seconds for x in trials)
    with pytest.raises(snell.DeviceError, match="toy has schedules of its own"):
        program.explain()


@pytest.mark.parametrize("device", ["tpu", "toy:1", "cpu:0", "cuda:01", "reference:0", "", 3])
def test_an_unknown_device_is_refused_with_those_that_there_are(device):
    registry.register("toy", ToyBackend())
    known = "cpu, cuda, cuda:N, cuda:emulated, webgpu, webgpu:N, toy and reference"
    with pytest.raises(snell.DeviceError, match=f"no device {device!r}; snell has {known}$"):
        layer().compile(device=device)


@pytest.mark.parametrize(
    ("name", "backend", "cause"),
    [
        ("cuda", ToyBackend(), "snell's own"),
        ("reference", ToyBackend(), "snell's own"),
        ("toy:1", ToyBackend(), "lower-case letter"),
        ("toy", ToyBackend, "an instance of"),
    ],
)
def test_a_bad_registration_is_refused(name, backend, cause):
    with pytest.raises(snell.ArgumentError, match=cause):
        registry.register(name, backend)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("not_there:Backend", "No module named 'not_there'"),
        ("builtins:dict", "subclass of Backend"),
    ],
)
def test_a_broken_entry_point_fails_for_its_own_device_alone(install, target, cause):
    install(f"toy = {target}")
    with pytest.raises(snell.DeviceError, match=f"'toy' can't be loaded from {target}: .*{cause}"):
        layer().compile(device="toy")
    check(layer().compile(device="reference"))


def test_naming_a_device_loads_no_driver_and_reads_no_entry_points():
    code = """
import sys
from snell.backends import registry
from snell.driver.settings import resolve
registry._installed = None
for device in ("cpu", "cuda:1", "webgpu:bare", "reference"):
    resolve(device)
print(*{"cuda", "wgpu", "snell.schedulers.cpu.emit", "snell.schedulers.gpu"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
