"""`snell serve` and `snell deploy`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from snell import ArgumentError
from snell.cli.options import (
    AnyQuant,
    Budget,
    CacheTokens,
    ChatTemplate,
    Context,
    Device,
    Dims,
    Draft,
    GraphQuant,
    IgnoreSettings,
    Json,
    KvDtype,
    Lora,
    MaxBatch,
    Threads,
    compiling,
    ranges_of,
)
from snell.llm.text.chat_template import given_template
from snell.serve import conversion
from snell.serve.options import Options, Scaling


def _limit(unit: str, text: str, least: int = 0) -> Any:
    return typer.Option(metavar=unit, min=least, help=text)


UploadKey = Annotated[
    str | None,
    typer.Option(
        envvar="SNELL_UPLOAD_KEY", metavar="KEY", help="On loopback, your own by default."
    ),
]
BatchDim = Annotated[
    str | None,
    typer.Option(metavar="DIM", help="A graph's dim along which requests may be joined."),
]
Entry = Annotated[str | None, typer.Option(help="The entry point of a request that names none.")]
Pooling = Annotated[
    str | None,
    typer.Option(metavar="mean|cls", help="For an encoder that gives every token's vector."),
]


@contextlib.contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ArgumentError(f"this needs {error.name}: install snell's `{name}` extra") from None


def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...", help="Models of any job, or .snell and .onnx files of graphs."
        ),
    ] = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="NAME", help="Each model's id, if not its MODEL."),
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            envvar="SNELL_API_KEY", metavar="KEY", help="That clients need. Give one for each."
        ),
    ] = None,
    upload_key: UploadKey = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="A site whose pages may call it. It may be repeated."),
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where uploads and meters are kept.")
    ] = None,
    max_body: Annotated[int, _limit("MIB", "Of a request.", 1)] = Options.max_body,
    max_upload: Annotated[int, _limit("MIB", "Of an upload.", 1)] = Options.max_upload,
    max_graph_memory: Annotated[
        int, _limit("MIB", "Of a graph, at its largest dims.", 1)
    ] = Options.max_graph_memory,
    max_stored: Annotated[
        int, _limit("MIB", "Of the responses that /v1/responses keeps. 0 keeps none.")
    ] = Options.max_stored,
    max_queue: Annotated[int, _limit("N", "Requests that wait for a model.")] = Options.max_queue,
    max_batch: MaxBatch = None,
    cache_tokens: CacheTokens = None,
    compile_timeout: Annotated[
        float, _limit("SECONDS", "For an upload.")
    ] = Options.compile_timeout,
    request_timeout: Annotated[
        float, _limit("SECONDS", "For an answer, or the next part of a stream. 0 is no limit.")
    ] = Options.request_timeout,
    call_timeout: Annotated[
        float, _limit("SECONDS", "For one call of a graph. 0 is no limit.")
    ] = Options.call_timeout,
    idle_budget: Annotated[
        float, _limit("SECONDS", "Of search for each graph, in idle time.")
    ] = Options.idle_budget,
    idle_unload: Annotated[
        float, _limit("SECONDS", "Without a request, after which a graph is unloaded.")
    ] = Options.idle_unload,
    drain: Annotated[float, _limit("SECONDS", "To finish requests, on SIGTERM.")] = Options.drain,
    max_seconds: Annotated[float, _limit("SECONDS", "Of a sound.", 1)] = Options.max_seconds,
    batch_dim: BatchDim = None,
    entry: Entry = None,
    pooling: Pooling = None,
    dims: Dims = None,
    ray: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Deploy on this Ray cluster, or on 'auto'."),
    ] = None,
    min_replicas: Annotated[int, _limit("N", "On Ray.")] = Scaling.min_replicas,
    max_replicas: Annotated[int, _limit("N", "On Ray.", 1)] = Scaling.max_replicas,
    scale_down_after: Annotated[
        float, _limit("SECONDS", "Of low load, after which Ray stops a replica.")
    ] = Scaling.scale_down_after,
    lora: Lora = None,
    quant: AnyQuant = "auto",
    context: Context = None,
    kv_dtype: KvDtype = None,
    chat_template: ChatTemplate = None,
    draft: Draft = Options.draft,
    ignore_settings: IgnoreSettings = None,
    device: Device = None,
    threads: Threads = None,
    budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Serve language models with OpenAI's and Anthropic's APIs, and any graph with KServe's."""
    given: dict[str, Any] = dict(locals())
    repeated = "models", "names", "api_key", "allow_origin", "ignore_settings"
    given |= {x: tuple(given[x] or ()) for x in repeated}
    given["chat_template"] = chat_template and given_template(chat_template)  # for every replica
    given["dims"] = ranges_of(dims)
    options = Options(**{x.name: given[x.name] for x in fields(Options)}).listening_on(host)
    scaling = Scaling(min_replicas, max_replicas, scale_down_after)
    if ray is None and scaling != Scaling():
        raise ArgumentError("replicas and their scaling need --ray")

    def ready() -> None:
        about = {"url": process.url(host, port), "models": options.ids}
        print(f"Serving {', '.join(options.ids) or 'uploads'} at {about['url']}", file=sys.stderr)
        if as_json:
            print(json.dumps(about), flush=True)

    with _extra("serve"):
        from snell.serve import app, process
    if ray is not None:
        with _extra("ray"):
            from snell.serve import cluster
        cluster.deploy(ray, host, port, options, scaling)
        return ready()
    with process.bound(host, port) as claimed:
        port = claimed.getsockname()[1]
        with compiling(budget):
            application = app.application(options)
        process.run(application, claimed, drain, ready)


def deploy(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A .snell or .onnx file.")
    ] = None,
    url: Annotated[str, typer.Option(help="Of the server.")] = "http://127.0.0.1:8000",
    name: Annotated[
        str | None, typer.Option(help="Of the endpoint. By default, the file's without its suffix.")
    ] = None,
    upload_key: UploadKey = None,
    batch_dim: BatchDim = None,
    entry: Entry = None,
    tokenizer: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A tokenizer.json, for /v1/embeddings.")
    ] = None,
    pooling: Pooling = None,
    dims: Dims = None,
    quant: GraphQuant = "auto",
    remove: Annotated[bool, typer.Option("--remove", help="Delete --name instead.")] = False,
    as_json: Json = False,
) -> None:
    """Upload a saved program or an ONNX model to a server, in place of any of its name."""
    with _extra("serve"):
        from snell.serve import client
    if remove and name and not file:
        answer, words = client.remove(url, name, upload_key), f"Removed {name}."
    elif file and not remove:
        name = file.stem if name is None else name
        declared = {"entry": entry, "batch_dim": batch_dim, "pooling": pooling}
        with conversion.saved(file, ranges_of(dims), quant, Options.max_graph_memory) as program:
            answer = client.upload(url, name, upload_key, program, tokenizer, declared)
        answer["url"] = f"{url.rstrip('/')}/v2/models/{name}/infer"
        words = f"Version {answer['versions'][0]} of {name} answers at {answer['url']}"
    else:
        raise ArgumentError("give a FILE to upload, or else --remove and --name")
    print(json.dumps(answer) if as_json else words)
