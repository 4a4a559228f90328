"""`/v1/embeddings`, for a checkpoint, or for a saved graph that has a tokenizer."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, Response

from snell.serve import results
from snell.serve.models import Models, Served
from snell.serve.openai.requests import Prompts, each
from snell.serve.replies import invalid
from snell.serve.tasks.texts import MOST_TEXTS, Cutting, require_fit
from snell.serve.workers import TextWorker
from snell.tasks import Embedder
from snell.tasks.texts.tokens import Tokens
from snell.tasks.traced import Floats

router = APIRouter(prefix="/v1")
_Given = Sequence[str | list[int]]


class Embedding(Cutting):
    model: str | None = None
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    user: str = ""
    prompt_name: str | None = None  # these two are Text Embeddings Inference's
    normalize: bool = False


class _Embedded(NamedTuple):
    vectors: Sequence[Floats] | Floats
    tokens: int


@router.post("/embeddings")
async def embed(body: Embedding, models: Served) -> Response:
    given, name = each(body.input, "input", MOST_TEXTS), models.name_for(Embedder, body.model)
    if name in models.workers:
        vectors, tokens = await _from_checkpoint(models.worker(Embedder, name), given, body)
    else:
        vectors, tokens = await _from_graph(models, name, given, body)

    def entry(index: int, vector: Floats) -> dict[str, Any]:
        as_text = body.encoding_format == "base64"
        written = base64.b64encode(vector.tobytes()).decode() if as_text else vector
        return {"object": "embedding", "index": index, "embedding": written}

    data = await asyncio.to_thread(lambda: [entry(*x) for x in enumerate(vectors)])
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), tokens)
    listed = {"object": "list", "data": data, "model": name, "usage": usage}
    return results.as_json(listed, sum(len(x["embedding"]) for x in data))


async def _from_checkpoint(
    worker: TextWorker[Embedder], given: _Given, body: Embedding
) -> _Embedded:
    worker.model._require_dimensions(body.dimensions)
    prompt, reader = worker.encoder.prompt(None, body.prompt_name), body.reader(worker.encoder)

    def read() -> list[Tokens]:
        strings = [x for x in given if isinstance(x, str)]  # they are all strings, or none is
        return reader.texts(strings, prompt) or [reader.as_given(x) for x in given]  # type: ignore[arg-type]

    with worker.place():
        texts = await asyncio.to_thread(read)
        if not body.cuts(by_default=False):
            require_fit(texts, reader.longest, "input")
        rows = await worker.rows(texts)
    vectors = worker.model._shortened(rows, body.dimensions, body.normalize)
    return _Embedded(vectors, sum(len(x.ids) for x in texts))


async def _from_graph(models: Models, name: str, given: _Given, body: Embedding) -> _Embedded:
    endpoint = await models.graph(name)
    if (encoder := endpoint.encoder) is None:
        raise invalid("model", f"{name!r} has no tokenizer: deploy it with --tokenizer")
    if body.dimensions not in (None, encoder.features):
        raise invalid("dimensions", f"this model's embeddings have {encoder.features} dimensions")
    for param in ("prompt_name", "normalize", "truncate", "truncate_prompt_tokens"):
        if getattr(body, param):
            raise invalid(param, f"{param} is for a checkpoint, and {name!r} is a saved graph")
    with endpoint.place():
        texts = await asyncio.to_thread(lambda: [encoder.tokens(x) for x in given])
        outputs = await endpoint.infer(endpoint.entry, [encoder.arguments(x) for x in texts])
    lengths = [len(x) for x in texts]
    vectors = await asyncio.to_thread(lambda: list(map(encoder.embedding, outputs, lengths)))
    return _Embedded(vectors, sum(lengths))
