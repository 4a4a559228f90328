"""What comes before every route: the key, the limits of size and time, and the client's leaving."""

import asyncio
import hmac
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from snell.serve.metrics import Metrics
from snell.serve.options import MIB, Options
from snell.serve.replies import RefusedError, error_event, error_reply

OPEN = "/health", "/v2/health/live", "/v2/health/ready"  # for load balancers, which have no key
REPOSITORY = "/v2/repository/models/"
PATIENCE = 60  # seconds for the next part of a body
LAST_WORDS = 1  # seconds for the event that says why a stream ends early
MOST_BODIES = 32  # of the largest size, whose bytes may be held at once
HUNG_UP = 499  # the status that the metrics give a request whose client left
_OWN_PAGE = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")


class _LateError(RefusedError):
    pass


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
        request, status, is_whole, is_events = Request(scope, receive), 0, False, False
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        uploads = request.method in ("PUT", "DELETE") and path.startswith(REPOSITORY)

        async def noting(message: Message) -> None:
            nonlocal status, is_whole, is_events
            kind = Headers(raw=message.get("headers", [])).get("content-type", "")
            is_events |= kind.startswith("text/event-stream")
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def cut_short(late: RefusedError) -> None:
            """Any answer under way but a stream of events can only be broken off."""
            if not status:
                await error_reply(path, late)(scope, receive, noting)
            elif is_events and not is_whole:
                with suppress(TimeoutError):  # the client has stopped reading
                    async with asyncio.timeout(LAST_WORDS):
                        last = error_event(late, path)
                        await noting({"type": "http.response.body", "body": last})

        try:
            if path not in OPEN:
                request.state.client = self._authorise(request, uploads)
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
            await cut_short(
                RefusedError(503, "the server stopped before it had finished (--drain)")
            )
        except _LateError as late:
            await cut_short(late)
        except Exception as error:
            if status:
                raise
            await error_reply(path, error)(scope, receive, noting)
        finally:
            route = getattr(scope.get("route"), "path", "")
            self.metrics.requests.labels(route, status if is_whole else HUNG_UP).inc()

    def _authorise(self, request: Request, uploads: bool) -> str:
        """Names the client, by the place of its key."""
        upload_key = self.options.upload_key
        if uploads and upload_key is None:
            raise RefusedError(403, "this server takes no uploads: start it with --upload-key")
        keys = (upload_key,) if uploads and upload_key is not None else self.options.api_key
        if not keys:  # any page that a browser shows can reach loopback
            origin = request.headers.get("origin", "http://localhost")
            if not (_OWN_PAGE.fullmatch(origin) or origin in self.options.origins):
                problem = "a server with no API key answers only the sites in --allow-origin"
                raise RefusedError(403, problem)
            return ""
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        matches = [
            any(hmac.compare_digest(x.encode(), key.encode()) for x in given) for key in keys
        ]
        if not any(matches):
            which = "upload" if uploads else "API"
            message = f"this needs the server's {which} key, as 'Authorization: Bearer KEY'"
            raise RefusedError(401, message, "invalid_api_key")
        return str(matches.index(True))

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
                await self._in_time(request.scope, replay, send)
        finally:
            self.held -= len(body)

    async def _in_time(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The time starts again whenever a part of the answer has been sent."""
        limit, loop = self.options.request_timeout, asyncio.get_running_loop()
        if not limit:
            return await self.app(scope, receive, send)

        async def prolonging(message: Message) -> None:
            await send(message)
            if not deadline.expired():
                deadline.reschedule(loop.time() + limit)

        try:
            async with asyncio.timeout(limit) as deadline:
                await self.app(scope, receive, prolonging)
        except TimeoutError:
            if not deadline.expired():
                raise
            problem = f"the request was stopped after {limit:g} s (--request-timeout)"
            raise _LateError(504, problem, "timeout") from None
