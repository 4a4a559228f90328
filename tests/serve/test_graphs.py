"""Uploaded graphs, through `snell deploy` and Triton's client."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from support import saved
from support.server import Server, eventually, inference, lookup, output, save
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import snell

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
ROWS = np.array([3, 9], np.int32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    limits = "--max-upload", 1, "--max-graph-memory", 64, "--idle-budget", 0, "--idle-unload", 0.5
    with Server(folder, *limits) as running:
        done = running.deploy(lookup(folder / "rows.snell", TABLE), "--batch-dim", "b")
        assert done.stdout == f"Version 1 of rows answers at {running.url}/v2/models/rows/infer\n"
        running.file = (folder / "rows.snell").read_bytes()
        yield running


def tensor(name, array, binary=True):
    given = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_the_answer(server, binary):
    with server.triton() as client:
        assert (
            client.is_server_live() and client.is_server_ready() and client.is_model_ready("rows")
        )
        assert not client.is_model_ready("rows", "2")
        assert client.get_server_metadata()["name"] == "snell"
        about = client.get_model_metadata("rows", "1")
        assert about["inputs"] == [{"name": "rows", "datatype": "INT32", "shape": [-1]}]
        assert about["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, 4]}]
        wanted = None if binary else [triton.InferRequestedOutput("y", False)]
        answer = client.infer("rows", [tensor("rows", ROWS, binary)], "1", wanted, "mine")
        assert (answer.as_numpy("y") == TABLE[ROWS] * 2).all()
        assert answer.get_response()["id"] == "mine"
        assert client.get_model_config("rows")["input"][0]["data_type"] == "TYPE_INT32"
        client.unload_model("rows")
        assert not client.get_model_metadata("rows")["parameters"]["loaded"]
        client.load_model("rows")
        assert "rows" in [x["name"] for x in client.get_model_repository_index()]
        (used,) = client.get_inference_statistics("rows")["model_stats"]
        assert used["inference_count"] >= 1 and 0 < used["execution_seconds"] < 5
        with pytest.raises(InferenceServerException, match="index 12 is out of range for size 10"):
            client.infer("rows", [tensor("rows", ROWS + 3, binary)])


def test_every_dtype_of_the_protocol_goes_through(server, tmp_path):
    graph, arrays = snell.Graph(), {}
    for kind in ("bool", "u8", "u64", "i16", "i64", "f16", "bf16", "f64"):
        dtype = getattr(snell, kind)
        graph.output(f"{kind} out", graph.input(kind, (3,), dtype).flip(0))
        ends = (0.5, -np.inf) if dtype.is_float else dtype.range
        arrays[kind] = np.array([*ends, 1], dtype.numpy)
    assert server.put("kinds", save(graph, tmp_path / "kinds").read_bytes()).status_code == 201
    with server.triton() as client:
        for binary in (True, False):
            is_raw = {name: binary or x.dtype == ml_dtypes.bfloat16 for name, x in arrays.items()}
            wanted = [triton.InferRequestedOutput(f"{x} out", is_raw[x]) for x in arrays]
            given = [tensor(name, x, is_raw[name]) for name, x in arrays.items()]
            answer = client.infer("kinds", given, outputs=wanted)
            for name, x in arrays.items():
                assert answer.as_numpy(f"{name} out").tolist() == x[::-1].tolist()


def test_an_idle_model_is_unloaded_and_comes_back_with_its_state(server, tmp_path):
    graphs = {"add": snell.Graph(), "ones": snell.Graph()}
    total = graphs["add"].state("total", np.zeros(2, np.float32))
    graphs["add"].update(total, new := total + graphs["add"].input("x", (2,)))
    graphs["add"].output("y", new)
    scale = graphs["ones"].state("total", np.zeros(2, np.float32))[0]
    graphs["ones"].output("y", snell.ones(graphs["ones"].dim("n", max=5)) * scale)
    snell.compile(graphs, device="reference").save(path := tmp_path / "sum.snell")
    assert "give --entry one of" in server.put("sum", path.read_bytes()).json()["error"]
    assert server.put("sum", path.read_bytes(), entry="add").status_code == 201
    x = np.array([1, 2], np.float32)
    assert (output(server.infer("sum", x=x)) == x).all()
    eventually(lambda: not server.http.get("/v2/models/sum").json()["parameters"]["loaded"])
    assert (output(server.infer("sum", x=x)) == 2 * x).all()
    assert output(server.infer("sum", {"entry": "ones", "n": 3})).tolist() == [2, 2, 2]


def test_a_new_version_takes_over_without_dropping_a_request(server, tmp_path):
    assert server.put("swap", server.file).status_code == 201
    with ThreadPoolExecutor(1) as pool:
        upload, factors = (
            pool.submit(server.put, "swap", lookup(tmp_path / "a", -TABLE).read_bytes()),
            [],
        )
        while not upload.done():
            factors.append(output(server.infer("swap", rows=ROWS))[0, 0] / 24)
    factors.append(output(server.infer("swap", rows=ROWS))[0, 0] / 24)
    assert upload.result().json()["versions"] == ["2"]
    assert factors == sorted(factors, reverse=True) and {*factors} == {1, -1}
    files = len([*server.store.glob("files/*.snell")])
    assert server.deploy("--remove", "--name", "swap").stdout == "Removed swap.\n"
    assert server.infer("swap", rows=ROWS).status_code == 404
    assert len([*server.store.glob("files/*.snell")]) == files - 1


def test_an_upload_whose_client_left_changes_nothing(server):
    headers, left = {"Authorization": f"Bearer {server.own_key}"}, {"status": "499"}
    before, path = server.metric("requests_total", **left), "/v2/repository/models/rows"
    with pytest.raises(httpx2.ReadTimeout):
        server.http.put(path, content=server.file, headers=headers, timeout=0.1)
    eventually(lambda: server.metric("requests_total", **left) > before)
    assert server.http.get("/v2/models/rows").json()["versions"] == ["1"]


def test_a_damaged_manifest_is_named_and_a_new_upload_mends_it(server):
    before = {*server.store.glob("models/*")}
    assert server.put("frail", server.file).status_code == 201
    (manifest,) = {*server.store.glob("models/*")} - before
    manifest.write_text("{")
    answer = server.infer("frail", rows=ROWS)
    assert (answer.status_code, "damaged: deploy it again" in answer.text) == (503, True)
    assert server.put("frail", server.file).status_code == 201
    assert (output(server.infer("frail", rows=ROWS)) == TABLE[ROWS] * 2).all()


def _changed(**changes):
    body = inference(rows=ROWS)
    return body | {"inputs": [body["inputs"][0] | changes]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (_changed(name="other"), "'other' is repeated, or isn't in ['rows']"),
        (_changed(datatype="FP32"), "must be INT32, not FP32"),
        (_changed(data=[1.5, 2]), "must be i32"),
        (_changed(data=[2**40, 2]), "must be i32"),
        (_changed(data=[[1, 2]]), "is nested, and not in the shape [2]"),
        (_changed(data=["a" * 1000, 2]), "only numbers"),
        (inference(rows=ROWS) | {"outputs": [{"name": "y"}] * 2}, "asked for twice"),
        (_changed(shape=[2**61, 8]), "has 2 values"),
        (_changed(shape=[1, 2]), "must have (b,)"),
        (_changed(shape=[9], data=[0] * 9), "past its maximum of 8"),
        (_changed(data=None, parameters={"binary_data_size": 8}), "needs 8 bytes, not 0"),
        (
            _changed(parameters={"shared_memory_region": "x"}),
            "shared_memory_region isn't supported",
        ),
        (inference({"sequence_id": 1}, rows=ROWS), "'sequence_id' isn't supported"),
        (inference(rows=ROWS) | {"outputs": [{"name": "z"}]}, "no output 'z'"),
        ({"inputs": []}, "input 'rows' is missing"),
    ],
)
def test_a_request_that_does_not_fit_is_told_why(server, body, words):
    answer = server.http.post("/v2/models/rows/infer", json=body)
    assert (answer.status_code, words in answer.json()["error"]) == (400, True), answer.text


def test_an_upload_that_is_unsound_or_too_large_leaves_nothing(server, tmp_path):
    before, wide, deep = sorted(server.store.glob("files/*.snell")), snell.Graph(), snell.Graph()
    wide.output("y", wide.input("x", (wide.dim("n", max=2**30),)) + 1)
    x = deep.input("x", (6000,))
    deep.output("y", (x[:, None] * x).cumsum(0).cumsum(1).amax(0))
    (tmp_path / "rows").write_bytes(server.file)
    parts = saved.entries(tmp_path / "rows")
    program = json.loads(parts["program"][2])
    nodes = program["graphs"][0][1]["nodes"]
    nodes.append(["SLICE", [len(nodes) - 1], "f32", ["b", 4], [1, 1000, 1], 0])
    outside = saved.write(
        tmp_path / "c", parts | {"program": saved.of_bytes(json.dumps(program).encode())}
    )
    for body, query, status, words in (
        (b"x" * (2**20 + 1), {}, 413, "--max-upload"),
        (iter([b"x" * 2**19] * 3), {}, 413, "--max-upload"),
        (server.file[:-1], {}, 400, "'bad' can't be loaded: it is truncated"),
        (outside.read_bytes(), {}, 400, "SLICE"),
        (save(wide, tmp_path / "a").read_bytes(), {}, 400, "8.0 GiB or more"),
        (save(deep, tmp_path / "b").read_bytes(), {}, 400, "--max-graph-memory"),
        (server.file, {"batch_dim": "n"}, 400, "no dim 'n' to batch, only ['b']"),
    ):
        answer = server.put("bad", body, **query)
        assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text
    assert sorted(server.store.glob("files/*.snell")) == before


@pytest.mark.parametrize("name", ["../up", "..", "a/b", "", "a b", "x" * 129])
def test_a_name_never_becomes_a_path(server, name, tmp_path):
    from snell.serve import client

    (path := tmp_path / "rows.snell").write_bytes(server.file)
    with pytest.raises(snell.ArgumentError, match=r"400.*a name has up to 128"):
        client.upload(server.url, name, server.own_key, path, None, {})


@pytest.mark.slow
def test_a_model_is_tuned_in_idle_time_and_answers_throughout(tmp_path, cache):
    graph, weight = snell.Graph(), np.random.default_rng(0).standard_normal((256, 256), np.float32)
    graph.output("y", graph.input("x", (64, 256)) @ graph.weight("w", weight))
    with Server(tmp_path, "--idle-budget", 6) as own:
        answer = own.put("product", save(graph, tmp_path / "product.snell").read_bytes())
        assert answer.json()["parameters"]["tuned"] is False
        eventually(lambda: any(cache.glob("tuning/*")))
        np.testing.assert_allclose(
            output(own.infer("product", x=weight[:64])), weight[:64] @ weight, atol=1e-4
        )
        eventually(lambda: own.metric("model_tuned"), 180)
        assert any(json.loads(x.read_bytes())["value"]["trials"] for x in cache.glob("records/*/*"))
        np.testing.assert_allclose(
            output(own.infer("product", x=weight[:64])), weight[:64] @ weight, atol=1e-4
        )
