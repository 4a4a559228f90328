"""Records that the first release tuned still give their schedules.

That release wrote data/format-1, which is never to be written again: a cache of records with seeded
choices, the file that it exported from them, and the steps of each winner's schedule.
"""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import snell
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target
from snell.backends.cuda.targets import EXAMPLES
from snell.compiler.pipeline import compile_functions
from snell.compiler.search.candidates import propose
from snell.schedulers.cpu.scheduler import CpuScheduler
from snell.schedulers.gpu.scheduler import GpuScheduler
from snell.store.cache import Cache
from snell.tuning import encoding, exchange
from snell.tuning.machine import Machine
from snell.tuning.records import Database, Records

DATA = Path(__file__).parent / "data" / "format-1"
STEPS = json.loads((DATA / "steps.json").read_text())
RENAMED_REWRITES = {"block": "chunk"}
COMPILER = "0.1.0"  # that the trials name

pytestmark = pytest.mark.filterwarnings("error::snell.CacheWarning")


def matmul(graph):
    return graph.input("a", (3, 2048)) @ graph.input("b", (2048, 2048))


def attention(graph):
    """Its kernel has an online reduction."""
    q, k, v = (graph.input(name, (4, 512, 64), snell.f16) for name in "qkv")
    visible = snell.arange(512)[:, None] >= snell.arange(512)
    return snell.where(visible, q @ k.mT / 8, -math.inf).softmax(-1) @ v


def logsumexp(graph):
    """It has a plan's record too, without which its kernel would be another."""
    return graph.input("x", (64, 32000)).logsumexp(-1)


def described(device):
    """Its scheduler and its machine, whatever the host is."""
    if device == "avx2":
        isa = next(x for x in INSTRUCTION_SETS if x.name == device)
        cpu = replace(Target(isa, "", "linux").hardware(4), private_cache=512 << 10)
        return CpuScheduler(cpu), Machine.of(cpu)
    gpu = EXAMPLES[device].hardware()
    return GpuScheduler(gpu), Machine.of(gpu)


def renamed(step):
    rewrite, *arguments = step.split(" ")
    return " ".join([RENAMED_REWRITES.get(rewrite, rewrite), *arguments])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.json")}


def every_record(folder):
    database = Database(Cache(folder))
    return {
        (x, key): database.read(x, key) for x in database.machines() for key in database.keys(x)
    }


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA, tmp_path / "format-1")


@pytest.mark.parametrize("device", STEPS)
@pytest.mark.parametrize("program", [matmul, attention, logsumexp])
def test_its_records_give_the_same_steps_and_are_not_rewritten(folder, device, program):
    graph, (scheduler, machine) = snell.Graph(), described(device)
    graph.output("y", program(graph))
    records = Records(Cache(folder), machine, COMPILER)
    compiled = compile_functions({"main": graph._function()}, scheduler, records)
    (kernel,) = compiled.tunable
    record = records.own(kernel.record)
    winner = propose(kernel, scheduler, record.choices)
    expected = STEPS[device][program.__name__][kernel.record]
    assert list(map(str, winner.schedule.steps)) == list(map(renamed, expected))
    assert winner.follows(record.choices)
    first, best = record.trials.values()
    assert propose(kernel, scheduler, first.choices).follows(first.choices)
    assert best.choices == record.choices
    assert contents(folder) == contents(DATA)


def test_they_have_each_decision_that_was_renamed():
    decisions = {x.partition(" of ")[0] for y in every_record(DATA).values() for x in y.choices}
    assert decisions >= set(encoding.RENAMED_IN_FORMAT_2.values())


def test_its_exported_file_has_the_same_winners(folder, tmp_path):
    exchange.import_records(tmp_path / "imported", folder / "tuned.json")
    winners = {x: replace(y, trials={}, settled=True) for x, y in every_record(DATA).items()}
    assert every_record(tmp_path / "imported") == winners


def test_a_record_that_is_written_again_is_of_format_2_and_loses_no_trial(folder):
    exchange.import_records(folder, folder / "tuned.json")
    settled = {x: replace(y, settled=True) for x, y in every_record(DATA).items()}
    assert every_record(folder) == settled
    for data in contents(folder / "records").values():
        entry = json.loads(data)
        assert (entry["format"], entry["value"]["compiler"]) == (2, COMPILER)
        assert "steps" not in entry["value"]
