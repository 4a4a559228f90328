import gc
import json
import re
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.compiling import builder, cached_attention, calls, executable, linear, normal

import snell
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record, Trial
from snell.driver import building, settings
from snell.explain.history import PAUSE, Clock

LAYERS = """\
import numpy as np, snell
graph = snell.Graph()
x = graph.input("x", (graph.dim("rows", max=600), 64))
for n in range(4):
    up = (x @ graph.weight(f"up{n}", np.ones((64, 128), np.float32))).relu()
    x = x + up @ graph.weight(f"down{n}", np.ones((128, 64), np.float32))
graph.output("y", x.exp().sum(-1))
"""


def layers(path, text=LAYERS):
    path.write_text(text)
    return runpy.run_path(path)["graph"].compile()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return layers(tmp_path_factory.mktemp("user") / "model.py").explain(rows=100)


def test_it_counts_calls_and_shares_out_the_time(report):
    (phase,) = report.phases
    assert phase.sizes == {"rows": 100}
    assert [x.name for x in report.kernels] == [f"K{n + 1}" for n in range(len(report.kernels))]
    assert sum(x.seconds * x.calls for x in report.kernels) == pytest.approx(phase.seconds)
    assert sum(x.share for x in report.kernels) == pytest.approx(1)
    assert sum(x.share for x in phase.regions) == pytest.approx(1)
    assert all(x.roofline_share == x.bound / x.seconds for x in report.kernels)
    products = sum(x.instructions * x.calls for x in report.kernels) * report.machine.lanes
    assert products == pytest.approx(4 * 2 * 100 * 64 * 128, rel=0.05)


def test_repeated_layers_are_one_region_whose_primitives_all_have_a_kernel(report):
    (phase,) = report.phases
    assert max(region.count for region in phase.regions) >= 2
    ran = sum(x.count * sum(bool(k.kernels) for k in x.kernels) for x in phase.regions)
    assert ran == sum(kernel.calls for kernel in phase.kernels)
    given = {x.label for region in phase.regions for x in region.primitives if not x.kernels}
    assert given == {"input", "weight", "earlier"}


def test_buffers_that_live_together_do_not_overlap(report):
    arena = report.phases[0].arena
    assert 100 * 64 * 4 in {x.nbytes for x in arena.buffers}
    for wave in range(arena.waves):
        live = sorted((x.offset, x.nbytes) for x in arena.buffers if x.first <= wave <= x.last)
        ends = [offset for offset, _ in live[1:]] + [arena.nbytes]
        assert all(offset + size <= end for (offset, size), end in zip(live, ends, strict=False))


def test_c_is_in_the_json_and_in_the_text_only_on_request(report):
    kernel = report.kernels[0]
    assert kernel.lines[0].text in str(report)
    assert kernel.loops.splitlines()[0] in str(report)
    assert "EXPORT int run" not in str(report)
    assert kernel.source.strip() in report.text(source=True)
    assert json.loads(report.json())["phases"][0]["kernels"][0]["source"] == kernel.source


def test_lines_come_from_this_graph_even_if_the_program_was_cached(tmp_path, monkeypatch):
    layers(tmp_path / "first.py")
    monkeypatch.setattr(
        "snell.compiler.pipeline.Compilation", lambda *_: pytest.fail("it compiled again")
    )
    monkeypatch.chdir(tmp_path)
    report = layers(tmp_path / "second.py", "\n" * 10 + LAYERS).explain()
    found = {(x.file, x.number, x.text) for kernel in report.kernels for x in kernel.lines}
    rows = enumerate(LAYERS.splitlines()[4:], 15)
    assert found == {("second.py", number, text.strip()) for number, text in rows}


def test_each_entry_point_takes_the_sizes_that_it_has():
    other = snell.Graph()
    other.output("y", other.input("z", (other.dim("n", max=9000),)).sum())
    program = snell.compile({"project": linear("f32"), "total": other})
    project, total = program.explain(n=5000).phases
    assert (project.name, project.sizes, total.sizes) == ("project", {"m": 256}, {"n": 5000})
    assert [(x.axes, x.passes) for x in total.kernels] == [({"i": 5000}, {"i": 1})]
    assert program.explain(x=normal(7, 96)).phases[0].sizes == {"m": 7}
    with pytest.raises(snell.ArgumentError, match="no dim or input 'k'"):
        program.explain(k=1)
    with pytest.raises(snell.ShapeError, match="past its maximum"):
        program.explain(m=301)


@pytest.mark.slow
def test_explaining_leaves_the_state_alone_and_follows_the_positions():
    program = cached_attention(context=2000).compile()
    program.state["keys"] = keys = normal(2, 2000, 32, dtype=np.float16)
    report = program.clone().explain(positions=np.arange(1500, 1530, dtype=np.int32))
    assert any(1530 in [x.axes[axis] for axis in x.passes] for x in report.kernels)
    program.explain()
    assert (program.state["keys"] == keys).all()
    assert not program.state["values"].any()


def test_a_kernel_that_fails_on_its_arguments_is_reported_untimed():
    report = snell.jit(lambda x, at: x[at]).explain(normal(10), np.array([3, 99]))
    assert [(x.seconds, x.roofline_share) for x in report.kernels] == [(None, None)]
    assert "not timed" in str(report)
    assert "not timed" in report.html()
    assert json.loads(report.json())["phases"][0]["seconds"] == 0


