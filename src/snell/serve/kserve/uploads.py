"""Takes in a `.snell` file, and acknowledges it only once it compiles and is safe on disk."""

import asyncio
import errno
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fastapi import Request

from snell.serve.graphs import workshop
from snell.serve.graphs.endpoint import Endpoint
from snell.serve.graphs.package import Declared, Deployment
from snell.serve.guard import limited, require_size, while_connected
from snell.serve.models import Models
from snell.serve.options import MIB
from snell.serve.replies import RefusedError, invalid

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
LARGEST_TOKENIZER = 128 * MIB


def require_acceptable(models: Models, name: str, nbytes: int) -> None:
    """All that can be refused before the file is sent."""
    require_size(nbytes, models.options.max_upload, "--max-upload")
    if not NAME.fullmatch(name) or name == "stats":
        raise invalid(
            "name",
            "a name has up to 128 letters, digits, dots, dashes and underscores, starts with a "
            f"letter or a digit, and isn't 'stats'; {name[:200]!r} won't do",
        )
    if name in models.options.ids:
        raise RefusedError(409, f"the server was started with a model named {name!r}")
    if models.uploading.locked():
        raise RefusedError(429, "too many uploads are under way: try again soon", "queue_full")


async def receive(
    models: Models, name: str, declared: Declared, request: Request, tokenizer_bytes: int
) -> Endpoint:
    store = models.store
    try:
        async with models.uploading:
            with store.receiving() as upload:
                program, tokenizer = store.paths(upload)
                head = await _write(request, models.options.max_upload, tokenizer_bytes, program)
                if head:
                    tokenizer.write_bytes(head)
                deployment = Deployment(name, program, tokenizer if head else None, declared)
                async with while_connected(request):
                    await _compile(models, deployment)
                await _uncancelled(partial(store.commit, upload, deployment))
    except OSError as error:
        status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 503
        raise RefusedError(status, f"the store can't be written: {error.strerror}") from None
    endpoint = await models.graph(name)
    await endpoint.load()
    return endpoint


async def _uncancelled(work: Callable[[], object]) -> None:
    """A thread can't be stopped, so what it works on has to outlast it."""
    task = asyncio.create_task(asyncio.to_thread(work))
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


async def _compile(models: Models, deployment: Deployment) -> None:
    options = models.options
    try:
        async with models.compiling, asyncio.timeout(options.compile_timeout):
            limit = options.max_graph_memory * MIB
            await workshop.prepare(deployment, models.device.settings, limit)
    except TimeoutError:
        problem = f"it didn't compile in {options.compile_timeout:g} s (--compile-timeout)"
        raise RefusedError(400, problem) from None


async def _write(request: Request, mib: int, first: int, rest: Path) -> bytearray:
    """Gives the `first` so many bytes of the body, and writes the `rest`."""
    head = bytearray()
    with rest.open("xb") as file:
        async for part in limited(request, mib, "--max-upload"):
            head += part[: (taken := min(first - len(head), len(part)))]
            await asyncio.to_thread(file.write, part[taken:])
    return head
