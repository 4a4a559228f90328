import json
import os
import subprocess
import sys

from support.compiling import builder, linear

from snell.compiler.search.records import Record, Trial

TUNED = Record({"tasks": "8"}, {"a": Trial({"tasks": "8"}, 0.5, 9.0)})


def run(*words, **environment):
    command = [sys.executable, "-m", "snell", "cache", *map(str, words)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", env=os.environ | environment, check=False
    )


def answer(*words, **environment):
    return json.loads(run(*words, "--json", **environment).stdout)


def test_records_move_to_another_cache(cache, tmp_path):
    records, file = builder().records, tmp_path / "my records.json"
    records.put("a" * 32, TUNED)
    records.put("b" * 32, Record())
    name, second = str(records.machine), {"SNELL_CACHE_DIR": str(tmp_path / "second")}
    exported = answer("export", file)["machines"]
    assert exported == {name: {"records": 2, "untimed": 1, "unreadable": 0}}
    assert f"{name} (this machine): 2 added" in run("import", file, **second).stdout
    info = answer("info", **second)
    assert (info["folder"], info["machine"]) == (second["SNELL_CACHE_DIR"], name)
    assert [info["machines"][name][x] for x in ("records", "tuned", "imported")] == [2, 0, 2]
    assert answer("reopen", **second) == {"reopened": 2}
    elsewhere = run("import", file, SNELL_THREADS="3", **second).stdout
    assert f"{name} (other hardware)" in elsewhere
    assert "starting points" in elsewhere


def test_a_file_that_cannot_be_used_gets_one_line(cache, tmp_path):
    builder().records.put("a" * 32, TUNED)
    (cut := tmp_path / "cut.json").write_text('{"kind": "snell tun')
    for command, path in ("import", cut), ("import", tmp_path / "none"), ("export", tmp_path):
        done = run(command, path)
        assert (done.returncode, done.stdout) == (1, "")
        (message,) = done.stderr.splitlines()
        assert message.startswith(f"snell: {path} ")


def test_clear_removes_only_what_snell_put_there(cache):
    linear("f32", rows=2).compile()
    records = builder().records
    records.put("a" * 32, TUNED)
    names = "notes.txt", "kernels/mine.json", "blobs/weights.bin", f"records/2024/{'a' * 32}.json"
    for name in names:
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).write_text("mine")
    compiled = answer("info")["compiled"]
    assert compiled["kernels"] > 0
    gone = answer("clear", "--keep-records")
    assert (gone["records"], gone["bytes"]) == (0, compiled["bytes"])
    assert records.get("a" * 32) == TUNED
    assert answer("clear")["records"] == 1
    assert {x for x in cache.rglob("*") if x.is_file()} == {cache / name for name in names}
    assert not (cache / "programs").exists()


def test_looking_at_a_missing_cache_does_not_make_one(cache):
    assert "Tuning records: none" in run("info").stdout
    assert answer("clear")["files"] == 0
    assert not cache.exists()
