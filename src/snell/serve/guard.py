"""What comes before every route: the key, the size of the body, and the client's hanging up."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, nullcontext

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snell.serve.metrics import Metrics
from snell.serve.options import MIB, Options
from snell.serve.replies import RefusedError, error_reply

OPEN = "/health", "/v2/health/live", "/v2/health/ready"  # for load balancers, which have no key
REPOSITORY = "/v2/repository/models/"
PATIENCE = 60  # seconds for the next part of a body
HUNG_UP = 499  # the status that the metrics give a request whose client left
_OWN_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


async def limited(request: Request, mib: int, flag: str) -> AsyncIterator[bytes]:
    """A body, part by part. One that says that it is too large is refused unread."""
    too_large = RefusedError(413, f"the body is over the limit of {mib} MiB ({flag})", "too_large")
    stated, parts, size = request.headers.get("content-length", ""), request.stream(), 0
    if stated.isdecimal() and int(stated) > mib * MIB:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise RefusedError(415, f"a body can't be compressed with {encoding}: send it as it is")
    while True:
        try:
            async with asyncio.timeout(PATIENCE):
                part = await anext(parts, None)
        except TimeoutError:
            raise RefusedError(408, f"no more of the body came for {PATIENCE} s") from None
        if part is None:
            return
        if (size := size + len(part)) > mib * MIB:
            raise too_large
        yield part


class Guard:
    """`working` is entered for each request that may compute."""

    def __init__(
        self,
        app: ASGIApp,
        options: Options,
        metrics: Metrics,
        working: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.app, self.options, self.metrics, self.working = app, options, metrics, working

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, status, is_whole = Request(scope, receive), 0, False
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        uploads = request.method in ("PUT", "DELETE") and path.startswith(REPOSITORY)

        async def noting(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            if path not in OPEN:
                self._authorise(request, uploads)
            with nullcontext() if request.method == "GET" else self.working():
                if uploads:
                    await self.app(scope, receive, noting)
                else:
                    await self._attend(request, noting, lambda: is_whole)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status:
                raise
            await error_reply(path, error)(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "path", "")
            self.metrics.requests.labels(route, status if is_whole else HUNG_UP).inc()

    def _authorise(self, request: Request, uploads: bool) -> None:
        key = self.options.upload_key if uploads else self.options.api_key
        if key is None and uploads:
            raise RefusedError(403, "this server takes no uploads: start it with --upload-key")
        if key is None:  # any page that a browser shows can reach loopback
            if not _OWN_PAGE.fullmatch(request.headers.get("origin", "http://localhost")):
                raise RefusedError(403, "a server with no API key doesn't answer other sites")
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (hmac.compare_digest(given.encode(), key.encode()) and scheme.lower() == "bearer"):
            which = "upload" if uploads else "API"
            message = f"this needs the server's {which} key, as 'Authorization: Bearer KEY'"
            raise RefusedError(401, message, "invalid_api_key")

    async def _attend(self, request: Request, send: Send, is_whole: Callable[[], bool]) -> None:
        """Read the body, and then run the route for as long as the client stays."""
        body = b"".join([x async for x in limited(request, self.options.max_body, "--max-body")])
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            if not is_whole():
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch())
                try:
                    await self.app(request.scope, replay, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
