import asyncio

import numpy as np
import pytest
from support.server import save

import snell
from snell.driver import settings
from snell.serve.device import Device
from snell.serve.graphs.endpoint import Endpoint
from snell.serve.graphs.package import Declared, Deployment, Package
from snell.serve.metrics import Metrics

TABLE = np.arange(10, dtype=np.float32) ** 2


def package(graph, path, dim="b"):
    deployment = Deployment("m", save(graph, path / "m.snell"), None, Declared(batch_dim=dim))
    return deployment, Package(deployment)


def test_requests_that_wait_together_run_together_and_a_bad_one_fails_alone(tmp_path):
    graph = snell.Graph()
    at = graph.input("at", (graph.dim("s", max=3), graph.dim("b", max=4)), snell.i32)
    graph.output("y", graph.weight("table", TABLE).gather_nd([at]).T * graph.input("scale", ()))
    asked = [([[1], [2]], 1), ([[3, 4], [5, 6]], 1), ([[7]], 1), ([[8], [9]], 2), ([[10], [0]], 1)]
    asked.append(([[2], [2]], 1))

    async def main():
        device = Device(settings.resolve("reference"), Metrics())
        endpoint = Endpoint(*package(graph, tmp_path), device, 8)
        calls = (endpoint.infer("main", [{"at": x, "scale": scale}]) for x, scale in asked)
        return await asyncio.gather(*calls, return_exceptions=True), device.unrecorded["m"]

    answers, used = asyncio.run(main())
    assert isinstance(answers.pop(4), snell.OutOfRangeError)
    for (at, scale), (answer,) in zip(asked[:4] + asked[5:], answers, strict=True):
        assert answer["y"].tolist() == (TABLE[np.array(at)].T * scale).tolist()
    # The third has another length, the fourth another scale, and the last finds the batch full.
    assert (used["inference_count"], used["execution_count"]) == (6, 4)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda g, x: x.sum(0), "output 'y' has no dim b"),
        (lambda g, x: x @ x.T, r"shape \(b, b\), so it can't be batched"),
        (lambda g, x: x.flatten(), "can't be batched along b"),
        (lambda g, x: g.update(g.state("s", np.zeros(2, np.float32)), x[0]) or x, "updates state"),
    ],
)
def test_a_dim_along_which_rows_cannot_be_parted_is_refused(make, words, tmp_path):
    graph = snell.Graph()
    graph.output("y", make(graph, graph.input("x", (graph.dim("b", max=4), 2))))
    with pytest.raises(snell.ArgumentError, match=words):
        package(graph, tmp_path)