def test_nothing_to_compute_is_still_a_report():
    graph = snell.Graph()
    graph.output("y", graph.input("x", (graph.dim("n", min=0, max=9), 4)).sum(-1))
    for report in (graph.compile().explain(n=0), snell.jit(abs).explain(normal(0))):
        assert not any(kernel.instructions for kernel in report.kernels)
        assert str(report) and report.html() and report.json()


def test_a_jitted_function_counts_its_passes():
    @snell.jit
    def spread(x, *, power):
        return ((x - x.amax(-1, keepdim=True)).abs() ** power).sum(-1)

    report = spread.explain(normal(8, 300), power=3)
    assert report.title == "spread"
    walks = [n for x in report.kernels for axis, n in x.passes.items() if x.axes[axis] == 300]
    assert sum(walks) == 2
    assert {line.function for x in report.kernels for line in x.lines} == {"spread"}
    with pytest.raises(snell.GraphError, match="nothing to explain"):
        snell.jit(lambda x: None).explain(normal(3))


def test_attention_shows_one_pass_over_its_keys_and_the_rules_that_found_it():
    attend = snell.jit(lambda q, k, v: (q @ k.mT).softmax(-1) @ v)
    (kernel,) = attend.explain(normal(2048, 64), normal(4096, 64), normal(4096, 64)).kernels
    assert [n for axis, n in kernel.passes.items() if kernel.axes[axis] == 4096] == [1]
    assert kernel.rules
    products = 2 * 2048 * 4096 * 64 / builder().hardware.lanes
    assert products < kernel.instructions < 1.25 * products


def test_the_reference_device_has_nothing_to_explain():
    with pytest.raises(snell.DeviceError, match="no kernels to explain"):
        linear("f32").compile(device="reference").explain()


def test_it_tells_a_winner_from_a_first_candidate_and_notices_a_later_search(cache):
    graph, own = linear("f32", 256, 512, rows=128), builder()
    program, (kernel,) = graph.compile(), calls(graph)
    assert [(x.tuned, x.trials) for x in program.explain().kernels] == [(False, ())]

    first = propose(kernel, own.scheduler)
    unrolling = {name: x.ranked[2] for name, x in first.space.items() if name.startswith("unroll")}
    best = propose(kernel, own.scheduler, unrolling)
    trials = {"a": Trial(first.choices, 4e-3, 1000), "b": Trial(best.choices, 1e-3, 1002)}
    own.records.put(kernel.record, Record(best.choices, trials))
    assert "since this program was compiled" in str(program.explain())

    report = graph.compile().explain()
    (found,) = report.kernels
    assert (found.tuned, found.loops, report.notes) == (True, str(best.schedule), ())
    assert [(x.at, x.won) for x in found.trials] == [(0, False), (2, True)]
    assert "whole: 25%" in report.html()


def test_it_shows_stale_records_even_after_a_warm_start(cache):
    graph, records = linear("f32", 256, 512, rows=128), builder().records
    compiled = executable(graph)
    for key in (*compiled.plans, *(x.record for x in compiled.tunable)):
        records.put(key, Record({"a decision that is gone": "1"}))
    with pytest.warns(snell.CacheWarning, match="is stale"):
        graph.compile()
    program = graph.compile()
    with pytest.warns(snell.CacheWarning, match="is stale"):
        report = program.explain()
    whole = json.loads(report.json())
    assert [x["stale"] for x in whole["phases"][0]["kernels"]] == [True]
    assert whole["search"]["stale_plans"] == 1
    for form in (str(report), report.html()):
        assert "records of 1 kernel and 1 plan are stale" in form
        assert "stale: some choices" in form


def test_the_search_clock_stops_between_searches():
    def record(*moments):
        return Record(trials={str(n): Trial({}, 1, at) for n, at in enumerate(moments)})

    one, other = record(100, 100, 90_004), record(103, 90_000)
    clock = Clock([one, other])
    assert [x.at for x in clock.attempts(one)] == [0, 0, 3 + PAUSE + 4]
    assert (clock.candidates, clock.resumed) == (5, [3 + PAUSE])


def test_a_program_that_can_trace_itself_again_keeps_no_graph():
    graphs = []

    def trace():
        function = linear("f32")._function()
        graphs.append(weakref.ref(function))
        return {"main": function}

    program = building.build_known("a linear layer", trace, settings.resolve())
    assert program.explain().kernels[0].lines[0].function == "linear"
    gc.collect()
    assert [graph() for graph in graphs] == [None, None]


def test_the_manuals_example_runs_and_names_real_fields(capsys):
    page = (Path(__file__).parents[2] / "docs" / "explain.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    assert "over" in capsys.readouterr().out
    table = page.split("| A kernel's |")[1].split("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|(.*?)\|", table, re.M)))
    assert listed and set(listed) <= vars(names["report"].kernels[0]).keys()


def test_importing_snell_or_its_commands_does_not_import_explain():
    code = "import sys, snell.cli.main; sys.exit('snell.explain' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_names_each_step_from_the_naive_form():
    x = np.zeros((2, 1024, 16), np.float32)
    report = snell.jit(lambda q, k, v: (q @ k.mT).tril() @ v).explain(x, x, x)
    blocks, *_, schedule = steps = report.phases[0].derivation
    assert blocks.rule.startswith("blocks of ")
    assert "carried" in blocks.summary
    assert "fuse" in [step.rule for step in steps]
    assert "vectorise" in schedule.summary
    assert f"1. {blocks.rule}" in str(report)
    assert f"<code>{blocks.rule}</code>" in report.html()
