"""The application, which is the same in one process and in each of Ray's replicas."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import snell
from snell.serve import tokens
from snell.serve.anthropic import routes as anthropic_routes
from snell.serve.graphs.protocol import Inference
from snell.serve.guard import Guard
from snell.serve.kserve import routes as graph_routes
from snell.serve.models import Models
from snell.serve.openai import routes as openai_routes
from snell.serve.options import MIB, Options
from snell.serve.replies import error_reply, reply
from snell.serve.responses import routes as responses_routes
from snell.serve.responses.store import Store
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
    app.state.responses = Store(options.max_stored * MIB // max(len(options.api_key), 1))
    app.add_middleware(Guard, options, models.metrics, models.device.working)
    if options.origins:  # outside the guard: a preflight has no key, and a page reads a refusal too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.origins,
            allow_methods=["GET", "HEAD", "POST", "PUT", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", "Inference-Header-Content-Length"],
        )
    for routes in (openai_routes, responses_routes, anthropic_routes, tokens, graph_routes):
        app.include_router(routes.router)
    for routes in (embeddings, reranking, audio):
        app.include_router(routes.router)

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
