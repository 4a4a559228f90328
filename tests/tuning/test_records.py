from dataclasses import replace

import numpy as np
import pytest
from support.compiling import builder, executable, heaviest, linear, normal

import snell
from snell.backends.cpu.builder import CpuBuilder
from snell.backends.cpu.targets import usable_targets
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record, Trial
from snell.store.cache import Cache
from snell.tuning.machine import Machine
from snell.tuning.records import Records

KEY = "a" * 32


def test_the_nearest_machine_lends_its_choices_and_nothing_else(cache):
    nearest_first = [
        "avx512-1024k-6-threads",
        "avx512-1024k-2-threads",
        "avx512-2048k-8-threads",
        "avx512-vnni-512k-1-threads",
        "avx2-1024k-8-threads",
        "neon-1024k-8-threads",
    ]
    trials = {"a": Trial({}, 1.0, 0.0)}
    for name in reversed(nearest_first):
        record = Record({"from": name}, trials, settled=True)
        Records(Cache(cache), Machine.parse(name), "").put(f"{KEY}-{'1' * 16}", record)
        here = Records(Cache(cache), Machine("avx512", 1024, 8), "", CpuBuilder.kinship)
        assert here.get(f"{KEY}-{'2' * 16}") == Record({"from": name})
    assert here.get("b" * 32) == Record()
    here.put(f"{KEY}-{'2' * 16}", Record())
    assert here.get(f"{KEY}-{'2' * 16}") == Record()


def test_a_record_that_knows_nothing_does_not_hide_a_farther_one(cache):
    Records(Cache(cache), Machine("avx2", 512, 3), "").put(KEY, Record())
    Records(Cache(cache), Machine("neon", 512, 4), "").put(KEY, Record({"v1": "store"}))
    here = Records(Cache(cache), Machine("avx2", 512, 4), "", CpuBuilder.kinship)
    assert here.get(KEY).choices == {"v1": "store"}


def test_another_instruction_sets_decisions_are_built_at_no_budget(cache):
    graph, best = linear("f32", 256, 512, rows=128), usable_targets()[0]
    name, lanes = ("neon", 4) if best.isa.lanes > 8 else ("avx512", 16)
    other = replace(best, isa=replace(best.isa, name=name, lanes=lanes, extends=""))
    ours, theirs = heaviest(graph), heaviest(graph, other)
    assert ours.record != theirs.record
    first = builder().kernels([ours])[ours]
    space = propose(ours, builder().scheduler).space
    choices = {name: x.ranked[x.likely - 1] for name, x in space.items() if "unrolling" in name}
    builder(other).records.put(theirs.record, Record(choices | {"tasks": "unheard of"}))
    own = builder()
    assert own.schedule(ours) == propose(ours, own.scheduler, choices).schedule
    assert own.kernels([ours])[ours] != first
    x = normal(128, 256)
    np.testing.assert_allclose(graph.compile()(x=x)["y"], x @ normal(512, 256).T, atol=1e-3)


def test_strict_mode_names_what_is_missing_on_cold_and_warm_starts(cache, monkeypatch):
    graph, own = linear("f32", 256, 512), builder()
    one, *others = kernels = executable(graph).tunable
    assert others
    elsewhere = replace(own.records.machine, threads=7)
    own.records.put(one.record, Record())
    Records(own.cache, elsewhere, "").put(others[0].record, Record())
    monkeypatch.setenv("SNELL_STRICT", "1")
    for _ in ("cold", "warm"):
        with pytest.raises(snell.UntunedError) as caught:
            graph.compile()
        counted = f"{len(others)} of {len(kernels)} kernels"
        for part in (counted, str(own.records.machine), f"{elsewhere} has 1", "snell tune"):
            assert part in str(caught.value)
        monkeypatch.setattr("snell.compiler.pipeline.Compilation", None)
    for kernel in others:
        own.records.put(kernel.record, Record())
    assert graph.compile()(x=normal(3, 256))["y"].shape == (3, 512)


def test_strict_mode_asks_nothing_of_kernels_that_are_not_worth_a_search(cache, monkeypatch):
    monkeypatch.setenv("SNELL_STRICT", "1")
    assert snell.jit(lambda x: x + 1)(np.ones(2, np.float32)).tolist() == [2, 2]
