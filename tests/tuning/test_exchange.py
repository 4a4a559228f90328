import json

import pytest
from support.benches import anything_but_the_first, script
from support.compiling import builder, executable, linear, normal

import snell
from snell.cli import maintenance
from snell.compiler.search.candidates import propose
from snell.compiler.search.records import Record, Trial
from snell.driver import turns
from snell.ir.digest import digest
from snell.store.cache import Cache
from snell.tuning import bench, exchange, heuristics
from snell.tuning.machine import Machine
from snell.tuning.records import Records

MACHINE, KEY, OTHER_KEY = Machine("avx2", 512, 2), "a" * 32 + "-" + "b" * 16, "c" * 32
WINNER = {"choices": {"tasks": "8"}}
IMPORTED = Record({"tasks": "8"}, settled=True)
LOCAL = Record({"tasks": "128"}, {"a": Trial({"tasks": "128"}, 0.5, 9.0)})


def text(winner=WINNER, machine=str(MACHINE), key=KEY, **changes):
    """A file with a good record, and then the one that is given."""
    machines = {str(MACHINE): {OTHER_KEY: WINNER}}
    machines.setdefault(machine, {})[key] = winner
    checksum = digest(json.dumps(machines, sort_keys=True))
    whole = {"kind": "snell tuning records", "format": 2, "checksum": checksum}
    return json.dumps(whole | {"machines": machines} | changes)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def outcomes(*arguments):
    return {name: n for name, n in exchange.import_records(*arguments)[MACHINE].items() if n}


@pytest.fixture
def records(cache):
    return Records(Cache(cache), MACHINE, "compiler")


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "tuned.json").write_text(text())
    return path


def test_the_same_hardware_searches_nothing_and_runs_the_same(cache, tmp_path, monkeypatch, capsys):
    graph, x, file = linear("q8_0", 256, 512), normal(40, 256), tmp_path / "tuned.json"
    monkeypatch.setenv("SNELL_STRICT", "1")
    script(monkeypatch, anything_but_the_first, patience=1)
    monkeypatch.setattr(heuristics, "PLAN_PATIENCE", 0)
    monkeypatch.setattr(turns, "in_turns", lambda *_: [1, 1])
    expected = graph.compile(budget=600)(x=x)["y"]
    compiled, own = executable(graph), builder()
    schedules = {kernel: own.schedule(kernel) for kernel in compiled.kernels}
    assert any(x != propose(kernel, own.scheduler).schedule for kernel, x in schedules.items())
    exchange.export_records(cache, file)

    monkeypatch.undo()
    monkeypatch.setenv("SNELL_STRICT", "1")
    monkeypatch.setenv("SNELL_CACHE_DIR", str(second := tmp_path / "second"))
    monkeypatch.setattr(bench.Bench, "start", lambda _: pytest.fail("a worker was started"))
    exchange.import_records(second, file)
    before = contents(second / "records")
    assert (graph.compile(budget=600)(x=x)["y"] == expected).all()
    assert {kernel: builder().schedule(kernel) for kernel in executable(graph).kernels} == schedules
    assert all(builder().records.get(key).settled for key in compiled.plans)
    assert contents(second / "records") == before
    count = len(compiled.tunable)
    assert f"{count} of {count} kernels weren't searched" in capsys.readouterr().err


def test_an_import_replaces_the_local_winner_and_keeps_its_trials(cache, records, file):
    records.put(KEY, LOCAL)
    assert outcomes(cache, file) == {"added": 1, "replaced": 1}
    assert records.get(KEY) == Record(IMPORTED.choices, LOCAL.trials, settled=True)
    assert outcomes(cache, file) == {"unchanged": 2}
    assert maintenance.reopen(cache) == 2
    assert records.get(KEY) == Record(IMPORTED.choices, LOCAL.trials)


def test_what_was_tuned_here_can_be_kept(cache, records, file):
    records.put(KEY, LOCAL)
    records.put(OTHER_KEY, Record())
    assert outcomes(cache, file, True) == {"kept": 1, "replaced": 1}
    assert (records.get(KEY), records.get(OTHER_KEY)) == (LOCAL, IMPORTED)


def test_a_search_in_progress_does_not_undo_an_import(cache, records, file):
    exchange.import_records(cache, file)
    records.put(KEY, LOCAL)
    assert records.get(KEY) == Record(IMPORTED.choices, LOCAL.trials, settled=True)


def test_an_import_leaves_a_record_of_a_newer_format(cache, file):
    (path := cache / "records" / str(MACHINE) / f"{KEY}.json").parent.mkdir(parents=True)
    path.write_text('{"format": 3}')
    with pytest.warns(snell.CacheWarning, match=KEY):
        assert outcomes(cache, file) == {"added": 1, "newer": 1}
    assert path.read_text() == '{"format": 3}'


def test_an_import_that_would_be_forgotten_fails(cache, file):
    cache.write_text("a file, where a folder should be")
    with pytest.raises(snell.CacheError, match="can't be written"):
        exchange.import_records(cache, file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_imports_the_same(cache, records, file, encoding):
    again = json.dumps(json.loads(text()), indent="\t", sort_keys=True)
    file.write_text(again, encoding=encoding, newline="\r\n")
    exchange.import_records(cache, file)
    assert records.get(KEY) == IMPORTED


BAD_FILES = {
    "empty": ("", "cut short"),
    "cut": (text()[:-20], "cut short"),
    "edited": (text().replace('"8"', '"9"'), "checksum"),
    "newer": (text(format=3, more=1), "format 3"),
    "no format": (text(format=True), "format"),
    "something else": ('{"format": 1}', "snell cache export"),
    "nested": ("[" * 1_000_000, "nested"),
    "extra field": (text(WINNER | {"code": "x"}), "fields"),
    "machine's path": (text(machine="../avx2-512k-2-threads"), "machine's name"),
    "key's path": (text(key=f"../../kernels/{OTHER_KEY}"), "key"),
    "key's newline": (text(key=f"{KEY}\n"), "key"),
    "choice": (text({"choices": {"tasks": 8}}), "choice"),
    "newline": (text({"choices": {"tasks": "8\n#error"}}), "choice"),
    "many choices": (text({"choices": {str(n): "" for n in range(5000)}}), "at most 4096"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(cache, records, file, name):
    records.put(KEY, LOCAL)
    before, (content, cause) = contents(cache), BAD_FILES[name]
    file.write_text(content)
    with pytest.raises(snell.CacheError) as caught:
        exchange.import_records(cache, file)
    (message,) = str(caught.value).splitlines()
    assert message.startswith(str(file))
    assert cause in message.removeprefix(str(file))
    assert contents(cache) == before


def test_a_huge_file_is_refused(cache, file):
    with file.open("wb") as handle:
        handle.truncate(exchange.LARGEST_FILE + 1)
    with pytest.raises(snell.CacheError, match="larger than 64 MiB"):
        exchange.import_records(cache, file)


def test_an_empty_cache_does_not_overwrite_an_earlier_export(cache, file):
    with pytest.raises(snell.CacheError, match="no tuning records"):
        exchange.export_records(cache, file)
    assert file.read_text() == text()
