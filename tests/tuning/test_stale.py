"""A record whose choices no longer apply is reported, and kept until a search replaces it."""

from dataclasses import replace

import pytest
from support.benches import script
from support.compiling import builder, executable, linear

import snell
from snell.compiler.decisions import IllegalError
from snell.compiler.search.candidates import Candidate, propose
from snell.compiler.search.records import Record
from snell.tuning.records import Records

GONE = {"a decision that is gone": "1"}

pytestmark = pytest.mark.filterwarnings("error::snell.CacheWarning")


@pytest.fixture
def graph(cache, monkeypatch):
    script(monkeypatch, lambda _: 1.0)
    return linear("f32", rows=256)


def keys(graph):
    compiled = executable(graph)
    (plan,), (kernel,) = compiled.plans, compiled.tunable
    return {"plan": plan, "kernel": kernel.record}


@pytest.mark.parametrize("kind", ["plan", "kernel"])
def test_a_stale_record_is_named_and_kept_until_a_search_replaces_it(graph, kind):
    key = keys(graph)[kind]
    builder().records.put(key, Record(GONE))
    with pytest.warns(snell.CacheWarning, match=f"{key} .* is stale.*snell tune"):
        graph.compile()
    assert builder().records.get(key) == Record(GONE)
    graph.compile()  # a warm start builds no plan and no schedule
    with pytest.warns(snell.CacheWarning, match=key):
        graph.compile(budget=1e-6)
    assert GONE.keys().isdisjoint(builder().records.get(key).choices)
    builder().schedule(*executable(graph).tunable)


def test_one_warning_speaks_for_a_program_and_says_to_reopen_what_was_imported(graph):
    for key in (found := keys(graph).values()):
        builder().records.put(key, Record(GONE, settled=True))
    with pytest.warns(snell.CacheWarning, match="snell cache reopen") as caught:
        graph.compile(budget=1e-6)
    assert len(caught) == 1
    assert all(builder().records.get(key).choices == GONE for key in found)


def test_a_saved_programs_stale_winner_is_named_as_its_own(graph, cache, tmp_path, monkeypatch):
    builder().records.put(keys(graph)["kernel"], Record(GONE))
    with pytest.warns(snell.CacheWarning):
        graph.compile().save(tmp_path / "a.snell")
    monkeypatch.setenv("SNELL_CACHE_DIR", str(tmp_path / "second"))
    with pytest.warns(snell.CacheWarning, match="in the saved program is stale"):
        snell.load(tmp_path / "a.snell")


def test_choices_that_do_not_go_together_are_stale(graph, monkeypatch):
    own, (kernel,) = builder(), executable(graph).tunable
    first, honest = propose(kernel, own.scheduler), type(own.scheduler).schedule

    def only_the_first(scheduler, kernel, decisions):
        if decisions.recorded:
            raise IllegalError("these don't go together")
        return honest(scheduler, kernel, decisions)

    monkeypatch.setattr(type(own.scheduler), "schedule", only_the_first)
    own.records.put(kernel.record, Record({x: y.ranked[1] for x, y in first.space.items()}))
    with pytest.warns(snell.CacheWarning, match="is stale"):
        assert own.schedule(kernel) == first.schedule
    assert own.records.is_stale(kernel.record)
    own.records.put(kernel.record, Record())
    assert not own.records.is_stale(kernel.record)


def test_a_choice_that_has_become_the_only_option_still_applies():
    candidate = Candidate((), {"tile": "4"}, {}, forced={"library": "none"})
    assert candidate.follows({"tile": "4", "library": "none"})
    assert not candidate.follows({"library": "cublaslt"})


def test_borrowed_choices_are_not_stale_and_a_search_does_not_make_them_so(graph):
    own = builder()
    theirs = Records(own.cache, replace(own.records.machine, threads=77), "")
    for key in keys(graph).values():
        theirs.put(key, Record(GONE))
    graph.compile()
    graph.compile(budget=1e-6)
    assert all(builder().records.own(key) for key in keys(graph).values())
    builder().schedule(*executable(graph).tunable)
