"""Requests that would take many minutes, and results that are large."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import numpy as np
import pytest
import tritonclient.http as triton
from support.server import Server, eventually, inference, output, save

import snell

ENDLESS = {"n": 2**40}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, slow, wide = tmp_path_factory.mktemp("long"), snell.Graph(), snell.Graph()
    slow.output("y", snell.arange(slow.dim("n", min=17, max=2**40)).float().cos().amax())
    wide.output("y", y := snell.arange(wide.dim("n", min=17, max=2**24)).float() / 3)
    wide.output("is_small", y < 6)
    files = save(slow, folder / "slow.snell"), save(wide, folder / "wide.snell")
    return *files, "--name", "slow", "--name", "wide", "--idle-budget", 0


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), *models, "--call-timeout", 0) as running:
        yield running


def test_a_call_ends_when_its_client_leaves(server):
    with pytest.raises(httpx2.ReadTimeout):
        server.http.post("/v2/models/slow/infer", json=inference(ENDLESS), timeout=0.5)
    assert output(server.infer("wide", {"n": 17}))[3] == 1
    assert output(server.infer("slow", {"n": 17})) == 1


@pytest.mark.parametrize("is_binary", [(False, False), (True, True), (False, True)])
def test_a_large_result_is_whole(server, is_binary):
    expected = np.arange(100_001, dtype=np.float32) / 3
    wanted = [*map(triton.InferRequestedOutput, ("y", "is_small"), is_binary)]
    with server.triton() as client:
        answer = client.infer("wide", [], outputs=wanted, parameters={"n": len(expected)})
    np.testing.assert_array_equal(answer.as_numpy("y"), expected)
    np.testing.assert_array_equal(answer.as_numpy("is_small"), expected < 6)


def test_a_large_result_is_written_only_as_it_is_read(server):
    route = {"route": "/v2/models/{name:path}/infer"}
    before, body = server.metric("requests_total", **route), json.dumps(inference({"n": 2**24}))
    with socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), 60) as connection:
        head = f"POST /v2/models/wide/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert b"transfer-encoding: chunked" in connection.recv(1000)
        assert server.metric("requests_total", **route) == before
    eventually(lambda: server.metric("requests_total", status="499", **route))


def test_kserves_client_may_repeat_the_models_name(server):
    body = inference({"n": 17, "content_type": "np"}) | {"id": "1", "model_name": "slow"}
    assert output(server.http.post("/v2/models/slow/infer", json=body)) == 1


@pytest.mark.parametrize("flag", ["--call-timeout", "--request-timeout"])
def test_a_request_that_outlasts_a_limit_is_stopped_and_told(models, tmp_path, flag):
    with Server(tmp_path, *models, flag, 1) as own:
        late = own.infer("slow", ENDLESS)
        assert (late.status_code, flag in late.json()["error"]) == (504, True)
        eventually(lambda: own.infer("slow", {"n": 17}).status_code == 200)


@pytest.mark.slow
def test_a_loop_that_never_ends_is_stopped_at_the_limit(tmp_path):
    graph = snell.Graph()
    graph.output("y", snell.while_loop(lambda x: x < 9, lambda x: x * 2, graph.input("x", (1,))))
    file = save(graph, tmp_path / "loop.snell")
    with Server(tmp_path, file, "--name", "loop", "--call-timeout", 1) as own:
        assert own.infer("loop", x=np.zeros(1, np.float32)).status_code == 504
        assert output(own.infer("loop", x=np.ones(1, np.float32))) == 16


def test_sigterm_ends_a_call_after_the_drain(models, tmp_path):
    with Server(tmp_path, *models, "--drain", 0) as own, ThreadPoolExecutor(1) as pool:
        asked = pool.submit(own.infer, "slow", ENDLESS)
        eventually(lambda: own.metric("batch_size_count"))
        own.process.send_signal(signal.SIGTERM)
        assert (asked.result().status_code, own.process.wait(60)) == (503, 0)
