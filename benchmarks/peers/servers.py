"""Starts servers on loopback, and reads their streams and metrics."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time

import httpx2
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "rivers glass bridges bees maps clocks salt comets paper tides wool lenses".split()  # noqa: SIM905


@contextlib.contextmanager
def started(*command):
    """Gives its URL once /health is 200, and its process. It is told its port with --port."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        url = f"http://127.0.0.1:{(port := spare.getsockname()[1])}"
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*map(str, command), "--port", str(port)], stdout=log, stderr=log
        )
        try:
            while not _is_ready(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read())
                time.sleep(0.2)
            yield url, process
        finally:
            process.kill()
            process.wait()


def _is_ready(url):
    with contextlib.suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False).is_success


@contextlib.contextmanager
def snell(model, *words):
    with tempfile.TemporaryDirectory() as store:
        own = "--name", "m", "--store", store, "--upload-key", "unused", *words
        with started(sys.executable, "-m", "snell", "serve", model, *own) as found:
            yield found


def client(url):
    unlimited = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
    return httpx2.AsyncClient(base_url=url, timeout=600, limits=unlimited, trust_env=False)


async def events(response):
    async for line in response.aiter_lines():
        if line.startswith("data: {"):
            yield json.loads(line[6:])


async def metric(http, name, **labels):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = (x for family in families for x in family.samples if x.name == name)
    return sum(x.value for x in samples if labels.items() <= x.labels.items())
