"""Models from the Hugging Face Hub, which a server on this machine stands in for."""

import hashlib
import http.server
import json
import shutil
import threading
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants
from support import gguf_files

import snell
from snell.llm import tokenizer
from snell.llm.loading import find
from snell.models.files import Files

NEW, OLD = "1" * 40, "2" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, steps = self.server.hub, self.path.partition("?")[0].split("/")
        route, *rest = steps[5:] or ["revision"] if steps[1] == "api" else steps[3:]
        revision, name = unquote(rest[0]) if rest else "main", "/".join(rest[1:])
        hub.asked.append(name)
        commit = hub.references.get(revision, revision)
        files = hub.commits.get(commit, {})
        listing = [
            {"type": "file", "path": x, "size": len(y), "oid": hashlib.sha1(y).hexdigest()}
            for x, y in files.items()
        ]
        about = listing if route == "tree" else {"id": "owner/tiny", "sha": commit}
        body = files[name] if name else json.dumps(about).encode()
        self.send_response(200 if files else 404)
        if not files:
            self.send_header("X-Error-Code", "RevisionNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has the repository owner/tiny. `commits` has the files of each commit."""
    references = {"main": NEW, "v1": OLD, "refs/pr/7": OLD}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = SimpleNamespace(references=references, commits={}, asked=[])
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.close_session()
        yield server.hub
        huggingface_hub.close_session()
        server.shutdown()


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file())
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in files}


def fetched(model):
    files = Files(model)
    return files.shard(files.single).read_bytes()


def test_a_tag_picks_one_file_of_a_repository(hub, scratch_model, tmp_path):
    (root := tmp_path / "repository" / "BF16").mkdir(parents=True)
    gguf_files.write(scratch_model, root / "tiny-BF16.gguf", "BF16", per_shard=12)
    file = gguf_files.write(scratch_model, root.parent / "tiny-Q8_0.gguf", "Q8_0")
    shutil.copy(file, root.parent / "mmproj-Q8_0.gguf")
    hub.commits[NEW] = contents(root.parent)
    assert fetched("owner/tiny:q8_0") == file.read_bytes()
    assert set(hub.asked) == {"", "tiny-Q8_0.gguf"}
    model = snell.llm.load("owner/tiny:BF16", device="reference", context=32)
    assert list(model.generate("hi", max_tokens=4))
    hub.asked.clear()
    assert fetched("owner/tiny:Q8_0") == file.read_bytes()
    listed = "BF16/tiny-BF16-00001-of-00002.gguf, tiny-Q8_0.gguf"
    with pytest.raises(snell.ModelError, match=f"no Q4_K_M: it has {listed}"):
        find("owner/tiny:Q4_K_M")
    with pytest.raises(snell.ModelError, match=f"{listed}: pick one"):
        find("owner/tiny")
    assert not hub.asked


def test_a_revision_picks_a_commit_and_is_then_known_offline(hub, monkeypatch):
    hub.commits |= {NEW: {"a-Q8_0.gguf": b"new"}, OLD: {"b-Q8_0.gguf": b"old"}}
    old = "@v1", "@v1:Q8_0", ":Q8_0@v1", "@refs/pr/7:Q8_0", f"@{OLD}"
    expected = dict.fromkeys(old, b"old") | dict.fromkeys(("", "@main", ":Q8_0"), b"new")
    assert {x: fetched(f"owner/tiny{x}") for x in expected} == expected
    hub.asked.clear()
    assert {x: fetched(f"owner/tiny{x}") for x in expected} == expected
    assert not hub.asked
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched(f"owner/tiny@{NEW}") == b"new"
    with pytest.raises(snell.ModelError, match="no cached copy of owner/tiny@v2"):
        Files("owner/tiny@v2")


def test_a_branch_that_the_hubs_client_has_updated_is_followed(hub):
    hub.commits |= {NEW: {"a.gguf": b"new"}, OLD: {"b.gguf": b"old"}}
    assert fetched("owner/tiny@v1") == b"old"
    hub.references["v1"] = NEW
    huggingface_hub.snapshot_download("owner/tiny", revision="v1")
    assert fetched("owner/tiny@v1") == b"new"


@pytest.mark.parametrize(
    ("revision", "words"),
    [("v9", "has no branch, tag or commit v9"), ("", "after its @"), ("../x", "after its @")],
)
def test_a_wrong_revision_is_named(hub, revision, words):
    with pytest.raises(snell.ModelError, match=words):
        Files(f"owner/tiny@{revision}")


def test_offline_a_model_that_was_downloaded_in_part_runs(hub, tiny, monkeypatch):
    hub.commits[NEW] = contents(tiny) | {"special_tokens_map.json": b"{}", "a.gguf": b"weights"}
    huggingface_hub.snapshot_download("owner/tiny", allow_patterns=["*.gguf", "tokenizer*"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetched("owner/tiny:a") == b"weights"
    with pytest.warns(UserWarning, match="runs without that file"):
        own = tokenizer.read(Files("owner/tiny"))
    assert own.encode("a", raw=True) == tokenizer.read(Files(str(tiny))).encode("a", raw=True)
    with pytest.raises(snell.ModelError, match="no default chat template"):
        own.encode("a", raw=False)
    with pytest.raises(snell.ModelError, match=r"no cached copy .* \(config\.json\)"):
        find("owner/tiny")
