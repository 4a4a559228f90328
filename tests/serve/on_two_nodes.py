"""What test_ray.py runs in its namespace."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np
import openai
from support.commands import run
from support.server import eventually, inference, output, save

import snell

NODES = "192.0.2.1", "192.0.2.2"  # kept for documentation, so they are nobody's
HEAD, URL = f"{NODES[0]}:6379", "http://127.0.0.1:8000"
CLIENTS = 6


def isolate(home):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "this isn't a namespace of its own"
    )
    for words in ("link set lo up", *(f"address add {x}/32 dev lo" for x in NODES)):
        subprocess.run(["ip", *words.split()], check=True)
    assert not subprocess.check_output(["ip", "route"])
    # As docs/serving.md advises.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "SNELL_API_KEY": "ask"}


def start_ray(scratch):
    def ray(*words):
        command = [Path(sys.executable).with_name("ray"), *words]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    ray("get-auth-token", "--generate")
    head = "--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={scratch}"
    for node, own in zip(NODES, (head, [f"--address={HEAD}"]), strict=True):
        words = f"--node-ip-address={node}", "--num-cpus=1", f"--object-store-memory={2**27}"
        ray("start", *own, *words)


def deploy(model, store, *words):
    own = "--name", "tiny", "--threads", 1, "--store", store, "--context", 512, "--idle-budget", 1
    done = run("serve", model, "--ray", HEAD, "--max-replicas", 2, *own, *words)
    assert done.returncode == 0, done.stderr


def replicas():
    from ray.serve.context import _get_global_client

    (deployment,) = (
        _get_global_client().get_serve_details()["applications"]["snell"]["deployments"].values()
    )
    return [x for x in deployment["replicas"] if x["state"] == "RUNNING"]


def ask(client):
    asked = {"model": "tiny", "prompt": "Once", "max_tokens": 400, "temperature": 0}
    chunks = [*client.completions.create(stream=True, extra_body={"ignore_eos": True}, **asked)]
    assert chunks[-1].choices[0].finish_reason == "length"
    return "".join(x.choices[0].text for x in chunks)[:20]


def kill_one_under_load(client):
    expected, requests, stop = ask(client), [], threading.Event()

    def keep_asking():
        while not stop.is_set():
            start = time.monotonic()
            try:
                is_good = ask(client) == expected
            except (openai.APIError, httpx2.HTTPError, AssertionError):
                is_good = False
            requests.append((start, time.monotonic(), is_good))

    victim, other = replicas()
    assert {victim["node_ip"], other["node_ip"]} == {*NODES}
    with ThreadPoolExecutor(CLIENTS) as pool:
        try:
            clients = [pool.submit(keep_asking) for _ in range(CLIENTS)]
            eventually(lambda: len(requests) >= 2 * CLIENTS, 300)
            os.kill(victim["pid"], signal.SIGKILL)
            killed = time.monotonic()
            eventually(lambda: len({x["pid"] for x in replicas()} - {victim["pid"]}) == 2, 300)
            recovered = time.monotonic()
            eventually(lambda: sum(x[0] > recovered for x in requests) >= 2 * CLIENTS, 300)
        finally:
            stop.set()
    assert not any(x.exception() for x in clients)
    failed = [(start - killed, end - killed) for start, end, is_good in requests if not is_good]
    print(
        f"{len(failed)} of {len(requests)} failed; two replicas again in {recovered - killed:.0f} s"
    )
    assert all(start < 0 < end for start, end in failed), failed
    assert len(failed) < CLIENTS and other["pid"] in [x["pid"] for x in replicas()]


def share_an_upload_and_its_tuning(folder):
    graph, weight = snell.Graph(), np.random.default_rng(0).standard_normal((256, 256), np.float32)
    graph.output("y", graph.input("x", (64, 256)) @ graph.weight("w", weight))
    done = run("deploy", save(graph, folder / "product.snell"))
    assert done.returncode == 0, done.stderr
    http = httpx2.Client(base_url=URL, headers={"Authorization": "Bearer ask"}, timeout=120)

    def is_tuned():  # on whichever replica answers
        return http.get("/v2/models/product").json()["parameters"]["tuned"]

    eventually(lambda: all([is_tuned() for _ in range(20)]), 300)  # noqa: C419
    for _ in range(8):
        found = output(http.post("/v2/models/product/infer", json=inference(x=weight[:64])))
        np.testing.assert_allclose(found, weight[:64] @ weight, atol=1e-4)
    assert any(folder.glob("store/cache/records/*/*.json"))
    assert httpx2.get(f"{URL}/v1/models").status_code == 401


def main(model, folder, scratch):
    isolate(folder)
    start_ray(scratch)
    import ray

    ray.init(HEAD, log_to_driver=False)
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key="ask", max_retries=0)
    deploy(model, folder / "store", "--min-replicas", 2)
    kill_one_under_load(client)
    share_an_upload_and_its_tuning(folder)

    deploy(model, folder / "store", "--scale-down-after", 2, "--max-batch", 1)
    eventually(lambda: not replicas(), 300)
    with ThreadPoolExecutor(CLIENTS) as pool:  # from none, and past one, as the load asks
        eventually(lambda: all(pool.map(ask, [client] * CLIENTS)) and len(replicas()) == 2, 400)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
