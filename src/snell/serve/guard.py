"""What comes before every route: the key, the size of the body, and the client's hanging up."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snell.serve.metrics import Metrics
from snell.serve.options import MIB, Options
from snell.serve.replies import RefusedError, error_event, error_reply

OPEN = "/health", "/v2/health/live", "/v2/health/ready"  # for load balancers, which have no key
REPOSITORY = "/v2/repository/models/"
PATIENCE = 60  # seconds for the next part of a body
MOST_BODIES = 32  # of the largest size, whose bytes may be held at once
HUNG_UP = 499  # the status that the metrics give a request whose client left
_OWN_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


def require_size(nbytes: int, mib: int, flag: str) -> None:
    if nbytes > mib * MIB:
        raise RefusedError(413, f"the body is over the limit of {mib} MiB ({flag})", "too_large")


async def limited(request: Request, mib: int, flag: str) -> AsyncIterator[bytes]:
    """A body, part by part. One that says that it is too large is refused unread."""
    stated, parts, size = request.headers.get("content-length", ""), request.stream(), 0
    require_size(int(stated) if stated.isdecimal() else 0, mib, flag)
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
        require_size(size := size + len(part), mib, flag)
        yield part


@asynccontextmanager
async def while_connected(
    request: Request, is_whole: Callable[[], bool] = lambda: False
) -> AsyncIterator[None]:
    """For a request whose body has been read. It raises ClientDisconnect if the client leaves
    before its answer `is_whole`."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if not is_whole():
            deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError as error:
        raise ClientDisconnect() if deadline.expired() else error from None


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
        self.held = 0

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
            with nullcontext() if request.method in ("GET", "HEAD") else self.working():
                if uploads:
                    await self.app(scope, receive, noting)
                else:
                    await self._attend(request, noting, lambda: is_whole)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError as error:
            if not error.args or is_whole:  # uvicorn gives a reason, when a drain's time is up
                raise
            late = RefusedError(503, "the server stopped before it had finished (--drain)")
            if status:
                await noting({"type": "http.response.body", "body": error_event(late)})
            else:
                await error_reply(path, late)(scope, receive, noting)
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
        body = bytearray()
        try:
            async for part in limited(request, self.options.max_body, "--max-body"):
                body += part
                self.held += len(part)
                if self.held > MOST_BODIES * self.options.max_body * MIB:
                    raise RefusedError(429, "too many large requests are under way", "queue_full")
            unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

            async def replay() -> Message:
                return unread.pop() if unread else await asyncio.Future()

            async with while_connected(request, is_whole):
                await self.app(request.scope, replay, send)
        finally:
            self.held -= len(body)
