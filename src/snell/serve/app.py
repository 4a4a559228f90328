"""The application, which is the same in one process and in each of Ray's replicas."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import snell
from snell.serve.graphs.protocol import Inference
from snell.serve.guard import Guard
from snell.serve.kserve import routes as graph_routes
from snell.serve.models import Models
from snell.serve.openai import routes as openai_routes
from snell.serve.options import Options
from snell.serve.replies import error_reply, reply
from snell.serve.tasks import audio, embeddings, reranking


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        whole, own = (
            super().openapi(),
            Inference.model_json_schema(ref_template="#/components/schemas/{model}"),
        )
        whole["components"]["schemas"] |= own.pop("$defs") | {"Inference": own}
        return whole


def application(options: Options) -> FastAPI:
    """It returns once the models are ready."""
    models = Models(options)
    app = _Application(
        title="snell",
        version=snell.__version__,
        lifespan=lambda _: models.running(),
        docs_url=None,  # these pages would fetch scripts from elsewhere
        redoc_url=None,
    )
    app.state.models = models
    app.add_middleware(Guard, options, models.metrics, models.device.working)
    app.include_router(openai_routes.router)
    app.include_router(graph_routes.router)

    for task in (embeddings, reranking, audio):
        app.include_router(task.router)

    @app.exception_handler(RequestValidationError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        """The guard answers for every other error."""
        return error_reply(request.url.path, error)

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        return reply({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        models.report()
        return Response(generate_latest(models.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
