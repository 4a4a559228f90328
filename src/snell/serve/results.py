"""Responses that hold arrays. A large one is written piece by piece as the client reads it, so it
takes neither memory for its whole text nor the event loop's time."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from fastapi import Response
from fastapi.responses import StreamingResponse

from snell.ir.dtypes import Array
from snell.serve.replies import encoded

NUMBERS = 8192  # in a piece of JSON, which takes a few milliseconds to write
PIECE = 1 << 17  # bytes that are sent at once


def as_json(value: Any, numbers: int) -> Response:
    """Each array in the value becomes a flat list. They have so many `numbers` in all."""
    if numbers <= NUMBERS:
        return Response(b"".join(_json(value)), media_type="application/json")
    return StreamingResponse(_in_turns(_json(value)), media_type="application/json")


def with_bytes(value: Any, arrays: Sequence[Array], length_header: str) -> Response:
    """JSON, whose length that header gives, and then the bytes of each array.

    The JSON is made twice, first only to measure it.
    """
    json_bytes, kind = sum(map(len, _json(value))), "application/octet-stream"
    nbytes = json_bytes + sum(x.nbytes for x in arrays)
    headers = {length_header: str(json_bytes), "Content-Length": str(nbytes)}
    pieces = itertools.chain(_json(value), _bytes(arrays))
    if nbytes <= PIECE:
        return Response(b"".join(pieces), headers=headers, media_type=kind)
    return StreamingResponse(_in_turns(pieces), headers=headers, media_type=kind)


def _json(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray):
        yield b"["
        for start in range(0, value.size, NUMBERS):
            numbers = value.flat[start : start + NUMBERS].tolist()
            yield b"," * bool(start) + encoded(numbers)[1:-1]
        yield b"]"
    elif isinstance(value, Mapping):
        yield b"{"
        for n, (key, item) in enumerate(value.items()):
            yield b"," * bool(n) + encoded(key) + b":"
            yield from _json(item)
        yield b"}"
    elif isinstance(value, list):
        yield b"["
        for n, item in enumerate(value):
            yield b"," * bool(n)
            yield from _json(item)
        yield b"]"
    else:
        yield encoded(value)


def _bytes(arrays: Iterable[Array]) -> Iterator[bytes]:
    for array in arrays:
        data = np.ravel(array).view(np.uint8)
        for start in range(0, len(data), PIECE):
            yield data[start : start + PIECE].tobytes()


async def _in_turns(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Other requests have their turn after each part that is sent."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        if len(pending) >= PIECE:
            yield bytes(pending)
            pending.clear()
            await asyncio.sleep(0)
    yield bytes(pending)
