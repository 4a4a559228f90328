"""The routes under /v2: KServe's, with Triton's for the repository and statistics, and uploads."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response

import snell
from snell.serve.graphs import protocol
from snell.serve.graphs.endpoint import Endpoint
from snell.serve.graphs.package import Declared
from snell.serve.kserve import uploads
from snell.serve.models import Served
from snell.serve.replies import RefusedError, reply, unknown_model

router = APIRouter(prefix="/v2")
SMALL = 1 << 16  # bytes that aren't worth another thread
_T = TypeVar("_T")
_INFERENCE = {"$ref": "#/components/schemas/Inference"}  # the route reads its own body
_BODY = {"requestBody": {"content": {"application/json": {"schema": _INFERENCE}}}}


async def _endpoint(name: str, models: Served) -> Endpoint:
    """A name may have slashes in it, so its version is parted from it here."""
    own, marker, version = name.rpartition("/versions/")
    endpoint = await models.graph(own if marker else name)
    if marker and version != str(endpoint.deployment.version):
        raise RefusedError(404, f"{own!r} is at version {endpoint.deployment.version}")
    return endpoint


Named = Annotated[Endpoint, Depends(_endpoint)]


async def _sized(nbytes: int, work: Callable[[], _T]) -> _T:
    return work() if nbytes < SMALL else await asyncio.to_thread(work)


@router.get("")
async def describe_server() -> Response:
    extensions = ["binary_tensor_data", "model_repository", "statistics"]
    return reply({"name": "snell", "version": snell.__version__, "extensions": extensions})


@router.get("/health/live")
@router.get("/health/ready")
async def health() -> Response:
    return reply({"live": True, "ready": True})


@router.post("/models/{name:path}/infer", openapi_extra=_BODY)
async def infer(request: Request, endpoint: Named) -> Response:
    body, length = await request.body(), request.headers.get(protocol.JSON_LENGTH)
    with endpoint.place():
        asked, raw = await _sized(len(body), lambda: protocol.parsed(body, length))
        interface = endpoint.interface(entry := asked.parameters.entry or endpoint.entry)
        given = await _sized(len(body), lambda: protocol.arguments(asked, raw, interface))
        (outputs,) = await endpoint.infer(entry, [given])
    about = {"model_name": endpoint.name, "model_version": str(endpoint.deployment.version)}
    nbytes = sum(x.nbytes for x in outputs.values())
    return await _sized(nbytes, lambda: protocol.response(asked, outputs, interface, about))


@router.get("/models/{name:path}/ready")
async def ready(name: str, models: Served) -> Response:
    """One that is unloaded is ready too, since a request brings it back."""
    own = name if name in models.languages else (await _endpoint(name, models)).name
    return reply({"name": own, "ready": True})


@router.get("/models/{name:path}/config")
async def configuration(endpoint: Named) -> Response:
    """As Triton has it for a model whose every dim is listed."""
    about = _metadata(endpoint)

    def listed(tensor: dict[str, Any]) -> dict[str, Any]:
        kind = f"TYPE_{tensor['datatype']}"
        return {"name": tensor["name"], "data_type": kind, "dims": tensor["shape"]}

    sides = {side: [*map(listed, about[f"{side}s"])] for side in ("input", "output")}
    return reply({"name": endpoint.name, "platform": "snell", "max_batch_size": 0} | sides)


@router.get("/models/stats")
async def all_statistics(models: Served) -> Response:
    return reply({"model_stats": [await _usage(name, models) for name in models.listed()]})


@router.get("/models/{name:path}/stats")
async def statistics(name: str, models: Served) -> Response:
    if (name := name.partition("/versions/")[0]) not in models.listed():
        raise unknown_model(name)
    return reply({"model_stats": [await _usage(name, models)]})


async def _usage(name: str, models: Served) -> dict[str, Any]:
    used = await models.usage(name)
    totals = {x: used[x] for x in ("inference_count", "execution_count", "execution_seconds")}
    computed = {"count": used["execution_count"], "ns": round(used["execution_seconds"] * 1e9)}
    return {"name": name, **totals, "inference_stats": {"compute_infer": computed}}


@router.get("/models/{name:path}")
async def describe_model(endpoint: Named) -> Response:
    return reply(_metadata(endpoint))


def _metadata(endpoint: Endpoint) -> dict[str, Any]:
    interface, deployment = endpoint.interface(endpoint.entry), endpoint.deployment
    parameters = {"entry": endpoint.entry, "batch_dim": deployment.declared.batch_dim}
    return {
        "name": endpoint.name,
        "versions": [str(deployment.version)],
        "platform": "snell",
        "inputs": protocol.tensors(interface.inputs),
        "outputs": protocol.tensors(interface.outputs),
        "parameters": parameters | {"loaded": bool(endpoint.program), "tuned": endpoint.is_tuned},
    }


@router.post("/repository/index")
async def index(models: Served) -> Response:
    found = models.deployments()
    return reply([{"name": x.name, "version": str(x.version), "state": "READY"} for x in found])


@router.post("/repository/models/{name:path}/load")
async def load(endpoint: Named) -> Response:
    await endpoint.load()
    return reply({})


@router.post("/repository/models/{name:path}/unload")
async def unload(endpoint: Named) -> Response:
    await endpoint.unload()
    return reply({})


@router.put("/repository/models/{name:path}", status_code=201)
async def upload(
    name: str,
    request: Request,
    models: Served,
    declared: Annotated[Declared, Depends()],
    tokenizer_bytes: Annotated[int, Query(ge=0, le=uploads.LARGEST_TOKENIZER)] = 0,
    would_send: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """The body is so many bytes of a tokenizer.json, and then the `.snell` file. With `would_send`,
    it only asks whether so many bytes would be taken."""
    uploads.require_acceptable(models, name, would_send or 0)
    if would_send is not None:
        return reply({"name": name})
    endpoint = await uploads.receive(models, name, declared, request, tokenizer_bytes)
    return reply(_metadata(endpoint), 201)


@router.delete("/repository/models/{name:path}")
async def remove(name: str, models: Served) -> Response:
    if not await asyncio.to_thread(models.store.remove, name):
        raise RefusedError(404, f"there is no uploaded model {name!r}")
    return reply({"name": name, "deleted": True})
