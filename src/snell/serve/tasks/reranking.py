"""`/v1/rerank`, as the clients of Jina, Cohere, vLLM and llama.cpp send it."""

import asyncio
import uuid
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Response
from pydantic import AliasChoices, ConfigDict, Field

from snell.serve.bodies import Closed, Items
from snell.serve.models import Served
from snell.serve.replies import reply
from snell.serve.tasks.texts import MOST_TEXTS, Cutting, require_fit
from snell.tasks import Reranker
from snell.tasks.texts.heads import sigmoid
from snell.tasks.texts.tokens import Tokens, too_long

router = APIRouter()


class Document(Closed):
    """Its other fields, such as an id, aren't ranked."""

    model_config = ConfigDict(extra="ignore")
    text: str


class Reranking(Cutting):
    model: str | None = None
    query: str
    documents: Annotated[Items[str | Document], Field(min_length=1, max_length=MOST_TEXTS)]
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0  # Cohere's. 0 sets no limit
    raw_scores: bool = False
    use_activation: bool = True  # vLLM's
    prompt_name: str | None = None
    user: str = ""
    priority: int = 0


@router.post("/v1/rerank")
@router.post("/v2/rerank", include_in_schema=False)  # Cohere's
@router.post("/rerank", include_in_schema=False)  # vLLM's and llama.cpp's
@router.post("/v1/reranking", include_in_schema=False)  # llama.cpp's, as the next is
@router.post("/reranking", include_in_schema=False)
async def rerank(body: Reranking, models: Served) -> Response:
    worker = models.worker(Reranker, models.name_for(Reranker, body.model))
    prompt, reader = worker.encoder.prompt(None, body.prompt_name), body.reader(worker.encoder)
    documents = [x if isinstance(x, str) else x.text for x in body.documents]

    def read() -> list[Tokens]:
        most = body.max_tokens_per_doc
        starts = [reader.start_of(x, most) for x in documents] if most else documents
        return reader.pairs(body.query, starts, prompt)

    with worker.place():
        pairs = await asyncio.to_thread(read)
        if not body.cuts(by_default=True):
            require_fit(pairs, reader.longest, "documents")
        logits = (await worker.rows(pairs))[:, 0].astype(np.float64)
    scores = logits if body.raw_scores or not body.use_activation else sigmoid(logits)

    def result(index: int) -> dict[str, Any]:
        document = {"document": {"text": documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    best = np.argsort(-logits, kind="stable")[: body.top_n or None].tolist()
    tokens, problem = sum(len(x.ids) for x in pairs), too_long(pairs, reader.longest)
    return reply(
        {
            "id": f"rerank-{uuid.uuid4().hex}",
            "object": "list",
            "model": worker.name,
            "results": [result(x) for x in best],
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), tokens),
            "meta": {"warnings": [f"{problem}, and the rest is left out"] if problem else []},
        }
    )
