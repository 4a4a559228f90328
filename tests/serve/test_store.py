import shutil
from pathlib import Path

import pytest

from snell.serve.graphs.package import Declared, Deployment
from snell.serve.graphs.store import Store


def put(store, name):
    with store.receiving() as upload:
        program, _ = store.paths(upload)
        program.write_bytes(b"weights")
        return store.commit(upload, Deployment(name, program, None, Declared())).program


def test_only_what_a_server_wrote_is_removed(tmp_path):
    store = Store(tmp_path)
    first = put(store, "m")
    names = [f"files/{'a' * 32}{x}" for x in ("", ".jpg", ".snell", ".tokenizer.json", ".lock")]
    theirs = {tmp_path / x for x in (*names, f"files/{first.stem}.bak", "models/config.json")}
    for path in theirs:
        path.write_text("the user's")
    second = put(store, "m")
    assert not first.exists() and second.exists()
    assert store.remove("m")
    assert set(tmp_path.glob("*/*")) == theirs
    assert {x.read_text() for x in theirs} == {"the user's"}


@pytest.mark.parametrize("change", [put, Store.remove])
def test_an_upload_that_has_no_claim_goes_with_its_manifest(tmp_path, change):
    shutil.copytree(Path(__file__).parent / "data" / "store-1", tmp_path / "store")
    store = Store(tmp_path / "store")
    stored = store.find("rows").program
    store.sweep()
    assert stored.exists()
    change(store, "rows")
    assert not stored.exists()


def test_a_file_that_cannot_be_removed_yet_goes_at_a_later_sweep(tmp_path, monkeypatch):
    store = Store(tmp_path)
    held, unlink = put(store, "m"), Path.unlink

    def as_on_windows(path, missing_ok=False):
        if path == held:
            raise PermissionError("it is open")
        unlink(path, missing_ok)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", as_on_windows)
        assert store.remove("m") and held.exists()
    store.sweep()
    assert not list(store.files.iterdir())
