"""A real `snell serve` on loopback, and its clients."""

import contextlib
import json
import os
import subprocess
import time

import httpx2
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

import snell
from support import commands


class Server:
    """Its store and its user's key are in `folder`."""

    def __init__(self, folder, *words, **environment):
        self.store, self.log = folder / "store", folder / "server.log"
        self.environment = {"XDG_CONFIG_HOME": str(folder), "HOME": str(folder)} | environment
        words = "serve", "--port", 0, "--json", "--store", self.store, *words
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*commands.SNELL, *map(str, words)],
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | self.environment,
            )
        line = self.process.stdout.readline()
        assert line, self.log.read_text()
        self.url = json.loads(line)["url"].replace("0.0.0.0", "127.0.0.1")
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.own_key = next((x.read_text() for x in folder.rglob("upload-key")), None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    @contextlib.contextmanager
    def triton(self):
        import tritonclient.http

        with tritonclient.http.InferenceServerClient(self.url.removeprefix("http://")) as client:
            yield client

    def deploy(self, *words):
        return commands.run("deploy", *words, "--url", self.url, **self.environment)

    def put(self, name, body, **query):
        headers = {"Authorization": f"Bearer {self.own_key}"}
        path = f"/v2/repository/models/{name}"
        return self.http.put(path, content=body, params=query, headers=headers)

    def infer(self, name, parameters={}, **arrays):
        return self.http.post(f"/v2/models/{name}/infer", json=inference(parameters, **arrays))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (x for family in families for x in family.samples if x.name == f"snell_{name}")
        return sum(x.value for x in samples if labels.items() <= x.labels.items())


def inference(parameters={}, **arrays):
    kinds = {"float32": "FP32", "int32": "INT32", "int64": "INT64"}
    inputs = [
        {"name": name, "shape": x.shape, "datatype": kinds[x.dtype.name], "data": x.tolist()}
        for name, x in arrays.items()
    ]
    return {"inputs": inputs, "parameters": parameters}


def output(response):
    assert response.status_code == 200, response.text
    first = response.json()["outputs"][0]
    return np.reshape(first["data"], first["shape"])


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def save(graph, path):
    graph.compile(device="reference").save(path)
    return path


def lookup(path, table):
    """A program that gives rows of a table, each doubled."""
    graph = snell.Graph()
    rows = graph.input("rows", (graph.dim("b", max=8),), snell.i32)
    graph.output("y", graph.weight("table", table).index_select(0, rows) * 2)
    return save(graph, path)
