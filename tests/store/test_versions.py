import grimp
import pytest

from snell.store import versions


def test_the_compilers_version_covers_all_that_the_back_ends_import():
    graph = grimp.build_graph("snell", cache_dir=None)
    imported = graph.find_upstream_modules("snell.backends", as_package=True)
    assert {name.split(".")[1] for name in imported} <= {*versions.COMPILER, "errors"}


def test_a_file_of_any_kind_changes_the_version_and_bytecode_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "PACKAGE", tmp_path)
    version = versions.code_version.__wrapped__
    (folder := tmp_path / "backends" / "metal" / "__pycache__").mkdir(parents=True)
    before = version("backends")
    (folder / "printer.pyc").write_text("bytecode")
    assert version("backends") == before
    (folder.parent / "prelude.metal").write_text("kernel")
    assert version("backends") != before


def test_a_folder_that_is_missing_is_an_error():
    with pytest.raises(FileNotFoundError, match="renamed"):
        versions.code_version("ir", "renamed")
