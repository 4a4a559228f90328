"""Keys, limits, signals and restarts."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np
import openai
import pytest
from support.commands import refusal
from support.server import Server, eventually, lookup, output

from snell.serve.graphs.store import Store

TABLE = np.arange(4000, dtype=np.float32).reshape(1000, 4)
ROWS = np.array([3, 999], np.int32)
REFERENCE = "--device", "reference"


def test_what_cannot_start_says_why(talker, tmp_path):
    home = {"XDG_CONFIG_HOME": str(tmp_path), "HOME": str(tmp_path)}
    assert "needs a key" in refusal("serve", "--host", "0.0.0.0", **home)
    assert "must differ" in refusal("serve", SNELL_API_KEY="a", SNELL_UPLOAD_KEY="a", **home)
    assert "can't listen" in refusal("serve", "--port", talker.url.rpartition(":")[2], **home)
    assert "once for each" in refusal("serve", "a", "b", "--name", "c", **home)
    (tmp_path / "snell").mkdir(exist_ok=True)
    (tmp_path / "snell" / "upload-key").write_text("key", "utf-16")
    assert "upload-key isn't UTF-8" in refusal("serve", **home)


def test_each_key_opens_only_its_own_routes(tmp_path):
    file = lookup(tmp_path / "rows.snell", TABLE)
    keys = {"SNELL_API_KEY": "ask beg", "SNELL_UPLOAD_KEY": "put"}
    with Server(tmp_path, *REFERENCE, **keys) as server:

        def status(method, path, key):
            headers = {"Authorization": f"Bearer {key}"}
            return server.http.request(method, path, headers=headers).status_code

        assert status("GET", "/health", "no") == status("GET", "/v2/health/ready", "no") == 200
        for path in ("/v1/models", "/metrics", "/v2"):
            assert [status("GET", path, key) for key in ("ask", "beg")] == [200, 200]
            assert {status("GET", path, key) for key in ("put", "as", "ask beg")} == {401}
        with pytest.raises(openai.AuthenticationError):
            server.openai.models.list()
        assert "(401)" in server.deploy(file, "--upload-key", "ask").stderr
        assert server.deploy(file).returncode == 0
        assert [status("DELETE", "/v2/repository/models/rows", x) for x in ("ask", "put")] == [
            401,
            200,
        ]


def test_with_no_key_uploads_still_need_one_and_other_sites_are_refused(talker):
    assert talker.http.put("/v2/repository/models/x", content=b"x").status_code == 401
    assert talker.http.get("/v1/models", headers={"Origin": "http://other.test"}).status_code == 403
    assert talker.http.get("/v1/models", headers={"Origin": talker.url}).status_code == 200


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(talker):
    with socket.create_connection(("127.0.0.1", httpx2.URL(talker.url).port), 30) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    answer = talker.http.post("/v1/completions", content=iter([b" " * 2**19] * 3))
    assert (answer.status_code, "--max-body" in answer.json()["error"]["message"]) == (413, True)


def test_a_full_queue_refuses_and_sigterm_lets_what_was_taken_finish(tiny, tmp_path):
    limits = "--context", 256, "--cache-tokens", 256, "--max-batch", 1, "--max-queue", 1
    with Server(tmp_path, tiny, *REFERENCE, *limits) as server, ThreadPoolExecutor(1) as pool:
        asked = {"model": str(tiny), "prompt": "a", "extra_body": {"ignore_eos": True}}
        first = server.openai.completions.create(max_tokens=250, stream=True, **asked)
        second = pool.submit(server.openai.completions.create, max_tokens=3, **asked)
        eventually(lambda: server.metric("queue_length") == server.metric("running_requests") == 1)
        with pytest.raises(openai.RateLimitError, match="--max-queue"):
            server.openai.completions.create(**asked)
        server.process.send_signal(signal.SIGTERM)
        assert [*first][-1].choices[0].finish_reason == "length"
        assert second.result().usage.completion_tokens == 3
        assert server.process.wait(60) == 0
    assert Store(server.store).usage(str(tiny))["inference_count"] == 2


def test_what_outlasts_the_drain_is_told_so(tiny, tmp_path):
    with Server(tmp_path, tiny, *REFERENCE, "--drain", 0) as server, ThreadPoolExecutor(1) as pool:
        asked = {"model": str(tiny), "prompt": "a", "extra_body": {"ignore_eos": True}}
        stream = server.openai.completions.create(max_tokens=1000, stream=True, **asked)
        whole = pool.submit(server.openai.completions.create, max_tokens=1000, **asked)
        eventually(lambda: server.metric("running_requests") == 2)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="--drain"):
            list(stream)
        assert whole.exception().status_code == 503


def test_after_kill_9_every_acknowledged_model_is_there_and_no_partial_one(tmp_path):
    old, new = (lookup(tmp_path / "m.snell", x).read_bytes() for x in (TABLE, -TABLE))
    killed = threading.Event()

    def halting():
        yield new[:-100]
        killed.wait(60)

    with Server(tmp_path, *REFERENCE) as server, ThreadPoolExecutor(3) as pool:
        assert server.put("kept", old).status_code == server.put("last", old).status_code == 201
        uploads = [pool.submit(server.put, name, halting()) for name in ("kept", "partial")]
        uploads.append(pool.submit(server.put, "unchecked", new))

        def all_have_begun():
            """A halted upload's bytes may still be in Python's buffer, so its file may be empty."""
            sizes = [x.stat().st_size for x in server.store.glob("files/*.snell")]
            return len(sizes) == 5 and sum(map(bool, sizes)) >= 3

        eventually(all_have_begun)
        server.process.kill()
        killed.set()
        assert all(isinstance(x.exception(), httpx2.TransportError) for x in uploads)
    with Server(tmp_path, *REFERENCE) as server:
        assert [x.id for x in server.openai.models.list()] == ["kept", "last"]
        for name in ("kept", "last"):
            assert (output(server.infer(name, rows=ROWS)) == TABLE[ROWS] * 2).all()
        assert len([*server.store.glob("files/*.snell")]) == 2


def test_a_store_of_format_1_opens_and_a_newer_entry_is_left_alone(tmp_path):
    shutil.copytree(Path(__file__).parent / "data" / "store-1", tmp_path / "store")
    (newer := tmp_path / "store" / "models" / f"{'0' * 64}.json").write_text(
        json.dumps({"format": 2})
    )
    (unknown := tmp_path / "store" / "files" / f"{'0' * 32}.snell").write_text("it may be its")
    with Server(tmp_path, *REFERENCE) as server:
        assert [x.id for x in server.openai.models.list()] == ["rows"]
        (used,) = server.http.get("/v2/models/stats").json()["model_stats"]
        assert used["inference_count"] == 1
        assert output(server.infer("rows", rows=ROWS[:1])).tolist() == [[24, 26, 28, 30]]
    assert newer.exists() and unknown.exists() and "newer format 2" in server.log.read_text()


@pytest.mark.slow
def test_schemathesis_finds_no_500(tiny, tmp_path):
    shutil.copytree(Path(__file__).parent / "data" / "store-1", tmp_path / "store")
    words = "--name", "tiny", "--context", 96, "--cache-tokens", 2048, "--upload-key", "key"
    with Server(tmp_path, tiny, *REFERENCE, *words) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "150"]
        command += ["--phases", "fuzzing,coverage", "--request-timeout", "120"]
        command += ["--header", "Authorization: Bearer key"]
        hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("hooks.py"))}
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | hooks
        )
        assert done.returncode == 0, done.stdout
        assert server.metric("requests_total", status="500") == 0
        assert server.metric("requests_total", route="/v1/completions", status="200")
