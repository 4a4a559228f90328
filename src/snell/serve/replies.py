"""Responses in JSON, and errors in the shape that each protocol's clients expect."""

import json
import logging
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

import snell

log = logging.getLogger("snell.serve")
_CLIENTS_FAULT = (
    snell.ArgumentError,
    snell.GraphError,
    snell.OutOfRangeError,
    snell.DivisionError,
    snell.CheckError,
    snell.ProgramFileError,
)
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ANTHROPICS_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"  # whose errors have other shapes
LONGEST_MESSAGE = 2000  # characters: it may quote a request


class RefusedError(snell.SnellError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.status, self.code, self.param = status, code, param


def invalid(param: str, message: str) -> RefusedError:
    return RefusedError(400, message, param=param)


def unknown_model(name: str) -> RefusedError:
    return RefusedError(404, f"there is no model {name[:200]!r}", "model_not_found", "model")


def busy(name: str, limit: int) -> RefusedError:
    message = f"the queue of {name!r} holds {limit} requests (--max-queue): try again soon"
    return RefusedError(429, message, "queue_full")


def encoded(value: object) -> bytes:
    """In ASCII, since what a client sent, and gets quoted, may not be valid Unicode."""
    return json.dumps(value, separators=(",", ":")).encode()


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(value), status, headers, "application/json")


def event_stream(events: AsyncIterator[bytes]) -> Response:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")


def named_event(event: Mapping[str, Any]) -> bytes:
    """Under the name of its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encoded(event))


def refusal(error: Exception) -> RefusedError:
    """What a client is told of any error."""
    match error:
        case RefusedError():
            return error
        case RequestValidationError() | ValidationError():
            # Of the kinds that a union tried, the one that got furthest.
            ranked = ((len(x["loc"]), not x["type"].endswith("_type"), x) for x in error.errors())
            return _malformed(max(ranked, key=lambda x: x[:2])[2])
        case HTTPException(status_code=status, detail=detail):
            return RefusedError(status, detail)
        case _ if isinstance(error, _CLIENTS_FAULT):
            return RefusedError(400, str(error))
        case MemoryError():
            return RefusedError(503, str(error) or "the server is out of memory")
    log.error("a request failed", exc_info=error)
    is_named = isinstance(error, snell.SnellError)
    return RefusedError(500, str(error) if is_named else "the server failed: its log has the cause")


def _malformed(problem: Mapping[str, Any]) -> RefusedError:
    # Besides the fields, a place names the kinds that a union tried.
    steps = [str(x) for x in problem["loc"] if x not in ("body", "query", "str", "constrained-str")]
    place = ".".join(x for x in steps if "[" not in x)[:200]
    if problem["type"] == "json_invalid":
        return RefusedError(400, f"the body isn't JSON: {problem['ctx']['error']}")
    if problem["type"] == "extra_forbidden":
        message = f"{place} isn't supported, and to ignore it could change the answer"
        return RefusedError(400, message, "unsupported_parameter", place)
    if not place and problem["type"] != "value_error":
        return RefusedError(400, "the body must be a JSON object, sent as application/json")
    return invalid(place, f"{place or 'the body'}: {problem['msg']}")


def described(error: RefusedError) -> dict[str, Any]:
    """As OpenAI's API has an error."""
    kind = _TYPES.get(error.status, "invalid_request_error")
    fields = {"message": str(error), "type": "server_error" if error.status >= 500 else kind}
    return {"error": fields | {"param": error.param, "code": error.code}}


def _for_anthropic(error: RefusedError) -> dict[str, Any]:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    # Its clients know a prompt that is too long by these words.
    start = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    fields = {"type": _ANTHROPICS_TYPES.get(error.status, usual), "message": f"{start}{error}"}
    return {"type": "error", "error": fields}


def error_event(cause: Exception, path: str = "", place: int = 0) -> bytes:
    """The end of a stream, whose status has gone out already. `place` counts its events."""
    error = refusal(cause)
    if path.startswith(MESSAGES):
        return named_event(_for_anthropic(error))
    body = described(error)
    if path.startswith(
        RESPONSES
    ):  # its reference has the fields, and OpenAI's client reads `error`
        return named_event(body["error"] | body | {"type": "error", "sequence_number": place})
    return b"data: %b\n\n" % encoded(body)


def error_reply(path: str, cause: Exception) -> Response:
    error = refusal(cause)
    headers = getattr(cause, "headers", None) or _HEADERS.get(error.status)
    if path.startswith("/v2"):
        return reply({"error": str(error)}, error.status, headers)
    body = _for_anthropic(error) if path.startswith(MESSAGES) else described(error)
    return reply(body, error.status, headers)
